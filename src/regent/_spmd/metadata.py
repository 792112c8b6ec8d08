"""What both adapters record of a tensor's types, including the lines where they arose."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from regent._common.call_sites import Site, call_site
from regent._ir.axis_types import Axis, AxisTypes
from regent._typecheck.operands import Partition

#: For each axis, the line where its type arose, and what that line did.
Origins: TypeAlias = Mapping[Axis, tuple[Site, str]]


class SharedTypes(Protocol):
    """The types that a tensor shares with its views."""

    origins: Origins

    @property
    def types(self) -> AxisTypes: ...


class TensorType(Protocol):
    """A tensor's own partition, and the types that it shares with its views."""

    partition: Partition

    @property
    def storage(self) -> SharedTypes: ...


class Provenance(NamedTuple):
    """Where a call's result gets each of its types from. Decided once for each plan."""

    #: The operand that has the same type on an axis, or None if the call makes it so.
    sources: dict[Axis, int | None]
    note: str
    #: The one operand that it takes everything from, or -1.
    inherits_from: int

    @staticmethod
    def of(result: AxisTypes, operands: Sequence[AxisTypes], note: str) -> Provenance:
        def source(axis: Axis) -> int | None:
            alike = (at for at, k in enumerate(operands) if k.declared(axis) is result.on(axis))
            return next(alike, None)

        sources = {axis: source(axis) for axis in result.by_axis if axis not in result.loose}
        wanted = [result.on(axis) for axis in sources]
        heirs = (at for at, k in enumerate(operands) if [*map(k.declared, sources)] == wanted)
        return Provenance(sources, note, next(heirs, -1))

    def trace(self, storages: Sequence[SharedTypes], site: Site = None) -> Origins:
        if self.inherits_from >= 0:
            return storages[self.inherits_from].origins
        own = (site or call_site(), self.note)
        sources = self.sources.items()
        return {a: own if at is None else storages[at].origins.get(a, own) for a, at in sources}
