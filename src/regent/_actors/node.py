"""This process's place among all that exchange calls: the controller and every worker.

A call names a target in the receiving process. Actors, ports and the engine's own services are
all targets. Every call gets exactly one reply, or else its wire is lost, so no caller is left
waiting for a process that has died.
"""

from __future__ import annotations

import enum
import os
import threading
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from regent._actors import encoding
from regent._common.machine import this_host
from regent._rpc.buffers import Cargo, Parts
from regent._rpc.local_connections import Switchboard, Wire

if TYPE_CHECKING:
    from regent._rpc.curve import Key
    from regent._rpc.remote_connections import RemoteListener

CALL, REPLY, PROBE = range(3)
#: A controller's socket is named this, then its pid, by which ``regent status`` finds it.
CONTROLLER = "regent-controller-"


class Address(NamedTuple):
    #: Equal for processes that can reach each other's Unix sockets.
    host: str
    name: str
    #: Where it listens for other hosts, as pairs of a key's realm and an endpoint.
    endpoints: tuple[tuple[str, str], ...] = ()


class CallOutcome(enum.IntEnum):
    RETURNED = 0
    #: The cargo is a `Raised`.
    RAISED = 1
    #: The cargo is the rest of a sentence about the target.
    REFUSED = 2
    #: The cargo is the `Raised` that ended the actor.
    ENDED = 3


class IncomingCall:
    """A call, as its receiver has it."""

    __slots__ = ("id", "method", "options", "parts", "port", "wire")

    def __init__(self, wire: Wire, id_: int, method: str, options: Any, parts: Any) -> None:
        self.wire = wire
        self.id = id_
        self.method = method
        self.options = options
        #: Where its reply is to come through, if not from its endpoint's return.
        self.port: Any = None
        self.parts: Parts | OSError = parts

    def reply(self, cargo: Cargo = encoding.NOTHING, outcome: int = 0, backlog: int = 0) -> None:
        self.wire.send((REPLY, self.id, int(outcome), backlog), cargo)

    def refuse(self, reason: str) -> None:
        self.reply(encoding.dumps(reason), CallOutcome.REFUSED)


class CallTarget:
    """Its methods are called on a reading thread, which they must not block."""

    def deliver(self, letter: IncomingCall) -> None:
        raise NotImplementedError

    def probe(self, wire: Wire, call: int, trail: tuple[Any, ...]) -> None:
        """Somebody has been waiting for `call`, and asks whether that is a deadlock."""

    def hung_up(self, wire: Wire) -> None:
        """The process at the other end is gone."""


class Expected(Protocol):
    wire: Wire | None

    def answer(self, outcome: int, backlog: int, parts: Parts | OSError) -> None: ...

    def abandon(self) -> None: ...


class RpcNode:
    def __init__(self) -> None:
        self.targets: dict[str, CallTarget] = {}
        self.expected: dict[int, Expected] = {}
        #: Called before an endpoint's reply leaves.
        self.before_reply: Callable[[], object] = bool
        self.is_forked = False
        self._name = ""
        self._board: Switchboard | None = None
        self._exchanges: dict[str, RemoteListener] = {}
        self._wires: dict[Address, Wire] = {}
        self._past_traffic: Counter[Address] = Counter()
        self._lock = threading.RLock()

    def open(self, name: str = "") -> Switchboard:
        if self.is_forked:
            raise RuntimeError("a forked process cannot use its parent's actors, ports or buffers")
        with self._lock:
            if self._board is None:
                self._name = name or f"{CONTROLLER}{os.getpid()}-{os.urandom(12).hex()}"
                self._board = Switchboard(self._name, self)
            return self._board

    def join(self, key: Key, interface: str, port: int = 0) -> None:
        """Also listen for, and call, the holders of `key` on other hosts."""
        from regent._rpc.remote_connections import RemoteListener

        with self._lock:
            if key.realm not in self._exchanges:
                self._exchanges[key.realm] = RemoteListener(key, interface, port, self)

    @property
    def address(self) -> Address:
        self.open()
        endpoints = tuple((realm, e.endpoint) for realm, e in list(self._exchanges.items()))
        return Address(this_host(), self._name, endpoints)

    def soon(self, chore: Callable[[], object]) -> None:
        self.open().chores.add(chore)

    def wire_to(self, address: Address) -> Wire:
        """After a loss it connects anew, because the process may have been replaced."""
        wire = self._wires.get(address)
        if wire is None or wire.is_lost:
            board = self.open()
            with self._lock:
                wire = self._wires.get(address)
                if wire is None or wire.is_lost:
                    self._past_traffic[address] += wire.traffic if wire else 0
                    wire = self._wires[address] = self._connect(board, address)
        return wire

    def has_lost(self, address: Address) -> bool:
        wire = self._wires.get(address)
        return wire is not None and wire.is_lost

    def _connect(self, board: Switchboard, address: Address) -> Wire:
        if address.host == this_host():
            return board.connect(address.name)
        for realm, endpoint in address.endpoints:
            if realm in self._exchanges:
                return self._exchanges[realm].connect(endpoint)
        raise ConnectionError(
            "that process is on another host, and this one does not have its job's key. "
            "Start both meshes with the same launcher."
        )

    def traffic(self, address: Address) -> int:
        """The bytes of this process's calls to `address`, and of their replies."""
        wire = self._wires.get(address)
        return self._past_traffic[address] + (wire.traffic if wire else 0)

    def heard(self, wire: Wire, header: tuple[Any, ...], parts: Parts | OSError) -> None:
        if header[0] == REPLY:
            if call := self.expected.pop(header[1], None):
                call.answer(header[2], header[3], parts)
            return
        kind, id_, name, method, options = header
        target = self.targets.get(name)
        if kind == PROBE:
            if target is not None:
                target.probe(wire, id_, options)
        elif target is None:
            IncomingCall(wire, id_, method, options, parts).refuse(
                "was stopped, or its process replaced"
            )
        else:
            letter = IncomingCall(wire, id_, method, options, parts)
            try:
                target.deliver(letter)
            except Exception as error:  # Such as a process that can start no more threads.
                letter.refuse(f"could not take the call: {error!r}")

    def lost(self, wire: Wire) -> None:
        for id_, call in self.expected.copy().items():
            if call.wire is wire and self.expected.pop(id_, None) is not None:
                call.abandon()
        for target in list(self.targets.values()):
            target.hung_up(wire)

    def leave_if_forked(self) -> None:
        """A child that an endpoint forked has come back to the engine, and must not answer."""
        if self.is_forked:
            os._exit(0)

    def disown(self) -> None:
        if self._board is not None:
            self.is_forked, self._lock = True, threading.RLock()
            self._board.disown()
            for wire in self._wires.values():
                wire.is_lost = True


here = RpcNode()
os.register_at_fork(after_in_child=here.disown)
