"""The setting of remote tensors: their types are part of the states in plans' keys."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from regent._common.errors import SpmdTypeError
from regent._common.locking import exclusive
from regent._ir.types import Axis, Kinds, View
from regent._ir.writes import schema_of
from regent._sharding.placements import axis_of
from regent._spmd import reports
from regent._spmd.ambient import unchecked
from regent._spmd.settings import SETTINGS, AxisGroup, Setting, Trusted
from regent._tensor import collectives, reads
from regent._tensor.borrows import crossings
from regent._tensor.calls import ProcessGroup
from regent._tensor.dispatch import run
from regent._tensor.places import Place, Placed, State
from regent._tensor.tensor import RemoteTensor, TensorRef, outdate, rehome, settle, wrap
from regent._tensor.windows import Window
from regent._typecheck import axes as mesh_axes
from regent._typecheck.axes import MeshAxis, axis_through
from regent._typecheck.operands import Operand, Typed, Violation, partition_of

_ALIAS = schema_of(torch.ops.aten.alias.default)


class MeshTeam:
    is_real = True

    def __init__(self, place: Place, axes: tuple[int, ...]) -> None:
        self._axes = axes
        self.size = place.grid.size(axes)

    def sum(self, tensor: Any, in_place: bool = False) -> Tensor:
        if in_place:
            collectives.check_in_place(tensor)
            torch.autograd.graph.increment_version(tensor)
        return collectives.issue(tensor, self._axes, "sum", False, in_place)

    def gather(self, tensor: Any) -> Tensor:
        return collectives.issue(tensor, self._axes, "stack", False)

    def scatter(self, rows: Any) -> Tensor:
        return collectives.issue(rows, self._axes, "sum", True)

    def exchange(self, rows: Any) -> Tensor:
        return collectives.issue(rows, self._axes, "stack", True)

    def index(self, like: Any) -> Tensor:
        return collectives.coordinate(like._handle.cell.state.place, self._axes, like.device)

    def exchange_uneven(self, tensor: Tensor, sent: Any, received: Any) -> NoReturn:
        raise AssertionError("uneven pieces are refused before they get here")


def _state(tensor: Any) -> State:
    state: State = tensor._handle.cell.state
    return state


def _require_per_rank(tensor: Tensor) -> Place:
    if _state(tensor).view is View.GLOBAL:
        raise SpmdTypeError(
            "a global tensor has a placement, and needs no collectives or declarations. "
            "Use redistribute(), or take its pieces with to_local()."
        )
    return _state(tensor).place


def _positions(place: Place, axis: Any) -> tuple[int, ...]:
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


class RemoteSetting(Setting):
    gradual = True

    def label(self, tensor: Any) -> TensorRef:
        handle: TensorRef = tensor._handle
        return handle

    def is_typed(self, tensor: Tensor) -> bool:
        return _state(tensor).view is not View.GLOBAL

    def has_typed_leaves(self, root: Tensor) -> bool:
        return _state(root).view is View.PER_RANK

    def axes(self, tensor: Tensor) -> tuple[Axis, ...]:
        return _state(tensor).place.axes

    def resolve(self, tensor: Tensor, axis: Any) -> tuple[Axis, ...]:
        place = _require_per_rank(tensor)
        return place.names_of(_positions(place, axis))

    def team(self, tensor: Tensor, axis: Any) -> AxisGroup:
        place = _require_per_rank(tensor)
        return MeshTeam(place, _positions(place, axis))

    def operand(self, tensor: Any, name: str = "x") -> Operand:
        handle = tensor._handle
        kinds, needs_grad = handle.cell.kinds, tensor.requires_grad
        return Operand(name, handle.spec, kinds, handle.partition, needs_grad, handle.covers_cell)

    def store(self, tensor: Any, kinds: Kinds, is_claim: bool = True) -> None:
        place, state = _require_per_rank(tensor), _state(tensor)
        if state.dropped_at is None:
            if missing := [axis for axis in place.axes if axis not in kinds.by_axis]:
                by_axis = {**place.constant.kinds.by_axis, **kinds.by_axis}
                kinds = kinds.but(by_axis=by_axis, loose=kinds.loose.union(missing))
            view = View.PER_RANK if is_claim else state.view
            kinds = kinds.but(constant=False) if kinds.constant else kinds
            tensor._handle.cell.state = state.but(view=view, kinds=kinds, known=False)

    def separate(self, tensor: Any) -> None:
        tensor._handle = _alias(tensor, _state(tensor).place)

    def covers(self, tensor: Any) -> bool:
        return bool(tensor._handle.covers_cell)

    def rivals(self, tensor: Any) -> list[Kinds]:
        return [cell.kinds for cell in tensor._handle.rivals()]

    def any_rank(self, flag: Any) -> bool:
        return any(value.item() for value in reads.distinct_values(flag)[0].values())

    @contextlib.contextmanager
    def lend(self, tensor: Any, typed: Typed, note: str) -> Iterator[None]:
        own = tensor._handle
        if self.is_typed(tensor) and typed.kinds is not own.cell.kinds:
            self.separate(tensor)
            self.assign(tensor, typed, note)
        try:
            yield
        finally:
            tensor._handle = own

    def regrouped(self, tensor: Tensor, target: Any, in_place: bool) -> Tensor:
        source = _require_per_rank(tensor)
        if not isinstance(target, Placed) or in_place:
            raise TypeError("a remote tensor is reinterpreted onto a Mesh, and never in place")
        place = target._place.on_stream(source.stream)
        if place.route is not source.route:
            raise ValueError(f"{place} does not consist of the workers of {source}. Use to_mesh.")
        operand = self.operand(tensor)
        kinds = operand.kinds.used() if self.setup(tensor).needs_grad(operand) else operand.kinds
        try:
            typed = _regrouped(operand.typed._replace(kinds=kinds), source, place, tensor.dim())
        except Violation as violation:
            raise reports.error(violation, "reinterpret_mesh", [tensor]) from None
        self.use(tensor, kinds)
        result: Tensor = _Regroup.apply(tensor, place)
        if result.grad_fn is not None:
            crossings.add(result.grad_fn)
        self.assign(result, typed, "relabels it to another mesh")
        return result


@exclusive
def _alias(tensor: RemoteTensor, place: Place) -> TensorRef:
    """A handle to the same memory with a cell of its own, on a mesh of the same workers."""
    settle(tensor)
    with unchecked():
        handle: TensorRef = run(_ALIAS, (tensor,), None)._handle
    old = handle.cell
    old.state = old.state.but(kinds=old.kinds.but(blank=False), known=False)
    cell = rehome(handle, old.state if place is old.state.place else place.varying)
    handle.partition = tensor._handle.partition
    if old.link is not None:
        Window(cell, wrap(tensor._handle), old.state.read_only or "stands for another tensor")
        outdate(old)
    return handle


class _Regroup(Trusted):
    @staticmethod
    def forward(ctx: Any, tensor: RemoteTensor, place: Place) -> Any:
        ctx.home = _state(tensor).place
        result: Any = tensor.view_as(tensor)
        result._handle = _alias(tensor, place)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return _Regroup.apply(grad.clone(), ctx.home), None


def _regrouped(typed: Typed, source: Place, target: Place, ndim: int) -> Typed:
    def patterns(place: Place) -> dict[Axis, MeshAxis]:
        grid = place.grid
        groups = {name: grid.group(grid.workers[0], [grid.axis(str(name))]) for name in place.axes}
        found: dict[Axis, MeshAxis] = {n: axis_through(group) for n, group in groups.items()}
        mesh_axes.names.update({axis: str(name) for name, axis in found.items()})
        return found

    def renamed(typed: Typed, names: dict[Any, Any]) -> Typed:
        by_axis = {names[axis]: kind for axis, kind in typed.kinds.by_axis.items()}
        kinds = typed.kinds.but(by_axis=by_axis, loose=map(names.get, typed.kinds.loose))
        entries: Sequence[Any] = [tuple(map(names.get, entry)) for entry in typed.entries(ndim)]
        return Typed(kinds, partition_of(entries))

    axes = {axis: name for name, axis in patterns(target).items()}
    return renamed(mesh_axes.regroup(renamed(typed, patterns(source)), axes), axes)


REMOTE = SETTINGS[RemoteTensor] = RemoteSetting()
