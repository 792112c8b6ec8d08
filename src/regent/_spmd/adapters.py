"""One interface to a tensor's types and to its ranks, whether the tensor is plain or remote.

The checker and the collectives are written once, against `TensorAdapter`. The adapter of plain
tensors is here, and is the default. Remote tensors name theirs in a class attribute.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol, TypeGuard

import torch
from torch import Tensor

from regent import _torch
from regent._ir.axis_types import Axis, AxisTypes
from regent._ir.specs import Spec
from regent._spmd import axis_groups, plain_types
from regent._spmd.axis_groups import AxisGroup, axes_in, normalize_axis
from regent._spmd.context import checker, enforcing
from regent._spmd.error_messages import ViolationReport
from regent._spmd.metadata import Origins, Provenance, SharedTypes, TensorType
from regent._typecheck import axes as mesh_axes
from regent._typecheck.operands import CheckMode, Operand, Setup, Typed, Violation

FIRST_USE = "differentiates it undeclared, so each rank owns its copy"


class CheckerMode(_torch.DispatchMode):
    """Base of the mode that types operators, so that this module can tell whether it is active."""


class SelfTypedFunction(torch.autograd.Function):
    """Base of Regent's own autograd functions, which type their results themselves."""


class TensorAdapter(Protocol):
    #: Remote tensors are always checked, and gradually: an axis need not be declared.
    is_remote: bool

    def metadata(self, tensor: Tensor) -> TensorType: ...

    def is_typed(self, tensor: Tensor) -> bool:
        """Whether there is anything to check or to update about `tensor`."""

    def axes(self, tensor: Tensor) -> tuple[Axis, ...]:
        """Those of the mesh, without any of size 1."""

    def resolve(self, tensor: Tensor, axis: object) -> tuple[Axis, ...]:
        """The axes that what the script calls `axis` consists of, outermost first."""

    def group(self, tensor: Tensor, axis: object) -> AxisGroup: ...

    def store(self, tensor: Tensor, types: AxisTypes, is_declaration: bool = True) -> None:
        """Change the types of `tensor` and its views. A declaration makes a constant per-rank."""

    def separate(self, tensor: Tensor) -> None:
        """Stop `tensor` from sharing its types with its views. It keeps its memory."""

    def covers(self, tensor: Tensor) -> bool:
        """Whether `tensor` is all of the memory that its types describe."""

    def overlapping(self, tensor: Tensor) -> list[AxisTypes]:
        """The types of the live aliases of `tensor` that do not share its own."""

    def regrouped(self, tensor: Tensor, target: object, in_place: bool) -> Tensor:
        """`tensor`, typed in terms of another mesh over the same ranks. Raises `Violation`."""

    def tracks_backward(self) -> bool:
        """Whether the operators of the running backward pass give their results types."""
        return True

    def any_rank(self, flag: Tensor) -> bool:
        """Whether a one-element tensor is true, on any of the ranks that this script drives."""
        return bool(flag)

    def retyped(self, tensor: Tensor, typed: Typed, note: str) -> AbstractContextManager[None]:
        """Have this one tensor object carry `typed` for the length of the block."""

    def is_checked(self, tensor: Tensor) -> bool:
        return checker.checking or (self.is_remote and self.is_typed(tensor))

    def setup(self, tensor: Tensor) -> Setup:
        mesh = checker.mesh
        named = [name for name, axis in mesh.by_name.items() if axis in mesh.local_axes]
        return Setup(
            self.axes(tensor),
            strict=checker.checking and checker.strict,
            is_global=checker.is_global,
            local_axes=frozenset(named) if self.is_remote and mesh.by_name else mesh.local_axes,
            gradual=self.is_remote,
            check_mode=checker.check_mode if enforcing() else CheckMode.UNCHECKED,
            grad_enabled=torch.is_grad_enabled(),
        )

    def typed(self, tensor: Tensor) -> Typed:
        found = self.metadata(tensor)
        return Typed(found.storage.types, None if _torch.is_batched(tensor) else found.partition)

    def has_typed_leaves(self, root: Tensor) -> bool:
        return self.is_typed(root)

    @staticmethod
    def spec(tensor: Tensor) -> Spec:
        return Spec(*_torch.concrete_layout(tensor), tensor.dtype, tensor.device)

    def operand(self, tensor: Tensor, name: str = "x") -> Operand:
        spec = self.spec(tensor)
        return Operand(name, spec, *self.typed(tensor), tensor.requires_grad, self.covers(tensor))

    def assign(self, tensor: Tensor, typed: Typed, note: str, since: Sequence[Tensor] = ()) -> None:
        """Retype `tensor` with its views. A type that one of `since` has keeps its origin."""
        storages = [adapter_of(source).metadata(source).storage for source in (*since, tensor)]
        before = [storage.types for storage in storages]
        origins: Origins = Provenance.of(typed.types, before, note).trace(storages)
        self.store(tensor, typed.types)
        metadata = self.metadata(tensor)
        metadata.storage.origins = origins
        if not _torch.is_batched(tensor):
            metadata.partition = typed.partition

    def use(self, tensor: Tensor, types: AxisTypes) -> None:
        """Record what a differentiable use has settled about `tensor`."""
        storage = self.metadata(tensor).storage
        if types is not storage.types:
            storage.origins = Provenance.of(types, [storage.types], FIRST_USE).trace([storage])
            self.store(tensor, types, is_declaration=False)


