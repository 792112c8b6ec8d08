"""Debug mode's first test: what is typed R or I is the same on every rank of the axis."""

from __future__ import annotations

import torch
from torch import Tensor

from regent._rules.checking.operands import Violation
from regent._rules.types import EQUAL
from regent._spmd import reports
from regent._spmd.ambient import unchecked
from regent._spmd.settings import setting_of


def check(tensor: Tensor, op: str) -> None:
    """Every rank has to call this, since it communicates."""
    setting = setting_of(tensor)
    kinds = setting.typed(tensor).kinds
    if kinds.blank or tensor.is_meta or tensor.layout != torch.strided or not tensor.numel():
        return
    for axis in sorted(set(kinds.axes(*EQUAL)) - kinds.loose, key=str):
        team = setting.team(tensor, axis)
        if team.is_real and not _agree(tensor, axis):
            violation = Violation(
                axis,
                [0],
                f"{op} gives {{0}} the type {kinds.by_axis[axis].value} on axis {{axis}}, but the "
                "ranks hold different values.",
                "A declaration is false, or a number that depends on the rank went into it.",
                "Declare it V, or wrap such a number in Scalar(value, {{{axis}: V}}).",
            )
            raise reports.error(violation, op, [tensor])


def _agree(tensor: Tensor, axis: object) -> bool:
    """To within rounding, because some kernels add in an order of their own."""
    setting = setting_of(tensor)
    with unchecked(), torch.no_grad():
        rows = setting.team(tensor, axis).gather(tensor.detach())
        if rows.is_floating_point() or rows.is_complex():
            scale = rows.abs().nan_to_num(0, 0, 0).amax() * 16 * torch.finfo(rows.dtype).eps
            differ = ((rows - rows[0]).abs() > scale) | (rows.isnan() != rows[0].isnan())
        else:
            differ = rows != rows[0]
        return not setting.any_rank(differ.any())
