"""Collectives and transfers, each beside its backward."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from regent._common.errors import PlainTensorError
from regent._common.grid import Dims, Grid
from regent._common.locking import exclusive
from regent._ir.outputs import fresh
from regent._ir.templates import TransferTemplate
from regent._ir.types import AxisTypes, P, R, V, View
from regent._spmd import converting, reports
from regent._spmd.ambient import enforcing, unchecked
from regent._spmd.settings import Trusted
from regent._tensor import collectives, streams
from regent._tensor.borrows import crossings, on_stream
from regent._tensor.checks import check_call, require_gpus
from regent._tensor.mesh import Mesh
from regent._tensor.places import Place, State
from regent._tensor.plans import OpPlan, remember
from regent._tensor.streams import Stream
from regent._tensor.tensor import WrapperTensor, needs_grad, place_of, settle, state_of
from regent._tensor.typed import REMOTE
from regent._torch import tree_leaves, tree_map_only
from regent._typecheck import reductions
from regent._typecheck.operands import Operand, Typed, Violation, severed


def _typed(
    name: str, tensor: WrapperTensor, rule: Callable[[AxisTypes, bool], AxisTypes]
) -> AxisTypes | None:
    """The types that `rule` gives the result, or None where nothing is checked."""
    if state_of(tensor).view is View.GLOBAL or not enforcing():
        return None
    operand, setup = REMOTE.operand(tensor, "the tensor"), REMOTE.setup(tensor)
    differentiable = setup.needs_grad(operand)

    def judge(operands: Sequence[Operand]) -> AxisTypes:
        types = operands[0].types
        if types.severed and differentiable:
            raise severed(0)
        return rule(types.used() if differentiable else types, differentiable)

    try:
        types = judge([operand])
    except Violation as violation:
        raise reports.error(violation, name, [tensor], [operand], judge, setup) from None
    if differentiable:
        REMOTE.use(tensor, operand.types.used())
    return types


# Collectives


def _reduced_kinds(
    tensor: WrapperTensor, axes: tuple[int, ...], reduction: str, scatter: bool
) -> AxisTypes | None:
    names = place_of(tensor).names_of(axes)
    return _typed(
        "reduce",
        tensor,
        lambda k, grad: reductions.reduced_kinds(k, names, reduction, scatter, grad),
    )


class _Linear(Trusted):
    """Sums and stacks. All-reduce and all-to-all are their own adjoints, and all-gather and
    reduce-scatter are each other's.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Any, axes: tuple[int, ...], reduction: str, scatter: bool) -> Any:
        ctx.call = (axes, reduction, scatter)
        ctx.set_materialize_grads(False)
        return collectives.issue(tensor, axes, reduction, scatter)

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


def _reduced(tensor: WrapperTensor, axes: tuple[int, ...], reduction: str, scatter: bool) -> Any:
    spec, grid = tensor._ref.spec, place_of(tensor).grid
    reductions.reduced_shape(spec, grid.size(axes), reduction, scatter)
    types = _reduced_kinds(tensor, axes, reduction, scatter)
    if not needs_grad(tensor):
        result = collectives.issue(tensor, axes, reduction, scatter)
    elif reduction in ("sum", "avg", "stack"):
        result = _Linear.apply(tensor, axes, reduction, scatter)
    else:
        local = {"product": torch.prod, "min": torch.amin, "max": torch.amax}[reduction]
        with unchecked():
            result = local(_Linear.apply(tensor, axes, "stack", scatter), 0)  # type: ignore[operator]
    if types is not None:
        REMOTE.assign(result, Typed(types), "reduces it", [tensor])
    return result


def reduce_tensor(
    tensor: WrapperTensor,
    dims: Dims,
    reduction: str,
    scatter: bool,
    out: torch.Tensor | None,
    mesh: Mesh | None,
) -> Any:
    place, scatter = place_of(tensor), bool(scatter)
    grid, axes = place.grid, place.grid.axes(dims)
    wiring, home = None, place
    if mesh is not None:
        home = _destination(mesh, place)
        spare = [grid.names[a] for a in axes if not scatter and grid.names[a] not in mesh.names]
        wiring = _wiring(place, grid.slice(dict.fromkeys(spare, 0)), home)
    if out is not None:
        if not isinstance(out, torch.Tensor):
            raise TypeError(f"out must be a remote tensor, got {type(out).__name__}")
        shape = reductions.reduced_shape(tensor._ref.spec, grid.size(axes), reduction, scatter)
        if (out.shape, out.dtype) != (shape, tensor.dtype):
            raise ValueError(
                f"out must be {tensor.dtype} of shape {list(shape)}, "
                f"and is {out.dtype} of shape {list(out.shape)}"
            )
        check_call("reduce", [("out", out)], home, written=(0,))
    result = _reduced(tensor, axes, reduction, scatter)
    if wiring is not None:
        result = _moved(result, wiring)
    return result if out is None else out.copy_(result)


