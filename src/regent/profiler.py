"""See where a job's time and memory go, on the controller and on every rank."""

from regent._profiler.memory import dump_memory_snapshot, record_memory_history
from regent._profiler.profiles import Schedule, profile, record_function
from regent._profiler.tensorboard import Tensorboard
from regent._profiler.timers import ExecutionTimer

__all__ = [
    "ExecutionTimer",
    "Schedule",
    "Tensorboard",
    "dump_memory_snapshot",
    "profile",
    "record_function",
    "record_memory_history",
]
