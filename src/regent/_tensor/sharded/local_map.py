"""Make global tensors of per-rank shards, and run per-rank code on global tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from regent._ir.axis_types import EQUAL, AxisTypes, I, P, R, V
from regent._sharding.placements import Placement, Placements, S, show
from regent._spmd import gradient_types, type_errors
from regent._spmd.context import enforcing
from regent._tensor.activation import Activation
from regent._tensor.remote_tensor import RemoteTensor
from regent._tensor.sharded.global_tensors import sharding_for
from regent._tensor.sharded.local_view import FromLocal, to_local
from regent._tensor.spmd_adapter import REMOTE
from regent._tensor.tensor import WrapperTensor, is_global, place_of
from regent._torch import tree_leaves, tree_map_only
from regent._typecheck.conversions import local_type
from regent._typecheck.operands import Operand, Violation

Declared = Placements | Sequence[Placements | None] | None


def from_local(tensor: torch.Tensor, /, **placements: Placement) -> RemoteTensor:
    """A new global tensor of which each rank's `tensor` is a shard.

    Each keyword says how the shards along a mesh axis make the whole: ``S(d)`` concatenates
    them and ``P`` sums them. Along the other axes they must be known to be equal.
    """
    if not isinstance(tensor, WrapperTensor) or is_global(tensor):
        raise TypeError("from_local takes a per-rank tensor. For a plain one, use distribute.")
    place, shape = place_of(tensor), list(tensor.shape)
    grid = place.grid
    sharding_for(place, shape, placements)
    for name, placement in placements.items():
        if isinstance(placement, S):
            shape[placement.dim] *= grid.sizes[name]
    sharding = sharding_for(place, shape, placements)
    if not sharding.is_even:
        shown = show(sharding, grid.names)
        raise ValueError(f"equal shards of shape {list(tensor.shape)} cannot make {shown}")
    operand, setup = REMOTE.operand(tensor, "the tensor"), REMOTE.setup(tensor)

    def check(operands: Sequence[Operand]) -> AxisTypes:
        return _types_as_shards(operands[0], placements, setup.needs_grad(operand))

    try:
        axis_types = check([operand])
    except Violation as violation:
        raise type_errors.error(
            violation, "from_local", [tensor], [operand], check, setup
        ) from None
    if setup.needs_grad(operand) and enforcing():
        REMOTE.use(tensor, axis_types.used())
    stated = {name: local_type(p) for name, p in placements.items() if p is not R and p is not I}
    types = tuple(stated.get(name) or axis_types.by_axis.get(name, R) for name in grid.names)
    result: RemoteTensor = FromLocal.apply(tensor, sharding, types)
    if result.grad_fn is not None:
        gradient_types.gateways.add(result.grad_fn)
    return result


def _types_as_shards(operand: Operand, placements: Placements, needs_grad: bool) -> AxisTypes:
    """The types of a tensor that is to be placed so. What is equal and undeclared is then R."""
    types, shards, ndim = operand.types, operand.typed.shards(), len(operand.spec.shape)
    for axis, kind in types.by_axis.items():
        placement, problem = placements.get(str(axis), R), None
        wanted = local_type(placement)
        if wanted in EQUAL and kind not in EQUAL:
            why = "The shards may differ, so they are not one replicated tensor."
            problem = why + f" Concatenate them with {axis}=S(d), or sum them with {axis}=P."
        elif wanted is V and kind is P:
            problem = f"Terms of a sum would be concatenated. Sum them with {axis}=P."
        elif wanted is P and types.declared(axis) in EQUAL and not types.blank:
            problem = "Every rank holds all of it, so it would be counted once for each rank."
            problem += f" If the copies are the whole, leave {axis}=P out."
        elif wanted is V and kind is I and needs_grad:
            problem = "Each rank's gradient would be a part, and would be taken for the whole."
        elif (
            isinstance(placement, S)
            and shards.get(axis, placement.dim % ndim) != placement.dim % ndim
        ):
            problem = f"It is sharded on dimension {shards[axis]}."
        if problem:
            said = f"{{op}} is told {axis}={placement}, but {{0}} is {kind.value} on axis {{axis}}."
            raise Violation(axis, said, problem)
    equal = [axis for axis in types.loose if local_type(placements.get(str(axis), R)) in EQUAL]
    return types.declare(dict.fromkeys(equal, R))


def _per_leaf(declared: Declared, values: Sequence[object], what: str) -> list[Placements]:
    """One declaration for each of `values`, from one for all or a sequence of them."""
    if declared is None or isinstance(declared, Mapping):
        return [declared or {}] * len(values)
    if len(declared) != len(values):
        raise ValueError(f"{what} has {len(declared)} entries, for {len(values)} values")
    return [entry or {} for entry in declared]


def _to_local(value: object, types: Placements) -> Any:
    return tree_map_only(is_global, functools.partial(to_local, **types), value)


def _from_local(value: object, types: Placements) -> object:
    return tree_map_only(torch.Tensor, functools.partial(from_local, **types), value)


def local_map(
    function: Callable[..., Any] | None = None,
    /,
    *,
    in_types: Declared = None,
    out_types: Declared = None,
) -> Callable[..., Any]:
    """Wrap `function`, written for one rank's shards, to take and return global tensors.

    Also a decorator. `in_types` goes to ``to_local`` and `out_types` to `from_local`: each is one
    ``{axis: type}`` for all, or a sequence with one per positional argument or result.
    """
    if function is None:
        return functools.partial(local_map, in_types=in_types, out_types=out_types)

    @functools.wraps(function)
    def mapped(*args: object, **kwargs: object) -> object:
        places = [place_of(t) for t in tree_leaves((args, kwargs)) if is_global(t)]
        if not places:
            raise TypeError("local_map needs a global tensor among the arguments")
        declared = zip(args, _per_leaf(in_types, args, "in_types"), strict=True)
        local_args = [_to_local(value, types) for value, types in declared]
        named = _to_local(kwargs, in_types if isinstance(in_types, Mapping) else {})
        with Activation(places[0]):
            result = function(*local_args, **named)
        several = isinstance(result, tuple | list) and not isinstance(out_types, Mapping | None)
        results = list(result) if several else [result]
        declared = zip(results, _per_leaf(out_types, results, "out_types"), strict=True)
        outputs = [_from_local(value, types) for value, types in declared]
        return tuple(outputs) if several else outputs[0]

    return mapped
