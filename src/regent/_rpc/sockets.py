"""ZeroMQ sockets between controller and agent. Each binds an inbox, and connects to the other's.

A connecting socket queues from the start and never blocks, so a slow or dead receiver
cannot hold up a sender. The controller's backlog limit is what bounds those queues.
Each socket belongs to one thread.
"""

from __future__ import annotations

import os
import tempfile
from typing import Any

import zmq
import zmq.backend

# A socket's path must fit in about 100 bytes, with room for its name.
_LONGEST_PARENT = 60
# The compiled methods and plain integers: pyzmq's wrappers cost as much as a message does.
_backend: Any = zmq.backend.Socket
_get, _recv, _send = _backend.get, _backend.recv, _backend.send
_EVENTS, _POLLIN = zmq.EVENTS, int(zmq.POLLIN)


def private_directory() -> str:
    """A new directory for sockets, which only this user can open."""
    parent = tempfile.gettempdir()
    short = len(os.fsencode(parent)) <= _LONGEST_PARENT
    return tempfile.mkdtemp(prefix="regent-", dir=parent if short else "/tmp")


class Inbox:
    def __init__(self, context: zmq.Context[Any], directory: str, name: str) -> None:
        self.socket = context.socket(zmq.PULL)
        self.socket.setsockopt(zmq.RCVHWM, 0)
        self.socket.bind(f"ipc://{directory}/{name}")
        #: Becomes readable when `drain` has something new to do, and only then.
        self.descriptor = self.socket.fileno()

    def drain(self) -> list[bytes]:
        frames = []
        while _get(self.socket, _EVENTS) & _POLLIN:
            frames.append(_recv(self.socket))
        return frames


class SendSocket:
    def __init__(self, context: zmq.Context[Any], directory: str, name: str) -> None:
        self.socket = context.socket(zmq.PUSH)
        self.socket.setsockopt(zmq.SNDHWM, 0)
        self.socket.setsockopt(zmq.LINGER, 0)
        self.socket.setsockopt(zmq.RECONNECT_IVL, 10)
        self.socket.connect(f"ipc://{directory}/{name}")

    def send(self, frame: bytes) -> None:
        _send(self.socket, frame)
