"""The conversation at the controller, as a state machine. It does no I/O, and time is a parameter.

No command waits for long, because a rank that steps into a collective needs its peers stepped too.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from regent._actors.debugger.reports import StopReport
from regent._actors.debugger.selection import FORMS, CommandError, select
from regent._common.grid import format_coords
from regent._common.tables import format_table

PROMPT = "(regent) "
#: How long the first prompt waits for the rest of a mesh to stop too.
GATHER_SECONDS = 0.5
#: How long the next prompt waits for ranks to answer a command.
ANSWER_SECONDS = 2.0

_HELP = f"""\
list                    show the stopped ranks
attach <rank>           enter that rank's pdb
detach                  come back here, and leave it stopped
cast <ranks> <command>  send a pdb command to several ranks
continue                resume all ranks
quit                    resume all ranks, and ignore their meshes' later breakpoints
Ranks are {FORMS}.
"""
_SHORT = {"l": "list", "a": "attach", "c": "continue", "cont": "continue", "h": "help", "?": "help"}
_QUITS = ("q", "quit", "exit")

Reply = Callable[[str | None], object]


@dataclass(eq=False)
class _StoppedRank:
    number: int
    report: StopReport
    #: None while it runs a command.
    reply: Reply | None = None
    last_output: str = ""
    unseen: str = ""
    typed_ahead: deque[str] = field(default_factory=deque)


class Console:
    def __init__(self, write: Callable[[str], object]) -> None:
        self._write = write
        self._stops: dict[str, _StoppedRank] = {}
        self._numbers = itertools.count(1)
        self._ignored_jobs: set[str] = set()
        self._attached: _StoppedRank | None = None
        self._awaited: list[_StoppedRank] = []
        self._deadline = 0.0
        self.is_open = self._has_complained = False

    @property
    def is_active(self) -> bool:
        return bool(self._stops)

    # What ranks do.

    def stopped(self, report: StopReport, reply: Reply, now: float) -> None:
        if report.who.job in self._ignored_jobs:
            reply(None)
            return
        if (stop := self._stops.get(report.key)) is None:
            stop = self._stops[report.key] = _StoppedRank(next(self._numbers), report)
            if self.is_open:
                self._write(f"{report.who} stopped in {report.function}, {report.location}\n")
            else:
                is_whole = len(self._stops) >= report.who.size
                self._deadline = now if is_whole else now + GATHER_SECONDS
        else:
            stop.unseen += report.output
        stop.report, stop.reply = report, reply
        stop.last_output = report.output or stop.last_output
        if stop.typed_ahead:
            self._send(stop, stop.typed_ahead.popleft())

    def resumed(self, key: str, output: str) -> None:
        if stop := self._stops.get(key):
            stop.unseen += output
            self._show(stop)
            self._remove(stop)

    def died(self, key: str) -> None:
        if stop := self._stops.get(key):
            self._write(f"{stop.report.who} is gone\n")
            self._remove(stop)

    # What the controller does.

    def closing(self, jobs: Collection[str]) -> None:
        if stops := [stop for stop in self._stops.values() if stop.report.who.job in jobs]:
            self._write("The mesh is closing, so its stopped ranks resume.\n")
            self._ignored_jobs.update(jobs)
            self._release(stops)

    def has_no_input(self, reason: str) -> None:
        if not self._has_complained:
            self._has_complained = True
            self._write(f"regent: continuing past breakpoints, because {reason}\n")
        self._release(self._stops.values())

    def prompt(self, now: float) -> str | None:
        """Write what is due, and return the prompt, or None if it wants no line yet."""
        busy = [stop for stop in self._awaited if stop.reply is None]
        if not self._stops or (now < self._deadline and (busy or not self.is_open)):
            return None
        if not self.is_open:
            self._open()
        for stop in self._in_order():
            self._show(stop)
        for stop in busy:
            self._write(f"{stop.report.who} is still running. It may be waiting for a peer.\n")
        self._awaited = []
        if self._attached is None:
            return PROMPT
        report = self._attached.report
        return report.prompt.replace("(Pdb)", f"(Pdb {report.who.rank})")

    def typed(self, line: str, now: float) -> None:
        if not self._stops:
            return
        self._deadline = now + ANSWER_SECONDS
        word, rest = _split(line)
        try:
            if word in _QUITS and not rest:
                self._ignored_jobs.update(stop.report.who.job for stop in self._stops.values())
                self._release(self._stops.values())
            elif self._attached is None:
                self._run_command(_SHORT.get(word, word), rest)
            elif word in ("attach", "cast", "detach") and not rest.startswith("="):
                self._run_command(word, rest)
            else:
                self._command([self._attached], line)
        except CommandError as error:
            self._write(f"*** {error}\n")

    # Commands.

    def _run_command(self, word: str, rest: str) -> None:
        if rest and word in ("list", "detach", "continue", *_QUITS):
            raise CommandError(f"{word} takes no argument. For some ranks: cast <ranks> <command>")
        match word:
            case "list":
                self._list()
            case "attach":
                self._attach(self._only(rest))
            case "detach":
                if self._attached is None:
                    raise CommandError("no rank is attached")
                self._attached = None
            case "cast":
                ranks, command = _split(rest)
                if not command:
                    raise CommandError("write cast <ranks> <command>, as in: cast * p x")
                self._command(self._select(ranks), command)
            case "continue":
                for stop in self._in_order():
                    self._send(stop, "continue")
                    if not stop.typed_ahead:
                        self._remove(stop)
            case "help":
                self._write(_HELP)
            case _ if word:
                raise CommandError(
                    f"unknown command {word!r}. pdb's commands need attach or cast; see help."
                )

    def _open(self) -> None:
        self.is_open = True
        first, *others = self._stops.values()
        if others:
            self._write(f"{len(self._stops)} ranks stopped at breakpoints. See help.\n")
            self._list()
        else:
            self._attach(first)

    def _list(self) -> None:
        rows = [("", "rank", "coords", "actor", "function", "location")]
        for stop in self._in_order():
            _, who, function, location, *_ = stop.report
            place = (str(who.rank), format_coords(who.coords) or "-", who.actor or "-")
            state = "" if stop.reply else " (running)"
            rows.append((f"#{stop.number}", *place, function, location + state))
        self._write(format_table(rows) + "\n")

    def _attach(self, stop: _StoppedRank) -> None:
        self._attached, stop.unseen = stop, ""
        self._write(f"Attached to {stop.report.who}. 'detach' leaves it.\n{stop.last_output}")

    def _only(self, ranks: str) -> _StoppedRank:
        if not ranks and len(self._stops) > 1:
            raise CommandError("write attach <rank>. 'list' shows them.")
        stops = self._select(ranks or "*")
        if len(stops) > 1:
            choices = ", ".join(f"#{stop.number} for {stop.report.who}" for stop in stops[:8])
            raise CommandError(f"{ranks!r} matches {len(stops)} ranks. Attach one: {choices}")
        return stops[0]

    def _select(self, ranks: str) -> list[_StoppedRank]:
        stops = {stop.number: stop for stop in self._in_order()}
        return [stops[n] for n in select(ranks, {n: s.report.who for n, s in stops.items()})]

    def _command(self, stops: list[_StoppedRank], line: str) -> None:
        self._awaited = stops
        for stop in stops:
            self._send(stop, line)

    @staticmethod
    def _send(stop: _StoppedRank, line: str) -> None:
        reply, stop.reply = stop.reply, None
        (reply or stop.typed_ahead.append)(line)

    def _show(self, stop: _StoppedRank) -> None:
        who = stop.report.who
        label = " ".join(filter(None, (who.actor, format_coords(who.coords))))
        for line in stop.unseen.splitlines():
            self._write(f"{line}\n" if stop is self._attached else f"[{label}] {line}\n")
        stop.unseen = ""

    def _release(self, stops: Iterable[_StoppedRank]) -> None:
        for stop in list(stops):
            if stop.reply is not None:
                stop.reply(None)
            self._remove(stop)

    def _remove(self, stop: _StoppedRank) -> None:
        del self._stops[stop.report.key]
        self._awaited = [other for other in self._awaited if other is not stop]
        if self._attached is stop:
            self._attached = None
        if not self._stops:
            self.is_open, self._numbers = False, itertools.count(1)

    def _in_order(self) -> list[_StoppedRank]:
        return sorted(self._stops.values(), key=lambda s: (s.report.who.actor, s.report.who.rank))


def _split(text: str) -> tuple[str, str]:
    first, rest, *_ = (*text.strip().split(None, 1), "", "")
    return first, rest
