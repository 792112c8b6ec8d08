"""Waits that a signal can end.

A gloo operation cannot be cancelled, and neither can a rendezvous with a dead peer. So they
run on a helper thread, and the worker waits for the helper or a signal, whichever comes
first. An abandoned helper ends when its peers drop their side of the connection.
"""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
import time
import weakref
from collections.abc import Callable, Collection, Hashable
from typing import Any, TypeVar

from regent._common.roles import role
from regent._torch.device import current_stream, device_module
from regent._torch.flags import FLAGS

T = TypeVar("T")
_DENORMALS = FLAGS["flush_denormal"]

#: Sent to a worker on a thread, which cannot be killed, to make it leave.
SHUTDOWN = "shutdown"

_helpers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class Interrupted(RuntimeError):
    """A peer failed, so what this rank was waiting for will never come."""


class Interrupts:
    def __init__(self, sibling: Interrupts | None = None) -> None:
        """The streams of one worker wait separately, and hear the same signals."""
        self._changed: threading.Condition = sibling._changed if sibling else threading.Condition()
        #: Unlike that, it is notified of signals only.
        self._signalled: threading.Condition = (
            sibling._signalled if sibling else threading.Condition()
        )
        self._raised: set[Hashable] = sibling._raised if sibling else set()
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] | None = None
        #: Whether the worker is waiting on other ranks, for stall reports.
        self.waiting = False
        #: What would end its latest wait, which names the peers.
        self.tokens: Collection[Hashable] = ()

    def signal(self, token: Hashable) -> None:
        """May be called from any thread."""
        with self._changed:
            self._raised.add(token)
            self._changed.notify_all()
        with self._signalled:
            self._signalled.notify_all()

    def notify(self) -> None:
        """Have the waits look at their conditions again."""
        with self._changed:
            self._changed.notify_all()

    def forget(self, token: Hashable) -> None:
        self._raised.discard(token)

    def is_raised(self, tokens: Collection[Hashable]) -> bool:
        return SHUTDOWN in self._raised or not self._raised.isdisjoint(tokens)

    def raised(self, token: Hashable) -> Hashable | None:
        """The signal that equals `token`, if it has come."""
        if token not in self._raised:
            return None
        return next((each for each in self._raised.copy() if each == token), None)

    def next_signal(self, tokens: Collection[Hashable], seconds: float) -> Hashable | None:
        """The signal that equals one of `tokens`, if it has come or comes in time."""
        with self._signalled:
            if not self._signalled.wait_for(lambda: not self._raised.isdisjoint(tokens), seconds):
                return None
        return next(token for token in self._raised.copy() if token in tokens)

    def check_interrupts(self, tokens: Collection[Hashable], is_waiting: bool) -> None:
        """For a wait that polls: say that it goes on, which raises if it must not, or has ended."""
        self.waiting, self.tokens = is_waiting, tokens
        if is_waiting and self.is_raised(tokens):
            raise Interrupted("another rank failed during this communication")

    def wait(self, tokens: Collection[Hashable], ready: Callable[[], object] = bool) -> None:
        with self._changed:
            self.waiting, self.tokens = True, tokens
            self._changed.wait_for(lambda: ready() or self.is_raised(tokens))
            self.waiting = False

    def run(
        self,
        job: Callable[[], T],
        tokens: Collection[Hashable],
        grace: float = 0.0,
        is_stuck: Callable[[], bool] = bool,
    ) -> T:
        """Return ``job()``, unless it outlasts one of `tokens` by more than `grace` seconds.

        `is_stuck` is asked after every signal, and its yes counts as one of them.
        """
        if self.is_raised(tokens) and not grace:
            raise Interrupted("another rank failed before this communication began")
        outcome: list[tuple[Any, BaseException | None]] = []

        def attempt() -> None:
            try:
                outcome.append((job(), None))
            except BaseException as error:
                outcome.append((None, error))
            self.notify()

        if self._jobs is None:
            self._jobs = queue.SimpleQueue()
            _start(functools.partial(_serve, self._jobs))
        self._jobs.put(_as_this_thread(attempt))
        self.wait(tokens, lambda: outcome or is_stuck())
        if not outcome:
            with self._changed:
                self._changed.wait_for(outcome.__len__, grace)
        if not outcome:
            self.close()
            raise Interrupted("another rank failed during this communication")
        value, error = outcome.pop()
        if error is None:
            return value
        try:
            raise error
        finally:
            del error  # A cycle through this frame would keep a broken group open.

    def close(self) -> None:
        """Let the helper end once it is free."""
        if self._jobs is not None:
            self._jobs.put(None)
            self._jobs = None


def _as_this_thread(job: Callable[[], None]) -> Callable[[], None]:
    """The helper has to take on what belongs to its owner's thread."""
    is_worker, flushes = role.is_worker, _DENORMALS.read()
    stream = current_stream() if device_module.is_initialized() else None

    def as_owner() -> None:
        role.is_worker = is_worker
        _DENORMALS.write(flushes)
        with contextlib.nullcontext() if stream is None else device_module.stream(stream):
            job()

    return as_owner


def _serve(jobs: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    while (job := jobs.get()) is not None:
        job()
        del job


def discard(things: list[Any]) -> None:
    """Empty `things` on a disposable thread, because destroying a stuck group blocks."""
    if things:
        _start(things.clear)


def _start(target: Callable[[], None]) -> None:
    thread = threading.Thread(target=target, name="regent-helper", daemon=True)
    _helpers.add(thread)
    thread.start()


def join_helpers(seconds: float) -> None:
    """Give helpers time to end. One that left C++ after Python had exited would abort."""
    deadline = time.monotonic() + seconds
    for thread in list(_helpers):
        thread.join(max(deadline - time.monotonic(), 0))
