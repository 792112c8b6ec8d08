"""Collectives and transfers, each beside its backward."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from regent._base.grid import Dims, Grid
from regent._base.torch_private import tree_leaves, tree_map_only
from regent._rules import reductions
from regent._rules.outputs import fresh
from regent._rules.templates import ReduceTemplate, TransferTemplate
from regent._rules.types import I, View, varying_axes, varying_on
from regent._tensor.checks import check_call, refuse_invariant, require_gpus
from regent._tensor.mesh import Mesh
from regent._tensor.places import Place, State
from regent._tensor.plans import Plan, remember
from regent._tensor.sharded.redistribution import place_of
from regent._tensor.tensor import RemoteTensor, needs_grad, settle


def _check_not_invariant(name: str, tensor: RemoteTensor, axes: Iterable[int]) -> None:
    state = tensor._handle.cell.state
    for axis in axes:
        if state.types[axis] is I:
            refuse_invariant(name, state.place.grid.names[axis])


# Collectives


def _collective(
    tensor: RemoteTensor,
    axes: tuple[int, ...],
    reduction: str,
    scatter: bool,
    in_place: bool = False,
) -> RemoteTensor:
    settle(tensor)
    handle = tensor._handle
    state, whole = handle.cell.state, in_place and handle.covers_storage
    place, key = (
        state.place,
        ("reduce", handle.spec, state, axes, reduction, scatter, in_place, whole),
    )
    plan = place.plans.get(key)
    if plan is None:
        grid, name = place.grid, reductions.collective_kind(reduction, scatter)
        check_call(name, [("tensor", tensor)], place, [0] * in_place, per_rank=True)
        shape = reductions.reduced_shape(handle.spec, grid.size(axes), reduction, scatter)
        after = place.state(
            View.PER_RANK, reductions.reduced_types(state.types, grid, axes, scatter)
        )
        template = ReduceTemplate(
            name=name,
            operand_count=1,
            outputs=() if in_place else (fresh(handle.spec.with_shape(shape), 1),),
            reads=(0,),
            writes=(0,) if in_place else (),
            grid=grid,
            axes=axes,
            reduction=reduction,
            scatter=scatter,
        )
        retypes = {0: after if whole else place.joined([state, after])} if in_place else {}
        plan = Plan(template, after, None, retypes=retypes, collectives=(name,))
        remember(place, key, plan)
    outputs = plan.issue([tensor])
    return tensor if in_place else outputs[0]


class _Linear(torch.autograd.Function):
    """Sums and stacks. All-reduce and all-to-all are their own adjoints, and all-gather and
    reduce-scatter are each other's.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Any, axes: tuple[int, ...], reduction: str, scatter: bool) -> Any:
        ctx.call = (axes, reduction, scatter)
        ctx.set_materialize_grads(False)
        return _collective(tensor, axes, reduction, scatter)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        axes, reduction, scatter = ctx.call
        if grad is None:
            pass
        elif (reduction == "stack") == scatter:
            grad = _Linear.apply(grad, axes, reduction, scatter)
        elif reduction == "stack":
            grad = _Linear.apply(grad, axes, "sum", True)
        else:
            grad = _Linear.apply(grad, axes, "stack", False)
            grad = grad / len(grad) if reduction == "avg" else grad
        return grad, None, None, None


def _reduced(tensor: RemoteTensor, axes: tuple[int, ...], reduction: str, scatter: bool) -> Any:
    if not needs_grad(tensor):
        return _collective(tensor, axes, reduction, scatter)
    _check_not_invariant("reduce", tensor, axes)
    if reduction in ("sum", "avg", "stack"):
        return _Linear.apply(tensor, axes, reduction, scatter)
    reductions.reduced_shape(
        tensor._handle.spec, place_of(tensor).grid.size(axes), reduction, scatter
    )
    local = {"product": torch.prod, "min": torch.amin, "max": torch.amax}[reduction]
    return local(_Linear.apply(tensor, axes, "stack", scatter), 0)  # type: ignore[operator]


def reduce_tensor(
    self: RemoteTensor,
    dims: Dims,
    reduction: str = "sum",
    scatter: bool = False,
    out: torch.Tensor | None = None,
    *,
    mesh: Mesh | None = None,
) -> torch.Tensor:
    """Combine the ranks' values along mesh dimensions `dims`; ``()`` means all of them.

    For a group of N ranks::

        arithmetic                 s -> s            all-reduce
        arithmetic, scatter=True   [N, *s] -> s      reduce-scatter
        "stack"                    s -> [N, *s]      all-gather
        "stack", scatter=True      [N, *s] -> same   all-to-all

    Args:
        reduction: ``sum``, ``avg``, ``product``, ``min``, ``max``, ``band``, ``bor``, ``bxor``
            or ``stack``.
        out: Receives the result, and is returned.
        mesh: Deliver the result to this mesh, which may lack the reduced dimensions.
    """
    place, scatter = place_of(self), bool(scatter)
    grid, axes = place.grid, place.grid.axes(dims)
    wiring, home = None, place
    if mesh is not None:
        home = _destination(mesh)
        spare = [grid.names[a] for a in axes if not scatter and grid.names[a] not in mesh.names]
        wiring = _wiring(place, grid.slice(dict.fromkeys(spare, 0)), home)
    if out is not None:
        if not isinstance(out, torch.Tensor):
            raise TypeError(f"out must be a remote tensor, got {type(out).__name__}")
        shape = reductions.reduced_shape(self._handle.spec, grid.size(axes), reduction, scatter)
        if (out.shape, out.dtype) != (shape, self.dtype):
            raise ValueError(
                f"out must be {self.dtype} of shape {list(shape)}, "
                f"and is {out.dtype} of shape {list(out.shape)}"
            )
        check_call("reduce", [("out", out)], home, written=(0,))
    result = _reduced(self, axes, reduction, scatter)
    if wiring is not None:
        result = _moved(result, wiring)
    return result if out is None else out.copy_(result)


