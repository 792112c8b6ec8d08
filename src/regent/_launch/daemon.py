"""The agent that listens on the network. It gives each controller that connects an `Agent`.

A controller's workers last as long as its connection. Nothing that a stranger sends gets past
ZeroMQ, whose own thread deals with it, so it cannot hold up a running job either.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import json
import os
import signal
import socket
import struct
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import zmq

from regent._common.limits import HEARTBEAT_SECONDS
from regent._common.machine import usable_cores, visible_gpus
from regent._launch import handshake, keys, modules
from regent._launch.agent import Agent, raise_file_limit
from regent._launch.loop import Loop
from regent._protocol import messages
from regent._rpc import curve
from regent._rpc.sockets import private_directory

_SIOCGIFADDR = 0x8915
#: A worker that starts a mesh of its own must not take these for its orders.
_NOT_INHERITED = ("REGENT_LAUNCHER", "REGENT_HOSTS")


def interface_with(ip: str) -> str | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                found = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(found[20:24]) == ip:
                    return name
    return "lo" if handshake.is_loopback(ip) else None


@dataclass(eq=False)
class _Tenant:
    #: The same for all the connections of one session.
    session: str
    #: What the controller knows this host by, and so what the other hosts will.
    ip: str
    agent: Agent
    is_gone: bool = False


class Daemon:
    def __init__(self, key: curve.Key, listen: str) -> None:
        """`listen` is ``host:port``. The host ``0.0.0.0`` is every interface, and port 0 any."""
        host, port = handshake.split_address(listen)
        self._key, self._loop = key, Loop()
        self._router = key.serve(f"tcp://{handshake.resolve(host)}:{port or '*'}")
        self.address: str = self._router.last_endpoint.decode().removeprefix("tcp://")  # type: ignore[union-attr, unused-ignore]
        self._tenants: dict[bytes, _Tenant] = {}
        self._is_ending = False
        self._gpus = visible_gpus()
        self._loop.watch(self._router.fileno(), self._hear)
        raise_file_limit()

    def end(self, *ignored: object) -> None:
        """From any thread, or as a signal's handler."""
        self._is_ending = True

    def run(self, lifeline: int | None = None) -> None:
        """Serve until `end`, SIGTERM, SIGINT, or the end of the file `lifeline`."""
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, self.end)
        if lifeline is not None:
            self._loop.watch(lifeline, lambda: None if os.read(lifeline, 4096) else self.end())
        try:
            while not self._is_ending:
                self._hear()  # A send may have taken the router's signal that it has more.
                self._loop.turn(HEARTBEAT_SECONDS / 2)
                for identity, tenant in list(self._tenants.items()):
                    tenant.agent.tick()
                    if tenant.is_gone:
                        self._tenants.pop(identity).agent.shut_down()
        finally:
            self._router.close()
            for tenant in self._tenants.values():
                tenant.agent.shut_down()

    def _hear(self) -> None:
        router: Any = self._router
        while router.get(zmq.EVENTS) & zmq.POLLIN:
            identity, *frames = self._router.recv_multipart()
            frame = b"".join(frames)
            if tenant := self._tenants.get(identity):
                self._guard(identity, functools.partial(self._obey, tenant, frame))
            elif frame.startswith(b"{"):
                with contextlib.suppress(ValueError, KeyError, OSError, zmq.ZMQError):
                    answer = json.dumps(self._answer(identity, json.loads(frame)))
                    self._router.send_multipart([identity, answer.encode()], zmq.NOBLOCK)

    def _guard(self, identity: bytes, action: Callable[[], None]) -> None:
        """A fault in serving one controller ends that one's workers, and no other's."""
        try:
            action()
        except Exception:
            traceback.print_exc()
            self._evict(identity, f"lost its agent to a fault:\n{traceback.format_exc()}")

    def _evict(self, identity: bytes, reason: str) -> None:
        if tenant := self._tenants.get(identity):
            self._tell(identity, messages.Evicted(reason))
            tenant.is_gone = True

    def _tell(self, identity: bytes, message: Any) -> None:
        try:
            frames = curve.frames(messages.encode(message))
            self._router.send_multipart([identity, *frames], zmq.NOBLOCK)
        except zmq.ZMQError:
            if tenant := self._tenants.get(identity):
                tenant.is_gone = True

    def _answer(self, identity: bytes, request: dict[str, Any]) -> dict[str, Any]:
        if request["ask"] == "join" and not handshake.mismatches(request["versions"]):
            self._admit(identity, request["session"], request["ip"])
        for other, tenant in self._tenants.items():
            if request["ask"] == "stop":
                self._evict(other, "was stopped with its job's other workers")
            elif request["ask"] == "bounce":
                tenant.agent.kill_workers()
        return {
            "versions": handshake.versions(),
            "name": socket.gethostname(),
            "pid": os.getpid(),
            "gpus": self._gpus,
            "cores": usable_cores(),
            "controllers": len(self._tenants),
            "workers": sum(tenant.agent.worker_count for tenant in self._tenants.values()),
        }

    def _admit(self, identity: bytes, session: str, ip: str) -> None:
        for old, tenant in list(self._tenants.items()):
            if (tenant.session, tenant.ip) == (session, ip):  # Its link was cut, and is back.
                self._tenants.pop(old).agent.shut_down()
        tell, guard = (functools.partial(method, identity) for method in (self._tell, self._guard))
        self._tenants[identity] = _Tenant(
            session, ip, Agent(self._loop, private_directory(), tell, guard)
        )

    def _obey(self, tenant: _Tenant, frame: bytes) -> None:
        message = messages.decode(frame)
        if isinstance(message, messages.Launch):
            message = self._settle(message, tenant)
        tenant.agent.obey(message, frame)

    def _settle(self, launch: messages.Launch, tenant: _Tenant) -> messages.Launch:
        """Workers get this host's environment and installation, and the script's own modules."""
        environ = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        if interface := interface_with(tenant.ip):
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                environ.setdefault(name, interface)
        path = [*modules.unpack(launch.modules, tenant.agent.directory), *sys.path]
        return launch._replace(
            environ=environ,
            path=[os.path.abspath(entry) for entry in path if isinstance(entry, str)],
            cwd=launch.cwd if os.path.isdir(launch.cwd) else os.getcwd(),
            modules=(),
            network=(self._key, tenant.ip),
        )


def serve_attached(listen: str) -> None:
    """An agent that a launcher holds by its standard streams.

    It reads the key as one line, prints its address as one line, and ends when its input does.
    """
    key = keys.checked_key(sys.stdin.buffer.readline(), "the standard input")
    daemon = Daemon(curve.Key(key), listen)
    print(daemon.address, flush=True)
    daemon.run(lifeline=sys.stdin.fileno())
