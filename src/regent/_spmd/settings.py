"""The two settings that typed code runs in: plain tensors on a rank, and remote tensors.

Everything above this module is written once, against `Setting` and `AxisGroup`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from regent import _torch
from regent._common.call_sites import Site, call_site
from regent._ir.specs import Spec
from regent._ir.types import Axis, AxisTypes
from regent._spmd import ambient
from regent._typecheck.operands import Operand, Partition, Setup, Typed

#: For each axis, the line where its type arose, and what that line did.
Origins: TypeAlias = Mapping[Axis, tuple[Site, str]]


class SharedTypes(Protocol):
    """The types that a tensor shares with its views."""

    origins: Origins

    @property
    def types(self) -> AxisTypes: ...


class TensorType(Protocol):
    """A tensor's own part of its type."""

    partition: Partition

    @property
    def storage(self) -> SharedTypes: ...


class Trusted(torch.autograd.Function):
    """Base of Regent's own autograd functions, which type their results themselves."""


class AxisGroup(Protocol):
    """The ranks along one axis. ``rows`` has one entry along its first dimension for each."""

    size: int

    @property
    def is_real(self) -> bool:
        """False if it only pretends to communicate."""

    def sum(self, tensor: Tensor, in_place: bool = False) -> Tensor: ...

    def gather(self, tensor: Tensor) -> Tensor: ...

    def scatter(self, rows: Tensor) -> Tensor:
        """The sum of the rows that the ranks have for this one."""

    def exchange(self, rows: Tensor) -> Tensor: ...

    def index(self, like: Tensor) -> int | Tensor:
        """This rank's position. Only where it is an int may ranks hold different shapes."""

    def exchange_uneven(
        self, tensor: Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> Tensor: ...


class Setting:
    #: Whether checking is always on, and tolerates what was never declared.
    gradual: bool

    def label(self, tensor: Tensor) -> TensorType:
        raise NotImplementedError

    def is_typed(self, tensor: Tensor) -> bool:
        """Whether there is anything to check or to update about `tensor`."""
        raise NotImplementedError

    def axes(self, tensor: Tensor) -> tuple[Axis, ...]:
        """Those of the mesh, without any of size 1."""
        raise NotImplementedError

    def resolve(self, tensor: Tensor, axis: Any) -> tuple[Axis, ...]:
        """The axes that what the script calls `axis` consists of, outermost first."""
        raise NotImplementedError

    def team(self, tensor: Tensor, axis: Any) -> AxisGroup:
        raise NotImplementedError

    def store(self, tensor: Tensor, types: AxisTypes, is_claim: bool = True) -> None:
        """Change the types of `tensor` and its views. Without `is_claim`, data stays as known."""
        raise NotImplementedError

    def separate(self, tensor: Tensor) -> None:
        """Give `tensor` a storage of its own over the same memory."""
        raise NotImplementedError

    def covers(self, tensor: Tensor) -> bool:
        """Whether `tensor` is all of the memory that its storage describes."""
        raise NotImplementedError

    def overlapping(self, tensor: Tensor) -> list[AxisTypes]:
        """The types of the other live storages over the memory of `tensor`."""
        raise NotImplementedError

    def regrouped(self, tensor: Tensor, target: Any, in_place: bool) -> Tensor:
        """`tensor`, typed in terms of another mesh over the same ranks."""
        raise NotImplementedError

    def tracks_backward(self) -> bool:
        """Whether the operators of the running backward pass give their results types."""
        return True

    def any_rank(self, flag: Tensor) -> bool:
        """Whether a one-element tensor is true, on any of the ranks that this script drives."""
        return bool(flag)

    def lend(self, tensor: Tensor, typed: Typed, note: str) -> AbstractContextManager[None]:
        """Have this one tensor object carry `typed` for the length of the block."""
        raise NotImplementedError

    # The rest is the same in both.

    def is_checked(self, tensor: Tensor) -> bool:
        return ambient.here.checking or (self.gradual and self.is_typed(tensor))

    def setup(self, tensor: Tensor) -> Setup:
        return ambient.setup(self.axes(tensor), self.gradual)

    def typed(self, tensor: Tensor) -> Typed:
        label = self.label(tensor)
        return Typed(label.storage.types, None if _torch.is_batched(tensor) else label.partition)

    def has_typed_leaves(self, root: Tensor) -> bool:
        return self.is_typed(root)

    @staticmethod
    def spec(tensor: Tensor) -> Spec:
        strides = tensor.stride() if tensor.layout == torch.strided else None
        return Spec(tensor.shape, strides, tensor.dtype, tensor.device)

    def operand(self, tensor: Tensor, name: str = "x") -> Operand:
        spec = self.spec(tensor)
        return Operand(name, spec, *self.typed(tensor), tensor.requires_grad, self.covers(tensor))

    def assign(self, tensor: Tensor, typed: Typed, note: str, since: Sequence[Tensor] = ()) -> None:
        """Retype `tensor` with its views. Types that one of `since` has too arose where its did."""
        storages = [setting_of(source).label(source).storage for source in (*since, tensor)]
        origins = Lineage.of(typed.types, [storage.types for storage in storages], note).trace(
            storages
        )
        self.store(tensor, typed.types)
        label = self.label(tensor)
        label.storage.origins = origins
        if not _torch.is_batched(tensor):
            label.partition = typed.partition

    def use(self, tensor: Tensor, types: AxisTypes) -> None:
        """Record what a differentiable use has settled about `tensor`."""
        storage = self.label(tensor).storage
        if types is not storage.types:
            storage.origins = Lineage.of(types, [storage.types], FIRST_USE).trace([storage])
            self.store(tensor, types, is_claim=False)


FIRST_USE = "differentiates it undeclared, so each rank owns its copy"


class Lineage(NamedTuple):
    """Where a call's result gets each of its types from. Decided once for each plan."""

    #: The operand that has the same type on an axis, or None if the call makes it so.
    sources: dict[Axis, int | None]
    note: str
    #: The one operand that it takes everything from, or -1.
    heir: int

    @staticmethod
    def of(result: AxisTypes, operands: Sequence[AxisTypes], note: str) -> Lineage:
        def source(axis: Axis) -> int | None:
            alike = (at for at, k in enumerate(operands) if k.declared(axis) is result.on(axis))
            return next(alike, None)

        sources = {axis: source(axis) for axis in result.by_axis if axis not in result.loose}
        heirs = (
            at
            for at, types in enumerate(operands)
            if all(types.declared(axis) is result.on(axis) for axis in sources)
        )
        return Lineage(sources, note, next(heirs, -1))

    def trace(self, storages: Sequence[SharedTypes], site: Site = None) -> Origins:
        if self.heir >= 0:
            return storages[self.heir].origins
        own = (site or call_site(), self.note)
        sources = self.sources.items()
        return {a: own if at is None else storages[at].origins.get(a, own) for a, at in sources}


#: By tensor class. Whatever class is absent is plain.
SETTINGS: dict[type | None, Setting] = {}


def setting_of(tensor: Tensor) -> Setting:
    return getattr(type(tensor), "_spmd_setting", None) or SETTINGS[None]
