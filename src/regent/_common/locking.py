"""Let one thread at a time change what the controller knows about tensors.

A call that only makes a new tensor by a cached plan appends one command, and needs no lock. Any
other takes several steps that belong together: it plans from its operands' states, or refreshes a
copy, writes to it and writes it back. One lock serves all meshes, since tensors link them.

No thread waits while it holds the lock, so it can be part of no deadlock. A wait for a value gives
it up meanwhile. A wait for room in the backlog can come at any command, so it is put off instead.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from threading import RLock, get_ident
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

#: It has the methods that `threading.Condition` relies on.
lock: Any = RLock()
#: The thread that took it last. Whoever takes it says so here.
holder = 0
#: By thread, the waits to make once it has let go.
postponed: dict[int, set[Callable[[], None]]] = {}


def exclusive(function: Callable[P, T]) -> Callable[P, T]:
    """`function`, holding the lock."""

    @functools.wraps(function)
    def locked(*args: P.args, **kwargs: P.kwargs) -> T:
        global holder
        with lock:
            holder = get_ident()
            result = function(*args, **kwargs)
        if postponed:
            catch_up()
        return result

    return locked


@contextlib.contextmanager
def held() -> Iterator[None]:
    """`exclusive` for a block, at several times the cost."""
    global holder
    with lock:
        holder = get_ident()
        yield
    catch_up()


def postpone(wait: Callable[[], None]) -> bool:
    """Whether `wait` has been put off, because this thread holds the lock."""
    if not lock._is_owned():
        return False
    postponed.setdefault(get_ident(), set()).add(wait)
    return True


def catch_up() -> None:
    if not lock._is_owned():
        for wait in postponed.pop(get_ident(), ()):
            wait()


@contextlib.contextmanager
def released() -> Iterator[None]:
    """A block without the lock, however often this thread has taken it."""
    global holder
    if not lock._is_owned():
        yield
        return
    state = lock._release_save()
    try:
        yield
    finally:
        lock._acquire_restore(state)
        holder = get_ident()


os.register_at_fork(after_in_child=lambda: lock._is_owned() or lock._at_fork_reinit())
