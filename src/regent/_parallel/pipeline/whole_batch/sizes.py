"""Numbers that remember what the whole batch would have given.

``loss.sum() / x.shape[0]`` is a mean, and ``loss.sum() / 8`` is a sum, even for eight rows. So a
shape hands out its number of rows as a `TrackedSize`, whose whole value survives arithmetic.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

#: Is told the plain and the whole value when ``int`` or ``float`` strips the latter.
_OnRead: TypeAlias = Callable[[float, float | None], None]


def _arithmetic(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The method for a binary operator, and the reflected one."""

    def method(left: object, right: object, on_read: _OnRead) -> object:
        if not (isinstance(left, int | float) and isinstance(right, int | float)):
            return NotImplemented
        value = function(plain(left), plain(right))
        try:
            whole = function(whole_of(left), whole_of(right))
        except (TypeError, ArithmeticError):
            whole = None
        return value if isinstance(value, complex) else sized(value, whole, on_read)

    return lambda a, b: method(a, b, a.on_read), lambda a, b: method(b, a, a.on_read)


class TrackedSize:
    """A number that is computed from a microbatch's count of rows."""

    #: The whole batch's value. None if it is not known.
    whole: float | None
    on_read: _OnRead

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __pow__, __rpow__ = _arithmetic(operator.pow)

    def __int__(self) -> int:
        self.on_read(plain(self), self.whole)
        return int(plain(self))

    def __float__(self) -> float:
        self.on_read(plain(self), self.whole)
        return float(plain(self))

    def __reduce__(self) -> tuple[object, ...]:
        return type(plain(self)), (plain(self),)


class _Int(TrackedSize, int):
    pass


class _Float(TrackedSize, float):
    pass


def sized(value: float, whole: float | None, on_read: _OnRead) -> Any:
    if value == whole:
        return value
    size = _Int(value) if isinstance(value, int) else _Float(value)
    size.whole, size.on_read = whole, on_read
    return size


def plain(number: object) -> Any:
    return number.real if isinstance(number, _Int | _Float) else number


def whole_of(value: object) -> Any:
    return value.whole if isinstance(value, TrackedSize) else value
