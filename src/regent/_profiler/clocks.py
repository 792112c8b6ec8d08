"""Put a host's times on the controller's clock.

A batch begins after it was sent and ends before its acknowledgement is heard. Each therefore
bounds the offset from both sides, and the quickest ones bound it closely.
"""

from __future__ import annotations

from collections.abc import Sequence


def offset(trips: Sequence[tuple[int, int, int, int]]) -> tuple[int, int]:
    """What to add to the host's times, and how wrong that may be.

    A trip is ``(sent, began, ended, heard)``, the middle two by the host's clock.
    """
    low = max(sent - began for sent, began, _, _ in trips)
    high = min(heard - ended for _, _, ended, heard in trips)
    if low <= 0 <= high:  # The same clock, as on the controller's own host.
        return 0, max(-low, high)
    if low > high:  # The clocks drifted. Nothing may seem to run before it was issued.
        return low, low - high
    return (low + high) // 2, (high - low) // 2