def _check_in_place(tensor: WrapperTensor, reduction: str, scatter: bool) -> None:
    if reduction in reductions.REDUCTIONS and (reduction == "stack") != scatter:
        raise ValueError("this reduction changes the shape, so it cannot be in place. Use reduce.")
    if needs_grad(tensor) and tensor.is_leaf:
        raise RuntimeError(
            "a leaf that requires grad cannot be reduced in place. Use torch.no_grad()."
        )
    collectives.check_in_place(tensor)


def reduce_tensor_(tensor: WrapperTensor, dims: Dims, reduction: str, scatter: bool) -> Any:
    axes, scatter = place_of(tensor).grid.axes(dims), bool(scatter)
    _check_in_place(tensor, reduction, scatter)
    if needs_grad(tensor):
        result = _reduced(tensor, axes, reduction, scatter)
        is_pending = tensor._ref.storage.types.partial
        return converting.copy_back(REMOTE, tensor, result) if is_pending else tensor.copy_(result)
    typed = _overwritten(tensor, axes, reduction, scatter)
    collectives.issue(tensor, axes, reduction, scatter, in_place=True)
    torch.autograd.graph.increment_version(tensor)
    if typed is not None:
        REMOTE.assign(tensor, typed, "reduces it")
    return tensor


def _overwritten(
    tensor: WrapperTensor, axes: tuple[int, ...], reduction: str, scatter: bool
) -> Typed | None:
    """The types after a reduction in place. None if they may stay as they are."""
    operand, names = REMOTE.operand(tensor, "the tensor"), place_of(tensor).names_of(axes)
    types = _reduced_kinds(tensor, axes, reduction, scatter)
    if types is None:
        types = operand.types.declare(dict.fromkeys(names, V if scatter else R))
        return Typed(types) if operand.covers else None
    is_shared = not operand.covers or REMOTE.overlapping(tensor) or operand.types.pinned
    if is_shared and not scatter and P not in map(operand.types.on, names):
        # Equal values are valid under the types that it has. A leaf's may be forgotten.
        is_free = operand.covers and not REMOTE.overlapping(tensor) and types.loose >= set(names)
        return Typed(types) if is_free else None
    try:
        return converting.overwritten(REMOTE, tensor, operand, Typed(types))
    except Violation as violation:
        if scatter and not operand.types.pinned and operand.types.loose >= set(names):
            return None  # The rest was undeclared, and becomes V with it.
        raise reports.error(violation, "reduce_", [tensor], [operand]) from None


# Transfers


@dataclass(frozen=True, eq=False)
class _Wiring:
    """A linear map between meshes. Its adjoint is the same edges, reversed."""

    source: Place
    destination: Place
    edges: tuple[tuple[int, int], ...]
    #: The dimensions that the senders and the destination share. None in the adjoint.
    kept: tuple[str, ...] | None
    #: Those of the source along which every rank sends.
    whole: tuple[str, ...] = ()

    def result_state(self, state: State) -> State:
        """What is known of the data, whatever its types."""
        place = self.destination
        if self.kept is None:
            return place.varying
        return place.state(View.PER_RANK, self.result_kinds(state.types.loosened(), False))

    def result_kinds(self, types: AxisTypes, needs_grad: bool) -> AxisTypes:
        blank = self.destination.constant.types
        kept = [name for name in self.kept or () if name in blank.by_axis]
        return reductions.sent_kinds(types, self.whole, kept, blank, needs_grad)


def _destination(mesh: object, source: Place) -> Place:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"the destination must be a Mesh, got {type(mesh).__name__}")
    return mesh._place.on_stream(source.stream)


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
    whole = tuple(name for name in kept if senders.sizes[name] == source.grid.sizes[name])
    remember(source, key, wiring := _Wiring(source, destination, edges, kept, whole))
    return wiring


@exclusive
def _reversed(wiring: _Wiring) -> _Wiring:
    key = ("adjoint", wiring)
    if key not in wiring.destination.plans:
        edges = tuple((receiver, sender) for sender, receiver in wiring.edges)
        remember(wiring.destination, key, _Wiring(wiring.destination, wiring.source, edges, None))
    return wiring.destination.plans[key]


