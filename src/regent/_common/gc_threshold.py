"""Put the cycle collector off while a pass makes thousands of objects that soon go by themselves.

Each saved activation is several Python objects. Collections during forward would move them to the
oldest generation, whose growth sets off full collections, and those visit every imported module.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

#: How many more objects may be made than freed before a collection runs after all.
_THRESHOLD = 100_000


@contextlib.contextmanager
def fewer_collections() -> Iterator[None]:
    young, *older = gc.get_threshold()
    if not 0 < young < _THRESHOLD:  # They are off, or an outer block or another thread has done it.
        yield
        return
    try:
        gc.set_threshold(_THRESHOLD, *older)
        yield
    finally:
        now, *older = gc.get_threshold()
        if now == _THRESHOLD:
            gc.set_threshold(young, *older)
