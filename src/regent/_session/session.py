"""The controller's one background thread, and all the state that only it touches.

The script's threads append to a queue and post requests. This thread, the pump, owns the
link, the ledger and the watchdog. So the hot path takes no lock, and a Ctrl-C, which only
the main thread gets, can never leave a batch half sent.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from regent._common import signals
from regent._common.errors import RegentError
from regent._common.future import Future
from regent._common.grid import Grid, workers_in
from regent._common.limits import HEARTBEAT_SECONDS, START_SECONDS, STOP_SECONDS, Timeouts
from regent._common.stall_clock import stall_clock
from regent._protocol import messages
from regent._protocol.effects import Entry
from regent._protocol.ledger import Ledger, LoggedBatch
from regent._protocol.watchdog import Silent, Watchdog
from regent._session import device_faults, reports
from regent._session.batching import CUT, Batcher, switch_to
from regent._session.links import WorkerLink
from regent._session.outbox import Outbox
from regent._session.routes import Route, are_congested
from regent._session.worker_groups import WorkerGroup

#: How long commands may sit in the queue, while the script is active and after it has been idle.
_BUSY_TICK, _IDLE_TICK = 0.005, 0.025


#: Those that `proc_mesh` and `local_proc_mesh` have started, oldest first.
started: list[weakref.ref[Session]] = []


def open_sessions() -> list[Session]:
    sessions = filter(None, (reference() for reference in started[:]))
    return [session for session in sessions if session.worker_groups() and not session._ended]


class Session:
    def __init__(self, link: WorkerLink, engine: Callable[[], Any], timeouts: Timeouts) -> None:
        self.link, self._load_engine, self._engine = link, engine, None
        self.queue: list[Entry] = []
        #: What routes append to: the queue, or something that passes entries on to it.
        self.inlet = self.queue
        #: Every worker there has been, for the sake of error messages.
        self.group_of: dict[int, WorkerGroup] = {}
        self._worker_groups: list[WorkerGroup] = []
        self._routes: dict[tuple[int, int], Route] = {}
        self._ledger = Ledger()
        self._watchdog = Watchdog(timeouts)
        self._exits: dict[int, Future[None]] = {}
        self._held_back: list[tuple[Sequence[Route], Callable[[], None]]] = []
        #: By number, what receives the slabs of each command that is unanswered.
        self.downloads: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._draining: list[tuple[list[int], Future[None]]] = []
        self._requests: deque[Callable[[], object]] = deque()
        self._lock = threading.RLock()
        self.outbox = Outbox(self.send, self._ledger, self.group_of, self._lock, self._end_stream)
        self._batcher = Batcher()
        #: Open blocks of `batching_for`, in which the pump holds an unfinished batch back.
        self._batching: dict[object, messages.ReplayOptions | None] = {}
        self._ended = False
        self._idle_since = 0.0
        #: Calls that are about to start a mesh. The one that makes a session is the first.
        self._visitors = 1
        self._pump = threading.Thread(target=self._run, name="regent-pump", daemon=True)
        self._pump.start()

    @property
    def engine(self) -> Any:
        """The `Engine`. It needs torch, and is built on all that this package serves."""
        self._engine = self._engine or self._load_engine()
        return self._engine

    # Called from the script's threads.

    def reserve(self, sizes: Mapping[str, int], device: str) -> WorkerGroup:
        """Number the workers of a new mesh."""
        with self._lock:
            if self._ended:
                raise RuntimeError("no mesh can be started, because the script is exiting")
            grid = Grid.counting_from(len(self.group_of), sizes)
            group = WorkerGroup(grid, device)
            self.group_of.update(dict.fromkeys(grid.workers, group))
            self._worker_groups = [*self._worker_groups, group]
            return group

    def stays(self) -> bool:
        """Until `may_leave`, do not end for lack of a mesh. False if it has ended already."""
        with self._lock:
            self._visitors += not self._ended
            return not self._ended

    def may_leave(self) -> None:
        with self._lock:
            self._visitors -= 1
            self._idle_since = time.monotonic()

    def worker_groups(self) -> list[WorkerGroup]:
        return self._worker_groups

    def route(self, mask: int, stream: int = 0) -> Route:
        if route := self._routes.get((mask, stream)):
            return route
        with self._lock:
            groups = list(dict.fromkeys(self.group_of[worker] for worker in workers_in(mask)))
            return self._routes.setdefault((mask, stream), Route(mask, stream, groups, self))

    def set_inlet(self, inlet: Any) -> None:
        with self._lock:
            self.inlet = inlet
            for route in self._routes.values():
                route.queue = inlet

    def unacknowledged(self) -> list[LoggedBatch]:
        """It does without the pump, so that it works whatever is stuck."""
        return [record for record in list(self._ledger.log.values()) if record.waiting]

    def latest_beat(self, worker: int) -> messages.Beat | None:
        return self._watchdog.latest(worker)

    def post(self, request: Callable[[], object] = bool) -> None:
        """Have the pump send all that is queued and then call `request`."""
        if self._batching:
            self.queue.append(CUT)
        self._request(request)

    @contextlib.contextmanager
    def batching_for(self, options: messages.ReplayOptions | None) -> Iterator[None]:
        """Of all threads' blocks, the one that began last is in force."""
        blocks, key = self._batching, object()
        try:
            with self._lock:
                blocks[key] = options
                self.queue.append(switch_to(options))
            yield
        finally:
            with self._lock:
                others = [each for other, each in blocks.items() if other is not key]
                self.queue.append(switch_to(others[-1] if others else None))
                blocks.pop(key, None)

    def _request(self, request: Callable[[], object]) -> None:
        with self._lock:
            self._requests.append(request)
            if self._ended:
                self._serve()
                return
        self.link.wake()

    def launch(self, group: WorkerGroup, launch: messages.Launch) -> None:
        group.launch, group.start_deadline = launch, time.monotonic() + START_SECONDS
        self.post(lambda: self.send(launch))

    def replace(
        self, group: WorkerGroup, workers: Sequence[int], reason: str = "stopped answering"
    ) -> None:
        """End what is left of `workers`, and wait until their successors start or fail to."""
        for worker in workers:
            self.post(functools.partial(self._evict, worker, reason))
        for worker in workers:
            self._exits.setdefault(worker, Future()).result()
        first, positions = group.grid.workers[0], {}
        if group.launch is not None and not (self._ended or group.closing):
            wanted = {worker: group.slots[worker] - first for worker in workers}
            self.link.prepare(group.launch._replace(workers=wanted))
        with self._lock:
            if self._ended or group.closing or group.launch is None:
                raise RuntimeError(f"the mesh ({group.grid}) is closed")
            for slot in (group.slots[w] for w in workers if group.current[group.slots[w]] == w):
                group.enlist(worker := len(self.group_of), slot)
                self.group_of[worker], positions[worker] = group, slot - first
            if positions:
                group.unseen_loss = None
                self.launch(group, group.launch._replace(workers=positions))
            successors = [group.current[group.slots[worker]] for worker in workers]
        for worker in successors:
            group.started[worker]._settles(None)

    def _evict(self, worker: int, reason: str) -> None:
        group = self.group_of[worker]
        if worker not in group.exited:
            self._give_up(worker, reason)

    def stop(self, group: WorkerGroup, drain: bool) -> Future[list[RegentError]]:
        for issue in list(group.held_calls):
            issue()
        group.closing = True
        self._refresh_routes()
        self.post(bool if drain else lambda: self._kill(group))
        return group.stopped

    def flush(self) -> None:
        """It waits for no worker, and the caller may be between two commands, so signals wait."""
        sent: Future[None] = Future()
        self.post(lambda: sent._complete(type(None)))
        sent._settles(None, is_interruptible=False)

    def drain(self) -> None:
        """Wait until the workers have run every command so far that needs certain flags."""
        if threading.current_thread() is not self._pump and (self.queue or self.unacknowledged()):
            drained: Future[None] = Future()
            self.post(lambda: self._draining.append((self.outbox.flag_turns.latest(), drained)))
            drained.result()

    def shut_down(self) -> None:
        self.post(lambda: setattr(self, "_ended", True))
        self._pump.join()

    def disown(self) -> None:
        self._ended, self._lock = True, threading.RLock()
        self.link.disown()
        self.queue.clear()
        for group in self._worker_groups:
            group.disowned = True
        self._refresh_routes()

    def make_room(self, *routes: Route) -> None:
        """Wait until `routes` can take more, with one limit for the bytes of all of them.

        The caller may be halfway through an update, so a signal ends the wait but is not handled.
        """
        room = threading.Lock()
        room.acquire()
        self._request(lambda: self._held_back.append((routes, room.release)))
        while not (signals.pending or room.acquire(timeout=signals.POLL_SECONDS)):
            pass

    def _refresh_routes(self) -> None:
        with self._lock:
            for route in self._routes.values():
                route.refresh()

    # The pump.

    def _run(self) -> None:
        reason = "was stopped as the controller exited"
        try:
            self._pump_until_idle()
        except BaseException:
            reason = f"was stopped by a fault in Regent:\n{traceback.format_exc()}"
        with self._lock:
            self._ended = True
            try:
                self.link.close()
            finally:
                for group in self._worker_groups:
                    for worker in group.slots:
                        self._exited(worker, reason)
                self._serve()

    def _pump_until_idle(self) -> None:
        last_flush = next_check = time.monotonic()
        while not self._ended:
            tick = min(max((time.monotonic() - last_flush) / 4, _BUSY_TICK), _IDLE_TICK)
            for message in self.link.receive(tick):
                self._handle(message)
            now = time.monotonic()
            if self._requests or (self.queue and now - last_flush >= _BUSY_TICK):
                last_flush = now
                self._serve()
            else:
                self._release_waiters()
            if now >= next_check:
                next_check = now + HEARTBEAT_SECONDS
                self._check(now)
            if not self._worker_groups and now >= self._idle_since + self.link.linger:
                with self._lock:
                    self._ended = not (self._worker_groups or self._visitors)

    def _serve(self) -> None:
        """Nothing leaves its queue early, so a fault here strands nobody who waits for it."""
        requests = len(self._requests)
        for route, entries in self._batcher.ready(self.queue, may_hold=not self._ended):
            while entries:
                sent = self.outbox.send(route, entries, self._batcher.options)
                del self.queue[:sent]
                entries = entries[sent:]
        for _ in range(requests):
            self._requests.popleft()()
        self._release_waiters()

    def send(self, message: object) -> None:
        """Only for the pump, and the answers that it calls."""
        if not self._ended:
            self.link.send(message)

    def _end_stream(self, stream: int) -> None:
        with self._lock:
            self._routes = {k: route for k, route in self._routes.items() if route.stream != stream}

    def _release_waiters(self) -> None:
        held, self._held_back = self._held_back, []
        for routes, release in held:
            if are_congested(routes) and all(route.usable for route in routes):
                self._held_back.append((routes, release))
            else:
                release()
        draining, self._draining, log = self._draining, [], self._ledger.log
        for seqs, drained in draining:
            if any(seq in log and log[seq].waiting for seq in seqs) and not self._ended:
                self._draining.append((seqs, drained))
            else:
                drained._complete(type(None))
        for group in self._worker_groups:
            if group.closing and not group.killed:
                self._stop_if_drained(group)

    def _stop_if_drained(self, group: WorkerGroup) -> None:
        queued = any(site and route.mask & group.mask for route, *_, site in self.queue[:])
        if not queued and not self._ledger.busy(group.mask):
            self._kill(group)

    def _kill(self, group: WorkerGroup) -> None:
        group.killed = True
        group.exit_deadlines = dict.fromkeys(group.slots, time.monotonic() + STOP_SECONDS)
        self.send(messages.Stop(group.mask))
        for worker in list(group.slots):
            if worker not in group.pids:  # It may never be forked, so never be reported.
                self._exited(worker, "was stopped before it had started")
        self._finish_if_gone(group)

    def _handle(self, message: object) -> None:
        match message:
            case messages.Done():
                self.outbox.done(message)
            case messages.Slab() if download := self.downloads.get(message.number):
                download.receive(message)
            case messages.Pulse():
                for beat in message.beats:
                    self._watchdog.heard(beat, time.monotonic())
            case messages.Printed():
                self.group_of[message.worker].echo(message)
            case messages.Started():
                self._started(message)
            case messages.Flush():
                self.group_of[message.worker].finish_lines(1 << message.worker)
                self.send(messages.Signal(1 << message.worker, messages.ECHOED))
            case messages.Exited():
                self._exited(message.worker, message.reason)
            case messages.Signal(token=messages.GroupBroken() as token):
                self.outbox.broken(token)
            case messages.DeviceFault(worker=worker) if worker not in self.group_of[worker].losses:
                self._kill_worker(worker, self._explain_fault(worker, message))

    def _started(self, message: messages.Started) -> None:
        worker, group = message.worker, self.group_of[message.worker]
        group.pids[worker] = message.pid
        if worker not in group.losses:
            self._watchdog.started(worker, time.monotonic())
            group.addresses[group.slots[worker]] = message.address
            group.started[worker]._complete(type(None))

    def _exited(self, worker: int, reason: str) -> None:
        group = self.group_of[worker]
        if worker in group.exited:
            return
        group.finish_lines(1 << worker)
        group.exited.add(worker)
        if worker in group.assertions and worker not in group.losses and not group.killed:
            reason = f"{self._explain_fault(worker, None)}\nThen it {reason}"
        self._lose(worker, "was stopped when its mesh closed" if group.killed else reason)
        self._exits.setdefault(worker, Future())._complete(type(None))
        self._finish_if_gone(group)

    def _explain_fault(self, worker: int, fault: messages.DeviceFault | None) -> str:
        return device_faults.explain(worker, fault, self._ledger, self.outbox, self.group_of)

    def _lose(self, worker: int, reason: str) -> None:
        group = self.group_of[worker]
        if worker in group.losses:
            return
        if group.killed:
            group.spared.add(worker)
        else:
            group.unseen_loss = worker
        group.losses[worker] = reason
        if not group.closing:  # Or they are blocked already.
            self._refresh_routes()
        self._watchdog.exited(worker)
        self.outbox.lost(worker)
        group.lost[worker]._complete(type(None))

        def fail() -> None:
            raise group.loss(worker)

        if not group.started[worker].done():
            group.started[worker]._complete(fail)

    def _finish_if_gone(self, group: WorkerGroup) -> None:
        if not group.killed or len(group.exited) < len(group.slots) or group.stopped.done():
            return
        if group.has_gpus and group.launch is not None:
            self.send(messages.Release(group.launch.job))
        causes = self._ledger.take_unreported(group.mask)
        with self._lock:
            self._worker_groups = [other for other in self._worker_groups if other is not group]
            self._routes = {key: r for key, r in self._routes.items() if r.mask & ~group.mask}
        self._idle_since = time.monotonic()
        if group.unattended:
            reports.print_unseen(group, causes, self.group_of)
            causes = []
        group.stopped._complete(lambda: [reports.error_for(c, self.group_of) for c in causes])

    def _check(self, now: float) -> None:
        owed = () if stall_clock.is_paused else self._ledger.log.values()
        for event in self._watchdog.check(owed, now):
            if isinstance(event, Silent):
                self._give_up(event.worker, f"sent no heartbeat for {event.seconds:.0f} s")
            elif event.fatal:
                for worker in event.lagging:
                    self._give_up(worker, f"made no progress for {event.seconds:.0f} s")
            else:
                reports.warn_of(event, self.group_of)
        for group in self._worker_groups:
            if now > group.start_deadline:
                group.start_deadline = float("inf")
                for late in [w for w, start in list(group.started.items()) if not start.done()]:
                    self._give_up(late, f"did not start within {START_SECONDS:.0f} s")
            for worker, deadline in group.exit_deadlines.items():
                if now > deadline:  # The kernel, or a stopped fork server, holds it.
                    self._exited(worker, "did not end when it was killed")

    def _give_up(self, worker: int, reason: str) -> None:
        self._kill_worker(worker, f"{reason}, so it was killed")

    def _kill_worker(self, worker: int, reason: str) -> None:
        self._lose(worker, reason)
        self.group_of[worker].exit_deadlines.setdefault(worker, time.monotonic() + STOP_SECONDS)
        self.send(messages.Stop(1 << worker))