def _check_in_place(tensor: RemoteTensor, reduction: str, scatter: bool) -> None:
    if reduction in reductions.REDUCTIONS and (reduction == "stack") != scatter:
        raise ValueError("this reduction changes the shape, so it cannot be in place. Use reduce.")
    if needs_grad(tensor) and tensor.is_leaf:
        raise RuntimeError(
            "a leaf that requires grad cannot be reduced in place. Use torch.no_grad()."
        )
    spec = tensor._handle.spec
    if not spec.dense and any(
        n > 1 and not s for n, s in zip(spec.shape, spec.strides, strict=True)
    ):
        raise RuntimeError(
            "several elements of this tensor are a single memory location, so it cannot be "
            "reduced in place. Clone it first."
        )


def reduce_tensor_(
    self: RemoteTensor, dims: Dims, reduction: str = "sum", scatter: bool = False, out: None = None
) -> torch.Tensor:
    """`reduce` in place, for the forms that keep the shape: all-reduce and all-to-all."""
    axes, scatter = place_of(self).grid.axes(dims), bool(scatter)
    if out is not None:
        raise ValueError("reduce_ writes to the tensor itself. Use reduce(..., out=...).")
    _check_in_place(self, reduction, scatter)
    if needs_grad(self):
        return self.copy_(_reduced(self, axes, reduction, scatter))
    _collective(self, axes, reduction, scatter, in_place=True)
    torch.autograd.graph.increment_version(self)
    return self


# Transfers


@dataclass(frozen=True, eq=False)
class _Wiring:
    """A linear map between meshes. Its adjoint is the same edges, reversed."""

    source: Place
    destination: Place
    edges: tuple[tuple[int, int], ...]
    #: The dimensions whose types carry over, or None if the result may vary on every axis.
    kept: tuple[str, ...] | None

    def result_state(self, state: State) -> State:
        place = self.destination
        if self.kept is None:
            return place.varying
        varying = {self.source.grid.names[axis] for axis in varying_axes(state.types)}
        axes = [place.grid.axis(name) for name in varying.intersection(self.kept)]
        return place.state(View.PER_RANK, varying_on(place.grid.shape, axes))


def _destination(mesh: object) -> Place:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"the destination must be a Mesh, got {type(mesh).__name__}")
    return mesh._place


def _wiring(source: Place, senders: Grid, destination: Place) -> _Wiring:
    key = ("wiring", senders, destination)
    if (wiring := source.plans.get(key)) is not None:
        return wiring
    if source.session is not destination.session:
        source.route.check()
        destination.route.check()
        raise ValueError("tensors cannot move between a local mesh and a process mesh")
    grid = destination.grid
    for name, size in senders.sizes.items():
        if grid.sizes.get(name, 1) != size:
            raise ValueError(
                f"the source has {name}={size}, and the destination is {destination}. Rename "
                f"dimensions to match, or choose the sender with slice_mesh({name}=...)."
            )
    kept = tuple(name for name in senders.names if name in grid.names)
    axes = [grid.axis(name) for name in kept]
    edges = tuple((senders.workers[grid.index(worker, axes)], worker) for worker in grid.workers)
    remember(source, key, wiring := _Wiring(source, destination, edges, kept))
    return wiring


def _reversed(wiring: _Wiring) -> _Wiring:
    key = ("adjoint", wiring)
    if key not in wiring.destination.plans:
        edges = tuple((receiver, sender) for sender, receiver in wiring.edges)
        remember(wiring.destination, key, _Wiring(wiring.destination, wiring.source, edges, None))
    return wiring.destination.plans[key]


