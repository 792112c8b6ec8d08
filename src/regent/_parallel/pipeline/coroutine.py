"""Pause a function anywhere in its call stack, by running it on a thread of its own.

Nothing is concurrent: the thread runs only while its owner waits in `resume`.
"""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Callable

import torch

from regent import _torch
from regent._common.call_sites import call_site, started_at
from regent._common.future import acquire_interruptibly
from regent._spmd.ambient import here
from regent._tensor import rng
from regent._tensor.activation import MeshMode


class _Cancelled(BaseException):
    """Unwinds a function whose owner has given up."""


def start_thread(
    body: Callable[[], None], ended: Callable[[BaseException | None], None], name: str
) -> threading.Thread:
    """Run `body` under the calling thread's ambient state, other than its active mesh."""
    context, checking = contextvars.copy_context(), dict(vars(here))
    context.run(started_at.set, call_site() or ())
    grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    casts = {device: torch.get_autocast_dtype(device) for device in _autocasting()}
    enter_modes = _torch.inherited_modes(without=MeshMode)

    def run() -> None:
        try:
            vars(here).update(checking)
            with torch.inference_mode(inference), contextlib.ExitStack() as stack:
                stack.enter_context(torch.set_grad_enabled(grad))
                for device, dtype in casts.items():  # A cached cast would join two graphs.
                    stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
                enter_modes(stack)
                body()
        except BaseException as error:
            ended(error)
        else:
            ended(None)

    thread = threading.Thread(target=context.run, args=(run,), name=name, daemon=True)
    thread.start()
    return thread


def without_autocast() -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    for device in _autocasting():
        stack.enter_context(torch.autocast(device, enabled=False))
    return stack


def _autocasting() -> list[str]:
    return [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]


class ThreadCoroutine:
    """It draws from a random stream of its own, so what it draws does not depend on what runs
    during its pauses. Activation checkpointing relies on that to draw the same again.
    """

    def __init__(self, function: Callable[[], None], name: str, seed: int) -> None:
        self._function: Callable[[], None] | None = function
        self._name, self._seed = name, seed
        self._random = _torch.branched_rng_state(seed)
        self._thread: threading.Thread | None = None
        self._resumed, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self._error: BaseException | None = None
        self._cancelled = False
        self.finished = False

    # For the owner

    def resume(self) -> None:
        """Run it until it pauses or ends. Raises what it raises."""
        if self.finished:
            return
        outer = torch.get_rng_state()
        torch.set_rng_state(self._random)
        try:
            self._thread = self._thread or start_thread(self._run, self._ended, self._name)
            self._resumed.release()
            acquire_interruptibly(self._paused)
        except BaseException:  # Ctrl-C, while it runs.
            self.close()
            raise
        finally:
            self._random = torch.get_rng_state()
            torch.set_rng_state(outer)
        if self.finished:
            self._thread.join()
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None  # Its traceback holds this object, and the activations.

    def close(self) -> None:
        """Unwind it, from its pause or its next `check`, and wait for its thread to end."""
        self._cancelled = True
        self._resumed.release()
        if self._thread is not None:
            self._thread.join()
        self._function, self._error, self.finished = None, None, True

    # For the function

    def pause(self) -> None:
        self.check()
        self._paused.release()
        self._resumed.acquire()
        self.check()

    def check(self) -> None:
        if self._cancelled:
            raise _Cancelled

    def _run(self) -> None:
        self._resumed.acquire()
        self.check()
        assert self._function is not None
        rng.branch.set(self._seed)
        self._function()

    def _ended(self, error: BaseException | None) -> None:
        self._function, self._error, self.finished = None, error, True
        self._paused.release()
