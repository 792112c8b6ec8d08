"""The controller's debugger service. One thread joins the ranks, the console and the terminal."""

from __future__ import annotations

import contextlib
import functools
import linecache
import queue
import threading
import time
from collections.abc import Callable, Collection

from regent._actors import encoding
from regent._actors.debugger.console import Console
from regent._actors.debugger.reports import SERVICE
from regent._actors.debugger.terminal import NoInput, Terminal
from regent._actors.node import Address, CallTarget, IncomingCall, here
from regent._common.stall_clock import stall_clock
from regent._rpc.local_connections import Wire, guarded

#: How often it looks for a typed line while a rank is stopped.
_POLL_SECONDS = 0.02


class Desk(CallTarget):
    def __init__(self) -> None:
        self._terminal = Terminal()
        self._console = Console(self._terminal.write)
        self._events: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._keys: dict[Wire, set[str]] = {}
        # Now, because work that is finished at exit may stop, and no thread can be started then.
        threading.Thread(target=self._run, name="regent-debugger", daemon=True).start()

    def deliver(self, letter: IncomingCall) -> None:
        self._events.put(functools.partial(self._serve, letter))

    def hung_up(self, wire: Wire) -> None:
        self._events.put(functools.partial(self._bury, wire))

    def closing(self, jobs: Collection[str]) -> None:
        self._events.put(functools.partial(self._console.closing, jobs))

    def _run(self) -> None:
        while True:
            with contextlib.suppress(queue.Empty):
                patience = _POLL_SECONDS if self._console.is_active else None
                guarded(self._events.get(timeout=patience))
            if self._events.empty():
                guarded(self._converse)
            stall_clock.set_paused(self._console.is_active)

    def _converse(self) -> None:
        try:
            if self._console.is_active and not self._console.is_open:
                self._terminal.check()
            if (prompt := self._console.prompt(time.monotonic())) is None:
                self._terminal.withdraw()
            elif (line := self._terminal.read(prompt)) is not None:
                self._console.typed(line, time.monotonic())
        except NoInput as reason:
            self._console.has_no_input(str(reason))

    def _serve(self, letter: IncomingCall) -> None:
        def reply(value: object) -> None:
            letter.reply(encoding.dumps(value))

        (subject, *rest), _ = encoding.loads(letter.parts)
        if letter.method == "prompt":
            self._keys.setdefault(letter.wire, set()).add(subject.key)
            self._console.stopped(subject, reply, time.monotonic())
        elif letter.method == "resumed":
            self._console.resumed(subject, *rest)
            reply(None)
        else:
            reply(linecache.getlines(subject))

    def _bury(self, wire: Wire) -> None:
        for key in self._keys.pop(wire, ()):
            self._console.died(key)


def open_desk() -> Address | None:
    """Where workers find this controller. None in a fork of one, which cannot take calls."""
    if here.is_forked:
        return None
    if SERVICE not in here.targets:
        here.targets[SERVICE] = Desk()
    return here.address


def release(jobs: Collection[str]) -> None:
    """Resume the stopped ranks of these meshes, which are closing."""
    if isinstance(desk := here.targets.get(SERVICE), Desk):
        desk.closing(jobs)
