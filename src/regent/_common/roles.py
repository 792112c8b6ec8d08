"""Whether this code is running as a worker."""

from __future__ import annotations

import threading


class _Role(threading.local):
    #: Set on the class in a worker process, and for one thread where workers are threads.
    is_worker = False
    device: str | None = None


role = _Role()


#: The actors that are alive in this process.
actors: set[object] = set()


def on_a_worker() -> bool:
    return role.is_worker


def process_device() -> str | None:
    """The device type of this process's mesh. None unless the process is a worker."""
    return _Role.device


def become_worker_process(device: str) -> None:
    _Role.is_worker, _Role.device = True, device
