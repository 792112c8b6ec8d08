"""The remote functions behind `log_remote` and `set_remote_log_level`."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from regent._common.grid import Grid, format_coords
from regent._common.logs import FORMAT, WorkerLog, process_log
from regent._worker.functions import running


def emit(grids: Sequence[Grid], level: int, message: object, args: Sequence[object]) -> None:
    _own_log(grids).log(level, message, *args)


def set_level(grids: Sequence[Grid], level: int) -> None:
    log = _own_log(grids)
    log.setLevel(level)
    if log is process_log:  # On a thread, the root logger is the script's.
        logging.basicConfig(format=FORMAT)
        logging.getLogger().setLevel(level)


def _own_log(grids: Sequence[Grid]) -> WorkerLog:
    """A worker on a thread learns here what it is called."""
    worker, log = running.get().worker, running.get().log
    if log is not process_log:
        grid = next(grid for grid in grids if worker in grid)
        log.set_label(f"[{format_coords(grid.coords(worker))}] ")
    return log
