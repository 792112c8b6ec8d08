"""What a tensor's data means along each mesh axis."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import TypeAlias


class View(enum.Enum):
    """What a tensor's shape describes."""

    #: Made from factories and plain tensors alone, so it belongs to both views.
    CONSTANT = "constant"
    PER_RANK = "per-rank"
    GLOBAL = "global"


class AxisType(enum.Enum):
    """How a tensor's pieces relate along one mesh axis."""

    R = "equal on every rank of the axis"
    V = "free to differ between the ranks of the axis"

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__


R, V = AxisType.R, AxisType.V

#: One type per mesh axis.
Types: TypeAlias = tuple[AxisType, ...]


def varying_on(shape: tuple[int, ...], axes: Iterable[int]) -> Types:
    """V on `axes` of a mesh of this shape, R elsewhere. An axis of size 1 cannot vary."""
    chosen = set(axes)
    return tuple(V if axis in chosen and size > 1 else R for axis, size in enumerate(shape))


def varying_axes(types: Types) -> tuple[int, ...]:
    return tuple(axis for axis, kind in enumerate(types) if kind is not R)


def join(operands: Iterable[Types]) -> Types:
    """The types of an ordinary operator's result: it varies wherever an operand does."""
    return tuple(V if V in column else R for column in zip(*operands, strict=True))
