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

from regent._base.source import call_site, full_site
from regent._base.torch_private import tree_flatten, tree_unflatten
from regent._protocol.ledger import Effects
from regent._rules.outputs import fresh
from regent._rules.sharding import placements as placing
from regent._rules.sharding.layout import Sharding
from regent._rules.sharding.placements import Placement, Placements, S
from regent._rules.sharding.templates import CrossTemplate, piece_of
from regent._rules.specs import Spec
from regent._rules.types import AxisType, I, P, R, Types, V, View
from regent._tensor.activation import Activation
from regent._tensor.checks import check_call
from regent._tensor.constants import upload
from regent._tensor.places import State
from regent._tensor.plans import Plan, remember
from regent._tensor.sharded import explain, origins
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
from regent._tensor.tensor import Link, RemoteTensor, needs_grad, rebind, settle


class Pieces(Link):
    """What ``to_local`` made. Here a copy of a view's pieces, which cannot follow the view."""

    def refresh(self, view: RemoteTensor) -> None:
        check_call("to_local", [("tensor", self.base)], place_of(view))
        raise RuntimeError(
            "this came from to_local() of a view that has since been written. Call it again."
        )


class _Window(Pieces):
    """A per-rank tensor over a global one's own memory. It shows that tensor's writes."""

    def refresh(self, view: RemoteTensor) -> None:
        """The data is shared already. The ledger has to learn that a failure would be too."""
        place = place_of(view)
        check_call("to_local", [("tensor", self.base)], place)
        effects = Effects("to_local", reads=(0, 1), writes=(1,))
        place.route.send([], effects, (self.base._handle.cell, view._handle.cell), call_site())


def _cross(tensor: RemoteTensor, spec: Spec, state: State, shares: bool) -> RemoteTensor:
    settle(tensor)
    place, handle = state.place, tensor._handle
    key = ("cross", handle.spec, handle.cell.state, spec, state, shares)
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
        remember(place, key, Plan(template, state))
    return place.plans[key].issue([tensor])[0]  # type: ignore[no-any-return, unused-ignore]


def _pieces(tensor: RemoteTensor, types: Types) -> RemoteTensor:
    place, handle = place_of(tensor), tensor._handle
    spec = piece_of(copy_spec(handle.spec, sharding_of(tensor)), (0,) * len(types))
    shares = handle.covers_storage and not (handle.spec.conj or handle.spec.neg)
    result = _cross(tensor, spec, place.state(View.PER_RANK, types), shares)
    kind = _Window if shares else Pieces
    kind(result._handle.cell, tensor, "came from to_local(), and belongs to a global tensor")
    if tensor.is_inference() or result.is_inference():
        return result
    # One version counter, so that autograd notices a write to what it has saved.
    return rebind(tensor.detach(), result)  # type: ignore[arg-type]


def _gradient_sharding(sharding: Sharding, types: Types) -> Sharding:
    """How the per-rank gradients of pieces of these types make up the whole gradient."""
    terms = [axis for axis, kind in enumerate(types) if kind is R and sharding.mesh[axis] > 1]
    return sharding._replace(partial=tuple((axis, "sum") for axis in terms))


def _dual(sharding: Sharding, types: Types) -> Types:
    pending = sharding.partial_axes
    return tuple(R if a in pending else V if t is R and n > 1 else t
                 for a, (t, n) in enumerate(zip(types, sharding.mesh, strict=True)))  # fmt: skip


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: RemoteTensor, types: Types, in_backward: bool) -> Any:
        ctx.sharding, ctx.types, ctx.place = sharding_of(tensor), types, place_of(tensor)
        ctx.set_materialize_grads(False)
        if in_backward:  # Autograd accumulates into gradients, so this one must be writable.
            spec = piece_of(copy_spec(tensor._handle.spec, ctx.sharding), (0,) * len(types))
            return _cross(tensor, spec, place_of(tensor).state(View.PER_RANK, types), shares=False)
        if ctx.needs_input_grad[0]:
            terms = ctx.sharding.partial_axes
            origins.by_node[ctx] = origins.Origin(ctx.place, types, terms, full_site())
        return _pieces(tensor, types)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        if grad is not None:
            check_call("backward of to_local", [("gradient", grad)], ctx.place, per_rank=True)
            grad = grad if isinstance(grad, RemoteTensor) else upload(grad, ctx.place)
            if origin := origins.by_node.get(ctx):
                origin.check_gradient(grad._handle.cell.state.types)
            whole = _gradient_sharding(ctx.sharding, ctx.types)
            grad = _FromLocal.apply(grad, whole, _dual(ctx.sharding, ctx.types))
        return grad, None, None


