"""Turn one cycle's observations into Chrome traces: one for each rank, and one of everything.

The slices of a track must nest. Perfetto drops one that begins inside another and outlasts it.
"""

from __future__ import annotations

import bisect
import itertools
import json
import pickle
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from regent._profiler import files
from regent._profiler.instruments import MEASURING
from regent._profiler.taps import Labels, Tap, Traced
from regent._session.worker_groups import WorkerGroup

Event = dict[str, Any]
Rank = tuple[WorkerGroup, int]
_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
#: An issue is a moment, and an arrow has to start in a slice. One so short can cross no other.
_ISSUE_NANOSECONDS = 1


class TraceRegion(NamedTuple):
    name: str
    line: str
    thread: str
    start: int
    end: int


class _TraceSlice(NamedTuple):
    start: int
    end: int
    args: dict[str, object]


#: By each of a rank's threads: its track, and its innermost spans.
_Threads = dict[int, tuple[str, list[_TraceSlice]]]


class _Process:
    """The events of the controller or of one rank."""

    def __init__(self, pid: int, name: str, origin: int) -> None:
        self.name, self._pid, self._origin = name, pid, origin
        self.events: list[Event] = []
        self._tracks: dict[str, int] = {}
        #: By track, for each of its lanes: the ends of the slices that are open there.
        self._lanes: dict[str, list[list[int]]] = defaultdict(list)
        self._describe("process_name", 0, name=name)
        self._describe("process_sort_index", 0, sort_index=pid)

    def _describe(self, what: str, tid: int, **args: object) -> None:
        self.events.append({"ph": "M", "name": what, "pid": self._pid, "tid": tid, "args": args})

    def at(self, track: str, time: int) -> Event:
        if track not in self._tracks:
            self._tracks[track] = self._pid * 1000 + len(self._tracks) + 1
            self._describe("thread_name", self._tracks[track], name=track)
        return {"pid": self._pid, "tid": self._tracks[track], "ts": (time - self._origin) / 1000}

    def add(self, track: str, kind: str, name: str, span: _TraceSlice) -> Event:
        """Returns where the slice starts, for arrows."""
        at, duration = self.at(track, span.start), (span.end - span.start) / 1000
        self.events.append(
            {"ph": "X", "cat": kind, "name": name, **at, "dur": duration, "args": span.args}
        )
        return at

    def lane(self, track: str, span: _TraceSlice) -> str:
        """`track`, or a spare one if `span` would not nest there. Ask in order, outermost first."""
        lanes, number = self._lanes[track], 0
        for ends in lanes:
            while ends and ends[-1] <= span.start:
                ends.pop()
            if not ends or span.end <= ends[-1]:
                break
            number += 1
        else:
            lanes.append([])
        lanes[number].append(span.end)
        return f"{track} (overlap {number})" if number else track


def _arrow(number: int, name: str, tail: Event, head: Event) -> list[Event]:
    common = {"cat": name, "name": name, "id": number}
    return [{"ph": "s", **common, **tail}, {"ph": "f", "bp": "e", **common, **head}]


def _within(spans: Sequence[_TraceSlice], time: int) -> _TraceSlice | None:
    """`spans` are in order, and do not overlap."""
    at = bisect.bisect_right(spans, time, key=lambda span: span.start) - 1
    return spans[at] if at >= 0 and time <= spans[at].end else None


