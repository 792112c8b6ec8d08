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
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from regent._actors import stores
from regent._actors.node import here
from regent._common import notices
from regent._common.errors import WorkerLostError
from regent._common.gpus import HostGpus
from regent._common.grid import mask_of, workers_in
from regent._common.limits import LINGER_SECONDS, MAX_RANKS_PER_HOST, timeouts
from regent._common.machine import raise_file_limit
from regent._common.signals import interruptible
from regent._launch import allotment, handshake, modules
from regent._launch.agent_connections import AgentConnection, LocalAgent, RemoteAgent
from regent._launch.launchers.base import Launcher, check_mesh_name, read_addresses
from regent._protocol import messages
from regent._protocol.acknowledgements import Tally
from regent._rpc import zeromq
from regent._session.links import Capacity, WorkerLink


@dataclass(eq=False)
class _AgentHost:
    number: int
    address: str
    #: Its mesh, in a job that has several.
    job_mesh: str | None = None
    #: The script's threads read this. The session's thread uses it once it has moved to `live`.
    connection: AgentConnection | None = None
    live: AgentConnection | None = None
    #: Those that have been launched on it, and have not exited.
    workers: int = 0
    silence: float = 0.0


def files_needed(workers: int, hosts: int) -> int:
    """A controller's. A ZeroMQ connection takes one where it is accepted, and four where made."""
    return workers + 4 * hosts + 128


def _reachable_ips(addresses: Sequence[str]) -> list[str]:
    ips = [handshake.resolve(handshake.split_address(address)[0]) for address in addresses]
    if len(set(map(handshake.is_loopback, ips))) > 1:
        raise ValueError(f"other hosts could not reach the loopback address among {addresses}")
    return ips


