"""A report's last step as a Chrome trace, and as one web page."""

from __future__ import annotations

import itertools
import json
from pathlib import Path

from regent._simulator import text
from regent._simulator.figures import Figures, Ranks, Span


def _tracks(ranks: Ranks) -> dict[str, list[Span]]:
    tracks: dict[str, list[Span]] = {"main": []}
    for span in sorted(ranks.spans, key=lambda span: span.start):
        tracks.setdefault(span.track, []).append(span)
    return tracks


def _origin(report: Figures) -> float:
    """A stage may begin a step while another is still ending the one before."""
    return min([report.step_start, *(s.start for ranks in report.ranks for s in ranks.spans)])


def to_trace(report: Figures) -> str:
    events: list[dict[str, object]] = []
    origin = _origin(report)

    def nanoseconds(time: float) -> int:
        return round((time - origin) * 1e9)

    # Perfetto takes the thread that has its process's number for the main one.
    tids = itertools.count(len(report.ranks) + 1)
    for pid, ranks in enumerate(report.ranks, 1):
        for name, args in ("name", {"name": ranks.name}), ("sort_index", {"sort_index": pid}):
            events.append({"ph": "M", "name": f"process_{name}", "pid": pid, "args": args})
        for track, spans in _tracks(ranks).items():
            where = {"pid": pid, "tid": pid if track == "main" else next(tids)}
            events.append({"ph": "M", "name": "thread_name", **where, "args": {"name": track}})
            for name, kind, _, start, seconds, line, label in spans:
                # Rounding the ends, and not the length, keeps neighbours from overlapping.
                begin, end = nanoseconds(start), nanoseconds(start + seconds)
                when = {"ts": begin / 1e3, "dur": (end - begin) / 1e3}
                args = {"line": line, "label": label}
                events.append({"ph": "X", "name": name, "cat": kind, **where, **when, "args": args})
        # A counter's plot ends at its last sample.
        closing = [(report.step_ends[-1], sizes) for _, sizes in ranks.memory[-1:]]
        for time, sizes in dict(ranks.memory + closing).items():
            counter = {"ph": "C", "name": "memory", "pid": pid, "ts": nanoseconds(time) / 1e3}
            events.append(counter | {"args": dict(zip(ranks.peak_by_category, sizes, strict=True))})
            # Perfetto plots each category apart, on a scale of its own.
            events.append(counter | {"name": "all memory", "args": {"bytes": sum(sizes)}})
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}, separators=(",", ":"))


def to_html(report: Figures) -> str:
    origin = report.step_start
    #: Most spans repeat the words of another.
    words: dict[tuple[str, str, str, str], int] = {}

    def micros(seconds: float) -> float:
        return round(seconds * 1e6, 3)

    def track(name: str, spans: list[Span]) -> dict[str, object]:
        spans = [span for span in spans if span.seconds]
        return {
            "name": name,
            "starts": [micros(span.start - origin) for span in spans],
            "lengths": [micros(span.seconds) for span in spans],
            "words": [
                words.setdefault((s.name, s.kind, s.line, s.label), len(words)) for s in spans
            ],
        }

    groups = [
        {
            "name": ranks.name,
            "peak": ranks.peak,
            "tracks": [track(*each) for each in _tracks(ranks).items()],
            "times": [micros(time - origin) for time, _ in ranks.memory],
            "sizes": [sizes for _, sizes in ranks.memory],
        }
        for ranks in report.ranks
    ]
    data = {
        "headlines": text.headlines(report),
        "tables": text.tables(report),
        "advice": text.advice(report),
        "categories": [*report.ranks[0].peak_by_category] if report.ranks else [],
        "capacity": report.capacity,
        "start": micros(_origin(report) - origin),
        "end": micros(report.step_seconds),
        "groups": groups,
        "words": [(name, kind, text.short_line(line), label) for name, kind, line, label in words],
    }
    # With no "<" in it, no name can end the element that holds it.
    encoded = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    page = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    return page.replace("{{report}}", encoded)
