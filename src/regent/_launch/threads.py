"""The controller's link to workers on threads of its own process. It plays the agent too."""

from __future__ import annotations

import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from regent._actors import hosting
from regent._actors.debugger import hook
from regent._comm.groups import Groups, Stores, memory_stores
from regent._common.gpus import host_gpus
from regent._common.grid import workers_in
from regent._common.limits import HEARTBEAT_SECONDS
from regent._common.machine import usable_cores
from regent._protocol import messages
from regent._protocol.acknowledgements import Tally
from regent._rpc.interrupts import SHUTDOWN, Interrupts, join_helpers
from regent._session.links import Capacity, WorkerLink
from regent._worker.executor import Executor
from regent._worker.functions import running
from regent._worker.streams import WorkerStreams


def _running_worker() -> int | None:
    return invocation.worker if (invocation := running.get(None)) is not None else None


class _WorkerThread(threading.Thread):
    def __init__(self, worker: int, stores: Stores, report: Callable[[object], None]) -> None:
        super().__init__(name=f"regent-worker-{worker}", daemon=True)
        groups = Groups(worker, "cpu", stores, Interrupts(), report)
        self.streams = WorkerStreams(Executor(groups, owns_process=False), report, self._crash)
        self.batches: queue.SimpleQueue[messages.Batch | None] = queue.SimpleQueue()
        self._report = report

    def run(self) -> None:
        executor = self.streams.main
        try:
            while (batch := self.batches.get()) and not executor.groups.interrupts.is_raised(()):
                self.streams.run(batch)
        except BaseException as error:
            self._crash(error)
        self.streams.close()
        self._report(messages.Exited(executor.worker, "was stopped"))

    def stop(self) -> None:
        self.streams.signal(SHUTDOWN)
        self.batches.put(None)

    def _crash(self, error: BaseException) -> None:
        if not self.streams.main.groups.interrupts.is_raised(()):
            # At once, so that it precedes the errors of the commands that stopping interrupts.
            self._report(messages.Exited(self.streams.main.worker, f"crashed with {error!r}"))
        self.stop()


class ThreadLink(WorkerLink):
    linger = 0.0
    is_local = True

    def __init__(self) -> None:
        hosting.serve()
        self._stores = memory_stores()
        self._tally = Tally()
        self._workers: dict[int, _WorkerThread] = {}
        self._received: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._pulse_due = 0.0

    def capacity(self, job_mesh: str | None) -> Capacity:
        return Capacity(1, [host_gpus()], usable_cores())

    def prepare(self, launch: messages.Launch) -> messages.Launch:
        return launch

    def _alive(self, mask: int) -> list[_WorkerThread]:
        return [self._workers[worker] for worker in workers_in(mask & self._tally.alive)]

    def send(self, message: object) -> None:
        match message:
            case messages.Batch():
                for worker in self._alive(message.workers):
                    (worker.streams.submit if message.stream else worker.batches.put)(message)
                self._tally.sent(message.seq, message.workers)
            case messages.Signal():
                for worker in self._alive(message.workers):
                    worker.streams.signal(message.token)
            case messages.Launch():
                hook.install(message, _running_worker)
                for id_ in message.workers:
                    self._workers[id_] = _WorkerThread(id_, self._stores, self._received.put)
                    self._workers[id_].start()
                    self._tally.started(id_)
                    self._received.put(messages.Started(id_, os.getpid()))
            case messages.Stop():
                for worker in self._alive(message.workers):
                    worker.stop()
                for worker in self._alive(message.workers):
                    # A thread cannot be killed. One that is deep in user code is left to end.
                    worker.join(timeout=0.5)
                    self._received.put(messages.Exited(worker.streams.main.worker, "was stopped"))

    def wake(self) -> None:
        self._received.put(None)

    def receive(self, seconds: float) -> list[Any]:
        if time.monotonic() >= self._pulse_due:
            self._pulse_due = time.monotonic() + HEARTBEAT_SECONDS
            return [messages.Pulse([worker.streams.beat() for worker in self._workers.values()])]
        try:
            message = self._received.get(timeout=seconds)
        except queue.Empty:
            return []
        match message:
            case messages.Done():
                return list(self._tally.done(message))
            case messages.Signal():
                self.send(message)
            case messages.Exited():
                if self._workers.pop(message.worker, None) is None:
                    return []
                received = [message, *self._tally.exited(message.worker)]
                self.send(messages.Signal(self._tally.alive, messages.Died(message.worker)))
                return received
        return [] if message is None else [message]

    def close(self) -> None:
        self.send(messages.Stop(self._tally.alive))
        join_helpers(2.0)

    def disown(self) -> None:
        pass
