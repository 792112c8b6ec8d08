"""Record cycles of steps, and write each as a trace."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from time import monotonic_ns
from typing import Literal, Self

from regent._common.call_sites import call_site, user_frame
from regent._common.errors import WorkerLostError
from regent._common.grid import as_integer
from regent._common.lazy import exported_by
from regent._common.limits import HEARTBEAT_SECONDS
from regent._profiler import files, instruments
from regent._profiler.chrome import Event, Rank, Trace, TraceRegion
from regent._profiler.instruments import Instrument
from regent._profiler.taps import Tap, Traced
from regent._session import captures
from regent._session.session import open_sessions
from regent._session.worker_groups import WorkerGroup

#: Round trips to idle workers, which bound their clocks' offsets closely.
_PINGS = 5
_running: list[profile] = []


@exported_by("regent.profiler")
@dataclass(frozen=True, kw_only=True)
class Schedule:
    """After `skip_first` steps, cycles of `wait` idle, `warmup` discarded and `active` recorded
    steps. There are `repeat` cycles, or with 0 no end of them. Each makes one trace.
    """

    wait: int = 0
    warmup: int = 0
    active: int = 1
    repeat: int = 0
    skip_first: int = 0

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            as_integer(getattr(self, name), name, least=int(name == "active"))

    def _phase(self, step: int) -> tuple[int, Literal["warmup", "active"]] | None:
        """The step's cycle, and its part in that. None if it is idle."""
        cycle, at = divmod(step - self.skip_first, self.wait + self.warmup + self.active)
        if cycle < 0 or at < self.wait or 0 < self.repeat <= cycle:
            return None
        return cycle, "warmup" if at < self.wait + self.warmup else "active"


def _users_line() -> str:
    frame = user_frame(call_site())
    return f"{frame.filename}:{frame.lineno}"


class _Cycle:
    """It warms up from its making, and records from `activate`."""

    def __init__(self, kernels: bool | None) -> None:
        self.regions: list[TraceRegion] = []
        self.origin = 0
        self._taps: dict[Tap, dict[int, Traced]] = {}
        self._kernels: dict[WorkerGroup, Instrument] = {}
        for session in open_sessions():
            for group, route in instruments.living(session):
                if kernels or (kernels is None and group.has_gpus):
                    self._kernels[group] = Instrument("kernels", session, route)
                    self._kernels[group].tell("start")

    def activate(self) -> None:
        self.origin = monotonic_ns()
        self._taps = {tap: tap.start_tracing() for tap in map(Tap.of, open_sessions())}

    def finish(self, waits: bool) -> Trace:
        """Without `waits`, the trace has only what the workers have acknowledged by now."""
        kernels: dict[Rank, Sequence[Event]] = {}
        try:
            for tap, batches in self._taps.items() if waits else ():
                self._drain(tap, batches)
        finally:
            for tap in self._taps:
                tap.stop_tracing()
            asked = {g: each.ask("stop") for g, each in self._kernels.items() if each.route.usable}
        for group, future in asked.items() if waits else ():
            with contextlib.suppress(WorkerLostError):
                kernels |= {(group, worker): events for worker, events in future.result().items()}
        trace = Trace(self.origin, self.regions)
        trace.add({tap: list(batches.values()) for tap, batches in self._taps.items()}, kernels)
        return trace

    @staticmethod
    def _drain(tap: Tap, batches: dict[int, Traced]) -> None:
        tap.session.flush()
        used = {group for batch in list(batches.values()) for group in batch.route.worker_groups}
        for batch in list(batches.values()):
            while batch.route.usable and not batch.done._settles(HEARTBEAT_SECONDS):
                pass
        for group, route in instruments.living(tap.session):
            # The survivors of a loss may be stuck.
            if group in used and route.mask.bit_count() == len(group.current):
                with contextlib.suppress(WorkerLostError):
                    for _ in range(_PINGS):
                        instruments.ask(tap.session, route, []).result()


