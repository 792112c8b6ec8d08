"""Cross between the global view and the per-rank one. Each crossing is the other's backward.

Along an axis, data that is split comes out V and its gradient goes back split. Replicated data
comes out R, whose gradients are terms to be summed, or I, whose gradients are equal copies.
Nothing in the data says which, so the script has to.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from regent._common.call_sites import Site, call_site
from regent._common.errors import SpmdTypeError
from regent._common.locking import exclusive
from regent._ir.layout import Sharding
from regent._ir.outputs import fresh
from regent._ir.specs import Spec
from regent._ir.types import EQUAL, AxisType, AxisTypes, I, P, R, V, View
from regent._sharding import placements as placing
from regent._sharding.placements import Placement, Placements, S
from regent._sharding.templates import CrossTemplate, shard_spec
from regent._spmd import gradients, reports
from regent._spmd.ambient import enforcing
from regent._spmd.settings import Trusted
from regent._tensor import streams
from regent._tensor.activation import Activation
from regent._tensor.checks import check_call
from regent._tensor.constants import upload
from regent._tensor.places import Place, State
from regent._tensor.plans import OpPlan, remember
from regent._tensor.sharded import explain
from regent._tensor.sharded.placing import (
    as_global,
    is_global,
    redistributed,
    require_global,
    sharding_for,
)
from regent._tensor.sharded.redistribution import (
    copy_spec,
    moves_between,
    place_of,
    sharding_of,
    traffic_of,
)
from regent._tensor.tensor import RemoteTensor, needs_grad, rebind, settle
from regent._tensor.typed import REMOTE
from regent._tensor.windows import LocalView, ReadOnlyAlias
from regent._torch import tree_flatten, tree_unflatten
from regent._typecheck.conversions import local_type
from regent._typecheck.operands import Operand, Partition, Typed, Violation, partition_of

#: One type for each dimension of the mesh.
Types = tuple[AxisType, ...]


def _per_rank(place: Place, types: Types) -> State:
    by_name = dict(zip(place.grid.names, types, strict=True))
    return place.state(View.PER_RANK, AxisTypes({name: by_name[str(name)] for name in place.axes}))


@exclusive
def _cross(tensor: RemoteTensor, spec: Spec, state: State, shares: bool) -> RemoteTensor:
    settle(tensor)
    place, ref = state.place, tensor._ref
    key = ("cross", ref.spec, ref.storage.state, spec, state, shares, streams.active.get())
    if key not in place.plans:
        name = "from_local" if state.view is View.GLOBAL else "to_local"
        check_call(name, [("tensor", tensor)], place)
        template = CrossTemplate(
            name=name,
            operand_count=1,
            outputs=(fresh(spec, 1),),
            reads=(0,),
            writes=(),
            grid=place.grid,
            shares=shares,
        )
        remember(place, key, OpPlan(template, state))
    return place.plans[key].issue([tensor])[0]  # type: ignore[no-any-return, unused-ignore]


@exclusive
def _pieces(tensor: RemoteTensor, types: Types) -> RemoteTensor:
    place, ref = place_of(tensor), tensor._ref
    spec = shard_spec(copy_spec(ref.spec, sharding_of(tensor)), (0,) * len(types))
    shares = ref.covers_storage and not (ref.spec.conj or ref.spec.neg)
    result = _cross(tensor, spec, _per_rank(place, types), shares)
    kind = ReadOnlyAlias if shares else LocalView
    kind(result._ref.storage, tensor, "came from to_local(), and belongs to a global tensor")
    if tensor.is_inference() or result.is_inference():
        return result
    # One version counter, so that autograd notices a write to what it has saved.
    return rebind(tensor.detach(), result, is_temporary=True)  # type: ignore[arg-type]


def _gradient_sharding(sharding: Sharding, types: Types) -> Sharding:
    """How the per-rank gradients of pieces of these types make up the whole gradient."""
    terms = [axis for axis, kind in enumerate(types) if kind is R and sharding.mesh[axis] > 1]
    return sharding._replace(partial=tuple((axis, "sum") for axis in terms))


def _dual(types: Types) -> Types:
    return tuple(kind.backward_type() for kind in types)


def _partition(sharding: Sharding, names: Sequence[str]) -> Partition:
    """A dimension that is split in groups has no such description, and stays plain V."""
    return partition_of(
        [tuple(names[a] for a in cut[0].axes) * (len(cut) == 1) for cut in sharding.cuts]
    )


class _ToLocal(Trusted):
    @staticmethod
    def forward(ctx: Any, tensor: RemoteTensor, types: Types, in_backward: bool) -> Any:
        ctx.sharding, ctx.types, ctx.place = sharding_of(tensor), types, place_of(tensor)
        ctx.set_materialize_grads(False)
        if in_backward:  # Autograd accumulates into gradients, so this one must be writable.
            spec = shard_spec(copy_spec(tensor._ref.spec, ctx.sharding), (0,) * len(types))
            return _cross(tensor, spec, _per_rank(ctx.place, types), shares=False)
        ctx.site = call_site()
        return _pieces(tensor, types)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        if grad is not None:
            check_call("backward of to_local", [("gradient", grad)], ctx.place, per_rank=True)
            grad = grad if isinstance(grad, RemoteTensor) else upload(grad, ctx.place)
            _check_gradient(
                _per_rank(ctx.place, _dual(ctx.types)).types, grad, getattr(ctx, "site", None)
            )
            whole = _gradient_sharding(ctx.sharding, ctx.types)
            grad = _FromLocal.apply(grad, whole, _dual(ctx.types))
        return grad, None, None


def _check_gradient(wanted: AxisTypes, grad: RemoteTensor, site: Site) -> None:
    """Where the whole gradient is read from any one rank, the ranks have to agree."""
    for axis in wanted.axes(*EQUAL):
        if grad._ref.storage.types.declared(axis) in (V, P):
            raise SpmdTypeError(
                f'the gradient of these pieces has to be equal on axis "{axis}", but it may differ.'
                f"\n  {reports.line(site)}\nUnchecked code, such as a hook, used them differently "
                f"on each rank. To have the ranks' gradients summed, use to_local({axis}=R)."
            )


class _FromLocal(Trusted):
    @staticmethod
    def forward(ctx: Any, tensor: RemoteTensor, sharding: Sharding, types: Types) -> Any:
        ctx.sharding, ctx.types, ctx.place = sharding, types, place_of(tensor)
        ctx.set_materialize_grads(False)
        spec = Spec(sharding.shape, None, tensor.dtype, tensor.device).with_sharding(sharding)
        return _cross(tensor, spec, place_of(tensor).global_state, shares=False)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        if grad is not None:
            grad = as_global(grad, ctx.place, "backward of from_local")
            grad = redistributed(
                grad, _gradient_sharding(ctx.sharding, ctx.types), "backward of from_local"
            )
            grad = _ToLocal.apply(grad, _dual(ctx.types), True)
        return grad, None, None


def to_local(self: RemoteTensor, /, **types: Placement) -> torch.Tensor:
    """Each rank's piece, as a read-only per-rank tensor.

    Args:
        **types: For a mesh axis: ``S(d)`` to split so first; ``P`` for terms of a sum; ``R`` for
            a replicated value that the ranks use differently, so that its gradients are summed;
            ``I`` for one that they all use alike. Axes left out stay as they are, except that
            a pending sum is taken. A replicated tensor that needs a gradient must be told which
            of R and I it is.
    """
    require_global(self, "to_local")
    grid, now = place_of(self).grid, sharding_of(self)
    given = {placing.axis_of(name, grid.names): kind for name, kind in types.items()}
    for axis in (axis for axis, kind in given.items() if kind is V):
        if axis not in now.split_axes and grid.shape[axis] > 1:
            raise TypeError(
                f"the tensor is not split over {grid.names[axis]!r}. Say how, with S(d)."
            )
    changes = {name: kind for name, kind in types.items() if kind is not V}
    sharding = placing.place(now.finished(), grid.names, changes)
    if not sharding.is_even:
        raise ValueError(
            f"a per-rank tensor has one shape on all ranks, and this one is split unevenly: "
            f"{placing.show(sharding, grid.names)}. Pad it, or redistribute it first."
        )
    spread, axis_types = {*sharding.split_axes, *sharding.partial_axes}, []
    for axis, name in enumerate(grid.names):
        if axis not in spread and axis not in given and grid.shape[axis] > 1 and needs_grad(self):
            raise SpmdTypeError(
                f'this tensor is replicated over "{name}" and needs a gradient, so say how:\n'
                f"  to_local({name}=R)  ranks use it differently, and their gradients are summed\n"
                f"  to_local({name}=I)  ranks use it alike, and each has the whole gradient"
            )
        axis_types.append(
            P
            if axis in sharding.partial_axes
            else V
            if axis in spread
            else I
            if given.get(axis) is I
            else R
        )
    unasked = [grid.names[axis] for axis in now.partial_axes if axis not in given]
    if unasked:
        remedies = [f"write to_local({name}=R) for the sum, or {name}=P" for name in unasked]
        explain.permit("communication here: to_local takes a pending sum", remedies)
        spec = self._ref.spec
        traffic = traffic_of(
            moves_between(place_of(self), spec, now, sharding), spec, place_of(self)
        )
        explain.record([t for t in traffic if set(t.axes) & set(unasked)], "to_local")
    result: RemoteTensor = _ToLocal.apply(redistributed(self, sharding), tuple(axis_types), False)
    untold = [n for a, n in enumerate(grid.names) if a not in spread and a not in given]
    told = result._ref.storage.types
    told = told.but(loose=told.by_axis.keys() & untold, pinned=result.requires_grad)
    REMOTE.store(result, place_of(self).varying.types)  # So that this line counts as the origin.
    REMOTE.assign(result, Typed(told, _partition(sharding, grid.names)), "takes its pieces")
    return result


def from_local(tensor: torch.Tensor, /, **placements: Placement) -> torch.Tensor:
    """A new global tensor of which each rank's `tensor` is a piece.

    Each keyword says how the pieces along a mesh axis make the whole: ``S(d)`` concatenates
    them and ``P`` sums them. Along the other axes they must be known to be equal.
    """
    if not isinstance(tensor, RemoteTensor) or is_global(tensor):
        raise TypeError("from_local takes a per-rank tensor. For a plain one, use distribute.")
    place, shape = place_of(tensor), list(tensor.shape)
    grid = place.grid
    sharding_for(place, shape, placements)
    for name, placement in placements.items():
        if isinstance(placement, S):
            shape[placement.dim] *= grid.sizes[name]
    sharding = sharding_for(place, shape, placements)
    if not sharding.is_even:
        shown = placing.show(sharding, grid.names)
        raise ValueError(f"equal pieces of shape {list(tensor.shape)} cannot make {shown}")
    operand, setup = REMOTE.operand(tensor, "the tensor"), REMOTE.setup(tensor)

    def judge(operands: Sequence[Operand]) -> AxisTypes:
        return _as_pieces(operands[0], placements, setup.needs_grad(operand))

    try:
        axis_types = judge([operand])
    except Violation as violation:
        raise reports.error(violation, "from_local", [tensor], [operand], judge, setup) from None
    if setup.needs_grad(operand) and enforcing():
        REMOTE.use(tensor, axis_types.used())
    stated = {name: local_type(p) for name, p in placements.items() if p is not R and p is not I}
    types = tuple(stated.get(name) or axis_types.by_axis.get(name, R) for name in grid.names)
    result: torch.Tensor = _FromLocal.apply(tensor, sharding, types)
    if result.grad_fn is not None:
        gradients.gateways.add(result.grad_fn)
    return result


def _as_pieces(operand: Operand, placements: Placements, needs_grad: bool) -> AxisTypes:
    """The types of a tensor that is to be placed so. What is equal and undeclared is then R."""
    types, shards, ndim = operand.types, operand.typed.shards(), len(operand.spec.shape)
    for axis, kind in types.by_axis.items():
        placement, problem = placements.get(str(axis), R), None
        wanted = local_type(placement)
        if wanted in EQUAL and kind not in EQUAL:
            why = "The pieces may differ, so they are not one replicated tensor."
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
            raise Violation(axis, [0], said, problem)
    equal = [axis for axis in types.loose if local_type(placements.get(str(axis), R)) in EQUAL]
    return types.declare(dict.fromkeys(equal, R))


Declared = Placements | Sequence[Any] | None


def _per_leaf(declared: Declared, values: Sequence[Any], what: str) -> list[Placements]:
    """One declaration for each of `values`, from one for all or a sequence of them."""
    if declared is None or isinstance(declared, Mapping):
        return [declared or {}] * len(values)
    if len(declared) != len(values):
        raise ValueError(f"{what} has {len(declared)} entries, for {len(values)} values")
    return [entry or {} for entry in declared]


def _map(function: Callable[..., Any], value: Any, placements: Placements, wanted: Any) -> Any:
    leaves, structure = tree_flatten(value)
    return tree_unflatten(
        [function(x, **placements) if wanted(x) else x for x in leaves], structure
    )


def local_map(
    function: Callable[..., Any] | None = None,
    /,
    *,
    in_types: Declared = None,
    out_types: Declared = None,
) -> Any:
    """Wrap `function`, written for one rank's pieces, to take and return global tensors.

    Also a decorator. `in_types` goes to ``to_local`` and `out_types` to `from_local`: each is one
    ``{axis: type}`` for all, or a sequence with one per positional argument or result.
    """
    if function is None:
        return functools.partial(local_map, in_types=in_types, out_types=out_types)

    @functools.wraps(function)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        places = [place_of(t) for t in tree_flatten((args, kwargs))[0] if is_global(t)]
        if not places:
            raise TypeError("local_map needs a global tensor among the arguments")
        declared = zip(args, _per_leaf(in_types, args, "in_types"), strict=True)
        pieces = [_map(to_local, value, types, is_global) for value, types in declared]
        named = _map(to_local, kwargs, in_types if isinstance(in_types, Mapping) else {}, is_global)
        with Activation(places[0]):
            result = function(*pieces, **named)
        several = isinstance(result, tuple | list) and not isinstance(out_types, Mapping | None)
        results = list(result) if several else [result]
        declared = zip(results, _per_leaf(out_types, results, "out_types"), strict=True)
        wholes = [_map(from_local, value, types, torch.is_tensor) for value, types in declared]
        return tuple(wholes) if several else wholes[0]

    return mapped
