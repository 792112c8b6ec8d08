"""Seed Python's and NumPy's global generators for a remote function.

Where other threads draw from them too, the function gets generators of its own instead. For as long
as any such function runs, the two modules' functions look up which generator their thread has.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import random
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy.random


def _words(seed: int) -> list[int]:
    """All three libraries use one algorithm, so an equal seed could give them equal bits."""
    return [seed & 0xFFFFFFFF, seed >> 32 & 0xFFFFFFFF, 1]


def seed_globals(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(_words(seed))


class _Private:
    def __init__(self, seed: int) -> None:
        self._seed = seed

    @functools.cached_property
    def python(self) -> random.Random:
        return random.Random(self._seed)

    @functools.cached_property
    def numpy(self) -> numpy.random.RandomState:
        return numpy.random.RandomState(_words(self._seed))


_private: contextvars.ContextVar[_Private | None] = contextvars.ContextVar("draws", default=None)


class _Redirected:
    def __init__(self, module: ModuleType, name: str) -> None:
        self.module, self.name, self.__wrapped__ = module, name, getattr(module, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (private := _private.get()) is None:
            return self.__wrapped__(*args, **kwargs)
        generator = private.python if self.module is random else private.numpy
        return getattr(generator, self.name)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.module, self.name)


class _Redirection:
    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._functions = [
            _Redirected(module, name)
            for module, kind in ((random, random.Random), (numpy.random, numpy.random.RandomState))
            for name in module.__all__
            if hasattr(kind, name)
        ]

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            for each in self._functions if self._users == 1 else ():
                if vars(each.module)[each.name] is each.__wrapped__:  # Or somebody has replaced it.
                    vars(each.module)[each.name] = each

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            for each in () if self._users else self._functions:
                if vars(each.module)[each.name] is each:
                    vars(each.module)[each.name] = each.__wrapped__


_redirection = _Redirection()


@contextlib.contextmanager
def private_globals(seed: int) -> Iterator[None]:
    """This thread draws what it would after `seed_globals`, and no other thread notices."""
    token = _private.set(_Private(seed))
    try:
        with _redirection:
            yield
    finally:
        _private.reset(token)
