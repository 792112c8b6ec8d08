"""The controller's connection to one agent: its own child, or one on another host."""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import subprocess
from typing import Any, Protocol

import zmq

from regent._common.machine import usable_cores, visible_gpus
from regent._launch import handshake
from regent._launch.spawn import last_words, spawn
from regent._rpc import curve
from regent._rpc.sockets import Inbox, SendSocket, private_directory
from regent._session.links import Capacity


class Connection(Protocol):
    #: How errors speak of the agent.
    name: str
    #: Readable when `drain` may have something new, and when the connection is over.
    news: int
    ending: int
    #: Whether `drain` has to be called after a `send`, which may have used up the sign of `news`.
    shares_socket: bool

    def capacity(self) -> Capacity: ...

    def send(self, frame: bytes) -> None: ...

    def drain(self) -> list[bytes]: ...

    def obituary(self) -> str | None:
        """The rest of a sentence about its workers, or None if it is not over."""

    def close(self, kill: bool = False) -> None: ...

    def disown(self) -> None: ...


class LocalConnection:
    name, shares_socket = "its agent", False

    def __init__(self) -> None:
        self._directory = private_directory()
        self._log = os.path.join(self._directory, "agent.log")
        self._lifeline, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as undo:
            undo.callback(shutil.rmtree, self._directory, ignore_errors=True)
            undo.callback(self._lifeline.close)
            # In a session of its own, so that Ctrl-C reaches the controller alone.
            self._agent = spawn(
                "regent._launch.agent",
                *(self._directory, theirs.fileno()),
                log=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
            undo.pop_all()
        self._context = zmq.Context()
        self._inbox = Inbox(self._context, self._directory, "controller")
        self._outbox = SendSocket(self._context, self._directory, "agent")
        self.news, self.ending = self._inbox.descriptor, self._lifeline.fileno()

    def send(self, frame: bytes) -> None:
        self._outbox.send(frame)

    def drain(self) -> list[bytes]:
        return self._inbox.drain()

    def capacity(self) -> Capacity:
        return Capacity(1, visible_gpus(), usable_cores())

    def obituary(self) -> str | None:
        try:
            report = self._lifeline.recv(1 << 16, socket.MSG_DONTWAIT).decode(errors="replace")
        except BlockingIOError:
            return None
        return f"lost its agent{last_words(self._log)} {report}".strip()

    def close(self, kill: bool = False) -> None:
        self.disown()
        try:
            self._agent.wait(timeout=0 if kill else 10)
        except subprocess.TimeoutExpired:
            self._agent.kill()
            self._agent.wait()
        self._context.destroy(linger=0)
        shutil.rmtree(self._directory, ignore_errors=True)

    def disown(self) -> None:
        self._lifeline.close()


class RemoteConnection:
    shares_socket = True

    def __init__(self, address: str, key: curve.Key, session: str, is_patient: bool) -> None:
        request = {"ask": "join", "versions": handshake.versions(), "session": session}
        (self._socket, self._monitor), answer = handshake.dial(address, key, request, is_patient)
        if differences := handshake.mismatches(answer["versions"]):
            self.close()
            raise RuntimeError(
                f"the agent at {address} runs other versions: {'; '.join(differences)}. "
                "Install the same ones on every host."
            )
        self.name = f"its agent at {address}"
        self._capacity = Capacity(1, answer["gpus"], answer["cores"])
        self.news, self.ending = self._socket.fileno(), self._monitor.fileno()

    def capacity(self) -> Capacity:
        return self._capacity

    def send(self, frame: bytes) -> None:
        try:  # noqa: SIM105  # A context manager would add to every batch.
            self._socket.send_multipart(curve.frames(frame), zmq.NOBLOCK)
        except zmq.Again:  # It is over, which the monitor is about to say.
            pass

    def drain(self) -> list[bytes]:
        frames: list[bytes] = []
        socket: Any = self._socket
        while socket.get(zmq.EVENTS) & zmq.POLLIN:
            frames.append(b"".join(socket.recv_multipart()))
        return frames

    def obituary(self) -> str | None:
        if not self._monitor.poll(0):
            return None
        return f"lost {self.name}, which died or no longer answers on the network"

    def close(self, kill: bool = False) -> None:
        curve.hang_up(self._socket, self._monitor)

    def disown(self) -> None:
        """A fork has no ZeroMQ thread, so the agent hears nothing more if the parent dies."""