class PlainAdapter(TensorAdapter):
    """For a process that is one rank of an ordinary SPMD program."""

    is_remote = False

    def metadata(self, tensor: Tensor) -> plain_types.PlainTensorType:
        return plain_types.metadata_of(tensor)

    def is_typed(self, tensor: Tensor) -> bool:
        return plain_types.existing(tensor) is not None

    def axes(self, tensor: Tensor) -> tuple[Axis, ...]:
        return checker.mesh.axes

    def resolve(self, tensor: Tensor, axis: object) -> tuple[Axis, ...]:
        if (remote := checker.remote_tensor) is not None:
            return adapter_of(remote).resolve(remote, axis)
        known = [*self._on_current_mesh(tensor).types.by_axis, *checker.mesh.axes]
        return mesh_axes.components(normalize_axis(axis), known)

    def group(self, tensor: Tensor, axis: object) -> AxisGroup:
        if not tensor.is_meta:
            return axis_groups.C10dAxisGroup(axis)
        if (remote := checker.remote_tensor) is not None:
            return axis_groups.LocalAxisGroup(adapter_of(remote).group(remote, axis).size)
        return axis_groups.LocalAxisGroup(normalize_axis(axis).size())

    def _on_current_mesh(self, tensor: Tensor) -> Typed:
        typed = self.typed(tensor)
        if set(checker.mesh.axes) >= typed.types.by_axis.keys():
            return typed
        try:
            return mesh_axes.regroup(typed, checker.mesh.axes)
        except Violation as violation:
            op, operands = "relabelling to the current mesh", [super().operand(tensor)]
            report = ViolationReport(violation, op, [tensor], operands, shared_types_of)
            raise report.error(checker.mesh.axes) from None

    def operand(self, tensor: Tensor, name: str = "x") -> Operand:
        with _torch.no_overrides():
            spec, typed = self.spec(tensor), self._on_current_mesh(tensor)
            return Operand(name, spec, *typed, tensor.requires_grad, plain_types.covers(tensor))

    def store(self, tensor: Tensor, types: AxisTypes, is_declaration: bool = True) -> None:
        plain_types.metadata_of(tensor).storage.types = types

    def assign(self, tensor: Tensor, typed: Typed, note: str, since: Sequence[Tensor] = ()) -> None:
        super().assign(tensor, typed, note, since)
        if typed.partition and not _torch.is_batched(tensor) and self.covers(tensor):
            # For ``nn.Parameter(tensor)``, which makes an alias that no mode sees.
            plain_types.metadata_of(tensor).storage.layout = (tensor.shape, typed.partition)

    def separate(self, tensor: Tensor) -> None:
        old = plain_types.metadata_of(tensor)
        old.storage.types = old.storage.types.but(blank=False)
        with _torch.no_overrides():
            plain_types.separate(tensor, old.storage.types, old.storage.origins, old.partition)

    def covers(self, tensor: Tensor) -> bool:
        with _torch.no_overrides():
            return plain_types.covers(tensor)

    def overlapping(self, tensor: Tensor) -> list[AxisTypes]:
        return [storage.types for storage in plain_types.overlapping(tensor)]

    def regrouped(self, tensor: Tensor, target: object, in_place: bool) -> Tensor:
        stated = target if isinstance(target, Mapping) else {}
        has_types = any(hasattr(value, "backward_type") for value in stated.values())
        axes = [axis for axis in axes_in(list(stated) if has_types else target) if axis.layout]
        mesh_axes.require_orthogonal(axes)
        typed = mesh_axes.regroup(self.typed(tensor), axes)
        mesh_axes.require_within(typed, axes)
        for axis, typ in stated.items() if has_types else ():
            mesh_axes.require_type(typed, normalize_axis(axis), typ)
        result = tensor if in_place else tensor.view_as(tensor)
        if not (in_place and self.covers(tensor)):
            self.separate(result)
        self.assign(result, typed, "relabels it to another mesh", [tensor])
        return result

    def tracks_backward(self) -> bool:
        return any(isinstance(mode, CheckerMode) for mode in _torch.mode_stack())

    @contextmanager
    def retyped(self, tensor: Tensor, typed: Typed, note: str) -> Iterator[None]:
        own = plain_types.metadata_of(tensor)
        self.separate(tensor)
        self.assign(tensor, typed, note)
        try:
            yield
        finally:
            vars(_torch.unwrapped(tensor))[plain_types.ATTRIBUTE] = own


PLAIN = PlainAdapter()


def adapter_of(tensor: object) -> TensorAdapter:
    return getattr(type(tensor), "_spmd_adapter", PLAIN)


def is_remote(tensor: object) -> bool:
    return adapter_of(tensor).is_remote


def holder_of(tensor: Tensor) -> Tensor:
    """Inside ``vmap`` or ``grad``, the types of a remote tensor are beneath its wrappers."""
    inner = _torch.unwrapped(tensor) if isinstance(tensor, Tensor) else tensor
    return inner if is_remote(inner) else tensor


def is_typed(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and adapter_of(value).is_typed(value)


def typed_of(tensor: Tensor) -> Typed:
    return adapter_of(tensor).typed(tensor)


def operand_of(tensor: Tensor, name: str = "x") -> Operand:
    return adapter_of(tensor).operand(tensor, name)


def shared_types_of(value: object) -> SharedTypes | None:
    return adapter_of(value).metadata(value).storage if is_typed(value) else None


def tensors_in(tree: object) -> list[Tensor]:
    return [leaf for leaf in _torch.tree_leaves(tree) if isinstance(leaf, Tensor)]
