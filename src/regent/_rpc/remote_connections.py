"""Direct connections between processes on different hosts, for actors. One thread owns them."""

from __future__ import annotations

import functools
import pickle
import threading
import time
from collections.abc import Callable
from typing import Any

import zmq

from regent._rpc import buffers as cargoes
from regent._rpc import curve
from regent._rpc.buffers import Cargo
from regent._rpc.local_connections import Chores, Listener, Wire, guarded

#: How often the listening end checks that its callers are still connected.
_ROLL_CALL_SECONDS = 1.0


class _FarWire(Wire):
    socket: zmq.Socket[bytes]

    def __init__(self, exchange: RemoteListener, identity: list[bytes]) -> None:
        super().__init__()
        self.identity = identity
        self._exchange = exchange

    def send(self, header: tuple[Any, ...], cargo: Cargo, may_wait: bool = False) -> None:
        self.traffic += cargo.nbytes
        self._exchange.chores.add(functools.partial(self._transmit, header, cargo))

    def _transmit(self, header: tuple[Any, ...], cargo: Cargo) -> None:
        bulk = curve.frames(cargo.file.mapping()) if cargo.file else []
        self.write([pickle.dumps((header, cargo.contents), pickle.HIGHEST_PROTOCOL), *bulk])

    def write(self, frames: list[Any]) -> None:
        try:
            if not self.is_lost:
                self.socket.send_multipart([*self.identity, *frames], zmq.NOBLOCK)
        except zmq.ZMQError:
            if self.identity:  # The dialling end hears of it from its monitor.
                self._exchange.forget(self)


class RemoteListener:
    """Listens on one interface for the holders of `key`, and dials them."""

    def __init__(self, key: curve.Key, interface: str, port: int, listener: Listener) -> None:
        self.chores = Chores()
        self._key, self._listener = key, listener
        self._router = key.serve(f"tcp://{interface}:{port or '*'}")
        self.endpoint: str = self._router.last_endpoint.decode()  # type: ignore[union-attr, unused-ignore]
        self._callers: dict[bytes, _FarWire] = {}
        self._poller = zmq.Poller()
        self._readers: dict[Any, Callable[[], None]] = {}
        self._watch(self._router, self._hear_caller)
        self._watch(self.chores.descriptor, self.chores.run)
        threading.Thread(target=self._run, name="regent-exchange", daemon=True).start()

    def _watch(self, source: Any, reader: Callable[[], None]) -> None:
        self._readers[source] = reader
        self._poller.register(source, zmq.POLLIN)

    def connect(self, endpoint: str) -> Wire:
        wire = _FarWire(self, [])
        self.chores.add(functools.partial(self._dial, wire, endpoint))
        return wire

    def _dial(self, wire: _FarWire, endpoint: str) -> None:
        try:
            socket, monitor = self._key.dial(endpoint)
        except (OSError, zmq.ZMQError):
            return self.forget(wire)
        wire.socket = socket

        def hear() -> None:
            while socket.poll(0):
                self._deliver(wire, socket.recv_multipart())

        def end() -> None:
            hear()
            for source in (socket, monitor):
                self._poller.unregister(source)
                del self._readers[source]
            curve.hang_up(socket, monitor)
            self.forget(wire)

        self._watch(socket, hear)
        self._watch(monitor, end)

    def _hear_caller(self) -> None:
        identity, *frames = self._router.recv_multipart()
        if identity not in self._callers:
            self._callers[identity] = _FarWire(self, [identity])
            self._callers[identity].socket = self._router
        self._deliver(self._callers[identity], frames)

    def _deliver(self, wire: _FarWire, frames: list[bytes]) -> None:
        if frames[0]:
            header, contents = pickle.loads(frames[0])
            wire.traffic += sum(map(len, frames))
            if len(frames) > 1:
                contents = cargoes.split(bytearray().join(frames[1:]), contents)
            self._listener.heard(wire, header, contents)

    def forget(self, wire: _FarWire) -> None:
        for identity in wire.identity:
            del self._callers[identity]
        wire.is_lost = True
        self._listener.lost(wire)

    def _run(self) -> None:
        due = 0.0
        while True:
            for source, _ in self._poller.poll(int(_ROLL_CALL_SECONDS * 1000)):
                guarded(self._readers.get(source, bool))
            if time.monotonic() > due:
                for wire in list(self._callers.values()):
                    wire.write([b""])
                due = time.monotonic() + _ROLL_CALL_SECONDS
