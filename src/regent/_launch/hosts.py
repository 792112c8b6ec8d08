"""The controller's link to worker processes, through one agent on each host.

A batch is encoded once and sent once to each host, whose acknowledgements merge into one. So the
controller's work grows with hosts at most. A lost host is reported as the death of its workers,
and is connected again, or replaced, when workers are next wanted on it.
"""

from __future__ import annotations

import contextlib
import io
import os
import select
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from regent._actors.node import here
from regent._common.errors import WorkerLostError
from regent._common.grid import mask_of, workers_in
from regent._common.limits import LINGER_SECONDS, timeouts
from regent._launch import handshake, modules
from regent._launch.connections import Connection, LocalConnection, RemoteConnection
from regent._launch.launchers.base import Launcher
from regent._protocol import messages
from regent._protocol.acknowledgements import Tally
from regent._rpc import curve
from regent._session.links import Capacity, WorkerLink


@dataclass(eq=False)
class _AgentHost:
    number: int
    address: str
    #: What the script's threads go by. The pump uses it once it has moved to `live`.
    connection: Connection | None = None
    live: Connection | None = None
    #: Those that have been launched on it, and have not exited.
    workers: int = 0
    silence: float = 0.0


class HostsLink(WorkerLink):
    linger = LINGER_SECONDS

    def __init__(self, launcher: Launcher | None = None) -> None:
        """With no launcher there is one host, this one."""
        self._launcher = launcher
        self._id = os.urandom(8).hex()
        self._hosts: list[_AgentHost] = []
        self._spares: deque[str] = deque()
        #: For each `proc_mesh` call, the host of each block of its workers.
        self._seats: dict[str, list[_AgentHost]] = {}
        self._arrivals: deque[_AgentHost] = deque()
        self._preparing = threading.Lock()
        #: Its "workers" are hosts. `_addressees` has each open batch's real ones.
        self._tally = Tally()
        self._addressees: dict[int, int] = {}
        self._news: list[Any] = []
        self._unchecked: set[_AgentHost] = set()
        self._sources: dict[int, _AgentHost] = {}
        heard, rung = os.pipe()
        self._bell, self._clapper = io.FileIO(heard, "r"), io.FileIO(rung, "w")
        os.set_blocking(rung, False)
        self._poller = select.poll()
        self._poller.register(heard, select.POLLIN)
        self._heard_at = time.monotonic()
        try:
            self._open()
        except BaseException:
            self.close()
            raise

    # On the script's threads.

    def _open(self) -> None:
        if (launcher := self._launcher) is None:
            self._hosts.append(_AgentHost(0, ""))
            return self._arrive(self._hosts[0], LocalConnection())
        addresses, wanted = list(launcher.start()), launcher.hosts
        if len(addresses) < (wanted or 1):
            raise ValueError(
                f"{wanted or 1} hosts are wanted, and {launcher!r} has {len(addresses)}"
            )
        ips = [handshake.resolve(handshake.split_address(address)[0]) for address in addresses]
        if len(set(map(handshake.is_loopback, ips))) > 1:
            raise ValueError(f"other hosts could not reach the loopback address among {addresses}")
        self._hosts += [_AgentHost(*pair) for pair in enumerate(addresses[:wanted])]
        self._spares += addresses[len(self._hosts) :]
        self._key = curve.Key(launcher.key)
        with ThreadPoolExecutor(min(len(self._hosts), 64)) as pool:
            list(pool.map(lambda host: self._dial(host, host.address, True), self._hosts))
        here.join(self._key, handshake.own_ip(ips[0]))

    def _dial(self, host: _AgentHost, address: str, is_patient: bool) -> None:
        connection = RemoteConnection(address, self._key, f"{self._id}/{host.number}", is_patient)
        host.address = address
        self._arrive(host, connection)

    def _arrive(self, host: _AgentHost, connection: Connection) -> None:
        host.connection = connection
        self._arrivals.append(host)

    def capacity(self) -> Capacity:
        with self._preparing:
            if not any(host.connection for host in self._hosts):
                self._revive(self._hosts[0])
            known = [each.capacity() for host in self._hosts if (each := host.connection)]
        gpus = min((c.gpus for c in known), default=0)
        return Capacity(len(self._hosts), gpus, min((c.cores for c in known), default=1))

    def prepare(self, launch: messages.Launch) -> messages.Launch:
        if self._launcher is not None and not launch.session:
            launch = launch._replace(environ={}, modules=modules.pack(), session=self._id)
        with self._preparing:
            idlest = sorted(self._hosts, key=lambda h: (not h.connection, h.workers.bit_count()))
            blocks = {position // launch.per_host for position in launch.workers.values()}
            seats = self._seats.setdefault(launch.job, idlest[: max(blocks) + 1])
            for host in (seats[block] for block in blocks):
                if host.connection is None:
                    self._revive(host)
        return launch

    def _revive(self, host: _AgentHost) -> None:
        if self._launcher is None:
            return self._arrive(host, LocalConnection())
        lost = host.address
        for _ in range(len(self._spares)):
            self._spares.rotate(-1)
            with contextlib.suppress(ConnectionError):
                self._dial(host, self._spares[-1], is_patient=False)
                self._spares[-1] = lost
                return
        try:
            self._dial(host, self._launcher.replace(lost) or lost, is_patient=True)
        except OSError as error:
            raise WorkerLostError(
                f"the host at {lost} is lost, and there is no other to take its place: {error}. "
                "mesh.repair(shrink=...) carries on without it."
            ) from None

    def wake(self) -> None:
        try:  # noqa: SIM105  # A context manager would add to every fetch's latency.
            self._clapper.write(b"\0")
        except (OSError, ValueError):
            pass

    def disown(self) -> None:
        for host in self._hosts:
            if host.connection is not None:
                host.connection.disown()
        self._bell.close()
        self._clapper.close()

    # On the pump.

    def _adopt(self) -> None:
        while self._arrivals:
            host = self._arrivals.popleft()
            connection = host.live = host.connection
            assert connection is not None
            for source in (connection.news, connection.ending):
                self._sources[source] = host
                self._poller.register(source, select.POLLIN)
            self._tally.started(host.number)
            host.silence = 0.0
            self._check(host)  # Neither descriptor signals anything until it has been asked once.
            self._unchecked.add(host)

    def send(self, message: Any) -> None:
        if self._arrivals:
            self._adopt()
        if type(message) is messages.Launch:
            return self._launch(message)
        reached = self._post(message)
        if type(message) is messages.Batch:
            self._addressees[message.seq] = message.workers
            if finished := self._tally.sent(message.seq, reached):
                self._finish(finished)

    def _post(self, message: Any, but: _AgentHost | None = None) -> int:
        """Send to the hosts of the message's workers, and return those as a mask."""
        frame, reached = messages.encode(message), 0
        for host in self._hosts:
            if host.workers & message.workers and host is not but:
                self._write(host, frame)
                reached |= 1 << host.number
        return reached

    def _write(self, host: _AgentHost, frame: bytes) -> None:
        if (connection := host.live) is not None:
            connection.send(frame)
            if connection.shares_socket:
                self._unchecked.add(host)

    def _launch(self, launch: messages.Launch) -> None:
        for block, host in enumerate(self._seats[launch.job]):
            own = {w: at for w, at in launch.workers.items() if at // launch.per_host == block}
            if own and host.live is None:
                self._news += [messages.Exited(worker, "lost its host") for worker in own]
            elif own:
                host.workers |= mask_of(own)
                self._write(host, messages.encode(launch._replace(workers=own)))

    def _finish(self, merged: list[messages.Done]) -> None:
        for seq, _, failures, replies in merged:
            self._news.append(messages.Done(seq, self._addressees.pop(seq), failures, replies))

    def receive(self, seconds: float) -> list[Any]:
        if self._arrivals:
            self._adopt()
        while self._unchecked:
            self._read(self._unchecked.pop())
        for source, _ in self._poller.poll(0 if self._news else int(seconds * 1000)):
            if (host := self._sources.get(source)) is None:
                if source == self._bell.fileno():
                    self._bell.read(256)
            elif host.live is not None:
                (self._read if source == host.live.news else self._check)(host)
        if (now := time.monotonic()) - self._heard_at > 0.25:
            self._count_silence(min(now - self._heard_at, 0.5))  # We may have been suspended.
            self._heard_at = now
        news, self._news = self._news, []
        return news

    def _read(self, host: _AgentHost) -> None:
        for message in map(messages.decode, host.live.drain() if host.live else ()):
            host.silence, kind = 0.0, type(message)
            if kind is messages.Done:
                part = messages.Done(message.seq, 1 << host.number, *message[2:])
                self._finish(self._tally.done(part))
            elif kind is messages.Evicted:
                return self._lose(host, message.reason)
            elif kind is messages.Exited:
                self._bury(host, message)
            else:
                if kind is messages.Signal:
                    self._post(message, but=host)
                self._news.append(message)

    def _bury(self, host: _AgentHost, exited: messages.Exited) -> None:
        """Its own agent has told the workers of that host."""
        host.workers &= ~(1 << exited.worker)
        self._news.append(exited)
        if others := sum(other.workers for other in self._hosts if other is not host):
            self._post(messages.Signal(others, messages.Died(exited.worker)))

    def _check(self, host: _AgentHost) -> None:
        if host.live is not None and (reason := host.live.obituary()):
            self._read(host)
            self._lose(host, reason)

    def _count_silence(self, seconds: float) -> None:
        for host in self._hosts:
            host.silence += seconds
            if host.live is not None and host.silence > timeouts.heartbeat + 5:
                self._lose(
                    host, f"lost {host.live.name}, which was silent for {host.silence:.0f} s"
                )

    def _lose(self, host: _AgentHost, reason: str) -> None:
        if (connection := host.live) is None:
            return
        for source in (connection.news, connection.ending):
            self._poller.unregister(source)
            del self._sources[source]
        connection.close(kill=True)
        host.live = host.connection = None
        for worker in workers_in(host.workers):
            self._bury(host, messages.Exited(worker, reason))
        self._finish(self._tally.exited(host.number))

    def close(self) -> None:
        try:
            for host in self._hosts:
                if host.connection is not None:
                    host.connection.close()
        finally:
            self._bell.close()
            self._clapper.close()
            if self._launcher is not None:
                self._launcher.close()
