"""Which mesh factories allocate on. Activation is per thread and per asyncio task."""

from __future__ import annotations

import contextlib
import contextvars
import os
import threading
from typing import Self

from regent import _torch
from regent._tensor import streams
from regent._tensor.places import Place


class MeshMode(_torch.DispatchMode):
    """Catches the operators that have no remote operand. `FactoryMode` handles them.

    Modes belong to a thread, so one is on the stack while any of the thread's tasks has a mesh
    active. Autograd lends the stack to its GPU threads, which find their mesh here too.
    """

    def __init__(self) -> None:
        super().__init__()
        self.thread = threading.get_ident()
        self.activations: list[Activation] = []


_current: contextvars.ContextVar[tuple[Activation, ...]] = contextvars.ContextVar(
    "regent_activations", default=()
)


class Activation:
    """In force from its creation. As a context manager, it ends with the block."""

    #: Whether the engine began it, around code that was written for plain tensors.
    is_implicit = False

    def __init__(
        self, place: Place | None, global_view: bool = False, follows_stream: bool = True
    ) -> None:
        self.place = place
        #: Whether factories go to the active stream of its mesh, and not to `place` as it is.
        self.follows_stream = follows_stream
        self.global_view = global_view
        #: None once it has ended, so that tasks which inherited it look past it.
        self._thread: int | None = threading.get_ident()
        modes = _torch.mode_stack()
        self._mode = next((mode for mode in modes if isinstance(mode, MeshMode)), None)
        if self._mode is None and place is not None:
            self._mode = place.session.engine.mode_class()
            _torch.set_mode_stack([self._mode, *modes])  # Beneath the user's own modes.
        if self._mode is not None:
            self._mode.activations.append(self)
        self._token = _current.set((*_current.get(), self))

    def current_place(self) -> Place | None:
        if self.place is None or not self.follows_stream:
            return self.place
        return self.place.on_stream(streams.active.get())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.end()

    def leave(self) -> None:
        """End it, unless this task only inherited it: then its owner keeps it."""
        others = tuple(other for other in _current.get() if other is not self)
        with contextlib.suppress(ValueError):  # Only the owner's context accepts the token.
            _current.reset(self._token)
            self.end()
        _current.set(others)

    def end(self) -> None:
        _current.set(tuple(other for other in _current.get() if other is not self))
        mode, self._mode, self.place, self._thread = self._mode, None, None, None
        if mode is not None:
            mode.activations.remove(self)
            if not mode.activations:
                others = [other for other in _torch.mode_stack() if other is not mode]
                _torch.set_mode_stack(others)


def activations() -> list[Activation]:
    """This task's, outermost first. A context copied from another thread brings none."""
    thread = threading.get_ident()
    return [activation for activation in _current.get() if activation._thread == thread]


def active_place(mode: MeshMode | None = None) -> Place | None:
    thread = threading.get_ident()
    for activation in reversed(_current.get()):
        if activation._thread == thread:
            return activation.current_place()
    if mode is not None and mode.thread != thread and mode.activations:
        return mode.activations[-1].current_place()
    return None


def in_global_view() -> bool:
    """Whether factories are to make global tensors, and not constants that suit either view."""
    stack = _current.get()
    return bool(stack) and stack[-1].global_view


def is_implicit() -> bool:
    stack = _current.get()
    return bool(stack) and stack[-1].is_implicit


def _deactivate_after_fork() -> None:
    for activation in activations():
        activation.end()


os.register_at_fork(after_in_child=_deactivate_after_fork)
