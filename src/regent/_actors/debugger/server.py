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
from regent._rpc.connections import Connection
from regent._rpc.event_loop import guarded

#: How often it looks for a typed line while a rank is stopped.
_POLL_SECONDS = 0.02


class DebugServer(CallTarget):
    def __init__(self) -> None:
        self._terminal = Terminal()
        self.console = Console(self._terminal.write)
        self.events: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._keys: dict[Connection, set[str]] = {}
        # Now, because work that is finished at exit may stop, and no thread can be started then.
        threading.Thread(target=self._run, name="regent-debugger", daemon=True).start()

    def deliver(self, call: IncomingCall) -> None:
        self.events.put(functools.partial(self._serve, call))

    def on_disconnect(self, connection: Connection) -> None:
        self.events.put(functools.partial(self._forget_stops, connection))

    def _run(self) -> None:
        while True:
            with contextlib.suppress(queue.Empty):
                patience = _POLL_SECONDS if self.console.is_active else None
                guarded(self.events.get(timeout=patience))
            if self.events.empty():
                guarded(self._read_command)
            stall_clock.set_paused(self.console.is_active)

    def _read_command(self) -> None:
        try:
            if self.console.is_active and not self.console.is_open:
                self._terminal.check()
            if (prompt := self.console.prompt(time.monotonic())) is None:
                self._terminal.withdraw()
            elif (line := self._terminal.read(prompt)) is not None:
                self.console.typed(line, time.monotonic())
        except NoInput as reason:
            self.console.has_no_input(str(reason))

    def _serve(self, call: IncomingCall) -> None:
        def reply(value: object) -> None:
            call.reply(encoding.dumps(value))

        (subject, *rest), _ = encoding.loads(call.parts)
        if call.method == "prompt":
            self._keys.setdefault(call.connection, set()).add(subject.key)
            self.console.stopped(subject, reply, time.monotonic())
        elif call.method == "resumed":
            self.console.resumed(subject, *rest)
            reply(None)
        else:
            reply(linecache.getlines(subject))

    def _forget_stops(self, connection: Connection) -> None:
        for key in self._keys.pop(connection, ()):
            self.console.died(key)


def start_debug_server() -> Address | None:
    """Where workers find this controller. None in a fork of one, which cannot take calls."""
    if here.is_forked:
        return None
    if SERVICE not in here.targets:
        here.targets[SERVICE] = DebugServer()
    return here.address


def release(jobs: Collection[str]) -> None:
    """Resume the stopped ranks of these meshes, which are closing."""
    if isinstance(server := here.targets.get(SERVICE), DebugServer):
        server.events.put(functools.partial(server.console.closing, jobs))