class HostsLink(WorkerLink):
    linger = LINGER_SECONDS

    def __init__(self, launcher: Launcher | None = None) -> None:
        """With no launcher there is one host, this one."""
        stores.serve()  # The members of a communicator find each other through the controller.
        raise_file_limit()
        self._launcher = launcher
        self._id = os.urandom(8).hex()
        self._hosts: list[_AgentHost] = []
        self._spares: deque[str] = deque()
        #: For each `proc_mesh` call, the host of each block of its workers.
        self._hosts_by_job: dict[str, list[_AgentHost]] = {}
        #: Those of the calls that have given up their GPUs, though an agent may not know it yet.
        self._released: set[str] = set()
        self._newly_connected: deque[_AgentHost] = deque()
        self._preparing = threading.Lock()
        #: Its "workers" are hosts. `_recipients` has each open batch's real ones.
        self._tally = Tally()
        self._recipients: dict[int, int] = {}
        self._received: list[Any] = []
        self._unchecked: set[_AgentHost] = set()
        self._sources: dict[int, _AgentHost] = {}
        reader, writer = os.pipe()
        self._wakeup_reader, self._wakeup_writer = io.FileIO(reader, "r"), io.FileIO(writer, "w")
        os.set_blocking(writer, False)
        self._poller = select.poll()
        self._poller.register(reader, select.POLLIN)
        self._counted_at = time.monotonic()
        try:
            self._open()
        except BaseException:
            self.close()
            raise

    # On the script's threads.

    def _open(self) -> None:
        if (launcher := self._launcher) is None:
            self._hosts.append(_AgentHost(0, ""))
            return self._set_connection(self._hosts[0], LocalAgent())
        addresses, wanted = list(launcher.start()), launcher.hosts
        if (found := len(addresses)) < (wanted or 1):
            raise ValueError(f"{wanted or 1} hosts are wanted, and {launcher!r} has {found}")
        ips = _reachable_ips(addresses)
        named = {a: self.job_mesh(name) for name, own in launcher._named_hosts.items() for a in own}
        self._hosts += [_AgentHost(n, a, named.get(a)) for n, a in enumerate(addresses[:wanted])]
        self._spares += addresses[len(self._hosts) :]
        self._key = zeromq.Key(launcher.key)
        with ThreadPoolExecutor(min(len(self._hosts), 64)) as pool:
            list(pool.map(lambda host: self._connect(host, host.address, True), self._hosts))
        here.join(self._key, handshake.own_ip(ips[0]))

    def _connect(self, host: _AgentHost, address: str, is_patient: bool) -> None:
        session = f"{self._id}/{host.number}"
        self._set_connection(host, RemoteAgent(address, self._key, session, is_patient))
        host.address = address

    def _set_connection(self, host: _AgentHost, connection: AgentConnection) -> None:
        host.connection = connection
        self._newly_connected.append(host)

    def job_mesh(self, name: str | None) -> str | None:
        if self._launcher is None:
            return None
        check_mesh_name(self._launcher, name, known := list(self._launcher._named_hosts))
        return name if len(known) > 1 else None

    def _hosts_of(self, job_mesh: str | None) -> list[_AgentHost]:
        return [host for host in self._hosts if host.job_mesh == job_mesh]

    def capacity(self, job_mesh: str | None) -> Capacity:
        with self._preparing:
            hosts = self._hosts_of(job_mesh)
            if not any(host.connection for host in hosts):
                self._reconnect(hosts[0])
            known = [each for host in hosts if (each := host.connection)]
        cores = min((each.cores() for each in known), default=1)
        return Capacity(len(hosts), [*map(self._gpus_of, known)], cores)

    def _gpus_of(self, connection: AgentConnection) -> HostGpus:
        holders = [each for each in connection.holders if each.job not in self._released]
        return connection.gpus()._replace(holders=holders)

    def prepare(self, launch: messages.Launch) -> messages.Launch:
        def load(host: _AgentHost) -> tuple[object, ...]:
            if (connection := host.connection) is None:
                return (True,)
            if launch.device == "cpu":
                return False, host.workers.bit_count()
            gpus = self._gpus_of(connection).under(launch.env)
            return False, allotment.preference(gpus), host.workers.bit_count()

        if self._launcher is not None and not launch.session:
            self._require_files(len(launch.workers))
            launch = launch._replace(environ={}, modules=modules.pack(), session=self._id)
        with self._preparing:
            idlest = sorted(self._hosts_of(launch.job_mesh), key=load)
            blocks = {position // launch.per_host for position in launch.workers.values()}
            hosts = self._hosts_by_job.setdefault(launch.job, idlest[: max(blocks) + 1])
            for host in (hosts[block] for block in blocks):
                if host.connection is None:
                    self._reconnect(host)
        return launch

    def _require_files(self, new: int) -> None:
        """Every worker connects to this process's store, and would wait for ever to be accepted."""
        workers = new + sum(host.workers.bit_count() for host in self._hosts)
        if (needed := files_needed(workers, len(self._hosts))) > (limit := raise_file_limit()):
            raise OSError(
                f"the script needs about {needed} open files for {workers} workers, and may have "
                f"{limit}. Raise `ulimit -n` on this host."
            )

    @interruptible
    def _reconnect(self, host: _AgentHost) -> None:
        if self._launcher is None:
            return self._set_connection(host, LocalAgent())
        lost = host.address
        if self._connect_to_spare(host):
            return self._spares.append(lost)
        try:
            self._connect(host, self._launcher.replace(lost) or lost, is_patient=True)
        except OSError as error:
            raise WorkerLostError(
                f"the host at {lost} is lost, and there is no other to take its place: {error}. "
                "mesh.repair(shrink=...) carries on without it."
            ) from None

    def _connect_to_spare(self, host: _AgentHost) -> bool:
        for _ in range(len(self._spares)):
            self._spares.rotate(-1)
            with contextlib.suppress(ConnectionError):
                self._connect(host, self._spares[-1], is_patient=False)
                self._spares.pop()
                return True
        return False

    def read_addresses(self, hosts: str | Sequence[str]) -> list[str]:
        if self._launcher is None or hosts == ():
            return super().read_addresses(hosts)
        _reachable_ips([*(addresses := read_addresses(hosts)), self._hosts[0].address])
        return addresses

    def regain_hosts(self, launch: messages.Launch, addresses: list[str]) -> None:
        blocks = sorted({position // launch.per_host for position in launch.workers.values()})
        with self._preparing:
            for host in (self._hosts_by_job[launch.job][block] for block in blocks):
                if host.connection is not None:
                    continue
                if addresses:
                    self._connect_to_named(host, addresses.pop(0))
                    continue
                try:
                    self._reconnect(host)
                except WorkerLostError:
                    self._connect(host, self._more_agents(1)[0], is_patient=True)

    def add_hosts(
        self, launch: messages.Launch, ranks: int, addresses: list[str]
    ) -> messages.Launch:
        per_host = -(-ranks // (len(addresses) or 1))
        if self._launcher is not None and not addresses:
            per_host = launch.per_host
        if per_host > MAX_RANKS_PER_HOST:
            raise ValueError(
                f"{per_host} ranks were asked for on one host, which runs at most "
                f"{MAX_RANKS_PER_HOST}"
            )
        if self._launcher is not None:
            with self._preparing:
                count = -(-ranks // per_host)
                named = [
                    self._host_at(addresses.pop(0), launch.job_mesh) for _ in addresses[:count]
                ]
                self._hosts_by_job[launch.job] = named or self._idle_hosts(count, launch.job_mesh)
        return launch._replace(per_host=per_host)

    def _connect_to_named(self, host: _AgentHost, address: str) -> None:
        self._connect(host, address, is_patient=True)
        self._spares = deque(spare for spare in self._spares if spare != address)

    def _host_at(self, address: str, job_mesh: str | None) -> _AgentHost:
        known = (host for host in self._hosts if host.address == address)
        host = next(known, None) or _AgentHost(len(self._hosts), address, job_mesh)
        if host.connection is None:
            self._connect_to_named(host, address)
        if host not in self._hosts:
            self._hosts.append(host)
        return host

    def _idle_hosts(self, count: int, job_mesh: str | None) -> list[_AgentHost]:
        """Those with no workers, then the spares, and then any that the launcher can add."""
        idle = [h for h in self._hosts_of(job_mesh) if h.connection and not h.workers][:count]
        while len(idle) < count and self._connect_to_spare(
            new := _AgentHost(len(self._hosts), "", job_mesh)
        ):
            self._hosts.append(new)
            idle.append(new)
        return [*idle, *(self._host_at(a, job_mesh) for a in self._more_agents(count - len(idle)))]

    def _more_agents(self, count: int) -> Sequence[str]:
        assert self._launcher is not None
        if len(addresses := self._launcher.add(count) if count else ()) < count:
            self._spares += addresses
            raise ConnectionError(
                f"the mesh needs {count} more host{'s' * (count > 1)} to grow, and "
                f"{self._launcher!r} has none to spare. Start agents with `regent agent`, and name "
                "them as in grow(..., hosts='node5')."
            )
        self._spares += addresses[count:]
        return addresses[:count]

    def wake(self) -> None:
        try:  # noqa: SIM105  # A context manager would add to every fetch's latency.
            self._wakeup_writer.write(b"\0")
        except (OSError, ValueError):
            pass

    def disown(self) -> None:
        for host in self._hosts:
            if host.connection is not None:
                host.connection.disown()
        self._wakeup_reader.close()
        self._wakeup_writer.close()

    # On the session's thread.

    def _adopt(self) -> None:
        while self._newly_connected:
            host = self._newly_connected.popleft()
            connection = host.live = host.connection
            assert connection is not None
            for source in (connection.descriptor, connection.end_descriptor):
                self._sources[source] = host
                self._poller.register(source, select.POLLIN)
            self._tally.started(host.number)
            host.silence = 0.0
            self._check(host)  # Neither descriptor signals anything until it has been asked once.
            self._unchecked.add(host)

    def send(self, message: Any) -> None:
        if self._newly_connected:
            self._adopt()
        if type(message) is messages.Launch:
            return self._launch(message)
        if type(message) is messages.Release:
            return self._release(message)
        reached = self._broadcast(message)
        if type(message) is messages.Batch:
            self._recipients[message.seq] = message.workers
            if finished := self._tally.sent(message.seq, reached):
                self._finish(finished)

    def _broadcast(self, message: Any, but: _AgentHost | None = None) -> int:
        """Send to the hosts of the message's workers, and return those as a mask."""
        frame, reached = messages.encode(message), 0
        for host in self._hosts:
            if host.workers & message.workers and host is not but:
                self._write(host, frame)
                reached |= 1 << host.number
        return reached

    def _write(self, host: _AgentHost, frame: bytes) -> None:
        if host.live is not None and not host.live.send(frame):
            self._unchecked.add(host)

    def _launch(self, launch: messages.Launch) -> None:
        for block, host in enumerate(self._hosts_by_job[launch.job]):
            own = {w: at for w, at in launch.workers.items() if at // launch.per_host == block}
            if own and host.live is None:
                self._received += [messages.Exited(worker, "lost its host") for worker in own]
            elif own:
                host.workers |= mask_of(own)
                self._write(host, messages.encode(launch._replace(workers=own)))

    def _release(self, release: messages.Release) -> None:
        self._released.add(release.job)
        for host in self._hosts_by_job[release.job]:
            self._write(host, messages.encode(release))

    def _finish(self, merged: list[messages.Done]) -> None:
        for seq, _, failures, replies in merged:
            self._received.append(messages.Done(seq, self._recipients.pop(seq), failures, replies))

    def receive(self, seconds: float) -> list[Any]:
        if self._newly_connected:
            self._adopt()
        due, self._unchecked = self._unchecked, set()
        for each in due:
            self._read(each)
            if each.live is not None and not each.live.flush():
                self._unchecked.add(each)
        is_busy = self._received or self._unchecked
        for source, _ in self._poller.poll(0 if is_busy else int(seconds * 1000)):
            if (host := self._sources.get(source)) is None:
                if source == self._wakeup_reader.fileno():
                    self._wakeup_reader.read(256)
            elif host.live is not None:
                (self._read if source == host.live.descriptor else self._check)(host)
        if (now := time.monotonic()) - self._counted_at > 0.25:
            self._count_silence(min(now - self._counted_at, 0.5))  # We may have been suspended.
            self._counted_at = now
        received, self._received = self._received, []
        return received

    def _read(self, host: _AgentHost) -> None:
        if (connection := host.live) is None:
            return
        for message in map(messages.decode, connection.receive()):
            host.silence, kind = 0.0, type(message)
            if kind is messages.Done:
                part = messages.Done(message.seq, 1 << host.number, *message[2:])
                self._finish(self._tally.done(part))
            elif kind is messages.Evicted:
                return self._on_host_lost(host, message.reason)
            elif kind is messages.Exited:
                self._on_exited(host, message)
            elif kind is messages.Notice:
                notices.give()
            elif kind is messages.Allotted:
                connection.holders = message.holders
            else:
                if kind is messages.Signal:
                    self._broadcast(message, but=host)
                self._received.append(message)

    def _on_exited(self, host: _AgentHost, exited: messages.Exited) -> None:
        """Its own agent has told the workers of that host."""
        host.workers &= ~(1 << exited.worker)
        self._received.append(exited)
        if others := sum(other.workers for other in self._hosts if other is not host):
            self._broadcast(messages.Signal(others, messages.Died(exited.worker)))

    def _check(self, host: _AgentHost) -> None:
        if host.live is not None and (reason := host.live.exit_reason()):
            self._read(host)
            self._on_host_lost(host, reason)

    def _count_silence(self, seconds: float) -> None:
        for host in self._hosts:
            host.silence += seconds
            if host.live is not None and host.silence > timeouts.heartbeat + 5:
                reason = f"lost {host.live.name}, which was silent for {host.silence:.0f} s"
                self._on_host_lost(host, reason)

    def _on_host_lost(self, host: _AgentHost, reason: str) -> None:
        if (connection := host.live) is None:
            return
        for source in (connection.descriptor, connection.end_descriptor):
            self._poller.unregister(source)
            del self._sources[source]
        connection.close(kill=True)
        host.live = host.connection = None
        for worker in workers_in(host.workers):
            self._on_exited(host, messages.Exited(worker, reason))
        self._finish(self._tally.exited(host.number))

    def close(self) -> None:
        try:
            for host in self._hosts:
                if host.connection is not None:
                    host.connection.close()
        finally:
            self._wakeup_reader.close()
            self._wakeup_writer.close()
            if self._launcher is not None:
                self._launcher.close()
