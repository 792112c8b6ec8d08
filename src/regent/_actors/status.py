"""A worker's answer to ``regent status``. It comes from a thread that runs none of the job."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

from regent._actors import hosting
from regent._actors.node import here
from regent._actors.runner import Runner

WORKER_STATUS = "vitals"


def actors() -> list[tuple[int, str, list[str], int, list[str]]]:
    """Each actor's slot, name and `Runner.activity`."""
    return [(a.identity.slot, a.identity.name, *a.activity()) for a in hosting.actors()]


def serve(engine: Callable[[], dict[str, object]]) -> None:
    def read() -> dict[str, object]:
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return {"resident": pages * os.sysconf("SC_PAGE_SIZE"), "actors": actors()} | engine()

    here.serve(WORKER_STATUS, Runner(SimpleNamespace(read=read)))
