"""Numbers that remember what the whole batch would have given.

``loss.sum() / x.shape[0]`` is a mean, and ``loss.sum() / 8`` is a sum, even for eight rows. So a
shape hands out its number of rows as a `Size`, which carries its whole value through arithmetic.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any


class Size:
    """A number that is computed from a microbatch's count of rows."""

    #: The whole batch's value. None if it is not known.
    whole: Any
    #: Told the plain and the whole value when ``int`` or ``float`` strips the latter.
    on_read: Callable[[Any, Any], None]

    def __int__(self) -> int:
        return int(self._read())

    def __float__(self) -> float:
        return float(self._read())

    def _read(self) -> Any:
        self.on_read(plain(self), self.whole)
        return plain(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(plain(self)), (plain(self),)


class _Int(Size, int):
    pass


class _Float(Size, float):
    pass


def sized(value: Any, whole: Any, on_read: Callable[[Any, Any], None]) -> Any:
    if value == whole:
        return value
    size = _Int(value) if isinstance(value, int) else _Float(value)
    size.whole, size.on_read = whole, on_read
    return size


def plain(number: Any) -> Any:
    return number.real if isinstance(number, _Int | _Float) else number


def whole_of(value: Any) -> Any:
    return value.whole if isinstance(value, Size) else value


def _arithmetic(function: Callable[[Any, Any], Any], is_reflected: bool) -> Callable[..., Any]:
    def apply(left: Any, right: Any) -> Any:
        return function(right, left) if is_reflected else function(left, right)

    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        value = apply(plain(self), plain(other))
        try:
            whole = apply(self.whole, whole_of(other))
        except (TypeError, ArithmeticError):
            whole = None
        return value if isinstance(value, complex) else sized(value, whole, self.on_read)

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Size, f"__{_name}__", _arithmetic(getattr(operator, _name), False))
    setattr(Size, f"__r{_name}__", _arithmetic(getattr(operator, _name), True))
