"""The setting of plain tensors: this process is one rank of an ordinary SPMD program."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from regent import _torch
from regent._ir.types import Axis, AxisTypes
from regent._spmd import labels, reports
from regent._spmd.ambient import here
from regent._spmd.groups import DatalessTeam, GroupTeam, group_of, normalize_axis
from regent._spmd.settings import SETTINGS, AxisGroup, Setting, setting_of
from regent._typecheck import axes as mesh_axes
from regent._typecheck.axes import MeshAxis
from regent._typecheck.operands import Operand, Partition, Typed, Violation


class CheckerMode(_torch.DispatchMode):
    """Base of the mode that types operators, so that its presence can be told from here."""


def axes_in(mesh: Any) -> list[MeshAxis]:
    """Of a device mesh, a mapping of names to axes, or a collection of axes or groups."""
    if hasattr(mesh, "get_all_groups"):
        mesh = mesh.get_all_groups()
    if not isinstance(mesh, Iterable) or isinstance(mesh, str):
        raise TypeError(f"expected a DeviceMesh, or a collection of axes or groups; got {mesh!r}")
    return [normalize_axis(axis) for axis in (mesh.values() if isinstance(mesh, Mapping) else mesh)]


class PlainSetting(Setting):
    gradual = False

    def label(self, tensor: Tensor) -> labels.PlainTensorType:
        return labels.label_of(tensor)

    def is_typed(self, tensor: Tensor) -> bool:
        return labels.existing(tensor) is not None

    def axes(self, tensor: Tensor) -> tuple[Axis, ...]:
        return here.mesh.axes

    def resolve(self, tensor: Tensor, axis: Any) -> tuple[Axis, ...]:
        if here.model is not None:
            return setting_of(here.model).resolve(here.model, axis)
        known: list[Any] = [*self.on_current_mesh(tensor).types.by_axis, *here.mesh.axes]
        return mesh_axes.components(normalize_axis(axis), known)

    def team(self, tensor: Tensor, axis: Any) -> AxisGroup:
        if not tensor.is_meta:
            return GroupTeam(group_of(axis))
        if here.model is not None:
            return DatalessTeam(setting_of(here.model).team(here.model, axis).size)
        return DatalessTeam(normalize_axis(axis).size())

    def on_current_mesh(self, tensor: Tensor) -> Typed:
        typed = self.typed(tensor)
        if set(here.mesh.axes) >= typed.types.by_axis.keys():
            return typed
        try:
            return mesh_axes.regroup(typed, here.mesh.axes)
        except Violation as violation:
            raise reports.error(violation, "relabelling to the current mesh", [tensor]) from None

    def operand(self, tensor: Tensor, name: str = "x") -> Operand:
        with _torch.no_overrides():
            spec, typed = self.spec(tensor), self.on_current_mesh(tensor)
            return Operand(name, spec, *typed, tensor.requires_grad, labels.covers(tensor))

    def store(self, tensor: Tensor, types: AxisTypes, is_claim: bool = True) -> None:
        labels.label_of(tensor).storage.types = types

    def assign(self, tensor: Tensor, typed: Typed, note: str, since: Any = ()) -> None:
        super().assign(tensor, typed, note, since)
        self.remember_partition(tensor, typed.partition)

    def remember_partition(self, tensor: Tensor, partition: Partition) -> None:
        """For ``nn.Parameter(tensor)``, which makes an alias that no mode sees."""
        if partition and not _torch.is_batched(tensor) and self.covers(tensor):
            labels.label_of(tensor).storage.layout = (tensor.shape, partition)

    def separate(self, tensor: Tensor) -> None:
        old = labels.label_of(tensor)
        old.storage.types = old.storage.types.but(blank=False)
        with _torch.no_overrides():
            labels.separate(tensor, old.storage.types, old.storage.origins, old.partition)

    def covers(self, tensor: Tensor) -> bool:
        with _torch.no_overrides():
            return labels.covers(tensor)

    def overlapping(self, tensor: Tensor) -> list[AxisTypes]:
        return [storage.types for storage in labels.overlapping(tensor)]

    def regrouped(self, tensor: Tensor, target: Any, in_place: bool) -> Tensor:
        stated = target if isinstance(target, Mapping) and not _names_axes(target) else None
        axes = [axis for axis in axes_in(target if stated is None else list(stated)) if axis.layout]
        try:
            mesh_axes.require_orthogonal(axes)
            typed = mesh_axes.regroup(self.typed(tensor), axes)
            mesh_axes.require_within(typed, axes)
            for axis, kind in (stated or {}).items():
                mesh_axes.require_type(typed, normalize_axis(axis), kind)
        except Violation as violation:
            raise reports.error(violation, "reinterpret_mesh", [tensor]) from None
        result = tensor if in_place else tensor.view_as(tensor)
        if not (in_place and self.covers(tensor)):
            self.separate(result)
        self.assign(result, typed, "relabels it to another mesh", [tensor])
        return result

    def tracks_backward(self) -> bool:
        return any(isinstance(mode, CheckerMode) for mode in _torch.mode_stack())

    @contextlib.contextmanager
    def lend(self, tensor: Tensor, typed: Typed, note: str) -> Iterator[None]:
        own = labels.label_of(tensor)
        self.separate(tensor)
        self.assign(tensor, typed, note)
        try:
            yield
        finally:
            vars(_torch.unwrapped(tensor))[labels.ATTRIBUTE] = own


def _names_axes(mapping: Mapping[Any, Any]) -> bool:
    return not any(hasattr(value, "backward_type") for value in mapping.values())


PLAIN = SETTINGS[None] = PlainSetting()
