"""Keep a pass that is recorded or replayed from overlapping another thread's.

Autograd locks each node while it runs, and the node's operators may then take Regent's lock. A
recording or a replay takes the two in the other order, so it has to be the only pass under way.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from regent._common import locking
from regent._replay.backward.keys import NotReplayable

#: Held while a pass begins, and throughout one that is alone.
_gate = threading.RLock()
_threads: set[int] = set()


@contextlib.contextmanager
def in_turn() -> Iterator[None]:
    """Surrounds every pass that may reach a remote tensor, and waits for one that is alone."""
    with locking.released(), _gate:
        _threads.add(threading.get_ident())
    try:
        yield
    finally:
        _threads.discard(threading.get_ident())


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Within `in_turn`: a block in which no other thread is in a pass, or begins one."""
    if not _gate.acquire(blocking=False):
        raise NotReplayable("another thread is in backward")
    try:
        if len(_threads) > 1:
            raise NotReplayable("another thread is in backward")
        yield
    finally:
        _gate.release()
