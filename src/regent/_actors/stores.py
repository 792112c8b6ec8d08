"""Named tables of keys and values, in which the members of a communicator find each other.

Any process can serve them, over the wires that it already has. It all runs on the reading threads:
a call that has to wait is parked, and answered by the call that brings what it waits for.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from regent._actors import encoding
from regent._actors.call_queues import service
from regent._actors.node import Address, CallOutcome, CallTarget, IncomingCall, here
from regent._actors.runner import failure
from regent._common.future import Future
from regent._rpc.local_connections import Wire

STORES = "stores"
_PARKED = object()


@dataclass
class _StoreTable:
    values: dict[str, bytes] = field(default_factory=dict)
    #: Each with what gives its answer, or `_PARKED` while there is none.
    parked: dict[IncomingCall, Callable[[], Any]] = field(default_factory=dict)
    #: By rank, if it came of a meeting.
    members: dict[int, Wire] = field(default_factory=dict)
    #: Why nobody is to wait in it any more.
    fault: str = ""


class _Stores(CallTarget):
    """Each public method below `hung_up` is a request. Its first argument names a table."""

    def __init__(self) -> None:
        self._tables: dict[str, _StoreTable] = {}
        self._meetings: dict[str, dict[int, IncomingCall]] = {}
        self._lock = threading.RLock()

    def deliver(self, letter: IncomingCall) -> None:
        with self._lock:
            try:
                (name, *args), _ = encoding.loads(letter.parts)
                table = self._tables.setdefault(name, _StoreTable())
                try:
                    result = getattr(self, letter.method)(table, letter, *args)
                finally:
                    self._settle(name, table)
            except Exception as error:
                return _fail(letter, error)
            if result is not _PARKED:
                letter.reply(encoding.dumps(result))

    def _settle(self, name: str, table: _StoreTable) -> None:
        for letter, attempt in list(table.parked.items()):
            if (result := attempt()) is not _PARKED:
                table.parked.pop(letter, None)
                letter.reply(encoding.dumps(result))
            elif table.fault:
                table.parked.pop(letter, None)
                _fail(letter, ConnectionError(table.fault))
        if not (table.values or table.parked or table.members):
            self._tables.pop(name, None)

    def _withdraw(self, is_meant: Callable[[IncomingCall], bool]) -> None:
        gone = [(t.parked, k, k) for t in self._tables.values() for k in t.parked if is_meant(k)]
        seats = [(m, r, k) for m in self._meetings.values() for r, k in m.items() if is_meant(k)]
        for holder, key, letter in list[Any]((*gone, *seats)):
            holder.pop(key, None)
            letter.refuse("was told not to wait any longer")
        self._meetings = {topic: seated for topic, seated in self._meetings.items() if seated}

    def hung_up(self, wire: Wire) -> None:
        with self._lock:
            self._withdraw(lambda letter: letter.wire is wire)
            for name, table in list(self._tables.items()):
                for rank in [rank for rank, its in table.members.items() if its is wire]:
                    table.fault = table.fault or f"the process of rank {rank} is gone"
                    self.leave(table, None, rank)
                self._settle(name, table)

    # What `torch.distributed.Store` has.

    def set(self, table: _StoreTable, _: IncomingCall, key: str, value: bytes) -> None:
        table.values[key] = value

    def get(self, table: _StoreTable, letter: IncomingCall, keys: Sequence[str]) -> Any:
        def attempt() -> Any:
            is_ready = self.check(table, letter, keys)
            return [table.values[key] for key in keys] if is_ready else _PARKED

        table.parked[letter] = attempt
        return _PARKED

    def wait(self, table: _StoreTable, letter: IncomingCall, keys: Sequence[str]) -> Any:
        table.parked[letter] = lambda: None if self.check(table, letter, keys) else _PARKED
        return _PARKED

    def check(self, table: _StoreTable, _: IncomingCall, keys: Sequence[str]) -> bool:
        return all(key in table.values for key in keys)

    def add(self, table: _StoreTable, _: IncomingCall, key: str, amount: int) -> int:
        total = int(table.values.get(key, b"0")) + amount
        table.values[key] = str(total).encode()
        return total

    def append(self, table: _StoreTable, _: IncomingCall, key: str, value: bytes) -> None:
        table.values[key] = table.values.get(key, b"") + value

    def compare_set(
        self, table: _StoreTable, _: IncomingCall, key: str, old: bytes, new: bytes
    ) -> bytes:
        if table.values.get(key, b"") == old:
            table.values[key] = new
        return table.values.get(key, old)

    def delete_key(self, table: _StoreTable, _: IncomingCall, key: str) -> bool:
        return table.values.pop(key, None) is not None

    def num_keys(self, table: _StoreTable, _: IncomingCall) -> int:
        return len(table.values)

    # A table's life.

    def cancel(self, _: _StoreTable, letter: IncomingCall, id_: int) -> None:
        self._withdraw(lambda parked: parked.wire is letter.wire and parked.id == id_)

    def free(self, table: _StoreTable, _: IncomingCall | None) -> None:
        table.fault = table.fault or "the store was freed"
        table.values.clear()
        table.members.clear()

    def meet(self, _: _StoreTable, letter: IncomingCall, topic: str, rank: int, size: int) -> Any:
        """Once all ranks have come, tell each the name of a new table that has them as members.

        So ranks agree on a fresh name although some were restarted and have lost count.
        """
        seated = self._meetings.setdefault(topic, {})
        if earlier := seated.get(rank):
            earlier.refuse(f"has had a later call from rank {rank}")
        seated[rank] = letter
        if len(seated) == size:
            del self._meetings[topic]
            name = f"{topic}/{os.urandom(8).hex()}"
            self._tables[name] = _StoreTable(members={at: its.wire for at, its in seated.items()})
            for waiting in seated.values():
                waiting.reply(encoding.dumps(name))
        return _PARKED

    def leave(self, table: _StoreTable, letter: IncomingCall | None, rank: int) -> None:
        """The last member to leave frees it."""
        table.members.pop(rank, None)
        if not table.members:
            self.free(table, letter)

    def spoil(self, table: _StoreTable, _: IncomingCall, fault: str) -> None:
        table.fault = table.fault or fault

    def watch(self, table: _StoreTable, letter: IncomingCall, rank: int) -> Any:
        """Answered with None once `rank` has left, unless there is a fault before that."""
        table.parked[letter] = lambda: (table.fault or _PARKED) if rank in table.members else None
        return _PARKED


def _fail(letter: IncomingCall, error: Exception) -> None:
    letter.reply(failure(letter.method, error), CallOutcome.RAISED)


here.targets[STORES] = _Stores()


def free(address: Address, name: str) -> Future[None]:
    """Drop the entries that the process at `address` has under `name`, and fail the waits there."""
    return service(address, STORES).ask("free", name)
