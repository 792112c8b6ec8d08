"""The controller's stdin and stdout, as the debugger uses them.

It never blocks in a read, and takes nothing beyond a line's end. So once the ranks have gone,
what the user types is the script's again.
"""

from __future__ import annotations

import builtins
import contextlib
import os
import select
import sys
import threading
import time
import types
from concurrent.futures import Future

#: How long a prompt waits on a stdin that is no terminal. A batch job's may stay open and empty.
SILENCE_SECONDS = 60.0


class NoInput(Exception):
    """Its text says why."""


class Terminal:
    def __init__(self) -> None:
        #: When the prompt that ends the output was shown.
        self._prompted: float | None = None
        self._typed = bytearray()
        self._asking: Future[str] | None = None
        #: A stdin that stayed silent once is not waited for at every later breakpoint.
        self._was_silent = False

    def write(self, text: str) -> None:
        text, self._prompted = text if self._prompted is None else f"\n{text}", None
        with contextlib.suppress(Exception):  # The script may have closed or removed it.
            sys.stdout.write(text)
            sys.stdout.flush()

    def check(self) -> None:
        """Raise `NoInput` if it is plain already that nobody can answer."""
        if not _is_notebook() and not os.isatty(descriptor := _stdin()):
            self._take_a_line(descriptor)
            if self._was_silent and not self._typed.endswith(b"\n"):
                raise NoInput("stdin is no terminal, and is still silent")

    def read(self, prompt: str) -> str | None:
        """Show `prompt` unless it is showing, and return a line if a whole one has come."""
        if self._asking is not None or _is_notebook():
            return self._read_from_notebook(prompt)
        descriptor = _stdin()
        if self._prompted is None:
            self.write(prompt)
            self._prompted = time.monotonic()
        self._take_a_line(descriptor)
        if not self._typed.endswith(b"\n"):
            if not os.isatty(descriptor) and time.monotonic() - self._prompted > SILENCE_SECONDS:
                self._was_silent = True
                raise NoInput(f"stdin is no terminal, and was silent for {SILENCE_SECONDS:g} s")
            return None
        line = self._typed.decode(errors="replace").rstrip("\r\n")
        self._typed, self._prompted, self._was_silent = bytearray(), None, False
        if not os.isatty(descriptor):
            self.write(f"{line}\n")
        return line

    def withdraw(self) -> None:
        """No line is wanted for now."""
        if self._prompted is not None:
            self.write("")
        if self._asking is not None and self._asking.done():
            self._asking = None

    def _take_a_line(self, descriptor: int) -> None:
        try:
            while not self._typed.endswith(b"\n") and _is_readable(descriptor):
                if not (byte := os.read(descriptor, 1)) and not self._typed:
                    raise NoInput("stdin is at end of file")
                self._typed += byte or b"\n"
        except OSError as error:
            raise NoInput(f"stdin cannot be read: {error}") from None

    def _read_from_notebook(self, prompt: str) -> str | None:
        """Its `input` cannot be polled or cancelled, so that gets a thread."""

        def ask(answer: Future[str]) -> None:
            try:
                answer.set_result(input(prompt))
            except BaseException as error:
                answer.set_exception(NoInput(f"input() raised {error!r}"))

        if self._asking is None:
            self._asking = Future()
            threading.Thread(None, ask, "regent-input", [self._asking], daemon=True).start()
        if not self._asking.done():
            return None
        answer, self._asking = self._asking, None
        return answer.result()


def _is_notebook() -> bool:
    """A kernel replaces `input` with a function that asks its front end."""
    return not isinstance(builtins.input, types.BuiltinFunctionType)


def _is_readable(descriptor: int) -> bool:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(0))


def _stdin() -> int:
    try:
        descriptor = sys.stdin.fileno()
    except (AttributeError, OSError, ValueError):
        raise NoInput("stdin is closed or captured") from None
    with contextlib.suppress(OSError):  # Only a controlling terminal has a foreground.
        if os.tcgetpgrp(descriptor) != os.getpgrp():  # A read would suspend the script.
            raise NoInput("the script runs in the background")
    return descriptor
