"""What the type rules are given, and the `Violation` that they raise."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from regent._ir.axis_types import Axis, AxisTypes, V
from regent._ir.specs import Spec

#: For each dimension, the axes that shard it, outermost first. None if nothing is known.
#: Inside a composite operator an entry can also be `partitions.Strided` or `partitions.FREE`.
Partition: TypeAlias = tuple[Any, ...] | None


class Typed(NamedTuple):
    types: AxisTypes
    partition: Partition = None

    def shards(self) -> dict[Axis, int]:
        """The dimension that each axis shards. A write to an alias may have ended that."""
        entries = enumerate(self.partition or ())
        found = {axis: dim for dim, entry in entries if type(entry) is tuple for axis in entry}
        return {axis: dim for axis, dim in found.items() if self.types.on(axis) is V}

    def entries(self, ndim: int) -> list[tuple[Axis, ...]]:
        shards = self.shards()
        return [tuple(axis for axis in shards if shards[axis] == dim) for dim in range(ndim)]

    def show(self) -> str:
        shards = self.shards()
        types: Mapping[Axis, object] = {
            axis: f"S({shards[axis]})" if axis in shards else typ
            for axis, typ in self.types.by_axis.items()
        }
        listed = ", ".join(f"{axis}: {types[axis]}" for axis in sorted(types, key=str))
        return f"{{{listed}}}" if types else "constant" if self.types.constant else "untyped"


_partitions: dict[tuple[object, ...], Partition] = {}


def partition_of(entries: Sequence[object]) -> Partition:
    """Interned, so that a cache key can hold its id."""
    return _partitions.setdefault(tuple(entries), tuple(entries)) if any(entries) else None


class Operand(NamedTuple):
    name: str
    spec: Spec
    types: AxisTypes
    partition: Partition = None
    requires_grad: bool = False
    #: Whether it is all of the memory that its types describe.
    covers: bool = False
    #: Equal for the operands of a call that are views of each other, where that matters.
    alias_group: int | None = None

    @property
    def typed(self) -> Typed:
        return Typed(self.types, self.partition)


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def first_aliases(storages: Sequence[Hashable]) -> tuple[int, ...] | None:
    """For operands with these `storages`, the first that shares each. None if none is shared."""
    if len(set(storages)) == len(storages):
        return None
    first: dict[Hashable, int] = {}
    return tuple([first.setdefault(storage, at) for at, storage in enumerate(storages)])


class CheckMode(enum.IntEnum):
    CHECKED = 0
    #: Inside the forward of an undeclared autograd function, where grad mode is off although
    #: a gradient will flow.
    TRANSPARENT = 1
    #: Under ``no_typecheck``, and in backward.
    UNCHECKED = 2


class Setup(NamedTuple):
    """All that a verdict depends on besides the call."""

    #: The axes of the current mesh.
    axes: tuple[Axis, ...] = ()
    strict: bool = False
    #: Whether shards must give the shards of what full tensors would, but along `local_axes`.
    is_global: bool = False
    local_axes: frozenset[Axis] = frozenset()
    #: Whether undeclared axes are tolerated, as they are on remote tensors.
    gradual: bool = False
    check_mode: CheckMode = CheckMode.CHECKED
    grad_enabled: bool = True

    def needs_grad(self, operand: Operand) -> bool:
        if self.check_mode is CheckMode.TRANSPARENT:
            return operand.requires_grad or operand.types.pinned
        return operand.requires_grad and self.grad_enabled

    def checks_shards(self, axis: Axis) -> bool:
        return self.is_global and axis not in self.local_axes


class Violation(Exception):
    """A call that its types forbid.

    The texts may mention ``{call}``, ``{op}``, ``{axis}``, and the culprits as ``{0}``, ``{1}``.
    """

    def __init__(
        self, axis: Axis, problem: str, why: str, remedy: str = "", culprits: Sequence[int] = (0,)
    ) -> None:
        super().__init__(problem)
        self.axis = axis
        #: Positions among the operands.
        self.culprits = tuple(culprits)
        self.problem, self.why, self.remedy = problem, why, remedy


class ShardOrderViolation(Violation):
    """A collective that would leave a dimension's shards out of order."""


def untyped(axis: Axis, position: int) -> Violation:
    return Violation(
        axis,
        "{call} needs the type of {0} on axis {axis}, and it has none.",
        "Nothing in its data says whether the ranks hold copies, shards or terms of a sum.",
        'Declare it, as in assert_type({0}, {{{axis}: R}}), or use strict_mode="permissive".',
        culprits=[position],
    )


def severed(position: int) -> Violation:
    return Violation(
        None,
        "{call} differentiates {0}, which a collective has overwritten behind autograd's back.",
        "Backward would skip that collective, so the gradient would lack its reduction.",
        "Use the collectives of regent.spmd, out of place, or overwrite a clone.",
        culprits=[position],
    )
