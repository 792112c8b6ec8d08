"""What `Measure` commands drive. An instrument lives in the worker's table, like a template."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from regent._protocol.messages import Measure
from regent._worker.instruments.kernels import Kernels
from regent._worker.instruments.memory_tracker import MemoryTracker
from regent._worker.instruments.stopwatch import Stopwatch
from regent._worker.instruments.tensorboard import Board

_KINDS: dict[str, Callable[[Any], Any]] = {
    "board": lambda executor: Board(),
    "census": lambda executor: MemoryTracker(executor.values, executor.groups.on_gpu),
    "kernels": lambda executor: Kernels(executor.groups.device_type, executor.owns_process),
    "stopwatch": lambda executor: Stopwatch(),
}


def perform(command: Measure, executor: Any) -> Any:
    by_id = executor.values.by_id
    if command.id not in by_id:
        by_id[command.id] = _KINDS[command.kind](executor)
    return getattr(by_id[command.id], command.method)(*command.args)
