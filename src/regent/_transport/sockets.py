"""Control sockets. Each process binds an inbox; whoever has something to say connects.

A connecting socket queues from the start and never blocks, so a slow or dead receiver
cannot hold up a sender. The controller's backlog limit is what bounds those queues.
Each socket belongs to one thread.
"""

from __future__ import annotations

import os
import pickle
import tempfile
from typing import Any

import zmq

# A socket's path must fit in about 100 bytes, with room for its name.
_LONGEST_PARENT = 60


def private_directory() -> str:
    """A new directory for sockets, which only this user can open."""
    parent = tempfile.gettempdir()
    short = len(os.fsencode(parent)) <= _LONGEST_PARENT
    return tempfile.mkdtemp(prefix="regent-", dir=parent if short else "/tmp")


def encode(message: Any) -> bytes:
    return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)


class Inbox:
    def __init__(self, context: zmq.Context[Any], directory: str, name: str) -> None:
        self.socket = context.socket(zmq.PULL)
        self.socket.setsockopt(zmq.RCVHWM, 0)
        self.socket.bind(f"ipc://{directory}/{name}")

    def receive(self) -> Any:
        return pickle.loads(self.socket.recv())

    def poll(self, seconds: float) -> bool:
        return bool(self.socket.poll(int(seconds * 1000)))


class Outbox:
    def __init__(self, context: zmq.Context[Any], directory: str, name: str) -> None:
        self.socket = context.socket(zmq.PUSH)
        self.socket.setsockopt(zmq.SNDHWM, 0)
        self.socket.setsockopt(zmq.LINGER, 0)
        self.socket.setsockopt(zmq.RECONNECT_IVL, 10)
        self.socket.connect(f"ipc://{directory}/{name}")

    def send(self, message: Any) -> None:
        self.socket.send(encode(message))