class _FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: RemoteTensor, sharding: Sharding, types: Types) -> Any:
        ctx.sharding, ctx.types, ctx.place = sharding, types, place_of(tensor)
        ctx.set_materialize_grads(False)
        spec = Spec(sharding.shape, None, tensor.dtype, tensor.device).spread(sharding)
        return _cross(tensor, spec, place_of(tensor).spread, shares=False)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        if grad is not None:
            grad = as_global(grad, ctx.place, "backward of from_local")
            grad = redistributed(
                grad, _gradient_sharding(ctx.sharding, ctx.types), "backward of from_local"
            )
            grad = _ToLocal.apply(grad, _dual(ctx.sharding, ctx.types), True)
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
    spread, kinds = {*sharding.split_axes, *sharding.partial_axes}, []
    for axis, name in enumerate(grid.names):
        if axis not in spread and axis not in given and grid.shape[axis] > 1 and needs_grad(self):
            raise TypeError(
                f"this tensor is replicated over {name!r} and needs a gradient, so say how:\n"
                f"  to_local({name}=R)  ranks use it differently, and their gradients are summed\n"
                f"  to_local({name}=I)  ranks use it alike, and each has the whole gradient"
            )
        kinds.append(
            V if axis in spread else I if given.get(axis) is I and grid.shape[axis] > 1 else R
        )
    unasked = [grid.names[axis] for axis in now.partial_axes if axis not in given]
    if unasked:
        remedies = [f"write to_local({name}=R) for the sum, or {name}=P" for name in unasked]
        explain.permit("communication here: to_local takes a pending sum", remedies)
        spec = self._handle.spec
        traffic = traffic_of(moves_between(spec, now, sharding), spec, place_of(self))
        explain.record([t for t in traffic if set(t.axes) & set(unasked)], "to_local")
    return _ToLocal.apply(redistributed(self, sharding), tuple(kinds), False)  # type: ignore[no-any-return, unused-ignore]


def from_local(tensor: torch.Tensor, /, **placements: Placement) -> torch.Tensor:
    """A new global tensor of which each rank's `tensor` is a piece.

    Each keyword says how the pieces along a mesh axis make the whole: ``S(d)`` concatenates
    them and ``P`` sums them. Along the other axes they must be known to be equal.
    """
    if not isinstance(tensor, RemoteTensor) or is_global(tensor):
        raise TypeError("from_local takes a per-rank tensor. For a plain one, use distribute.")
    state = tensor._handle.cell.state
    grid, shape = state.place.grid, list(tensor.shape)
    sharding_for(state.place, shape, placements)
    types: list[AxisType] = []
    for name, size, kind in zip(grid.names, grid.shape, state.types, strict=True):
        placement = placements.get(name, R)
        is_spread = isinstance(placement, S) or placement is P
        if isinstance(placement, S):
            shape[placement.dim] *= size
        if not is_spread and kind is V:
            raise TypeError(
                f"the pieces may differ along {name!r}, so they are not one replicated tensor. "
                f"Concatenate them with {name}=S(d), sum them with {name}=P, or reduce them first."
            )
        if is_spread and kind is I and needs_grad(tensor):
            raise TypeError(
                f"the tensor is I along {name!r}, so each rank's gradient would be taken for the "
                f"whole, and {name}={placement} gives each a part. Use to_local({name}=R)."
            )
        types.append(V if is_spread and size > 1 else kind)
    sharding = sharding_for(state.place, shape, placements)
    if not sharding.is_even:
        shown = placing.show(sharding, grid.names)
        raise ValueError(f"equal pieces of shape {list(tensor.shape)} cannot make {shown}")
    origins.check_result(tensor)
    return _FromLocal.apply(tensor, sharding, tuple(types))  # type: ignore[no-any-return, unused-ignore]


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
