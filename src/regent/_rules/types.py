"""What a tensor's data means along each mesh axis."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence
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
    I = "equal on every rank, each of which has the whole gradient"  # noqa: E741
    P = "terms of a sum over the axis"
    V = "free to differ between the ranks of the axis"

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__


R, I, V, P = AxisType.R, AxisType.I, AxisType.V, AxisType.P  # noqa: E741

#: One type per mesh axis.
Types: TypeAlias = tuple[AxisType, ...]


def varying_on(shape: tuple[int, ...], axes: Iterable[int]) -> Types:
    """V on `axes` of a mesh of this shape, R elsewhere. An axis of size 1 cannot vary."""
    chosen = set(axes)
    return tuple(V if axis in chosen and size > 1 else R for axis, size in enumerate(shape))


def varying_axes(types: Types) -> tuple[int, ...]:
    return tuple(axis for axis, kind in enumerate(types) if kind is V)


def join(operands: Iterable[Types]) -> Types:
    """The types of an ordinary operator's result: it varies wherever an operand does."""
    columns = zip(*operands, strict=True)
    return tuple(V if V in column else I if I in column else R for column in columns)


def join_for_autograd(operands: Sequence[Types], needs_grad: Sequence[bool]) -> Types | int:
    """`join`, or the first axis on which a differentiable I meets what would need its gradient
    summed. An I that needs no gradient counts as R beside an R that does.
    """
    result = list(join(operands))
    for axis, column in enumerate(zip(*operands, strict=True)):
        differentiable = {kind for kind, wanted in zip(column, needs_grad, strict=True) if wanted}
        if I in differentiable and (V in column or R in differentiable):
            return axis
        if R in differentiable and result[axis] is I:
            result[axis] = R
    return tuple(result)
