"""Send remote code's breakpoints to the controller, without importing pdb before the first.

`breakpoint()` and `pdb.set_trace()` both end in `Pdb.set_trace`, so that is what is diverted.
Python itself still reads ``PYTHONBREAKPOINT``, and an IDE's `sys.breakpointhook` is left alone.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

from regent._actors import waits
from regent._actors.debugger.reports import RankInfo
from regent._actors.hosting import ActorRunner
from regent._actors.node import Address, here
from regent._common.grid import Grid
from regent._protocol.messages import Launch

#: The launch of each worker that this process is, or has on a thread.
_launches: dict[int, Launch] = {}
_finders: list[Callable[[], int | None]] = []


def install(launch: Launch, running_worker: Callable[[], int | None]) -> None:
    """`running_worker` says whose code the calling thread runs. Actors are known without it."""
    is_first = not _finders
    _launches.update(dict.fromkeys(launch.workers, launch))
    if running_worker not in _finders:
        _finders.append(running_worker)
    if is_first and "pdb" in sys.modules:
        _divert(sys.modules["pdb"])
    elif is_first:
        sys.meta_path.insert(0, _ImportWatch())


class _ImportWatch:
    _is_searching = False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != "pdb" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        execute = spec.loader.exec_module

        def execute_and_divert(module: ModuleType) -> None:
            execute(module)
            _divert(module)

        spec.loader.exec_module = execute_and_divert
        return spec


def _divert(pdb: ModuleType) -> None:
    original = pdb.Pdb.set_trace

    def set_trace(self: object, frame: FrameType | None = None, **options: Any) -> None:
        frame = frame or sys._getframe(1)
        if (found := _identify()) is None:
            return original(self, frame, **options)
        who, controller = found
        if controller and not here.is_forked and os.environ.get("PYTHONBREAKPOINT") != "0":
            from regent._actors.debugger.remote_pdb import RemotePdb

            original(RemotePdb(who, controller, frame), frame, **options)
            # From Python 3.14 on, the next breakpoint would use it again, whoever reached that.
            pdb.Pdb._last_pdb_instance = None

    pdb.Pdb.set_trace = set_trace


def _identify() -> tuple[RankInfo, Address | None] | None:
    """Who is running, and its controller's address. None for the controller's own code."""
    worker = next((found for find in _finders if (found := find()) is not None), None)
    if isinstance(actor := waits.current.get(), ActorRunner):
        grid, slot, name = actor.identity.grid, actor.identity.slot, actor.identity.name
        launch = _launches[slot if worker is None else worker]
    elif worker is not None:
        launch = _launches[worker]
        grid, slot, name = Grid.counting_from(0, dict(launch.sizes)), launch.workers[worker], ""
    else:
        return None
    who = RankInfo(launch.job, grid.workers.index(slot), len(grid.workers), grid.coords(slot), name)
    return who, launch.controller
