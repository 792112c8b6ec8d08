"""The controller's answer to ``regent status``: what each rank is doing, and whom it waits for.

Workers say where they are in the command stream, and the log says what is there. For one that
does not answer, its last heartbeat stands in. Nothing here needs the script or the pump to move.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from regent._actors import status
from regent._actors.call_queues import PendingCall, service
from regent._actors.node import here
from regent._actors.runner import Runner
from regent._common.call_sites import user_line
from regent._common.grid import format_coords, workers_in
from regent._protocol.effects import Entry, sites
from regent._protocol.ledger import LoggedBatch
from regent._session.session import Session, open_sessions
from regent._session.worker_groups import WorkerGroup

STATUS = "status"
_ANSWER_SECONDS = 1.0


class Task(NamedTuple):
    """What one stream or one actor is doing."""

    name: str
    line: str
    waits_for: list[str]


class RankStatus(NamedTuple):
    coords: str
    pid: int | None
    state: str
    tasks: list[Task]
    #: Commands and actors' calls that it has yet to finish.
    backlog: int
    #: Bytes, by kind, of what is known.
    memory: dict[str, int]


def _first_issued(entries: Iterable[Entry]) -> tuple[str, str] | None:
    """The name and line of the first that the script issued."""
    return next(
        ((effects.name, user_line(site)) for _, _, effects, _, site in entries if site), None
    )


class _Survey:
    def __init__(self, session: Session) -> None:
        self._session = session
        asked = {
            w: self._ask(g, w) for g in session.worker_groups() for w in list(g.current.values())
        }
        deadline = time.monotonic() + _ANSWER_SECONDS
        self._status: dict[int, dict[str, Any]] = {}
        self._silent: set[int] = set()
        for worker, call in asked.items():
            if call and call._settles(deadline - time.monotonic()) and not call.has_failed:
                self._status[worker] = call.result()
            elif call:
                self._silent.add(worker)
        self._log = session.unacknowledged()
        for worker in asked.keys() - self._status.keys():
            self._status[worker] = self._from_beat(worker)

    @staticmethod
    def _ask(group: WorkerGroup, worker: int) -> PendingCall | None:
        address = group.addresses.get(group.slots[worker])
        if address is None or worker in group.losses:
            return None
        return service(address, status.WORKER_STATUS).ask("read")

    def _from_beat(self, worker: int) -> dict[str, object]:
        beat, group = self._session.latest_beat(worker), self._session.group_of[worker]
        if beat is None:
            return {}
        last, position = beat.progress[:2]
        found: dict[str, object] = {"finished": {record.stream: last for record in self._log}}
        if record := next((r for r in self._log if r.waiting >> worker & 1 and r.seq > last), None):
            peers = list(workers_in(record.workers)) if beat.waits_for_peers else None
            at = position if record.seq == last + 1 else 0
            found["streams"] = {record.stream: ((record.seq, at), peers)}
        if group.addresses.get(group.slots[worker]) is None:  # It is a thread of this process.
            found["actors"] = status.actors()
        return found

    def _owed(self, worker: int) -> list[tuple[LoggedBatch, int]]:
        """Its unfinished batches, each with the position that it has reached."""
        found, owed = self._status.get(worker, {}), []
        positions = dict(place for place, _ in found.get("streams", {}).values())
        for record in self._log:
            finished = found.get("finished", {}).get(record.stream, 0)
            if record.waiting >> worker & 1 and record.seq > finished:
                owed.append((record, positions.get(record.seq, 0)))
        return owed

    def _label(self, worker: int, home: WorkerGroup) -> str:
        group = self._session.group_of[worker]
        return format_coords(group.coords(worker)) if group is home else group.label(worker)

    def _laggards(
        self, worker: int, record: LoggedBatch, at: int, peers: Sequence[int]
    ) -> list[str]:
        """The peers that have yet to join it or, if all have, all of them."""
        others = [peer for peer in peers if peer != worker]

        def lags(peer: int) -> bool:
            place, waits = self._status.get(peer, {}).get("streams", {}).get(record.stream, (0, 0))
            has_joined = place == (record.seq, at) and waits is not None
            owes = any((r.seq, position) <= (record.seq, at) for r, position in self._owed(peer))
            return peer in self._silent or (owes and not has_joined)

        home = self._session.group_of[worker]
        labels = [self._label(peer, home) for peer in [*filter(lags, others)] or others]
        return labels or ["another stream, or the controller"]

    def _commands(self, group: WorkerGroup, worker: int) -> list[Task]:
        streams, tasks = self._status[worker].get("streams", {}), []
        for record, at in self._owed(worker):
            (seq, _), peers = streams.get(record.stream, ((0, 0), None))
            if seq == record.seq:
                rest = record.entries[at:] or record.entries
                name, line = _first_issued(rest) or ("housekeeping", "")
                name += f" (stream {record.stream})" * bool(record.stream)
                waits = [] if peers is None else self._laggards(worker, record, at, peers)
                tasks.append(Task(name, line, waits))
        if not tasks and group.has_gpus:  # Its thread runs ahead of its GPU.
            batches = (record for record in self._log if record.waiting >> worker & 1)
            if first := _first_issued(entry for record in batches for entry in record.entries):
                name, line = first
                tasks.append(Task(f"kernels from {name} on", line, []))
        return tasks

    def rank(self, group: WorkerGroup, worker: int) -> RankStatus:
        coords, pid = format_coords(group.coords(worker)), group.pids.get(worker)
        if worker in group.losses:
            return RankStatus(
                coords, pid, "lost", [Task(group.losses[worker].splitlines()[0], "", [])], 0, {}
            )
        found = self._status.setdefault(worker, {})
        tasks = self._commands(group, worker)
        backlog = sum(1 for r, at in self._owed(worker) for _ in sites(r.entries[at:]))
        for slot, name, methods, unfinished, callees in found.get("actors", ()):
            if slot == group.slots[worker]:
                backlog += unfinished
                if methods:
                    names = ", ".join(f"{name}.{method}" for method in dict.fromkeys(methods))
                    tasks.append(Task(names, "", list(dict.fromkeys(callees))))
        if pid is None or worker in self._silent:
            state = "starting" if pid is None else "not responding"
        elif tasks:
            state = "waiting" if all(task.waits_for for task in tasks) else "running"
        else:
            state = "idle"
        kinds = ("tensors", "gpu", "resident")
        memory = {kind: found[kind] for kind in kinds if found.get(kind) is not None}
        return RankStatus(coords, pid, state, tasks, backlog, memory)


class _StatusService:
    def meshes(self) -> list[tuple[str, list[RankStatus]]]:
        meshes = []
        for session in open_sessions():
            survey = _Survey(session)
            for group in session.worker_groups():
                ranks = [survey.rank(group, worker) for worker in list(group.current.values())]
                meshes.append((f"Mesh({group.grid}) on {group.device}", ranks))
        return meshes


_runner = Runner(_StatusService())


def serve() -> None:
    """Its thread starts now, because a job may get stuck at exit, when none can be started."""
    here.targets[STATUS] = _runner
    _runner.start()
