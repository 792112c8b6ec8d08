"""The record of all communication that the engine inserted, and the mode that forbids it."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from regent._common.call_sites import Site, call_site, outermost, user_line, warn_at
from regent._common.errors import RegentError
from regent._common.tables import format_table


class Traffic(NamedTuple):
    """One collective of a plan."""

    kind: str
    axes: tuple[str, ...]
    nbytes: int
    seconds: float


@dataclass
class Event:
    """All the times that one line caused one kind of collective, or fell back."""

    #: A collective's name, or ``"fallback"``.
    kind: str
    axes: tuple[str, ...]
    #: The operator that needed it, or what else it was for.
    reason: str
    count: int = 0
    #: Totals over all the times. `seconds` is predicted.
    bytes: int = 0
    seconds: float = 0.0
    _site: Site = field(default=None, repr=False)

    @property
    def line(self) -> str:
        return user_line(self._site)


@dataclass
class Departure:
    """All the times that one cause kept a backward pass from being replayed."""

    reason: str
    count: int = 0
    _site: Site = field(default=None, repr=False)

    @property
    def line(self) -> str:
        return user_line(self._site)


class Explanation(Sequence[Event]):
    """A list of `Event` that prints as a table. In a ``with`` block it records that block."""

    def __init__(self, events: dict[Hashable, Event]) -> None:
        self._events = events
        self._departures: dict[Hashable, Departure] = {}

    @property
    def departures(self) -> list[Departure]:
        """Where and why backward was not replayed, each with `reason`, `line` and `count`."""
        return list(self._departures.values())

    def __enter__(self) -> Self:
        self._events, self._departures = {}, {}
        _recording.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _recording.remove(self)

    def __len__(self) -> int:
        return len(self._events)

    def __getitem__(self, index: Any) -> Any:
        return list(self._events.values())[index]

    def __repr__(self) -> str:
        rows = [(str(d.count), d.reason, d.line) for d in self.departures]
        table = format_table([("times", "backward was not replayed, because", "at"), *rows])
        return f"{self._traffic()}\n\n{table}" if rows else self._traffic()

    def _traffic(self) -> str:
        if not self._events:
            return "No communication was inserted."
        rows = [("what", "axes", "times", "bytes", "ms", "for", "at")]
        for e in sorted(self._events.values(), key=lambda event: -event.seconds):
            figures = (str(e.count), f"{e.bytes:,}", f"{e.seconds * 1e3:.2f}")
            rows.append((e.kind, ",".join(e.axes), *figures, e.reason, e.line))
        return format_table(rows)


# Process-wide, because backward may run on autograd's own threads.
_recording = [Explanation({})]
_strict: list[object] = []


def explain() -> Explanation:
    """Every collective and fallback inserted so far, with its line, bytes and predicted cost.

    ``with regent.explain() as report:`` lists only those of the block.
    """
    copy = Explanation({key: replace(event) for key, event in _recording[0]._events.items()})
    copy._departures = {key: replace(each) for key, each in _recording[0]._departures.items()}
    return copy


@contextlib.contextmanager
def strict() -> Iterator[None]:
    """Raise `RegentError` where an operator on global tensors would have to communicate.

    What the script asked for still happens: ``redistribute``, a plan's placements, and giving
    each gradient its leaf's placement.
    """
    _strict.append(token := object())
    try:
        yield
    finally:
        _strict.remove(token)


def is_strict() -> bool:
    return bool(_strict)


def permit(what: str, remedies: Sequence[str]) -> None:
    if _strict:
        advice = "".join(f"\n  {remedy}" for remedy in remedies)
        raise RegentError(f"strict mode forbids {what}\n  {user_line(call_site())}{advice}")


def repeat(earlier: Explanation) -> None:
    """What `earlier` lists has happened again, in a replay."""
    for explanation in _recording:
        for key, old in earlier._events.items():
            event = explanation._events.setdefault(key, replace(old, count=0, bytes=0, seconds=0.0))
            event.count += old.count
            event.bytes += old.bytes
            event.seconds += old.seconds


def record_departure(reason: str, site: Site) -> None:
    for explanation in _recording:
        key = outermost(site), reason
        explanation._departures.setdefault(key, Departure(reason, _site=site)).count += 1


def record(traffic: Sequence[Traffic], reason: str) -> None:
    site = call_site() if traffic else None
    where = outermost(site)
    for kind, axes, nbytes, seconds in traffic:
        for explanation in _recording:
            key = (where, kind, axes, reason)
            event = explanation._events.get(key)
            if event is None:
                event = explanation._events[key] = Event(kind, axes, reason, _site=site)
            event.count += 1
            event.bytes += nbytes
            event.seconds += seconds


def record_fallback(op: str, nbytes: int) -> None:
    record([Traffic("fallback", (), nbytes, 0.0)], op)
    message = (
        f"{op} has no sharding rule for this call, so {nbytes:,} bytes are gathered and every "
        "rank computes all of it. See regent.register_rule."
    )
    warn_at(call_site(), message, UserWarning, once=op)
