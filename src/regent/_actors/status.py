"""A worker's answer to ``regent status``. It comes from a thread that runs none of the job."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from regent._actors.hosting import ActorRunner
from regent._actors.node import here
from regent._actors.runner import Runner

VITALS = "vitals"


def actors() -> list[tuple[int, str, list[str], int, list[str]]]:
    """Each actor's slot, name and `Runner.activity`."""
    runners = [each for each in list(here.targets.values()) if isinstance(each, ActorRunner)]
    return [(each.identity.slot, each.identity.name, *each.activity()) for each in runners]


class _Vitals:
    def __init__(self, engine: Callable[[], dict[str, Any]]) -> None:
        self._engine = engine

    def read(self) -> dict[str, Any]:
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return {"resident": pages * os.sysconf("SC_PAGE_SIZE"), "actors": actors()} | self._engine()


def serve(engine: Callable[[], dict[str, Any]]) -> None:
    here.targets[VITALS] = Runner(_Vitals(engine))
