"""Compute a recipe on a mesh, into a tensor that is already placed there."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from regent._ir.layout import Sharding
from regent._ir.schemas import substitute
from regent._ir.specs import Spec
from regent._parallel.deferred.graph import (
    DeferredCall,
    DeferredOutput,
    Recipe,
    compute,
    compute_here,
    nodes_for,
    undisturbed,
)
from regent._sharding.placements import S
from regent._tensor.activation import Activation
from regent._tensor.sharded.placing import scatter, sharding_for
from regent._tensor.sharded.redistribution import allocate, copy_spec
from regent._tensor.tensor import WrapperTensor, place_of, sharding_of

#: A tensor of at most this many elements is not worth sharding.
_SMALL = 1 << 14


def replay(recipe: Recipe, target: WrapperTensor) -> None:
    nodes = nodes_for([recipe])
    # Tables such as rotary frequencies then have one process's very bits, also on a GPU.
    is_small = all(spec.numel <= _SMALL for node in nodes for spec in node.outputs if spec)
    with undisturbed():
        if is_small and all(node.seed is None for node in nodes):
            value: Any = _sent(target, compute_here([recipe])[0])
        else:
            (value,) = compute([recipe], functools.partial(_run, target))
        target.copy_(value)


def _run(
    target: WrapperTensor, node: DeferredCall, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    place = place_of(target)
    if node.schema.leaves_empty and (like := node.outputs[0]) and like.dense:
        spec = Spec(like.shape, like.strides, like.dtype, target.device)
        return allocate(place, copy_spec(spec, _sharding(target, spec.shape)))
    if node.drew_here:
        drawn = compute_here(
            [Recipe(DeferredOutput(node, at), node) for at in range(len(node.outputs))]
        )
        values = [_sent(target, value) for value in drawn]
        return kwargs.get("out", args[0]).copy_(values[0]) if node.schema.may_write else values
    node.drew_on_a_mesh = node.seed is not None
    args, kwargs = substitute(torch.Tensor, functools.partial(_sent, target), args, kwargs)
    with Activation(place, global_view=True):
        return node.run(args, kwargs, target.device)


def _sent(target: WrapperTensor, tensor: torch.Tensor) -> WrapperTensor:
    if isinstance(tensor, WrapperTensor):
        return tensor
    return scatter(tensor, place_of(target), _sharding(target, tensor.shape))


def _sharding(target: WrapperTensor, shape: Sequence[int]) -> Sharding:
    """For a tensor that `target` is computed from. Any gives the same values."""
    if tuple(shape) == target.shape:
        return sharding_of(target)
    place = place_of(target)
    if not shape or math.prod(shape) <= _SMALL:
        return sharding_for(place, shape, {})
    longest = S(list(shape).index(max(shape)))
    return sharding_for(place, shape, dict.fromkeys(place.grid.names, longest))