def _transfer(tensor: RemoteTensor, wiring: _Wiring) -> RemoteTensor:
    settle(tensor)
    handle, source, destination = tensor._handle, wiring.source, wiring.destination
    key = ("transfer", handle.spec, handle.cell.state, wiring)
    plan = source.plans.get(key)
    if plan is None:
        check_call("to_mesh", [("tensor", tensor)], source, per_rank=True)
        if tensor.is_cuda:
            require_gpus(destination)
        senders = {sender for sender, _ in wiring.edges}
        receivers = {receiver for _, receiver in wiring.edges}
        kind = "send"
        if len(senders) != len(receivers):
            kind = "broadcast" if len(senders) < len(receivers) else "reduce"
        template = TransferTemplate(
            name="to_mesh",
            operand_count=1,
            outputs=(fresh(handle.spec.with_shape(handle.spec.shape), 1),),
            reads=(0,),
            writes=(),
            edges=wiring.edges,
            receivers=frozenset(destination.grid.workers),
        )
        route = source.session.route(sum(1 << s for s in senders) | destination.route.mask)
        plan = Plan(
            template, wiring.result_state(handle.cell.state), route=route, collectives=[kind]
        )
        remember(source, key, plan)
    return plan.issue([tensor])[0]


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Any, wiring: _Wiring) -> Any:
        ctx.wiring = wiring
        ctx.set_materialize_grads(False)
        return _transfer(tensor, wiring)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return None if grad is None else _Transfer.apply(grad, _reversed(ctx.wiring)), None


def _moved(tensor: RemoteTensor, wiring: _Wiring) -> Any:
    if not needs_grad(tensor):
        return _transfer(tensor, wiring)
    _check_not_invariant("to_mesh", tensor, range(len(wiring.source.grid.shape)))
    return _Transfer.apply(tensor, wiring)


class MeshSlice:
    """A tensor with some of its ranks chosen as senders. All it can do is `to_mesh`."""

    def __init__(self, tensor: RemoteTensor, senders: Grid) -> None:
        self._tensor = tensor
        self._senders = senders

    def __reduce__(self) -> NoReturn:
        raise TypeError("slice_mesh only chooses senders, so follow it with to_mesh")

    def slice_mesh(self, **coords: Any) -> MeshSlice:
        return MeshSlice(self._tensor, self._senders.slice(coords))

    def to_mesh(self, dest: Mesh) -> torch.Tensor:
        """Copy to the ranks of `dest` that have the same coordinates, matched by name.

        Dimensions that only `dest` has broadcast. The result never aliases the source.
        """
        wiring = _wiring(place_of(self._tensor), self._senders, _destination(dest))
        return _moved(self._tensor, wiring)


def all_ranks(tensor: RemoteTensor) -> MeshSlice:
    return MeshSlice(tensor, place_of(tensor).grid)


# The same, over containers.


def _refuse_plain(tree: Any, method: str) -> None:
    def refuse_plain(leaf: Any) -> None:
        if not isinstance(leaf, RemoteTensor):
            raise TypeError(
                f"LOCAL_TENSOR: {method} works on remote tensors, and was given a controller's "
                "tensor. Create it under mesh.activate()."
            )

    tree_map_only(torch.Tensor, refuse_plain, tree)


def _each(tree: Any, method: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    _refuse_plain(tree, method)
    done: dict[int, Any] = {}  # A tensor listed twice, as a tied weight is, is handled once.

    def apply(leaf: Any) -> Any:
        if id(leaf) not in done:
            done[id(leaf)] = getattr(leaf, method)(*args, **kwargs)
        return done[id(leaf)]

    return tree_map_only((RemoteTensor, MeshSlice), apply, tree)


def reduce(
    tensors: Any,
    dims: Dims,
    reduction: str = "sum",
    scatter: bool = False,
    *,
    mesh: Mesh | None = None,
) -> Any:
    """``t.reduce(...)`` for each tensor in a nested container."""
    return _each(tensors, "reduce", (dims, reduction, scatter), {"mesh": mesh})


def reduce_(tensors: Any, dims: Dims, reduction: str = "sum", scatter: bool = False) -> Any:
    """``t.reduce_(...)`` for each tensor in a nested container, or, if one is unfit, for none."""
    _refuse_plain(tensors, "reduce_")
    distinct: dict[Any, RemoteTensor] = {}  # A state dict lists tied weights as separate aliases.
    for tensor in tree_leaves(tensors):
        if isinstance(tensor, RemoteTensor):
            handle, place = tensor._handle, place_of(tensor)
            check_call("reduce_", [("tensor", tensor)], place, [0], per_rank=True)
            _check_in_place(tensor, reduction, bool(scatter))
            size = place.grid.size(place.grid.axes(dims))
            reductions.reduced_shape(handle.spec, size, reduction, scatter)
            distinct.setdefault((handle.cell, handle.spec, handle.offset), tensor)
    for tensor in distinct.values():
        reduce_tensor_(tensor, dims, reduction, scatter)
    return tensors


def to_mesh(tensors: Any, dest: Mesh, **placements: Any) -> Any:
    """``t.to_mesh(dest)`` for each tensor in a nested container."""
    return _each(tensors, "to_mesh", (dest,), placements)


def slice_mesh(tensors: Any, /, **coords: Any) -> Any:
    """``t.slice_mesh(...)`` for each tensor in a nested container."""
    return _each(tensors, "slice_mesh", (), coords)
