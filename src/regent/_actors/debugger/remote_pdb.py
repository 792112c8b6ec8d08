"""A pdb whose terminal is the controller's, and which shows none of the engine's frames."""

from __future__ import annotations

import io
import linecache
import os
import pdb
import threading
from traceback import walk_stack
from types import FrameType
from typing import Any

from regent._actors.call_queues import service
from regent._actors.debugger.reports import SERVICE, RankInfo, StopReport
from regent._actors.node import Address, here
from regent._common.call_sites import is_internal

#: pdb replaces the process's streams while it runs a statement, and two threads may be stopped.
_statement_lock = threading.RLock()


class _Released(BaseException):
    """Nobody is going to type a command."""


class _Streams(io.StringIO):
    """pdb's stdout, which collects, and its stdin, which trades that for a command."""

    def __init__(self, debugger: RemotePdb) -> None:
        super().__init__()
        self._debugger = debugger

    def take(self) -> str:
        text = self.getvalue()
        self.seek(0)
        self.truncate()
        return text

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        return self._debugger.next_command() + "\n"


class RemotePdb(pdb.Pdb):
    def __init__(self, who: RankInfo, controller: Address, frame: FrameType) -> None:
        self._streams = _Streams(self)
        super().__init__(stdin=self._streams, stdout=self._streams, nosigint=True, readrc=False)
        self._who = who
        self._server = service(controller, SERVICE)
        self._key = f"{here.address.name}/{threading.get_ident()}"
        self._fetched: set[str] = set()
        #: The function that the engine called.
        self._entry = frame.f_code
        for caller, _ in walk_stack(frame):
            if is_internal(caller.f_code.co_filename):
                break
            self._entry = caller.f_code

    def next_command(self) -> str:
        frame, line = self.stack[self.curindex]
        output, newline, prompt = self._streams.take().rpartition("\n")
        if prompt.endswith(self.prompt) and prompt != self.prompt:  # A line was left unfinished.
            output += newline + prompt.removesuffix(self.prompt)
            newline, prompt = "\n", self.prompt
        where = (frame.f_code.co_name, f"{frame.f_code.co_filename}:{line}")
        report = StopReport(self._key, self._who, *where, output + newline, prompt)
        here.before_reply()  # What the code has printed comes before the prompt.
        command = self._ask("prompt", report)
        if command is None:
            raise _Released
        return command

    def _ask(self, method: str, *args: object) -> Any:
        """None if the controller cannot be reached."""
        try:
            return self._server.ask(method, *args).result()
        except Exception:
            return None

    def interaction(self, frame: Any, traceback: Any) -> None:
        codes = [caller.f_code for caller, _ in walk_stack(frame)]
        if not self.get_break(frame.f_code.co_filename, frame.f_lineno):
            if self._entry not in codes:  # A step has left the user's function.
                self._streams.take()
                return self.set_continue()
            if any(is_internal(code.co_filename) for code in codes[: codes.index(self._entry)]):
                self._streams.take()
                return self.set_step()
        try:
            super().interaction(frame, traceback)
        except _Released:
            self.forget()
            self.clear_all_breaks()
            self.set_continue()

    def get_stack(self, f: Any, t: Any) -> tuple[list[tuple[FrameType, int]], int]:
        stack, index = super().get_stack(f, t)
        first = index
        while first and not is_internal(stack[first - 1][0].f_code.co_filename):
            first -= 1
        for frame, _ in stack[first:]:
            self._fetch_source(frame)
        return stack[first:], index - first

    def _fetch_source(self, frame: FrameType) -> None:
        """The script's code came by value, so a file of the same name here may be another."""
        name = frame.f_code.co_filename
        is_foreign = frame.f_globals.get("__name__") == "__main__" or not os.path.exists(name)
        if is_foreign and name not in self._fetched:
            self._fetched.add(name)
            if lines := self._ask("source", name):
                for alias in (name, self.canonic(name)):  # With no time, it never goes stale.
                    linecache.cache[alias] = (sum(map(len, lines)), None, lines, alias)

    def default(self, line: str) -> None:
        with _statement_lock:
            super().default(line)

    def set_continue(self) -> None:
        self._ask("resumed", self._key, self._streams.take())
        super().set_continue()

    def set_quit(self) -> None:
        self._ask("resumed", self._key, self._streams.take())
        super().set_quit()
