"""The agent: one per host. It starts workers, relays to them, and reports their deaths.

It never imports torch and never blocks on a worker. On the controller's own host it lives as
long as its lifeline, a socket whose other end only the controller holds, so not even ``kill -9``
of the controller leaves anything behind. On other hosts a `Daemon` runs it.
"""

from __future__ import annotations

import codecs
import contextlib
import functools
import os
import resource
import select
import shutil
import signal
import socket
import subprocess
import time
import traceback
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import zmq

from regent._common.grid import mask_of, workers_in
from regent._common.limits import HEARTBEAT_SECONDS, LINGER_SECONDS, MAX_RANKS_PER_HOST
from regent._launch.loop import Loop
from regent._launch.spawn import last_words, spawn
from regent._protocol import messages
from regent._protocol.acknowledgements import Tally
from regent._rpc.channels import Channel
from regent._rpc.sockets import Inbox, SendSocket


@dataclass(eq=False)
class _Server:
    process: subprocess.Popen[bytes]
    connection: Connection
    log: str
    #: When its latest worker ended.
    last_used: float = 0.0


class _OutputPipe:
    """A named pipe that a worker's stdout or stderr writes to."""

    def __init__(self, path: str, worker: int, stream: str) -> None:
        os.mkfifo(path, 0o600)
        self.path = path
        self.descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self._poller = select.poll()
        self._poller.register(self.descriptor, select.POLLIN)
        self._label = (worker, stream)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def close(self) -> None:
        os.close(self.descriptor)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path)

    def read(self) -> messages.Printed | None:
        if not self._poller.poll(0):
            return None
        data = os.read(self.descriptor, 1 << 16)
        return messages.Printed(*self._label, self._decoder.decode(data))


@dataclass
class _WorkerProcess:
    server: _Server
    outputs: list[_OutputPipe]
    commands: Channel | None = None
    signals: Channel | None = None
    pid: int | None = None


