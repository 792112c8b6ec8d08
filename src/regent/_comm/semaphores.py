"""POSIX semaphores in shared memory. Posting one and taking it order the memory around them."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable

#: Each has a cache line to itself.
STRIDE = 64
#: A peer that is this close is waited for by yielding, because sleeping and waking take longer.
_SPIN_SECONDS = 300e-6
#: How often a sleeper looks whether it has been interrupted.
_SLEEP_SECONDS = 0.02

_libc, _holding_the_gil = ctypes.CDLL(None), ctypes.PyDLL(None)
post, _try_take = _holding_the_gil.sem_post, _holding_the_gil.sem_trywait


def initialise(semaphore: ctypes.c_void_p, value: int = 0) -> None:
    if _libc.sem_init(semaphore, 1, value):
        raise OSError("this system has no semaphores that processes can share")


def take(semaphore: ctypes.c_void_p, check_interrupts: Callable[[bool], None]) -> None:
    """`check_interrupts`, which may raise, gets True before each sleep and False after the last."""
    if not _try_take(semaphore):
        return
    deadline = time.perf_counter() + _SPIN_SECONDS
    while time.perf_counter() < deadline:
        _libc.sched_yield()  # With more ranks than cores, the peer may need this one.
        if not _try_take(semaphore):
            return
    try:
        while True:
            check_interrupts(True)
            seconds, fraction = divmod(time.time() + _SLEEP_SECONDS, 1)
            until = (ctypes.c_long * 2)(int(seconds), int(fraction * 1e9))
            if not _libc.sem_timedwait(semaphore, until):
                return
    finally:
        check_interrupts(False)
