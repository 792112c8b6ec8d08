"""Named tables of keys and values, in which the members of a communicator find each other.

Any process can serve them, over the connections that it already has. It all runs on the reading
threads: a call that has to wait is parked, and answered by the call that brings what it waits for.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Sequence

from regent._actors import encoding
from regent._actors.node import CallOutcome, CallTarget, IncomingCall, here
from regent._actors.runner import failure
from regent._rpc.connections import Connection

STORES = "stores"
_PARKED = object()


class _StoreTable:
    """Each method is a request. One that returns `_PARKED` is tried again after every change."""

    def __init__(self, members: dict[int, Connection]) -> None:
        self.values: dict[str, bytes] = {}
        self.parked: dict[IncomingCall, Callable[[], object]] = {}
        #: By rank, if it came from a rendezvous.
        self.members = members
        #: Why nobody is to wait in it any more.
        self.fault = ""

    # What `torch.distributed.Store` has.

    def set(self, key: str, value: bytes) -> None:
        self.values[key] = value

    def get(self, keys: Sequence[str]) -> object:
        return [self.values[key] for key in keys] if self.check(keys) else _PARKED

    def wait(self, keys: Sequence[str]) -> object:
        return None if self.check(keys) else _PARKED

    def check(self, keys: Sequence[str]) -> bool:
        return all(key in self.values for key in keys)

    def add(self, key: str, amount: int) -> int:
        total = int(self.values.get(key, b"0")) + amount
        self.values[key] = str(total).encode()
        return total

    def append(self, key: str, value: bytes) -> None:
        self.values[key] = self.values.get(key, b"") + value

    def compare_set(self, key: str, old: bytes, new: bytes) -> bytes:
        if self.values.get(key, b"") == old:
            self.values[key] = new
        return self.values.get(key, old)

    def delete_key(self, key: str) -> bool:
        return self.values.pop(key, None) is not None

    def num_keys(self) -> int:
        return len(self.values)

    # Its lifecycle.

    def poison(self, fault: str) -> None:
        self.fault = self.fault or fault

    def free(self) -> None:
        self.poison("the store was freed")
        self.values.clear()
        self.members.clear()

    def leave(self, rank: int) -> None:
        """The last member to leave frees it."""
        self.members.pop(rank, None)
        if not self.members:
            self.free()

    def watch(self, rank: int) -> object:
        """Answered with None once `rank` has left, unless there is a fault before that."""
        return (self.fault or _PARKED) if rank in self.members else None


class _StoreService(CallTarget):
    """A request's first argument names a table."""

    def __init__(self) -> None:
        self._tables: dict[str, _StoreTable] = {}
        #: The calls that wait in a rendezvous, by its topic and their rank.
        self._arrived: dict[tuple[str, int], IncomingCall] = {}
        self._lock = threading.RLock()

    def deliver(self, call: IncomingCall) -> None:
        with self._lock:
            (name, *args), _ = encoding.loads(call.parts)
            if call.method == "rendezvous":
                return self._rendezvous(call, *args)
            table = self._tables.setdefault(name, _StoreTable({}))
            if call.method == "cancel":
                self._withdraw(lambda c: c.connection is call.connection and c.id == args[0])
                call.reply()
            else:
                self._attempt(table, call, functools.partial(getattr(table, call.method), *args))
            self._settle(name, table)

    @staticmethod
    def _attempt(table: _StoreTable, call: IncomingCall, request: Callable[[], object]) -> None:
        try:
            if (result := request()) is not _PARKED:
                return call.reply(encoding.dumps(result))
            if table.fault:
                raise ConnectionError(table.fault)
            table.parked[call] = request
        except Exception as error:
            call.reply(failure(call.method, error), CallOutcome.RAISED)

    def _settle(self, name: str, table: _StoreTable) -> None:
        for call in list(table.parked):
            self._attempt(table, call, table.parked.pop(call))
        if not (table.values or table.parked or table.members):
            del self._tables[name]

    def _withdraw(self, is_meant: Callable[[IncomingCall], bool]) -> None:
        gone = [call for call in self._arrived.values() if is_meant(call)]
        self._arrived = {key: call for key, call in self._arrived.items() if not is_meant(call)}
        for table in self._tables.values():
            gone += filter(is_meant, table.parked)
            table.parked = {call: r for call, r in table.parked.items() if not is_meant(call)}
        for call in gone:
            call.refuse("was told not to wait any longer")

    def on_disconnect(self, connection: Connection) -> None:
        with self._lock:
            self._withdraw(lambda call: call.connection is connection)
            for name, table in list(self._tables.items()):
                for rank in [rank for rank, its in table.members.items() if its is connection]:
                    table.poison(f"the process of rank {rank} is gone")
                    table.leave(rank)
                self._settle(name, table)

    def _rendezvous(self, call: IncomingCall, topic: str, rank: int, size: int) -> None:
        """Once all ranks have come, tell each the name of a new table that has them as members.

        So ranks agree on a fresh name although some were restarted and have lost count.
        """
        if earlier := self._arrived.get((topic, rank)):
            earlier.refuse(f"has had a later call from rank {rank}")
        self._arrived[topic, rank] = call
        if all((topic, at) in self._arrived for at in range(size)):
            calls = [self._arrived.pop((topic, at)) for at in range(size)]
            name = f"{topic}/{os.urandom(8).hex()}"
            self._tables[name] = _StoreTable(dict(enumerate(each.connection for each in calls)))
            for waiting in calls:
                waiting.reply(encoding.dumps(name))


def serve() -> None:
    here.serve(STORES, _StoreService())
