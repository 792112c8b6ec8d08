"""ZeroMQ sockets that cross hosts: encrypted, and open only to those who hold the job's key.

Both ends of a connection use the one key pair. ZeroMQ delivers nothing from a peer that has not
proved that it has the secret half, so nothing from a stranger is ever unpickled.
"""

from __future__ import annotations

import hashlib
import os
import threading
from typing import Any

import zmq
from zmq.utils import z85

from regent._common.limits import timeouts

#: A peer that announces a larger frame is dropped before any memory is set aside for it.
FRAME_BYTES = 1 << 20
_HANDSHAKE_MILLISECONDS = 10_000
#: What a connection's monitor reports when it is over, or will never begin.
ENDINGS = zmq.Event.DISCONNECTED | zmq.Event.CLOSED | zmq.Event.CONNECT_RETRIED


class Key:
    """A job's secret. It has no `repr` that shows it, so it cannot end up in a log."""

    def __init__(self, phrase: bytes) -> None:
        self.phrase = phrase
        self._secret = z85.encode(hashlib.blake2b(phrase, digest_size=32).digest())
        self._public = zmq.curve_public(self._secret)
        #: The public key that a server has to have.
        self.server = self._public
        #: Tells keys apart, and may be shown.
        self.realm = hashlib.blake2b(self._public, digest_size=8).hexdigest()

    def __reduce__(self) -> tuple[Any, ...]:
        return Key, (self.phrase,)

    def _socket(self, kind: int) -> zmq.Socket[bytes]:
        socket: zmq.Socket[bytes] = _gatekeeper().context.socket(kind)
        socket.curve_secretkey, socket.curve_publickey = self._secret, self._public
        socket.sndhwm = socket.rcvhwm = socket.linger = 0
        socket.maxmsgsize = FRAME_BYTES + 1024
        socket.handshake_ivl = _HANDSHAKE_MILLISECONDS
        # ZeroMQ's own thread answers these, so a busy interpreter is not taken for a cut link.
        patience = int(min(timeouts.link, 6_000) * 1000)
        socket.heartbeat_ivl, socket.heartbeat_timeout = patience // 4, patience
        socket.connect_timeout, socket.heartbeat_ttl = patience, patience
        return socket

    def serve(self, endpoint: str) -> zmq.Socket[bytes]:
        """A router bound to `endpoint`. Sending to a peer that is gone raises."""
        _gatekeeper().admitted[self.realm.encode()] = z85.decode(self._public)
        socket = self._socket(zmq.ROUTER)
        socket.curve_server = socket.router_mandatory = True
        socket.zap_domain = self.realm.encode()
        try:
            socket.bind(endpoint)
        except zmq.ZMQError as error:
            socket.close()
            raise OSError(error.errno, f"cannot listen on {endpoint}: {error.strerror}") from None
        return socket

    def dial(self, endpoint: str) -> tuple[zmq.Socket[bytes], zmq.Socket[bytes]]:
        """A dealer that connects once, and a socket that becomes readable when that is over."""
        socket = self._socket(zmq.DEALER)
        socket.curve_serverkey, socket.reconnect_ivl = self.server, -1
        monitor = socket.get_monitor_socket(ENDINGS, f"inproc://{os.urandom(8).hex()}")
        try:
            socket.connect(endpoint)
        except zmq.ZMQError as error:
            hang_up(socket, monitor)
            raise OSError(error.errno, f"cannot reach {endpoint}: {error.strerror}") from None
        return socket, monitor


def hang_up(socket: zmq.Socket[bytes], monitor: zmq.Socket[bytes]) -> None:
    socket.disable_monitor()
    monitor.close(0)
    socket.close()


def frames(data: Any) -> list[Any]:
    """`data` in pieces that a peer will accept."""
    if len(data) <= FRAME_BYTES:
        return [data]
    view = memoryview(data)
    return [view[start : start + FRAME_BYTES] for start in range(0, len(view), FRAME_BYTES)]


class _Gatekeeper:
    """Answers ZeroMQ's question whether to admit a peer's public key."""

    def __init__(self) -> None:
        self.context: zmq.Context[Any] = zmq.Context()
        self.context.set(zmq.MAX_SOCKETS, 16_384)
        self.admitted: dict[bytes, bytes] = {}
        self._socket = self.context.socket(zmq.REP)
        self._socket.bind("inproc://zeromq.zap.01")
        threading.Thread(target=self._run, name="regent-gatekeeper", daemon=True).start()

    def _run(self) -> None:
        while True:
            version, number, realm, _, _, mechanism, *proof = self._socket.recv_multipart()
            is_known = mechanism == b"CURVE" and proof == [self.admitted.get(realm)]
            status = b"200" if is_known else b"400"
            self._socket.send_multipart([version, number, status, b"", b"", b""])


_gatekeepers: dict[int, _Gatekeeper] = {}
_lock = threading.Lock()


def _gatekeeper() -> _Gatekeeper:
    with _lock:
        if os.getpid() not in _gatekeepers:
            _gatekeepers[os.getpid()] = _Gatekeeper()
        return _gatekeepers[os.getpid()]
