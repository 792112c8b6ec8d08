"""The controller's link to worker processes on this host, through an agent."""

from __future__ import annotations

import contextlib
import io
import os
import select
import shutil
import socket
import subprocess
import time
from typing import Any

import zmq

from regent._base.limits import LINGER_SECONDS, timeouts
from regent._launch.spawn import last_words, spawn
from regent._protocol.messages import decode
from regent._transport.sockets import Inbox, Outbox, private_directory


class AgentLink:
    linger = LINGER_SECONDS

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
        heard, rung = os.pipe()
        self._bell, self._clapper = io.FileIO(heard, "r"), io.FileIO(rung, "w")
        os.set_blocking(self._clapper.fileno(), False)
        self._context = zmq.Context()
        self._inbox = Inbox(self._context, self._directory, "controller")
        self._outbox = Outbox(self._context, self._directory, "agent")
        self._poller = select.poll()
        for source in (self._inbox.descriptor, self._bell.fileno(), self._lifeline.fileno()):
            self._poller.register(source, select.POLLIN)
        self._silence = 0.0
        # The inbox's descriptor signals nothing until it has been drained once.
        self._early = list(map(decode, self._inbox.drain()))

    def send(self, message: Any) -> None:
        self._outbox.send(message)

    def wake(self) -> None:
        try:  # noqa: SIM105  # A context manager would add to every fetch's latency.
            self._clapper.write(b"\0")
        except (OSError, ValueError):
            pass

    def receive(self, seconds: float) -> list[Any]:
        started = time.monotonic()
        received, self._early = self._early, []
        for source, _ in self._poller.poll(int(seconds * 1000)):
            if source == self._inbox.descriptor:
                received += map(decode, self._inbox.drain())
            elif source == self._bell.fileno():
                self._bell.read(256)
            elif not received:
                report = self._lifeline.recv(1 << 16).decode(errors="replace")
                raise ConnectionError(f"lost its agent{last_words(self._log)} {report}".strip())
        self._silence = 0 if received else self._silence + min(time.monotonic() - started, seconds)
        if self._silence > timeouts.heartbeat + 5:
            self._agent.kill()
            raise ConnectionError(f"lost its agent, which was silent for {self._silence:.0f} s")
        return received

    def close(self) -> None:
        self.disown()
        try:
            self._agent.wait(timeout=10)
        except subprocess.TimeoutExpired:
            self._agent.kill()
            self._agent.wait()
        self._context.destroy(linger=0)
        shutil.rmtree(self._directory, ignore_errors=True)

    def disown(self) -> None:
        for end in (self._lifeline, self._bell, self._clapper):
            end.close()