@exclusive
def _transfer(tensor: WrapperTensor, wiring: _Wiring) -> WrapperTensor:
    settle(tensor)
    ref, source, destination = tensor._ref, wiring.source, wiring.destination
    key = ("transfer", ref.spec, ref.storage.state, wiring, streams.active.get())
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
            outputs=(fresh(ref.spec.with_shape(ref.spec.shape), 1),),
            reads=(0,),
            writes=(),
            edges=wiring.edges,
            receivers=frozenset(destination.grid.workers),
        )
        route = source.route.to(sum(1 << s for s in senders) | destination.route.mask)
        plan = OpPlan(
            template, wiring.result_state(ref.storage.state), route=route, collectives=[kind]
        )
        remember(source, key, plan)
    return plan.issue([tensor])[0]


class _Transfer(Trusted):
    @staticmethod
    def forward(ctx: Any, tensor: Any, wiring: _Wiring) -> Any:
        ctx.wiring = wiring
        ctx.set_materialize_grads(False)
        return _transfer(tensor, wiring)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return None if grad is None else _Transfer.apply(grad, _reversed(ctx.wiring)), None


def _moved(tensor: WrapperTensor, wiring: _Wiring) -> Any:
    types = _typed("to_mesh", tensor, wiring.result_kinds)
    result = _Transfer.apply(tensor, wiring) if needs_grad(tensor) else _transfer(tensor, wiring)
    if result.grad_fn is not None:
        crossings.add(result.grad_fn)
    if types is not None:
        REMOTE.assign(result, Typed(types, tensor._ref.partition), "sends it", [tensor])
    return result


class MeshSlice:
    """A tensor with some of its ranks chosen as senders. All it can do is `to_mesh`."""

    def __init__(self, tensor: WrapperTensor, senders: Grid) -> None:
        self._tensor = tensor
        self._senders = senders

    def __reduce__(self) -> NoReturn:
        raise TypeError("slice_mesh only chooses senders, so follow it with to_mesh")

    def slice_mesh(self, **coords: Any) -> MeshSlice:
        return MeshSlice(self._tensor, self._senders.slice(coords))

    def to_mesh(self, dest: Mesh, stream: Stream | None = None) -> torch.Tensor:
        """Copy to the ranks of `dest` that have the same coordinates, matched by name.

        Dimensions that only `dest` has broadcast. The result never aliases the source. It
        belongs to `stream`, which makes the transfer, by default the source's.
        """
        with on_stream(self._tensor, stream) as tensor:
            place = place_of(tensor)
            return _moved(tensor, _wiring(place, self._senders, _destination(dest, place)))


def all_ranks(tensor: WrapperTensor) -> MeshSlice:
    return MeshSlice(tensor, place_of(tensor).grid)


# The same, over containers.


def _refuse_plain(tree: Any, method: str) -> None:
    def refuse_plain(leaf: Any) -> None:
        if not isinstance(leaf, WrapperTensor):
            raise PlainTensorError(
                f"{method} works on remote tensors, and was given a controller's "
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

    return tree_map_only((WrapperTensor, MeshSlice), apply, tree)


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
    distinct: dict[Any, WrapperTensor] = {}  # A state dict lists tied weights as separate aliases.
    for tensor in tree_leaves(tensors):
        if isinstance(tensor, WrapperTensor):
            ref, place = tensor._ref, place_of(tensor)
            check_call("reduce_", [("tensor", tensor)], place, [0], per_rank=True)
            _check_in_place(tensor, reduction, bool(scatter))
            size = place.grid.size(place.grid.axes(dims))
            reductions.reduced_shape(ref.spec, size, reduction, scatter)
            distinct.setdefault((ref.storage, ref.spec, ref.offset), tensor)
    for tensor in distinct.values():
        reduce_tensor_(tensor, dims, reduction, scatter)
    return tensors


def to_mesh(tensors: Any, dest: Mesh, stream: Stream | None = None, **placements: Any) -> Any:
    """``t.to_mesh(dest)`` for each tensor in a nested container."""
    return _each(tensors, "to_mesh", (dest, stream), placements)


def slice_mesh(tensors: Any, /, **coords: Any) -> Any:
    """``t.slice_mesh(...)`` for each tensor in a nested container."""
    return _each(tensors, "slice_mesh", (), coords)
