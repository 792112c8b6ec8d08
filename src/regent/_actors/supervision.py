"""Who owns an actor, and what happens when it fails.

An actor's owner is whoever spawned it: another actor, or else the script. The owner keeps two calls
open to each rank. One is answered when the actor ends, or lost with its process; the other by its
first failed broadcast. Their answers go through the owner's own mailbox.
"""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import sys
import threading
import types
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn, Self

from regent._actors import declarations, encoding, waits
from regent._actors.call_queues import PendingCall, RpcClient
from regent._actors.hosting import ActorRunner
from regent._actors.node import CallOutcome
from regent._actors.runner import Runner
from regent._common.errors import ActorError, RegentError
from regent._common.future import Future
from regent._common.lazy import exported_by

#: How long a script that has been interrupted for a failure has to unwind.
_UNWIND_SECONDS = 15.0


@exported_by("regent")
@dataclass(frozen=True)
class ActorFailure:
    """One rank of an actor mesh failed.

    Attributes:
        name: The name that it was spawned under.
        coords: Its coordinates in the mesh that it was spawned on.
        error: An `ActorError`, or a `WorkerLostError` if its process died.
        actor: The slice of that one rank, whose ``restart()`` starts it anew.
        is_alive: True if only a broadcast failed, and the actor still takes calls.
        id: The `current_actor_id` of the instance that failed.
    """

    name: str
    coords: dict[str, int]
    error: RegentError
    actor: Any
    is_alive: bool
    id: str

    def __str__(self) -> str:
        return str(self.error)


class _ScriptOwner:
    """Stands as the owner of the actors that no actor spawned."""

    def __init__(self) -> None:
        self.handlers: list[supervise] = []
        self.has_failed = False

    def __supervise__(self, failure: ActorFailure) -> bool:
        return any(supervision.handler(failure) for supervision in self.handlers[::-1])

    def give_up(self, error: BaseException) -> None:
        is_interactive = hasattr(sys, "ps1")
        ending = "" if is_interactive else ", so the script ends. See regent.supervise"
        with contextlib.suppress(Exception):
            print(f"regent.{type(error).__name__}: {error}", file=sys.stderr)
            print(f"No supervisor dealt with this failure{ending}.", file=sys.stderr, flush=True)
        if is_interactive or self.has_failed:
            return
        self.has_failed, main = True, threading.main_thread()
        if main.is_alive() and main.ident is not None:
            timer = threading.Timer(_UNWIND_SECONDS, os._exit, [1])
            timer.daemon = True
            timer.start()
            signal.pthread_kill(main.ident, signal.SIGINT)


script = _ScriptOwner()
root = Runner(script)


class supervise:
    """Give `handler` each `ActorFailure` of the script's actors, from now on or for a ``with``.

    It runs on a background thread, and returns whether it dealt with the failure. If no handler
    does, the failure is printed, and the script is interrupted and exits with status 1.
    """

    __module__ = "regent"

    def __init__(self, handler: Callable[[ActorFailure], object]) -> None:
        if not callable(handler):
            raise TypeError(f"a handler must be callable, got {handler!r}")
        if declarations.is_async_function(handler):
            raise TypeError("a handler runs on a thread with no event loop, so it cannot be async")
        self.handler = handler
        script.handlers.append(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *rest: object) -> None:
        if kind is None:
            settle()
        script.handlers.remove(self)


def settle() -> None:
    """Wait until the script's handlers have had the failures that are known by now."""
    if root.thread not in (None, threading.current_thread()):
        done: Future[None] = Future()
        root.submit(lambda: done._complete(type(None)))
        done.result()


def exit_now(status: int) -> NoReturn:
    """Unlike `SystemExit`, it runs none of the script's ``finally`` blocks and exit handlers."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(status)


class ActorSupervisor:
    """Supervises the ranks of one actor mesh for their owner."""

    def __init__(self, name: str, slice_at: Callable[[int], object]) -> None:
        owner = waits.current.get()
        self.owner: Runner = owner if isinstance(owner, ActorRunner) else root
        self.owner.start()
        self._name, self._slice_at = name, slice_at
        #: The open call of each rank's constructor.
        self.init_calls: dict[int, PendingCall] = {}

    def watch(self, slot: int, id_: str, init: PendingCall, broadcasts: PendingCall) -> None:
        self.init_calls[slot] = init
        self.owner.cleanups.setdefault(self, lambda: self.stop([*self.init_calls], True).result())
        for call in (init, broadcasts):
            call._listen(functools.partial(self._on_reply, slot, id_, init, call))

    def _on_reply(self, slot: int, id_: str, init: PendingCall, call: PendingCall) -> None:
        if self.init_calls.get(slot) is not init:
            return
        if call is init and not call.has_failed:
            self.dismiss([slot])
        elif call is init or call.outcome == CallOutcome.RAISED:
            self.owner.submit(functools.partial(self._report, slot, id_, init, call))

    def dismiss(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self.init_calls.pop(slot, None)
        if not self.init_calls:
            self.owner.cleanups.pop(self, None)

    def stop(self, slots: Iterable[int], drain: bool) -> Future[None]:
        """It fails for nobody's death: that is what the owner's supervisor hears of."""
        init_calls = [init for slot in slots if (init := self.init_calls.get(slot))]
        return stop_clients([init.client for init in init_calls], drain)

    def _report(
        self, slot: int, id_: str, init: PendingCall, call: PendingCall
    ) -> Awaitable[None] | None:
        error: Any = call.exception()
        if self.init_calls.get(slot, init) is not init:  # It has been restarted meanwhile.
            return None
        if getattr(error, "_was_closed", False):
            self.dismiss([slot])
            return None
        coords = dict(init.client.callee.coords)
        actor, is_alive = self._slice_at(slot), call is not init
        failure = ActorFailure(self._name, coords, error, actor, is_alive, id_)
        try:
            verdict = getattr(self.owner.instance, "__supervise__", lambda _: False)(failure)
        except BaseException as problem:
            verdict = problem
        if isinstance(verdict, types.CoroutineType):
            return self._await_verdict(failure, verdict)
        self._escalate_unless_handled(failure, verdict)
        return None

    async def _await_verdict(self, failure: ActorFailure, verdict: Awaitable[object]) -> None:
        try:
            self._escalate_unless_handled(failure, await verdict)
        except (Exception, SystemExit, KeyboardInterrupt) as problem:
            self._escalate_unless_handled(failure, problem)

    def _escalate_unless_handled(self, failure: ActorFailure, verdict: object) -> None:
        error: BaseException = failure.error
        if isinstance(verdict, BaseException):
            error = ActorError(f"{error}\nIts supervisor then raised {verdict!r}", verdict)
        elif verdict:
            return
        if isinstance(self.owner, ActorRunner):
            self.owner.fail("__supervise__", error)
        else:
            script.give_up(error)


def stop_clients(clients: Iterable[RpcClient], drain: bool) -> Future[None]:
    calls = [client.send("__stop__", encoding.NOTHING, drain) for client in clients]
    return waits.Gathered(calls, lambda _: None, outlasts_failures=True)
