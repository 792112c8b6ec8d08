"""The agent that listens on the network. It gives each controller that connects an `Agent`.

A controller's workers last as long as its connection. Nothing that a stranger sends gets past
ZeroMQ, whose own thread deals with it, so it cannot hold up a running job either.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from regent._common import notices
from regent._common.gpus import host_gpus
from regent._common.grid import mask_of
from regent._common.interfaces import interface_with
from regent._common.limits import HEARTBEAT_SECONDS
from regent._common.machine import raise_file_limit, usable_cores
from regent._launch import handshake, modules
from regent._launch.agent import Agent
from regent._launch.allotment import GpuPool
from regent._protocol import messages
from regent._rpc import zeromq
from regent._rpc.event_loop import EventLoop

#: A worker that starts a mesh of its own must not take these for its orders.
_NOT_INHERITED = ("REGENT_LAUNCHER", "REGENT_HOSTS", "REGENT_PROGRAM")


@dataclass(eq=False)
class _ControllerClient:
    #: The same for all the connections of one session.
    session: str
    #: What the controller knows this host by, and so what the other hosts will.
    ip: str
    agent: Agent
    is_gone: bool = False


class Daemon:
    def __init__(self, key: zeromq.Key, listen: str) -> None:
        """`listen` is ``host:port``. The host ``0.0.0.0`` is every interface, and port 0 any."""
        host, port = handshake.split_address(listen)
        self._key, self._loop = key, EventLoop()
        self._server = zeromq.CurveServer(key, handshake.resolve(host), port)
        self.address = self._server.address
        self._clients: dict[bytes, _ControllerClient] = {}
        self._is_ending = False
        #: It ends once it has no controllers.
        self._is_draining = False
        #: Whether a notice of preemption also concerns the controllers that have yet to connect.
        self._keeps_notices = self._has_notice = False
        self._gpus, self._pool = host_gpus(), GpuPool()
        self._loop.watch(self._server.descriptor, self._read)
        raise_file_limit()

    def end(self, *ignored: object) -> None:
        """From any thread, or as a signal's handler."""
        self._is_ending = True

    def handle_signals(self, has_one_script: bool) -> None:
        """SIGINT ends it at once, and SIGTERM when its controllers have gone."""
        self._keeps_notices = has_one_script
        signal.signal(signal.SIGINT, self.end)
        notices.outlive(lambda number: self._loop.call_soon(lambda: self._on_notice(number)))

    def _on_notice(self, number: int) -> None:
        self._is_draining |= number == signal.SIGTERM
        self._has_notice = self._is_draining or self._keeps_notices
        for identity in self._clients:
            self._send(identity, messages.Notice())

    def run(self, lifeline: int | None = None) -> None:
        """Serve until `end`, or the end of the file `lifeline`."""
        if lifeline is not None:
            try:
                self._loop.watch(lifeline, lambda: None if os.read(lifeline, 4096) else self.end())
            except PermissionError:  # A regular file cannot be polled, and has ended already.
                self.end()
        try:
            while not self._is_ending and (self._clients or not self._is_draining):
                self._read()  # A send may have taken the socket's signal that it has more.
                self._loop.poll(HEARTBEAT_SECONDS / 2)
                for identity, client in list(self._clients.items()):
                    client.agent.tick()
                    if client.is_gone:
                        self._clients.pop(identity).agent.shut_down()
        finally:
            self._server.socket.close()
            for client in self._clients.values():
                client.agent.shut_down()

    def _read(self) -> None:
        while arrived := self._server.receive():  # An answer may take the socket's signal too.
            for identity, *frames in arrived:
                self._dispatch(identity, b"".join(frames))

    def _dispatch(self, identity: bytes, frame: bytes) -> None:
        if client := self._clients.get(identity):
            self._guard(identity, functools.partial(self._handle, client, frame))
        elif frame.startswith(b"{"):
            with contextlib.suppress(ValueError, KeyError, OSError):
                answer = json.dumps(self._answer(identity, json.loads(frame)))
                self._server.send([identity, answer.encode()])
                if self._has_notice and identity in self._clients:
                    self._send(identity, messages.Notice())

    def _guard(self, identity: bytes, action: Callable[[], None]) -> None:
        """A fault in serving one controller ends that one's workers, and no other's."""
        try:
            action()
        except Exception:
            traceback.print_exc()
            self._evict(identity, f"lost its agent to a fault:\n{traceback.format_exc()}")

    def _evict(self, identity: bytes, reason: str) -> None:
        if client := self._clients.get(identity):
            self._send(identity, messages.Evicted(reason))
            client.is_gone = True

    def _send(self, identity: bytes, message: object) -> None:
        was_sent = self._server.send([identity, *zeromq.frames(messages.encode(message))])
        if not was_sent and (client := self._clients.get(identity)):
            client.is_gone = True

    def _answer(self, identity: bytes, request: dict[str, Any]) -> dict[str, object]:
        if request["ask"] == "join" and not handshake.mismatches(request["versions"]):
            self._admit(identity, request["session"], request["ip"])
        for other, client in self._clients.items():
            if request["ask"] == "stop":
                self._evict(other, "was stopped with its job's other workers")
            elif request["ask"] == "bounce":
                client.agent.stop(messages.Stop(mask_of(client.agent.workers)))
        return {
            "versions": handshake.versions(),
            "name": socket.gethostname(),
            "pid": os.getpid(),
            "gpus": len(self._gpus.visible()),
            "host_gpus": self._gpus._replace(holders=self._pool.holders()),
            "cores": usable_cores(),
            "controllers": len(self._clients),
            "workers": sum(len(client.agent.workers) for client in self._clients.values()),
        }

    def _admit(self, identity: bytes, session: str, ip: str) -> None:
        for old, client in list(self._clients.items()):
            if (client.session, client.ip) == (session, ip):  # Its link was cut, and is back.
                self._clients.pop(old).agent.shut_down()
        send, guard = (functools.partial(method, identity) for method in (self._send, self._guard))
        agent = Agent(self._loop, zeromq.private_directory(), self._pool, send, guard)
        self._clients[identity] = _ControllerClient(session, ip, agent)

    def _handle(self, client: _ControllerClient, frame: bytes) -> None:
        message = messages.decode(frame)
        if isinstance(message, messages.Launch):
            message = self._localise(message, client)
        client.agent.handle(message, frame)

    def _localise(self, launch: messages.Launch, client: _ControllerClient) -> messages.Launch:
        """Workers get this host's environment and installation, and the script's own modules."""
        environ = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        if interface := interface_with(client.ip):
            environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        path = [*modules.unpack(launch.modules, client.agent.directory), *sys.path]
        return launch._replace(
            environ=environ,
            path=[os.path.abspath(entry) for entry in path if isinstance(entry, str)],
            cwd=launch.cwd if os.path.isdir(launch.cwd) else os.getcwd(),
            modules=(),
            network=(self._key, client.ip),
        )


def serve(key: bytes, listen: str, is_attached: bool, has_one_script: bool) -> None:
    """Print the address as one line, and serve. An attached agent ends when its input does."""
    daemon = Daemon(zeromq.Key(key), listen)
    daemon.handle_signals(has_one_script)
    print(daemon.address, flush=True)
    daemon.run(lifeline=sys.stdin.fileno() if is_attached else None)
