"""The clock that stalls are timed by. It stands still while a rank is stopped at a breakpoint."""

from __future__ import annotations

import time


class StallClock:
    def __init__(self) -> None:
        #: The time left out so far, and when it was paused. One tuple, so readers need no lock.
        self._state: tuple[float, float | None] = (0.0, None)

    @property
    def is_paused(self) -> bool:
        return self._state[1] is not None

    def now(self) -> float:
        left_out, since = self._state
        return (time.monotonic() if since is None else since) - left_out

    def set_paused(self, is_paused: bool) -> None:
        if is_paused != self.is_paused:
            real = time.monotonic()
            self._state = (real - self.now(), real if is_paused else None)


stall_clock = StallClock()
