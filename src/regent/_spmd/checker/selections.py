"""Let ``torch.where`` choose between a pending sum and the number zero.

PyTorch makes a tensor of the number before any mode sees the call, and nothing says that it is
zero. The result of ``new_zeros`` is known to be.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from regent._ir.axis_types import CONSTANT
from regent._spmd.adapters import is_typed, typed_of
from regent._spmd.context import checker
from regent._torch import patches


def _where(condition: Tensor, *choices: Tensor | complex) -> Tensor | None:
    tensor, number = choices if isinstance(choices[0], Tensor) else reversed(choices)
    if not (is_typed(tensor) and typed_of(tensor).types.partial):
        return None
    if checker.numbers is not CONSTANT or number != 0:
        return None
    zero = tensor.new_zeros((), dtype=torch.result_type(tensor, number))
    chosen, other = (tensor if each is tensor else zero for each in choices)
    return torch.where(condition, chosen, other)


@functools.cache
def install() -> None:
    for op in (torch.ops.aten.where.ScalarSelf, torch.ops.aten.where.ScalarOther):
        patches.around_operator(op, _where)
