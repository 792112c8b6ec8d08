"""Embedding bags as a lookup and a sum, where their kernel would gather or need sparse memory."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from regent import _torch
from regent._ir.writes import schema_of
from regent._spmd.adapters import SelfTypedFunction
from regent._tensor.layers.rows import scatter_partial, sharding_axes
from regent._tensor.tensor import WrapperTensor
from regent._torch import Op

aten = torch.ops.aten
_SUM, _MEAN = 0, 1


class _SplitBags(SelfTypedFunction):
    @staticmethod
    def forward(ctx: Any, sums: Tensor, axes: list[int]) -> object:
        result = scatter_partial(sums, 0, axes, "embedding_bag")
        return result.clone() if result is sums else result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> object:
        return grad, None


def _by_lookup(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor, ...]:
    count, axes = len(offsets) - include_last_offset, sharding_axes(indices, 0)
    positions = torch.arange(len(indices), device=offsets.device)
    # What precedes the first offset is in bag -1, which is an error as it is for the kernel.
    bags = torch.searchsorted(offsets[:count].contiguous(), positions, right=True) - 1
    skipped = -1 if padding_idx is None else range(len(weight))[padding_idx]
    counted = indices != skipped
    if include_last_offset:
        counted = counted & (positions < offsets[-1])
    rows = aten.embedding(weight, indices, skipped, scale_grad_by_freq, sparse)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[:, None]
    rows = rows.masked_fill(~counted[:, None], 0)
    wide = torch.promote_types(rows.dtype, torch.float32)
    sums = rows.new_zeros(count, rows.shape[1], dtype=wide).index_add(0, bags, rows.to(wide))
    sums = _SplitBags.apply(sums, axes) if axes else sums
    sizes = bags.new_zeros(count).index_add(0, bags, counted.long())
    result = sums / sizes.clamp(min=1)[:, None] if mode == _MEAN else sums
    return result.to(weight.dtype), bags, sizes, sizes


def _embedding_bag(op: Op, *args: object, **kwargs: object) -> object:
    named = schema_of(op).named(args, kwargs)
    weight, indices, mode = named["weight"], named["indices"], named.get("mode", _SUM)
    is_split = sharding_axes(indices, 0) or sharding_axes(weight, 0) or sharding_axes(weight, -1)
    is_sparse = named.get("sparse") and any(isinstance(t, WrapperTensor) for t in (weight, indices))
    # The kernel has its own way to break a tie for the maximum, and to count frequencies.
    is_linear = mode in (_SUM, _MEAN) and not named.get("scale_grad_by_freq")
    if (is_split or is_sparse) and is_linear and indices.dim() == 1:
        return _by_lookup(**named)
    return _torch.decompose(op, args, kwargs)


FORMULAS = {
    op: functools.partial(_embedding_bag, op)
    for op in (aten.embedding_bag.default, aten.embedding_bag.padding_idx)
}
