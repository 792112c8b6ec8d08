"""Keep a batch split through an operator that mixes its rows.

Such an operator leaves a pending sum the size of the whole batch. Left alone, that is reduced on
every rank, and all that follows is computed once for each.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from regent import _torch
from regent._ir.layout import Factor, Sharding, axes_of, join
from regent._session import captures
from regent._tensor import reads
from regent._tensor.sharded import explain
from regent._tensor.sharded.redistribution import moved
from regent._tensor.tensor import WrapperTensor, place_of, sharding_of
from regent._tensor.uploads import upload


def sharding_axes(tensor: Tensor, dim: int) -> list[int]:
    """The mesh axes that split this dimension."""
    sharding = tensor._ref.spec.sharding if isinstance(tensor, WrapperTensor) else None
    return axes_of(sharding.cuts[dim]) if sharding else []


def scatter_partial(tensor: Any, dim: int, axes: Sequence[int], reason: str) -> Tensor:
    """`tensor`, with the sums that are pending along `axes` scattered over `dim`.

    It only saves time, so strict mode goes without. It is not differentiable.
    """
    sharding = tensor._ref.spec.sharding
    axes = [axis for axis in axes if sharding and axis in sharding.partial_axes]
    if not axes or sharding_axes(tensor, dim) or explain.is_strict():
        return tensor
    cut = join([Factor(tensor.shape[dim], tuple(axes))], sharding.mesh)
    left = tuple(term for term in sharding.partial if term[0] not in axes)
    return moved(tensor, sharding.with_cut(dim, cut)._replace(partial=left), reason)


def split_alike(tensor: Tensor, dim: int, model: Any, model_dim: int, reason: str) -> Tensor:
    """`tensor` with `dim`, and nothing else, split as that dimension of `model` is."""
    if not isinstance(tensor, WrapperTensor):
        tensor = upload(tensor, place_of(model))
    goal = Sharding.replicated(sharding_of(model).mesh, tensor.shape)
    goal = goal.with_cut(dim, sharding_of(model).cuts[model_dim])
    is_free = tensor._ref.spec.sharding is None
    if sharding_of(tensor) == goal or (explain.is_strict() and not is_free):
        return tensor
    return moved(tensor, goal, reason)


def on_controller(tensor: Tensor) -> Tensor:
    """The value of a tensor that decides shapes, such as the lengths of sequences."""
    if isinstance(tensor, WrapperTensor):
        return reads.agreed_value(tensor)
    if capture := captures.current():
        capture.see_plain(tensor)
    with _torch.no_dispatch():
        return tensor.cpu()
