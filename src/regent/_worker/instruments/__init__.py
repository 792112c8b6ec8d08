"""What `Measure` commands drive. An instrument lives in the worker's table, like a template."""

from __future__ import annotations

from collections.abc import Callable

from regent._comm.groups import Groups
from regent._protocol.messages import Measure
from regent._worker.instruments.kernels import KernelProfiler
from regent._worker.instruments.memory_tracker import MemoryTracker
from regent._worker.instruments.stopwatch import Stopwatch
from regent._worker.instruments.tensorboard import TensorBoardWriter
from regent._worker.values import Values

_INSTRUMENTS: dict[str, Callable[[Values, Groups, bool], object]] = {
    "board": lambda values, groups, owns_process: TensorBoardWriter(),
    "memory_tracker": lambda values, groups, owns_process: MemoryTracker(values, groups.on_gpu),
    "kernels": lambda values, groups, owns_process: KernelProfiler(groups.on_gpu, owns_process),
    "stopwatch": lambda values, groups, owns_process: Stopwatch(),
}


def perform(command: Measure, values: Values, groups: Groups, owns_process: bool) -> object:
    by_id = values.by_id
    if command.id not in by_id:
        by_id[command.id] = _INSTRUMENTS[command.kind](values, groups, owns_process)
    return getattr(by_id[command.id], command.method)(*command.args)