class Agent:
    """Serves one controller."""

    def __init__(
        self,
        loop: Loop,
        directory: str,
        send: Callable[[Any], None],
        guard: Callable[[Callable[[], None]], None] | None = None,
    ) -> None:
        """`send` reaches the controller. `guard` runs each reader, if faults are to be caught."""
        self.directory = directory
        self._loop, self._send, self._guard = loop, send, guard
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(os.path.join(directory, "workers"))
        self._listener.setblocking(False)
        self._listener.listen(2 * MAX_RANKS_PER_HOST)
        self._tally = Tally()
        self._servers: dict[Hashable, _Server] = {}
        self._workers: dict[int, _WorkerProcess] = {}
        self._beats: dict[int, messages.Beat] = {}
        self._pulse_due = 0.0
        #: What it is watching, each with the way to close it.
        self._open: dict[int, Callable[[], None]] = {}
        self._watch(self._listener.fileno(), self._accept, self._listener.close)

    @property
    def worker_count(self) -> int:
        return len(self._workers)

    def tick(self) -> None:
        if time.monotonic() >= self._pulse_due:
            self._send(messages.Pulse(list(self._beats.values())))
            self._beats.clear()
            self._retire_idle_servers()
            self._pulse_due = time.monotonic() + HEARTBEAT_SECONDS / 2

    def obey(self, message: Any, frame: bytes) -> None:
        match message:
            case messages.Batch():
                for worker in workers_in(message.workers & self._tally.alive):
                    own = self._workers[worker]
                    self._loop.relay(own.signals if message.stream else own.commands, frame)
                self._tell(*self._tally.sent(message.seq, message.workers))
            case messages.Signal():
                self._signal(message)
            case messages.Launch():
                self._launch(message)
            case messages.Stop():
                self._stop(message)

    def kill_workers(self) -> None:
        self._stop(messages.Stop(mask_of(self._workers)))

    def shut_down(self) -> None:
        for source in list(self._open):
            self._close(source)
        for server in self._servers.values():
            if not any(w.server is server and w.commands for w in self._workers.values()):
                server.process.kill()  # It may still be importing, and deaf until it has.
        for server in self._servers.values():
            try:
                server.process.wait(timeout=5)
            except subprocess.TimeoutExpired:
                server.process.kill()
                server.process.wait()
        shutil.rmtree(self.directory, ignore_errors=True)

    def _watch(self, source: int, reader: Callable[[], None], close: Callable[[], None]) -> None:
        self._open[source] = close
        self._loop.watch(source, functools.partial(self._guard, reader) if self._guard else reader)

    def _close(self, source: int) -> None:
        self._loop.unwatch(source)
        self._open.pop(source)()

    def _tell(self, *news: Any) -> None:
        for message in news:
            if message is not None:
                self._send(message)

    def _workers_of(self, server: _Server) -> dict[int, _WorkerProcess]:
        return {id_: worker for id_, worker in self._workers.items() if worker.server is server}

    def _stop(self, stop: messages.Stop) -> None:
        for server in list(self._servers.values()):
            workers = self._workers_of(server)
            if workers and all(stop.workers >> id_ & 1 and not w.pid for id_, w in workers.items()):
                self._retire(server)  # It may be stuck in an import, and no use to the next mesh.
            elif workers:
                with contextlib.suppress(OSError):
                    server.connection.send(stop)

    def _retire_idle_servers(self) -> None:
        """Each distinct `env` has a server, with a copy of torch. The last stays with the agent."""
        for server in list(self._servers.values()):
            unused = time.monotonic() - server.last_used > LINGER_SECONDS
            if len(self._servers) > 1 and unused and not self._workers_of(server):
                self._retire(server)

    def _retire(self, server: _Server) -> None:
        self._servers = {key: s for key, s in self._servers.items() if s is not server}
        server.process.kill()

    def _accept(self) -> None:
        try:
            channel = Channel(self._listener.accept()[0])
        except BlockingIOError:  # The event was for this number's last owner.
            return
        channel.socket.setblocking(False)
        self._watch(
            channel.socket.fileno(), lambda: self._hear_worker(channel), channel.socket.close
        )

    def _hang_up(self, channel: Channel | None) -> None:
        if channel is not None and channel.socket.fileno() >= 0:
            self._close(channel.socket.fileno())

    def _hear_worker(self, channel: Channel) -> None:
        try:
            frames = channel.receive()
        except EOFError:  # The fork server will say how it died.
            return self._hang_up(channel)
        for message in map(messages.decode, frames):
            match message:
                case messages.Done():
                    self._forward_output(message.workers.bit_length() - 1)
                    for done in self._tally.done(message):
                        self._send(done)
                case messages.Flush():
                    self._forward_output(message.worker)
                    self._tell(message)
                case messages.Beat():
                    self._beats[message.worker] = message
                case messages.Signal():
                    self._signal(message)
                    self._tell(message)  # For the peers on other hosts, and the next epoch.
                case messages.Started() if message.worker in self._workers:
                    self._greet(message, channel)

    def _forward_output(self, worker: int) -> None:
        """What a worker printed must reach the controller before its next message does."""
        if sender := self._workers.get(worker):
            for output in sender.outputs:
                self._echo(output)

    def _echo(self, output: _OutputPipe) -> None:
        self._tell(output.read())

    def _greet(self, started: messages.Started, channel: Channel) -> None:
        worker = self._workers[started.worker]
        setattr(worker, "signals" if started.for_signals else "commands", channel)
        worker.pid = started.pid
        if worker.commands and worker.signals:
            self._tally.started(started.worker)
            self._tell(started)

    def _signal(self, message: messages.Signal) -> None:
        frame = messages.encode(message)
        for worker in workers_in(message.workers & self._tally.alive):
            self._loop.relay(self._workers[worker].signals, frame)

    def _launch(self, launch: messages.Launch) -> None:
        key = (launch.preload, frozenset(launch.env.items()))
        if key not in self._servers:
            try:
                self._servers[key] = self._start_server(launch)
            except (OSError, ValueError) as error:  # The other meshes must outlive this.
                reason = f"could not be started: {error}"
                return self._tell(*[messages.Exited(id_, reason) for id_ in launch.workers])
        server = self._servers[key]
        for worker in launch.workers:
            paths = {name: f"{self.directory}/{worker}.{name}" for name in ("stdout", "stderr")}
            outputs = [_OutputPipe(path, worker, name) for name, path in paths.items()]
            for output in outputs:
                self._watch(output.descriptor, functools.partial(self._echo, output), output.close)
            self._workers[worker] = _WorkerProcess(server, outputs)
        with contextlib.suppress(OSError):  # Its death is reported when its end is read.
            server.connection.send(launch)

    def _start_server(self, launch: messages.Launch) -> _Server:
        ours, theirs = socket.socketpair()
        log = f"{self.directory}/fork-server-{min(launch.workers)}.log"
        with theirs:
            process = spawn(
                "regent._launch.fork_server",
                *(self.directory, theirs.fileno(), int(launch.preload)),
                log=log,
                env=launch.environ | launch.env,
                pass_fds=[theirs.fileno()],
            )
        server = _Server(process, Connection(ours.detach()), log)
        self._watch(
            server.connection.fileno(), lambda: self._hear_server(server), server.connection.close
        )
        return server

    def _hear_server(self, server: _Server) -> None:
        try:
            if server.connection.poll():  # The event may have been for this number's last owner.
                self._exited(server.connection.recv())
        except (EOFError, ConnectionError):
            self._close(server.connection.fileno())
            self._servers = {key: s for key, s in self._servers.items() if s is not server}
            reason = f"lost its fork server, which ended with status {server.process.wait()}"
            for id_, worker in self._workers_of(server).items():
                if worker.pid:  # It dies with its parent, but what it started would not.
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.killpg(worker.pid, signal.SIGKILL)
                self._exited(messages.Exited(id_, reason + last_words(server.log)))

    def _exited(self, exited: messages.Exited) -> None:
        worker = self._workers.pop(exited.worker)
        worker.server.last_used = time.monotonic()
        for output in worker.outputs:
            self._echo(output)
            self._close(output.descriptor)
        self._hang_up(worker.commands)
        self._hang_up(worker.signals)
        self._tell(exited, *self._tally.exited(exited.worker))
        self._signal(messages.Signal(self._tally.alive, messages.Died(exited.worker)))


def raise_file_limit() -> None:
    """An agent holds four descriptors for each worker."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8192)), hard))


def main(directory: str, lifeline: str) -> None:
    """The agent of the controller's own host."""
    raise_file_limit()
    context, loop, ended = zmq.Context(), Loop(), list[bool]()
    inbox, outbox = Inbox(context, directory, "agent"), SendSocket(context, directory, "controller")
    agent = Agent(loop, directory, lambda message: outbox.send(messages.encode(message)))

    def hear() -> None:
        for frame in inbox.drain():
            agent.obey(messages.decode(frame), frame)

    loop.watch(inbox.descriptor, hear)
    loop.watch(int(lifeline), lambda: ended.append(True))
    try:
        hear()
        while not ended:
            loop.turn(HEARTBEAT_SECONDS / 2)
            agent.tick()
    except BaseException:
        with contextlib.suppress(OSError):
            os.write(int(lifeline), traceback.format_exc().encode())
    agent.shut_down()
    os._exit(0)
