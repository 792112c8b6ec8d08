"""Which numbers can scale a pending sum term by term.

Times infinity, the terms 2 and -1 add up to NaN, where their sum gives infinity. So it is with
a division by zero, and with a factor that makes the terms overflow and not their sum.
"""

from __future__ import annotations

#: The square root of the largest float32. Two numbers within it have a finite product.
_LIMIT = 2.0**64


def is_moderate(value: object, is_divisor: bool = False) -> bool:
    """True also of what is not a number."""
    if not isinstance(value, int | float | complex):
        return True
    return abs(value) >= 1 / _LIMIT if is_divisor else abs(value) <= _LIMIT


def divides(name: str) -> bool:
    """Whether the operator of this name is a division of some kind."""
    return "div" in name
