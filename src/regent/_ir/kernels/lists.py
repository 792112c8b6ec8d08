"""Reductions of a list of tensors into one tensor, which a single collective can complete."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from regent._ir.kernels.library import define

aten = torch.ops.aten


def _reduce_each(
    tensors: Sequence[Tensor],
    name: str,
    order: float,
    dtype: torch.dtype,
    identity: float,
    powers: bool,
) -> Tensor:
    """``_foreach_<name>``, stacked, and with `powers` raised to `order`.

    An empty tensor gives `identity`.
    """
    filled = [tensor for tensor in tensors if tensor.numel()]
    options = () if name == "max" else (order, dtype)
    results = iter(getattr(aten, f"_foreach_{name}")(filled, *options) if filled else ())
    blank = math.inf if powers and order < 0 else identity
    nothing = tensors[0].new_full((), blank, dtype=dtype.to_real())
    stacked = torch.stack([next(results) if tensor.numel() else nothing for tensor in tensors])
    return stacked.pow_(order) if powers else stacked


reduce_each = define(
    "reduce_each(Tensor[] tensors, str name, float order, ScalarType dtype, Scalar identity, "
    "bool powers) -> Tensor",
    _reduce_each,
    lambda tensors, name, order, dtype, *rest: tensors[0].new_empty(
        len(tensors), dtype=dtype.to_real()
    ),
)


def _unscale(tensors: Sequence[Tensor], inv_scale: Tensor) -> Tensor:
    """What `torch.amp.GradScaler` does to gradients. Gives 1 if any is not finite, or else 0."""
    found = inv_scale.new_zeros(())
    aten._amp_foreach_non_finite_check_and_unscale_(tensors, found, inv_scale)
    return found


unscale = define(
    "unscale(Tensor(a!)[] tensors, Tensor inv_scale) -> Tensor",
    _unscale,
    lambda tensors, inv_scale: inv_scale.new_empty(()),
)
