"""Observe a batch while it runs.

The executor's own loop runs it, taking its commands from a generator that looks at the clock and
at the storages between them. So an unwatched batch pays nothing for each command.
"""

from __future__ import annotations

import pickle
import threading
from collections.abc import Iterator
from time import monotonic_ns

from regent._protocol.messages import SPANS, Batch, Bind, Done, Export, ObserveBatch
from regent._worker.executor import Executor, commands_of
from regent._worker.fusion import FusedRun
from regent._worker.repeats import Stretch


class _BatchObserver:
    def __init__(self, executor: Executor, watch: ObserveBatch) -> None:
        self._watch, self._memory_tracker = watch, executor.values.by_id.get(watch.memory_tracker)
        #: ``(position, step or None, operators fused, start, end)``
        self.spans: list[tuple[int, int | None, int, int, int]] = []
        self._executor = executor
        self._step: tuple[int, int | None, object, int] | None = None

    def commands(self, commands: list[object]) -> Iterator[object]:
        for position, command in enumerate(commands):
            start = monotonic_ns()
            yield command
            self._end_step()
            if type(command) not in (int, Stretch):  # A stretch marks its commands.
                self._note(position, None, command, start)

    def mark(self, step: int | None, command: object) -> None:
        self._end_step()
        if type(command) not in (int, Bind, Export):
            self._step = (self._executor.position, step, command, monotonic_ns())

    def _end_step(self) -> None:
        if self._step is not None:
            self._note(*self._step)
            self._step = None

    def _note(self, position: int, step: int | None, command: object, start: int) -> None:
        end, label = monotonic_ns(), self._watch.labels[position]
        if label and self._watch.times:
            steps = command.steps if type(command) is FusedRun else ()
            fused = sum(type(inner) is tuple for _, inner in steps)
            self.spans.append((position, step, fused, start, end))
        if self._memory_tracker is not None:
            self._memory_tracker.after(command, (label, step))


def run_watched(executor: Executor, batch: Batch) -> Done:
    assert batch.watch is not None
    began, observer = monotonic_ns(), _BatchObserver(executor, batch.watch)
    executor.mark = observer.mark
    try:
        done = executor.run(batch, observer.commands(commands_of(batch)))
    finally:
        executor.mark = None
    if batch.watch.times:
        report = (began, monotonic_ns(), threading.get_native_id(), observer.spans)
        done.replies.append((executor.worker, SPANS, pickle.dumps(report)))
    return done
