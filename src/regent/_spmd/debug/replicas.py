"""Check that what is typed R or I is the same on every rank of the axis."""

from __future__ import annotations

import torch
from torch import Tensor

from regent._ir.axis_types import EQUAL
from regent._spmd import type_errors
from regent._spmd.adapters import adapter_of, is_remote
from regent._spmd.axis_groups import AxisGroup
from regent._spmd.context import checker, enforcing, unchecked
from regent._typecheck.operands import Violation


def check(tensor: Tensor, op: str) -> None:
    """Does nothing outside debug mode. Every rank has to call this, since it communicates."""
    if not (checker.debug and enforcing()):
        return
    adapter = adapter_of(tensor)
    types = adapter.typed(tensor).types
    if types.blank or tensor.is_meta or tensor.layout != torch.strided:
        return
    for axis in sorted(set(types.axes(*EQUAL)) - types.loose, key=str):
        group = adapter.group(tensor, axis)
        if group.is_real and _disagree(tensor, group):
            violation = Violation(
                axis,
                f"{op} gives {{0}} the type {types.by_axis[axis].value} on axis {{axis}}, but the "
                "ranks hold different values.",
                "A declaration is false, or a number that depends on the rank went into it.",
                "Declare it V, or wrap such a number in Scalar(value, {{{axis}: V}}).",
            )
            raise type_errors.error(violation, op, [tensor])


def _disagree(tensor: Tensor, group: AxisGroup) -> bool:
    with unchecked(), torch.no_grad():
        if is_ragged(tensor, group):
            return True
        if not tensor.numel():
            return False
        return adapter_of(tensor).any_rank(differ(group.all_gather(tensor.detach())))


def is_ragged(tensor: Tensor, group: AxisGroup) -> bool:
    """Whether its shape differs between the ranks, which would break a gather."""
    if is_remote(tensor):
        return False
    shape = torch.tensor([hash(tuple(tensor.shape))], device=tensor.device)
    return bool(differ(group.all_gather(shape)))


def differ(rows: Tensor) -> Tensor:
    """Whether any row is not the first, beyond rounding: some kernels add in their own order."""
    if not (rows.numel() and (rows.is_floating_point() or rows.is_complex())):
        return (rows != rows[0]).any()
    scale = rows.abs().nan_to_num(0, 0, 0).amax() * 16 * torch.finfo(rows.dtype).eps
    return (((rows - rows[0]).abs() > scale) | (rows.isnan() != rows[0].isnan())).any()
