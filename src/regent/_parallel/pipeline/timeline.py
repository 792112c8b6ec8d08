"""When each action of a schedule would run, if each rank started it as soon as it could."""

from __future__ import annotations

import itertools
import json
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from regent._common.tables import format_table
from regent._parallel.pipeline.actions import Action, ActionRows, Kind, prerequisites


class ActionSpan(NamedTuple):
    action: Action
    rank: int
    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    """A simulated step. It prints as a table, with a row for each rank and time running right."""

    #: In an order in which one thread can issue them. What they wait for comes before them.
    spans: tuple[ActionSpan, ...]
    ranks: int

    @property
    def duration(self) -> float:
        return max(span.end for span in self.spans)

    @property
    def bubble(self) -> float:
        """The share of the ranks' time in which they compute nothing."""
        busy = sum(span.end - span.start for span in self._computations())
        return 1 - busy / (self.ranks * self.duration)

    @property
    def peaks(self) -> list[int]:
        """For each rank, the most forwards whose activations it holds at once."""
        change = {Kind.FORWARD: 1, Kind.BACKWARD: -1, Kind.WEIGHT_BACKWARD: -1}
        rows = [[s.action for s in self.spans if s.rank == rank] for rank in range(self.ranks)]
        return [max(itertools.accumulate(change.get(a.kind, 0) for a in row)) for row in rows]

    def _computations(self) -> list[ActionSpan]:
        return [span for span in self.spans if not span.action.kind.is_transfer]

    def __repr__(self) -> str:
        spans = self._computations()
        times = sorted({time for span in spans for time in (span.start, span.end)})
        columns = {time: column for column, time in enumerate(times)}
        rows = [["."] * (len(times) - 1) for _ in range(self.ranks)]
        for action, rank, start, end in spans:
            first, last = columns[start], columns[end]
            rows[rank][first:last] = [repr(action), *"-" * (last - first - 1)]
        return format_table([[f"rank {rank}", *row] for rank, row in enumerate(rows)])

    def to_trace(self) -> str:
        """JSON in Chrome's trace format, which Perfetto opens. A unit of time is a millisecond."""
        names = [
            {"ph": "M", "name": "thread_name", "pid": 0, "tid": r, "args": {"name": f"rank {r}"}}
            for r in range(self.ranks)
        ]
        events = [
            {"ph": "X", "name": repr(action), "cat": action.kind.name.lower(), "pid": 0}
            | {"tid": rank, "ts": start * 1e3, "dur": (end - start) * 1e3}
            for action, rank, start, end in self.spans
        ]
        return json.dumps({"traceEvents": [*names, *events]})


def simulate(rows: ActionRows, costs: Mapping[Kind, float], latency: float) -> Timeline:
    """Transfers occupy no rank, and arrive `latency` after their send. Raises on a deadlock."""
    present = {action for row in rows for action in row}
    queues, clocks = [deque(row) for row in rows], [0.0] * len(rows)
    spans: dict[Action, ActionSpan] = {}

    def arrival(span: ActionSpan, rank: int) -> float:
        return span.end + latency * (span.rank != rank)

    while any(queues):
        done = len(spans)
        for rank, queue in enumerate(queues):
            while queue and all(a in spans for a in prerequisites(queue[0], present)):
                action = queue.popleft()
                waits = [arrival(spans[other], rank) for other in prerequisites(action, present)]
                start = max([clocks[rank], *waits])
                clocks[rank] = start + costs.get(action.kind, 0.0)
                spans[action] = ActionSpan(action, rank, start, clocks[rank])
        if len(spans) == done:
            stuck = (
                f"\n  rank {rank} cannot start {queue[0]} before {other}"
                for rank, queue in enumerate(queues)
                for other in (prerequisites(queue[0], present) if queue else ())
                if other not in spans
            )
            raise ValueError(f"the schedule deadlocks:{''.join(stuck)}")
    return Timeline(tuple(sorted(spans.values(), key=_issue_key)), len(rows))


def _issue_key(span: ActionSpan) -> tuple[float, int]:
    """A worker does its part of a transfer in program order, so among simultaneous actions the
    transfers go first, and then the later stages, which may still ask earlier ones for a tensor.
    """
    return span.start, -span.action.stage if span.end > span.start else -(1 << 62)
