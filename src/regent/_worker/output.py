"""A worker's stdout and stderr, which the agent forwards to the controller."""

from __future__ import annotations

import contextlib
import ctypes
import io
import os
import sys
import threading
from collections.abc import Callable

from regent._protocol.messages import Flush

_IONBF = 2
#: A reply is not held back for longer than this by what was printed before it.
_ECHO_SECONDS = 5.0


class _OutputStream(io.TextIOWrapper):
    was_written = False

    def write(self, text: str) -> int:
        self.was_written = True
        return super().write(text)


class CapturedOutput:
    def __init__(self, worker: int, directory: str) -> None:
        self._worker = worker
        self._streams: list[_OutputStream] = []
        #: Released when the controller has shown what was printed.
        self.echoed = threading.Semaphore(0)
        self._lock = threading.Lock()
        for descriptor, name in ((1, "stdout"), (2, "stderr")):
            pipe = os.open(os.path.join(directory, f"{worker}.{name}"), os.O_WRONLY)
            os.dup2(pipe, descriptor)
            os.close(pipe)
            binary = open(descriptor, "wb", closefd=False)  # noqa: SIM115
            stream = _OutputStream(binary, "utf-8", "backslashreplace", line_buffering=True)
            self._streams.append(stream)
            setattr(sys, name, stream)
            setattr(sys, f"__{name}__", stream)
        libc = ctypes.CDLL(None)  # C would hold back what it prints to a pipe.
        libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _IONBF, ctypes.c_size_t(0))

    def drain(self, send: Callable[[Flush], None]) -> None:
        """Return once the controller has shown what Python printed. A reply would overtake it."""
        out, err = self._streams
        if out.was_written or err.was_written or self._lock.locked():
            with self._lock:
                for stream in self._streams:
                    stream.was_written = False
                    with contextlib.suppress(ValueError):
                        stream.flush()
                send(Flush(self._worker))
                self.echoed.acquire(timeout=_ECHO_SECONDS)
