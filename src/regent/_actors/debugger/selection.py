"""Read the `ranks` of a debugger command, such as ``0,2``, ``1:3`` or ``trainer,dp=0``."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping

from regent._actors.debugger.reports import RankInfo

FORMS = "'*', '2', '0,2', '1:3', 'dp=0,tp=1', an actor's name, or a row of list such as '#2'"
_SPAN = re.compile(r"(\d+)|(\d*):(\d*)(?::([1-9]\d*))?")


class CommandError(Exception):
    """Its text is all that the user needs to see."""


def select(text: str, stopped: Mapping[int, RankInfo]) -> list[int]:
    """The numbers of the stops that match. Terms of one kind add up, and kinds narrow down."""
    kinds: dict[str, set[int]] = {}
    for term in text.split(","):
        kind, numbers = _match(term, stopped)
        kinds.setdefault(kind, set()).update(numbers)
    chosen = [n for n in stopped if all(n in numbers for numbers in kinds.values())]
    if not chosen:
        raise CommandError(f"no stopped rank matches {text!r}. 'list' shows them.")
    return chosen


def _match(term: str, stopped: Mapping[int, RankInfo]) -> tuple[str, list[int]]:
    everyone = stopped.items()
    if term == "*":
        return "rank", list(stopped)
    if (span := _span(term)) is not None:
        return "rank", [n for n, who in everyone if who.rank in span]
    if term and (named := [n for n, who in everyone if who.actor == term]):
        return "actor", named
    if term.startswith("#") and (span := _span(term[1:])) is not None:
        return "number", [n for n in stopped if n in span]
    name, _, indices = term.partition("=")
    if (span := _span(indices)) is None:
        raise CommandError(f"cannot read {term!r} as ranks. Write {FORMS}.")
    known = sorted({dim for who in stopped.values() for dim in who.coords})
    if name not in known:
        raise CommandError(f"no stopped rank has a dimension {name!r}; they have {known}")
    return f"{name}=", [n for n, who in everyone if who.coords.get(name, -1) in span]


def _span(text: str) -> range | None:
    if not (match := _SPAN.fullmatch(text)):
        return None
    index, start, stop, step = match.groups()
    if index:
        return range(int(index), int(index) + 1)
    return range(int(start or 0), int(stop or sys.maxsize), int(step or 1))
