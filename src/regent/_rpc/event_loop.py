"""Wait for many descriptors on one thread: an agent's, or the one that reads actors' messages."""

from __future__ import annotations

import contextlib
import logging
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable

_log = logging.getLogger("regent")


def guarded(action: Callable[[], object]) -> None:
    """A reading thread outlives any fault, because every wait in the process depends on it."""
    try:
        action()
    except Exception:
        _log.exception("a fault in Regent")


class EventLoop:
    """Only `watch` and `call_soon` may be called from other threads."""

    def __init__(self) -> None:
        self._poller = select.epoll()
        self._readers: dict[int, Callable[[], object]] = {}
        self._writers: dict[int, Callable[[], bool]] = {}
        self._callbacks: deque[Callable[[], object]] = deque()
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.watch(self._wakeup, self._run_callbacks)

    def watch(self, descriptor: int, reader: Callable[[], object]) -> None:
        self._readers[descriptor] = reader
        self._poller.register(descriptor, select.EPOLLIN)

    def unwatch(self, descriptor: int) -> None:
        del self._readers[descriptor]
        self._writers.pop(descriptor, None)
        self._poller.unregister(descriptor)

    def flush_later(self, descriptor: int, flush: Callable[[], bool]) -> None:
        """Call `flush` whenever there may be room to write, until it returns true."""
        self._writers[descriptor] = flush
        self._poller.modify(descriptor, select.EPOLLIN | select.EPOLLOUT)

    def call_soon(self, callback: Callable[[], object]) -> None:
        """It takes no lock, so finalizers may call it."""
        self._callbacks.append(callback)
        os.eventfd_write(self._wakeup, 1)

    def _run_callbacks(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._wakeup)
        while self._callbacks:
            guarded(self._callbacks.popleft())

    def poll(self, seconds: float, survives_faults: bool = False) -> None:
        for descriptor, events in self._poller.poll(seconds):
            try:
                if descriptor in self._writers and self._writers[descriptor]():
                    del self._writers[descriptor]
                    self._poller.modify(descriptor, select.EPOLLIN)
                if events != select.EPOLLOUT and (reader := self._readers.get(descriptor)):
                    reader()
            except Exception:
                if not survives_faults:
                    raise
                _log.exception("a fault in Regent")

    def start(self, name: str, tick: Callable[[], None], seconds: float) -> None:
        """Poll for ever on a new thread, and call `tick` at intervals of `seconds`."""

        def run() -> None:
            due = 0.0
            while True:
                self.poll(seconds, True)
                if time.monotonic() > due:
                    guarded(tick)
                    due = time.monotonic() + seconds

        threading.Thread(target=run, name=name, daemon=True).start()