class Trace:
    def __init__(self, origin: int, regions: Sequence[TraceRegion]) -> None:
        self._origin, self._regions = origin, sorted(regions, key=lambda r: (r.start, -r.end))
        self._controller = _Process(1, "controller", origin)
        self._ranks: list[_Process] = []
        self._arrows: list[Event] = []
        self._numbers = itertools.count(1)
        self._clocks: dict[str, dict[str, float]] = {}
        for name, line, thread, start, end in self._regions:
            span = _TraceSlice(start, end, {"line": line})
            self._controller.add(self._controller.lane(thread, span), "region", name, span)

    @property
    def is_empty(self) -> bool:
        return not self._ranks

    def add(
        self, taps: Mapping[Tap, Sequence[Traced]], kernels: Mapping[Rank, Sequence[Event]]
    ) -> None:
        runs: dict[Rank, list[Any]] = defaultdict(list)
        labels: dict[Rank, Labels] = {}
        trips: dict[object, list[tuple[int, int, int, int]]] = defaultdict(list)
        for tap, batches in taps.items():
            for batch in batches:
                issues = self._add_issues(batch, tap.labels)
                for worker, report in batch.reports.items():
                    began, ended, thread, spans = pickle.loads(report)
                    labels[rank := (tap.session.group_of[worker], worker)] = tap.labels
                    runs[rank].append((batch, issues, thread, spans))
                    trips[_host(rank)].append((batch.sent, began, ended, batch.heard))
        offsets = {host: _clock_offset(each) for host, each in trips.items()}
        busy = [rank for rank in runs if any(spans for *_, spans in runs[rank])]
        for rank, name in files.rank_names(sorted(busy, key=lambda rank: rank[1])).items():
            shift, error = offsets[_host(rank)]
            self._clocks[name] = {"offset_us": shift / 1000, "error_us": error / 1000}
            self._ranks.append(process := _Process(len(self._ranks) + 2, name, self._origin))
            threads = self._add_commands(process, runs[rank], labels[rank], shift)
            self._add_kernels(process, kernels.get(rank, ()), threads, shift)

    def _add_issues(self, batch: Traced, labels: Labels) -> dict[int, Event]:
        issues = {}
        for position, (time, thread) in enumerate(batch.issues):
            if batch.labels[position]:
                name, line, code = labels.describe(batch.labels[position])
                span = _TraceSlice(time, time + _ISSUE_NANOSECONDS, {"line": line, "code": code})
                issues[position] = self._controller.add(thread, "issue", name, span)
        return issues

    def _add_commands(
        self, process: _Process, runs: Sequence[Any], labels: Labels, shift: int
    ) -> _Threads:
        threads: _Threads = {}
        issued: dict[str, list[tuple[int, int, int]]] = defaultdict(list)
        for batch, issues, thread, spans in runs:
            track = f"stream {batch.route.stream}" if batch.route.stream else "main stream"
            innermost = threads.setdefault(thread, (track, []))[1]
            for position, step, fused, start, end in spans:
                name, line, code = labels.describe(batch.labels[position], step)
                if name == MEASURING:
                    continue
                span = _TraceSlice(start + shift, end + shift, {"line": line, "code": code})
                name = f"{fused} compiled operators" if fused else name
                head = process.add(track, "op" if step is None else "replayed", name, span)
                if not innermost or innermost[-1].start < span.start:  # A replay follows its steps.
                    innermost.append(span)
                if step is None:
                    self._arrows += _arrow(next(self._numbers), "issue", issues[position], head)
                    issued[track].append((batch.issues[position][0], span.start, span.end))
        for track, commands in issued.items():
            self._add_regions(process, track, sorted(commands))
        return threads

    def _add_regions(
        self, process: _Process, track: str, commands: list[tuple[int, int, int]]
    ) -> None:
        """On a rank, a region covers the commands that were issued during it."""
        covered = []
        for region in self._regions:
            first, last = (bisect.bisect(commands, (time,)) for time in (region.start, region.end))
            if first < last:
                span = _TraceSlice(commands[first][1], commands[last - 1][2], {"line": region.line})
                covered.append((span, region.name))
        for span, name in sorted(covered, key=lambda each: (each[0].start, -each[0].end)):
            process.add(process.lane(f"{track}: regions", span), "region", name, span)

    def _add_kernels(
        self, process: _Process, events: Sequence[Event], threads: _Threads, shift: int
    ) -> None:
        """A kernel belongs to the command during which it was launched. Others are left out."""
        launches: dict[int, tuple[Event, dict[str, object]]] = {}
        for event in sorted(events, key=lambda e: (e["cat"] in _ON_GPU, e["ts"], -e["dur"])):
            start, args = event["ts"] + shift, event.get("args", {})
            if event["cat"] in _ON_GPU:
                track = f"GPU stream {event['tid']}"
                tail, source = launches.get(args.get("correlation"), (None, None))
            else:  # Collectives are launched by a helper of the stream's thread.
                own = threads.get(event["tid"])
                track, tail = f"{own[0] if own else 'thread ' + str(event['tid'])}: PyTorch", None
                found = (_within(spans, start) for _, spans in ([own] if own else threads.values()))
                source = next((span.args for span in found if span), None)
            if source is None:
                continue
            span = _TraceSlice(start, start + event["dur"], args | source)
            at = process.add(process.lane(track, span), event["cat"], event["name"], span)
            if tail is not None:
                process.events += _arrow(next(self._numbers), "launch", tail, at)
            elif "correlation" in args:
                launches[args["correlation"]] = (at, source)

    def write(self, folder: Path) -> Path:
        def dump(stem: str, events: list[Event]) -> Path:
            trace = {"traceEvents": events, "otherData": {"clocks": self._clocks}}
            (path := folder / f"{stem}.json").write_text(json.dumps(trace), encoding="utf-8")
            return path

        for process in self._ranks:
            dump(files.file_stem(process.name), process.events)
        everything = [event for each in (self._controller, *self._ranks) for event in each.events]
        return dump("merged", everything + self._arrows)


def _clock_offset(trips: Sequence[tuple[int, int, int, int]]) -> tuple[int, int]:
    """What to add to a host's times to put them on the controller's clock, and its error.

    A trip is ``(sent, began, ended, heard)``, the middle two by the host's clock. Each bounds the
    offset from both sides, and the quickest ones bound it closely.
    """
    low = max(sent - began for sent, began, _, _ in trips)
    high = min(heard - ended for _, _, ended, heard in trips)
    if low <= 0 <= high:  # The same clock, as on the controller's own host.
        return 0, max(-low, high)
    if low > high:  # The clocks drifted. Nothing may seem to run before it was issued.
        return low, low - high
    return (low + high) // 2, (high - low) // 2


def _host(rank: Rank) -> object:
    """Equal for ranks that share a clock."""
    group, worker = rank
    address = group.addresses.get(group.slots[worker])
    is_current = group.current[group.slots[worker]] == worker
    return (group, address and address.host) if is_current else rank
