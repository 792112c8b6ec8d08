"""Whether this code is running as a worker."""

from __future__ import annotations

import threading


class _Role(threading.local):
    #: Set on the class in a worker process, and for one thread where workers are threads.
    is_worker = False


role = _Role()


def on_a_worker() -> bool:
    return role.is_worker


def become_worker_process() -> None:
    _Role.is_worker = True
