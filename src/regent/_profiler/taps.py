"""Tap a session's command stream, for as long as a trace or a memory history is recorded.

With no tap, routes append to a plain list and batches carry no request to observe them.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from time import monotonic_ns
from typing import NamedTuple

from regent._common.call_sites import Site, steps, user_frame
from regent._common.future import Future
from regent._profiler.instruments import MEASURING, Instrument
from regent._protocol.effects import Entry
from regent._protocol.messages import SPANS, Done, ObserveBatch
from regent._session.routes import Route
from regent._session.session import Session
from regent._session.worker_groups import WorkerGroup


class CommandLabel(NamedTuple):
    name: str
    site: Site
    steps: Sequence[Entry] = ()


class Labels:
    """Numbers each distinct operator and call site. 0 stands for all the unknown ones."""

    def __init__(self) -> None:
        self._labels = [CommandLabel("", None)]
        self._numbers: dict[object, int] = {}
        self._described: dict[tuple[int, int | None], tuple[str, str, str]] = {}

    def number(self, entry: Entry) -> int:
        _, _, effects, _, site = entry
        if site is None or effects.name == MEASURING:
            return 0
        # The label keeps what these ids belong to.
        key = (effects.name, id(effects.steps), *((id(code), at) for code, at in steps(site)))
        if key not in self._numbers:
            self._numbers[key] = len(self._labels)
            self._labels.append(CommandLabel(effects.name, site, effects.steps))
        return self._numbers[key]

    def describe(self, number: int, step: int | None = None) -> tuple[str, str, str]:
        """The name, the user's ``file:line``, and the code there."""
        if (number, step) not in self._described:
            name, site, replayed = self._labels[number]
            if step is not None and number:
                _, _, effects, _, site = replayed[step]
                name = effects.name
            frame = user_frame(site)
            line = f"{frame.filename}:{frame.lineno}" if site else ""
            self._described[number, step] = (name, line, frame.line or "")
        return self._described[number, step]


@dataclass
class Traced:
    """One batch. Times are nanoseconds of the controller's clock."""

    route: Route
    labels: list[int]
    #: When, and by which thread, each command was issued.
    issues: list[tuple[int, str]]
    sent: int
    heard: int = 0
    #: Each worker's pickled spans.
    reports: dict[int, bytes] = field(default_factory=dict)
    done: Future[None] = field(default_factory=Future)


class _Stamper:
    """Stands in for the queue, and notes when each entry joins it."""

    def __init__(self, queue: list[Entry]) -> None:
        self._queue = queue
        self.stamps: dict[int, tuple[int, str]] | None = {}

    def __len__(self) -> int:
        return len(self._queue)

    def append(self, entry: Entry) -> None:
        self.extend((entry,))

    def extend(self, entries: Iterable[Entry]) -> None:
        entries, stamps = list(entries), self.stamps
        if stamps is not None:
            for entry in entries:
                stamps[id(entry)] = (monotonic_ns(), threading.current_thread().name)
        self._queue.extend(entries)


class Tap:
    """A session's `Watcher`. Each change first sends what the script has issued so far."""

    def __init__(self, session: Session) -> None:
        self.session, self.labels = session, Labels()
        #: While memory is recorded, each mesh's instrument.
        self.trackers: dict[WorkerGroup, Instrument] = {}
        self._batches: dict[int, Traced] | None = None
        self._stamper: _Stamper | None = None

    @classmethod
    def of(cls, session: Session) -> Tap:
        if not isinstance(tap := session.outbox.watcher, Tap):
            session.flush()
            tap = session.outbox.watcher = cls(session)
        return tap

    def leave_if_unused(self) -> None:
        self.session.flush()
        if self._batches is None and not self.trackers:
            self.session.outbox.watcher = None

    def start_tracing(self) -> dict[int, Traced]:
        """The batches, which it goes on adding to."""
        self.session.flush()
        self._stamper, self._batches = _Stamper(self.session.queue), {}
        self.session.set_inlet(self._stamper)
        return self._batches

    def stop_tracing(self) -> None:
        self.session.set_inlet(self.session.queue)
        if self._stamper is not None:
            self._stamper.stamps = None  # The route of a stream that has ended may still hold it.
        self._stamper = self._batches = None
        self.leave_if_unused()

    def sending(self, seq: int, route: Route, entries: Sequence[Entry]) -> ObserveBatch:
        labels, batches, stamper = [*map(self.labels.number, entries)], self._batches, self._stamper
        if batches is not None:
            stamps = (stamper.stamps if stamper is not None else None) or {}
            issues = [stamps.pop(id(e), (monotonic_ns(), "unknown")) for e in entries]
            batches[seq] = Traced(route, labels, issues, monotonic_ns())
        tracker = self.trackers.get(route.worker_groups[0])
        return ObserveBatch(labels, batches is not None, tracker.id if tracker else 0)

    def done(self, done: Done) -> None:
        if batch := (self._batches or {}).get(done.seq):
            batch.heard = monotonic_ns()
            batch.reports = {worker: data for worker, at, data in done.replies if at == SPANS}
            batch.done._complete(type(None))
