"""Suspend a function in the middle of autograd's engine.

The engine cannot return and resume, so the function gets a thread for its stack. Only one of
that thread and its caller runs at any time, so commands are issued in one definite order.
"""

from __future__ import annotations

import contextlib
import contextvars
import queue
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from regent import _torch
from regent._common import locking
from regent._common.call_sites import Site, user_frame
from regent._common.roles import role
from regent._spmd.ambient import here
from regent._tensor.activation import MeshMode


class _Abandoned(BaseException):
    """Unwinds a function that will not be resumed."""


class BackwardCoroutine:
    """`function`, under the modes of the thread that made this, as if called from `site`."""

    def __init__(self, function: Callable[[], None], site: Site) -> None:
        self.is_done = False
        self._resumed: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._paused: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._run, function, _caller_at(site), _like_this_thread()),
            name="regent-backward",
            daemon=True,
        )
        self._thread.start()

    def resume(self) -> None:
        """Return when the function pauses or ends, and raise what it raises."""
        self._resumed.put(True)
        if (error := self._paused.get()) is not None:
            try:
                raise error
            finally:
                del error  # Its traceback holds this frame.

    def pause(self) -> None:
        """For the function to call."""
        self._paused.put(None)
        self._wait()

    def close(self) -> None:
        if not sys.is_finalizing():  # A thread that wakes by then aborts the process.
            self._resumed.put(False)
            with locking.released():  # The collector may have called this anywhere.
                self._thread.join()

    def _wait(self) -> None:
        if not self._resumed.get():
            raise _Abandoned

    def _run(self, function: Callable[[], None], call: Any, modes: Any) -> None:
        try:
            self._wait()
            with modes:
                call(function)
        except _Abandoned:
            pass
        except BaseException as error:
            self.is_done = True
            self._paused.put(error)
        else:
            self.is_done = True
            self._paused.put(None)


def _caller_at(site: Site) -> Callable[[Callable[[], None]], None]:
    """A function that calls its argument from the script's line, which errors will then name."""
    frame = user_frame(site)
    code = compile("\n" * ((frame.lineno or 1) - 1) + "function()", frame.filename, "eval")
    named: types.CodeType = code.replace(co_name=frame.name)
    return lambda function: eval(named, {"function": function})


def _like_this_thread() -> contextlib.AbstractContextManager[None]:
    """A block that gives another thread what autograd would take from this one."""
    checking, is_worker = dict(vars(here)), role.is_worker
    modes = [mode for mode in _torch.mode_stack() if not isinstance(mode, MeshMode)]
    devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    blocks: list[Any] = [torch.autocast(name, torch.get_autocast_dtype(name)) for name in devices]
    if torch.cuda.is_initialized():
        blocks.append(torch.cuda.stream(torch.cuda.current_stream()))

    @contextlib.contextmanager
    def block() -> Iterator[None]:
        vars(here).update(checking)
        role.is_worker = is_worker
        with contextlib.ExitStack() as stack:
            # A GPU's nodes would otherwise run, and pause, on a thread that others need.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            for each in blocks:
                stack.enter_context(each)
            _torch.set_mode_stack(modes)
            stack.callback(_torch.set_mode_stack, [])
            yield

    return block()
