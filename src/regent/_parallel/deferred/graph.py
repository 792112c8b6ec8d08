"""The operators that a constructor ran, and how to run those that one tensor depends on.

Every random operator has a seed of its own. So each tensor can be computed apart from the others
and on any mesh, and copies of a layer still come out equal.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from regent import _torch
from regent._common.boxes import whole_box
from regent._common.errors import RegentError
from regent._common.gpus import ACCELERATOR
from regent._ir.layout import Sharding
from regent._ir.schemas import Args, Kwargs, Schema, substitute
from regent._ir.specs import CPU, Spec
from regent._parallel.shard_loading import TensorLoad, load_shards
from regent._parallel.sources import TensorSource, read_box
from regent._sharding.placements import S
from regent._tensor.activation import Activation
from regent._tensor.sharded.global_tensors import scatter, sharding_for
from regent._tensor.sharded.redistribution import allocate, copy_spec
from regent._tensor.tensor import WrapperTensor, place_of, sharding_of

#: A tensor of at most this many elements is not worth sharding.
_SMALL = 1 << 14


class DeferredOutput(NamedTuple):
    """One of a node's outputs."""

    node: DeferredCall
    position: int


@dataclass(eq=False)
class DeferredCall:
    """One call. Its arguments hold a `DeferredOutput` for each deferred tensor."""

    schema: Schema
    args: Args
    kwargs: Kwargs
    #: The calls that made its operands, and the last writes to the storages that it reads.
    needs: list[DeferredCall]
    outputs: list[Spec | None]
    seed: int | None
    #: What fills its result, if it is a call of ``empty`` that stands for stored values.
    source: TensorSource | None = None
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    order: int = field(default_factory=itertools.count().__next__)
    #: Where it has drawn. The controller and a mesh get different values from one seed.
    drew_on_controller: bool = False
    drew_on_mesh: bool = False

    def run(self, args: Args, kwargs: Kwargs, device: torch.device) -> object:
        if kwargs.get("device") is not None:
            kwargs = {**kwargs, "device": device}
        with default_dtype(self.default_dtype), contextlib.ExitStack() as stack:
            if self.seed is not None:
                stack.callback(torch.set_rng_state, torch.get_rng_state())
                torch.default_generator.manual_seed(self.seed)
            return self.schema.op(*args, **kwargs)


class Recipe(NamedTuple):
    """A tensor as it was at one moment."""

    value: DeferredOutput
    last_write: DeferredCall | None


#: ``run(node, args, kwargs)``, with real tensors among the arguments.
_RunCall = Callable[[DeferredCall, Args, Kwargs], object]


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    if dtype != (outer := torch.get_default_dtype()):
        torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        if torch.get_default_dtype() != outer:
            torch.set_default_dtype(outer)


@contextlib.contextmanager
def replay_context() -> Iterator[None]:
    """Run operators just as they were recorded, whatever block the script is in."""
    with (
        Activation(None),
        _torch.suspend_modes(),
        _torch.no_overrides(),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast(ACCELERATOR.type, enabled=False),
    ):
        yield


def nodes_for(recipes: Iterable[Recipe]) -> list[DeferredCall]:
    """All that `recipes` depend on, in the order in which it ran."""
    found: set[DeferredCall] = set()
    waiting = [node for value, write in recipes for node in (value.node, write) if node]
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.needs
    return sorted(found, key=lambda node: node.order)


def _compute(recipes: Sequence[Recipe], run: _RunCall) -> list[torch.Tensor]:
    """Each intermediate tensor is let go after its last use."""
    nodes, kept = nodes_for(recipes), {recipe.value.node for recipe in recipes}
    last_user = {need: node for node in nodes for need in (node, *node.needs)}
    outputs: dict[DeferredCall, list[torch.Tensor]] = {}

    def look_up(value: DeferredOutput) -> torch.Tensor:
        tensor = outputs[value.node][value.position]
        return tensor.detach()  # Or an operator such as ``t_()`` would change it for later users.

    for node in nodes:
        args, kwargs = substitute(DeferredOutput, look_up, node.args, node.kwargs)
        outputs[node] = _torch.tree_leaves(run(node, args, kwargs))
        for done in {node, *node.needs} - kept:
            if last_user[done] is node:
                del outputs[done]
    return [look_up(recipe.value) for recipe in recipes]


def compute_on_cpu(recipes: Sequence[Recipe]) -> list[torch.Tensor]:
    def run(node: DeferredCall, args: Args, kwargs: Kwargs) -> object:
        if node.drew_on_mesh:
            raise RegentError(
                "this deferred tensor shares random values with a model that has been placed, so "
                "only a mesh can compute it. Call parallelize on its module too."
            )
        if node.source and (spec := node.outputs[0]):
            return read_box(node.source, whole_box(spec.shape), spec.dtype)
        node.drew_on_controller = node.seed is not None
        return node.run(args, kwargs, CPU)

    with replay_context():
        return _compute(recipes, run)


def compute_on_mesh(recipe: Recipe, target: WrapperTensor) -> None:
    """Into `target`, which is already placed there."""
    nodes = nodes_for([recipe])
    # Tables such as rotary frequencies then have one process's very bits, also on a GPU.
    is_small = all(spec.numel <= _SMALL for node in nodes for spec in node.outputs if spec)
    with replay_context():
        if is_small and all(node.seed is None for node in nodes):
            value: torch.Tensor = _scattered(target, compute_on_cpu([recipe])[0])
        else:
            (value,) = _compute([recipe], functools.partial(_run_on_mesh, target))
        target.copy_(value)


def _run_on_mesh(
    target: WrapperTensor, node: DeferredCall, args: Sequence[Any], kwargs: dict[str, Any]
) -> object:
    place = place_of(target)
    if node.schema.leaves_empty and (like := node.outputs[0]) and like.dense:
        spec = Spec(like.shape, like.strides, like.dtype, target.device)
        result = allocate(place, copy_spec(spec, _sharding(target, spec.shape)))
        if node.source:
            load_shards("loading", [TensorLoad(result, node.source)])
        return result
    if node.drew_on_controller:
        drawn = [Recipe(DeferredOutput(node, at), node) for at in range(len(node.outputs))]
        values = [_scattered(target, value) for value in compute_on_cpu(drawn)]
        return kwargs.get("out", args[0]).copy_(values[0]) if node.schema.may_write else values
    node.drew_on_mesh = node.seed is not None
    args, kwargs = substitute(torch.Tensor, functools.partial(_scattered, target), args, kwargs)
    with Activation(place, global_view=True):
        return node.run(args, kwargs, target.device)


def _scattered(target: WrapperTensor, tensor: torch.Tensor) -> WrapperTensor:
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