class profile:
    """Trace the controller and every rank of the open meshes, in a ``with`` block.

    Each cycle makes a new folder with a Chrome trace for each rank, and ``merged.json`` with them
    all and the controller on one clock. The end of a cycle waits for the workers to catch up.

    Args:
        on_trace_ready: The directory, on the controller's host, for those folders.
        schedule: Which steps to record, as counted by `step`. The default is the whole block.
        kernels: Whether to run PyTorch's profiler on the workers too, for CUDA kernels and the
            operators inside remote functions. The default is to do so on GPU meshes.

    Attributes:
        traces: The path of each finished cycle's merged trace.
    """

    __module__ = "regent.profiler"

    def __init__(
        self,
        on_trace_ready: str | os.PathLike[str],
        schedule: Schedule | None = None,
        *,
        kernels: bool | None = None,
    ) -> None:
        if not isinstance(schedule, Schedule | None):
            raise TypeError(f"schedule must be a regent.profiler.Schedule, got {schedule!r}")
        if not isinstance(kernels, bool | None):
            raise TypeError(f"kernels must be True, False or None, got {kernels!r}")
        self._directory = files.directory(on_trace_ready, "on_trace_ready")
        self._schedule, self._kernels = schedule, kernels
        self.traces: list[Path] = []
        self._cycle: _Cycle | None = None

    def __enter__(self) -> Self:
        captures.forbid_waiting("the profiler")
        instruments.sessions("profile()")
        if _running:
            raise RuntimeError("another profile is running, and profiles cannot be nested")
        self._step = 0
        self._begin_step()
        _running.append(self)
        return self

    def __exit__(self, kind: object, *rest: object) -> None:
        """After an exception it waits for nobody, so that Ctrl-C is prompt."""
        _running.remove(self)
        self._end_step()
        self._end_cycle(waits=kind is None)

    def step(self) -> None:
        """End one step and begin the next."""
        if self not in _running:
            raise RuntimeError("step() belongs inside the profile's with block")
        captures.forbid_waiting("the profiler")
        self._end_step()
        before, after = self._phase(self._step), self._phase(self._step + 1)
        self._step += 1
        if before and (after is None or after[0] != before[0]):
            self._end_cycle(waits=True)
        self._begin_step()

    def _phase(self, step: int) -> tuple[int, str] | None:
        return self._schedule._phase(step) if self._schedule else (0, "active")

    def _begin_step(self) -> None:
        if phase := self._phase(self._step):
            self._cycle = self._cycle or _Cycle(self._kernels)
            if phase[1] == "active" and not self._cycle.origin:
                self._cycle.activate()
        self._began = monotonic_ns()

    def _end_step(self) -> None:
        self._note(f"step {self._step}", _users_line(), self._began)

    def _note(self, name: str, line: str, start: int) -> None:
        if (cycle := self._cycle) and cycle.origin:
            start, thread = max(start, cycle.origin), threading.current_thread().name
            cycle.regions.append(TraceRegion(name, line, thread, start, monotonic_ns()))

    def _end_cycle(self, waits: bool) -> None:
        cycle, self._cycle = self._cycle, None
        if cycle is not None:
            trace = cycle.finish(waits)
            # A loop's last `step` begins a cycle in which nothing happens.
            if cycle.origin and not (trace.is_empty and self.traces):
                self.traces.append(trace.write(files.new_folder(self._directory, "trace")))


def record_function(name: str) -> contextlib._GeneratorContextManager[None]:
    """Name a block, or a function that it decorates, in the trace. It sends nothing.

    On each rank the region covers the commands that were issued during it.
    """
    if not isinstance(name, str):
        raise TypeError(f"a region's name must be a string, got {name!r}")
    return _region(name)


@contextlib.contextmanager
def _region(name: str) -> Iterator[None]:
    line, start = _users_line() if _running else "", monotonic_ns()
    try:
        yield
    finally:
        for running in _running:
            running._note(name, line, start)
