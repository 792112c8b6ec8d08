"""Copies of chunks in a worker's memory, and the services that move them beside its streams.

Importing this module starts them. The shelf itself never waits for another process, so two
workers can copy from each other at once.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from regent._actors.call_queues import PendingCall, service
from regent._actors.node import Address, here
from regent._actors.runner import Runner
from regent._checkpoint import records
from regent._checkpoint.members import UNREACHABLE, Member
from regent._common.errors import WorkerLostError

SHELF, PORTER, SCRIBE = "checkpoint-shelf", "checkpoint-porter", "checkpoint-scribe"
#: Whose chunks they are, and which of its saves they belong to.
Lot: TypeAlias = tuple[bytes, int]

_lots: dict[Lot, dict[int, torch.Tensor]] = {}


def ask(address: Address, target: str, method: str, *args: Any) -> PendingCall:
    line = service(address, target)
    line.address = address  # A replacement has the same name, and may listen elsewhere.
    return line.ask(method, *args)


def stock(lot: Lot, chunks: Iterable[tuple[int, torch.Tensor]]) -> None:
    _lots.setdefault(lot, {}).update(chunks)


def discard(members: Iterable[Member], owner: bytes, below: float, spared: int = -1) -> None:
    """Have `members` free the owner's earlier lots. It does not wait."""
    for member in members:
        if member.is_alive:
            ask(member.address, SHELF, "drop", owner, below, spared)


def _fetch(address: Address, lot: Lot, numbers: Sequence[int]) -> list[torch.Tensor]:
    if address.name == here.address.name:
        return _Shelf().get(lot, numbers)
    return ask(address, SHELF, "get", lot, numbers).result()


class Shelved(NamedTuple):
    """A chunk that each of these processes has."""

    lot: Lot
    number: int
    addresses: Sequence[Address]

    def read(self) -> torch.Tensor:
        me = here.address
        *nearer, last = sorted(self.addresses, key=lambda a: (a.name != me.name, a.host != me.host))
        for address in nearer:
            try:
                return _fetch(address, self.lot, [self.number])[0]
            except UNREACHABLE:
                continue
        return _fetch(last, self.lot, [self.number])[0]


class _Shelf:
    def get(self, lot: Lot, numbers: Sequence[int]) -> list[torch.Tensor]:
        try:
            return [_lots[lot][number] for number in numbers]
        except KeyError:
            raise WorkerLostError("the process that had a copy has been replaced") from None

    def drop(self, owner: bytes, below: float, spared: int) -> None:
        for lot in list(_lots):
            if lot[0] == owner and spared != lot[1] < below:
                del _lots[lot]


class _Porter:
    def copy(self, lot: Lot, source: Address, numbers: Sequence[int]) -> None:
        """Clones, because what arrives may be a mapping of memory that its sender owns."""
        copies = [chunk.clone() for chunk in _fetch(source, lot, numbers)]
        stock(lot, zip(numbers, copies, strict=True))


class _Scribe:
    def write(self, lot: Lot, stem: str, numbers: Sequence[int]) -> dict[int, records.ChunkRecord]:
        return records.write(stem, ((number, _lots[lot].pop(number)) for number in numbers))


for _name, _service in ((SHELF, _Shelf()), (PORTER, _Porter()), (SCRIBE, _Scribe())):
    here.targets[_name] = Runner(_service)
