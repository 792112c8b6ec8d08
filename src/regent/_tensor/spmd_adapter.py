"""The `TensorAdapter` of remote tensors, whose types are in the states that key their plans."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from regent._common.errors import SpmdTypeError
from regent._common.locking import exclusive
from regent._ir.axis_types import Axis, AxisTypes, View
from regent._ir.writes import schema_of
from regent._sharding.placements import axis_of
from regent._spmd.adapters import SelfTypedFunction, TensorAdapter
from regent._spmd.axis_groups import AxisGroup
from regent._spmd.context import unchecked
from regent._tensor import collectives, reads
from regent._tensor.borrows import crossings
from regent._tensor.dispatch import run
from regent._tensor.function_calls import ProcessGroup
from regent._tensor.local_aliases import ReadOnlyAlias
from regent._tensor.pending import outdate, settle
from regent._tensor.places import Place, Placed, State
from regent._tensor.tensor import TensorRef, WrapperTensor, rehome, state_of, wrap
from regent._typecheck import axes as mesh_axes
from regent._typecheck.axes import MeshAxis, axis_through
from regent._typecheck.operands import Operand, Typed, partition_of

_ALIAS = schema_of(torch.ops.aten.alias.default)


class RemoteAxisGroup:
    is_real = True

    def __init__(self, place: Place, axes: tuple[int, ...]) -> None:
        self._axes = axes
        self.size = place.grid.size(axes)

    def all_reduce(self, tensor: Any, in_place: bool = False) -> Tensor:
        if in_place:
            collectives.check_in_place(tensor)
            torch.autograd.graph.increment_version(tensor)
        return collectives.issue(tensor, self._axes, "sum", False, in_place)

    def all_gather(self, tensor: Any) -> Tensor:
        return collectives.issue(tensor, self._axes, "stack", False)

    def reduce_scatter(self, rows: Any) -> Tensor:
        return collectives.issue(rows, self._axes, "sum", True)

    def all_to_all(self, tensor: Any, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        return collectives.issue(tensor, self._axes, "stack", True)

    def rank(self, like: Tensor) -> Tensor:
        return collectives.coordinate(_state(like).place, self._axes, like.device)


def _state(tensor: Any) -> State:
    return state_of(tensor)


def _require_per_rank(tensor: Tensor) -> Place:
    if _state(tensor).view is View.GLOBAL:
        raise SpmdTypeError(
            "a global tensor has a placement, and needs no collectives or declarations. "
            "Use redistribute(), or take its shards with to_local()."
        )
    return _state(tensor).place


def _positions(place: Place, axis: object) -> tuple[int, ...]:
    names = axis.dims if isinstance(axis, ProcessGroup) else axis
    names = (names,) if isinstance(names, str) else names
    if not (isinstance(names, tuple | list) and names and all(isinstance(n, str) for n in names)):
        raise TypeError(
            f"on a remote tensor an axis is a mesh dimension's name, or a tuple; got {axis!r}"
        )
    try:
        for name in names:
            axis_of(name, place.grid.names)
    except ValueError as error:
        raise SpmdTypeError(str(error)) from None
    return place.grid.axes(names)


class RemoteAdapter(TensorAdapter):
    is_remote = True

    def metadata(self, tensor: Any) -> TensorRef:
        return tensor._ref

    def is_typed(self, tensor: Tensor) -> bool:
        return _state(tensor).view is not View.GLOBAL

    def has_typed_leaves(self, root: Tensor) -> bool:
        return _state(root).view is View.PER_RANK

    def axes(self, tensor: Tensor) -> tuple[Axis, ...]:
        return _state(tensor).place.axes

    def resolve(self, tensor: Tensor, axis: object) -> tuple[Axis, ...]:
        place = _require_per_rank(tensor)
        return place.names_of(_positions(place, axis))

    def group(self, tensor: Tensor, axis: object) -> AxisGroup:
        place = _require_per_rank(tensor)
        return RemoteAxisGroup(place, _positions(place, axis))

    def operand(self, tensor: Tensor, name: str = "x") -> Operand:
        ref = self.metadata(tensor)
        types, needs_grad = ref.storage.types, tensor.requires_grad
        return Operand(name, ref.spec, types, ref.partition, needs_grad, ref.covers_extent)

    def store(self, tensor: Tensor, types: AxisTypes, is_declaration: bool = True) -> None:
        place, state = _require_per_rank(tensor), _state(tensor)
        if state.dropped_at is None:
            if missing := [axis for axis in place.axes if axis not in types.by_axis]:
                by_axis = {**place.constant.types.by_axis, **types.by_axis}
                types = types.but(by_axis=by_axis, loose=types.loose.union(missing))
            view = View.PER_RANK if is_declaration else state.view
            types = types.but(constant=False) if types.constant else types
            self.metadata(tensor).storage.state = state.but(view=view, types=types, known=False)

    def separate(self, tensor: Any) -> None:
        tensor._ref = _alias(tensor, _state(tensor).place)

    def covers(self, tensor: Tensor) -> bool:
        return self.metadata(tensor).covers_extent

    def overlapping(self, tensor: Tensor) -> list[AxisTypes]:
        return [storage.types for storage in self.metadata(tensor).overlapping()]

    def any_rank(self, flag: Any) -> bool:
        return any(value.item() for value in reads.distinct_values(flag)[0].values())

    @contextlib.contextmanager
    def retyped(self, tensor: Any, typed: Typed, note: str) -> Iterator[None]:
        own = tensor._ref
        if self.is_typed(tensor) and typed.types is not own.storage.types:
            self.separate(tensor)
            self.assign(tensor, typed, note)
        try:
            yield
        finally:
            tensor._ref = own

    def regrouped(self, tensor: Tensor, target: object, in_place: bool) -> Tensor:
        source = _require_per_rank(tensor)
        if not isinstance(target, Placed) or in_place:
            raise TypeError("a remote tensor is reinterpreted onto a Mesh, and never in place")
        place = target._place.on_stream(source.stream)
        if place.route is not source.route:
            raise ValueError(f"{place} does not consist of the workers of {source}. Use to_mesh.")
        operand = self.operand(tensor)
        types = operand.types.used() if self.setup(tensor).needs_grad(operand) else operand.types
        typed = _regrouped(operand.typed._replace(types=types), source, place, tensor.dim())
        self.use(tensor, types)
        result: Tensor = _Regroup.apply(tensor, place)
        if result.grad_fn is not None:
            crossings.add(result.grad_fn)
        self.assign(result, typed, "relabels it to another mesh")
        return result


@exclusive
def _alias(tensor: WrapperTensor, place: Place) -> TensorRef:
    """A ref to the same memory with a storage of its own, on a mesh of the same workers."""
    settle(tensor)
    with unchecked():
        ref: TensorRef = run(_ALIAS, (tensor,), None)._ref
    old = ref.storage
    old.state = old.state.but(types=old.types.but(blank=False), known=False)
    storage = rehome(ref, old.state if place is old.state.place else place.varying)
    ref.partition = tensor._ref.partition
    if old.link is not None:
        reason = old.state.read_only or "stands for another tensor"
        ReadOnlyAlias(storage, wrap(tensor._ref), reason)
        outdate(old)
    return ref


class _Regroup(SelfTypedFunction):
    @staticmethod
    def forward(ctx: Any, tensor: WrapperTensor, place: Place) -> Tensor:
        ctx.home = _state(tensor).place
        result: Any = tensor.view_as(tensor)
        result._ref = _alias(tensor, place)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Regroup.apply(grad.clone(), ctx.home), None


def _regrouped(typed: Typed, source: Place, target: Place, ndim: int) -> Typed:
    def patterns(place: Place) -> dict[Axis, MeshAxis]:
        grid = place.grid
        groups = {name: grid.group(grid.workers[0], [grid.axis(str(name))]) for name in place.axes}
        found: dict[Axis, MeshAxis] = {n: axis_through(group) for n, group in groups.items()}
        mesh_axes.names.update({axis: str(name) for name, axis in found.items()})
        return found

    def renamed(typed: Typed, names: Mapping[Any, Axis]) -> Typed:
        by_axis = {names[axis]: typ for axis, typ in typed.types.by_axis.items()}
        types = typed.types.but(by_axis=by_axis, loose=map(names.get, typed.types.loose))
        entries = [tuple(map(names.get, entry)) for entry in typed.entries(ndim)]
        return Typed(types, partition_of(entries))

    axes = {axis: name for name, axis in patterns(target).items()}
    return renamed(mesh_axes.regroup(renamed(typed, patterns(source)), axes), axes)


REMOTE = RemoteAdapter()
