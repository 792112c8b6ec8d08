"""Actors' connections between hosts, over ZeroMQ. One thread owns them."""

from __future__ import annotations

import functools
import pickle

import zmq

from regent._rpc import zeromq
from regent._rpc.connections import Connection, MessageHandler
from regent._rpc.event_loop import EventLoop, guarded
from regent._rpc.message import Message, split

#: How often the listening end checks that its callers are still connected.
_PING_SECONDS = 1.0


class _CurveConnection(Connection):
    def __init__(self, transport: CurveTransport, identity: bytes = b"") -> None:
        """It has an `identity` at the listening end, and gets a `client` at the other."""
        self.identity, self._transport = identity, transport
        self.client: zeromq.CurveClient | None = None

    def send(self, header: tuple[object, ...], message: Message, may_wait: bool = False) -> None:
        self.traffic += message.nbytes
        self._transport.loop.call_soon(functools.partial(self._transmit, header, message))

    def _transmit(self, header: tuple[object, ...], message: Message) -> None:
        if self.is_lost:
            return
        head = pickle.dumps((header, message.contents), pickle.HIGHEST_PROTOCOL)
        frames = [head, *(zeromq.frames(message.file.mapping()) if message.file else ())]
        if self.client is not None:  # It hears of a failure from its monitor.
            self.client.send(frames)
            return self._read(self.client)
        if not self._transport.server.send([self.identity, *frames]):
            self.close()
        self._transport.read_callers()

    def open(self, key: zeromq.Key, address: str) -> None:
        try:
            client = self.client = zeromq.CurveClient(key, address)
        except (OSError, zmq.ZMQError):
            return self.close()
        loop = self._transport.loop

        def close_if_over() -> None:
            if client.monitor.poll(0):
                self._read(client)
                loop.unwatch(client.descriptor)
                loop.unwatch(client.monitor.fileno())
                client.close()
                self.close()

        loop.watch(client.descriptor, functools.partial(self._read, client))
        loop.watch(client.monitor.fileno(), close_if_over)
        close_if_over()

    def _read(self, client: zeromq.CurveClient) -> None:
        for frames in client.receive():
            guarded(functools.partial(self.deliver, *frames))

    def deliver(self, head: bytes, *bulk: bytes) -> None:
        if head:  # Or it is a ping.
            header, contents = pickle.loads(head)
            self.traffic += len(head) + sum(map(len, bulk))
            parts = split(bytearray().join(bulk), contents) if bulk else contents
            self._transport.handler.on_message(self, header, parts)

    def close(self) -> None:
        self._transport.callers.pop(self.identity, None)
        self.is_lost = True
        self._transport.handler.on_disconnect(self)


class CurveTransport:
    """Listens on one interface for the holders of `key`, and connects to them."""

    def __init__(self, key: zeromq.Key, interface: str, port: int, handler: MessageHandler) -> None:
        self.loop, self.handler, self._key = EventLoop(), handler, key
        self.server = zeromq.CurveServer(key, interface, port)
        self.callers: dict[bytes, _CurveConnection] = {}
        self.loop.watch(self.server.descriptor, self.read_callers)
        self.loop.call_soon(self.read_callers)
        self.loop.start("regent-remote-rpc", self._ping_callers, _PING_SECONDS)

    def connect(self, address: str) -> Connection:
        connection = _CurveConnection(self)
        self.loop.call_soon(functools.partial(connection.open, self._key, address))
        return connection

    def read_callers(self) -> None:
        for identity, *frames in self.server.receive():
            if identity not in self.callers:
                self.callers[identity] = _CurveConnection(self, identity)
            guarded(functools.partial(self.callers[identity].deliver, *frames))

    def _ping_callers(self) -> None:
        for identity, connection in list(self.callers.items()):
            if not self.server.send([identity, b""]):
                connection.close()
        self.read_callers()
