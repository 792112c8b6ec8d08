"""Time named regions of one stream. Only `summary` waits for the GPU."""

from __future__ import annotations

import time
from collections import deque
from typing import Any

from regent._torch.device import record_event


def _reading(on_gpu: bool) -> Any:
    return record_event(enable_timing=True) if on_gpu else time.perf_counter()


class Stopwatch:
    def __init__(self) -> None:
        self._open: dict[int, Any] = {}
        self._on_gpu: deque[tuple[str, Any, Any, float]] = deque()
        #: By name: count, total, minimum, maximum, latest, and when that was.
        self._totals: dict[str, tuple[int, float, float, float, float, float]] = {}

    def start(self, region: int, on_gpu: bool) -> None:
        self._open[region] = _reading(on_gpu)

    def stop(self, region: int, on_gpu: bool, name: str) -> None:
        end, start = _reading(on_gpu), self._open.pop(region)
        if not on_gpu:
            return self._add(name, (end - start) * 1000, end)
        self._on_gpu.append((name, start, end, time.perf_counter()))
        self._collect()

    def _collect(self) -> None:
        while self._on_gpu and self._on_gpu[0][2].query():
            name, start, end, when = self._on_gpu.popleft()
            self._add(name, start.elapsed_time(end), when)

    def _add(self, name: str, ms: float, when: float) -> None:
        count, total, least, most, _, _ = self._totals.get(name, (0, 0.0, ms, ms, ms, when))
        self._totals[name] = (count + 1, total + ms, min(least, ms), max(most, ms), ms, when)

    def summary(self) -> dict[str, Any]:
        if self._on_gpu:
            self._on_gpu[-1][2].synchronize()
            self._collect()
        return self._totals

    def reset(self) -> None:
        self._on_gpu.clear()
        self._totals = {}
