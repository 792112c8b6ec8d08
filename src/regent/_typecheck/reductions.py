"""Which reductions exist, what they accept, and the shapes and types that they give."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from regent._ir.axis_types import EQUAL, Axis, AxisTypes, I, P, R, V
from regent._ir.specs import Spec
from regent._typecheck.operands import Violation, is_inexact

REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "stack")


def collective_name(reduction: str, scatter: bool) -> str:
    if reduction == "stack":
        return "all_to_all" if scatter else "all_gather"
    return "reduce_scatter" if scatter else "all_reduce"


def reduced_shape(spec: Spec, size: int, reduction: str, scatter: bool) -> tuple[int, ...]:
    """The result's shape in a group of `size` ranks. Raises if the call is invalid."""
    if reduction not in REDUCTIONS:
        raise ValueError(f"unknown reduction {reduction!r}; choose one of {REDUCTIONS}")
    _check_dtype(spec.dtype, reduction)
    if scatter and spec.shape[:1] != (size,):
        raise TypeError(
            f"scatter=True hands one row to each of {size} ranks, so the tensor's first "
            f"dimension must be {size}, but it is {spec}. Reshape it to [{size}, ...]."
        )
    if reduction == "stack":
        return spec.shape if scatter else (size, *spec.shape)
    return spec.shape[1:] if scatter else spec.shape


def _check_dtype(dtype: torch.dtype, reduction: str) -> None:
    inexact = is_inexact(dtype)
    if reduction == "avg" and not inexact:
        raise TypeError(f"cannot average {dtype}. Convert it to a floating dtype first.")
    if reduction in ("band", "bor", "bxor") and inexact:
        raise TypeError(f"{reduction!r} works on integers and booleans, not on {dtype}")
    wide_unsigned = dtype in (torch.uint16, torch.uint32, torch.uint64)
    storage_only = wide_unsigned or (inexact and dtype.itemsize == 1)
    if storage_only and reduction in ("sum", "avg", "product", "min", "max"):
        raise TypeError(f"PyTorch has little arithmetic for {dtype}. Convert it, or use 'stack'.")
    if reduction in ("min", "max") and dtype.is_complex:
        raise TypeError(f"{dtype} has no order, so it has no {reduction!r}")


def reduced_types(
    axes: Sequence[Axis], reduction: str, scatter: bool, types: AxisTypes, needs_grad: bool
) -> AxisTypes:
    """R on the reduced axes, or V when each rank keeps a different shard. Raises `Violation`."""
    for axis, typ in types.by_axis.items():
        is_linear = reduction in ("sum", "avg") or (reduction == "stack" and axis not in axes)
        if typ is P and not (is_linear or types.blank):
            raise nonlinear_reduction(axis, reduction)
    for axis in axes:
        typ = types.declared(axis) or V
        if typ in EQUAL and reduction == "sum" and not types.blank:
            raise Violation(
                axis,
                f"{{call}} sums {{0}} over axis {{axis}}, where it is {typ.value}.",
                "Every rank holds all of it already, so it would be counted once for each rank.",
            )
        if typ is I and needs_grad:
            raise _loses_gradient(axis)
    # Where nothing was declared and nothing is differentiated, nothing is known but equality.
    is_loose = not (scatter or needs_grad)
    loose = [axis for axis in axes if is_loose and types.declared(axis) in (None, V)]
    result = types.declare(dict.fromkeys(axes, V if scatter else R))
    return result.but(loose=result.loose.union(loose), blank=False, pinned=needs_grad)


def sent_types(
    types: AxisTypes,
    sending: Collection[Axis],
    kept: Collection[Axis],
    blank: AxisTypes,
    needs_grad: bool,
) -> AxisTypes:
    """The types of a copy on a mesh whose constants are `blank`. Raises `Violation`.

    All ranks along the axes `sending` send, and the destination has the axes `kept` too.
    """
    for axis, typ in types.by_axis.items():
        if axis not in sending and typ is P:
            raise Violation(
                axis,
                "{call} sends from only some ranks of axis {axis}, where {0} is Partial.",
                "Each rank holds one term of a sum, and the others would be left out.",
            )
        if axis not in sending and typ is I and needs_grad:
            raise _loses_gradient(axis)
    carried = {axis: typ for axis, typ in types.by_axis.items() if axis in kept}
    loose = [axis for axis in blank.loose if axis not in carried or axis in types.loose]
    by_axis = {**blank.by_axis, **carried}
    return AxisTypes(by_axis, () if needs_grad else loose, types.means, pinned=needs_grad)


def _loses_gradient(axis: Axis) -> Violation:
    return Violation(
        axis,
        "{call} uses {0}, which is Invariant on axis {axis}, differently on each rank.",
        "Each rank would get only its own part of the gradient, and nothing would add them up.",
    )


def nonlinear_reduction(axis: Axis, reduction: str) -> Violation:
    return Violation(
        axis,
        f"{{call}} takes the {reduction} of {{0}}, which is Partial on axis {{axis}}.",
        "Each rank holds one term of a sum, and only the sum of the terms means anything.",
    )
