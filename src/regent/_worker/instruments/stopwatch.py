"""Time named regions of one stream. Only `summary` waits for the GPU."""

from __future__ import annotations

import time
from collections import deque

import torch

from regent._torch.device import record_event


class Stopwatch:
    def __init__(self) -> None:
        self._open: dict[int, torch.Event | float] = {}
        self._on_gpu: deque[tuple[str, torch.Event, torch.Event, float]] = deque()
        #: By name: count, total, minimum, maximum, latest, and when that was.
        self._totals: dict[str, tuple[int, float, float, float, float, float]] = {}

    def start(self, region: int, on_gpu: bool) -> None:
        self._open[region] = record_event(enable_timing=True) if on_gpu else time.perf_counter()

    def stop(self, region: int, name: str) -> None:
        now, start = time.perf_counter(), self._open.pop(region)
        if isinstance(start, float):
            return self._add(name, (now - start) * 1000, now)
        self._on_gpu.append((name, start, record_event(enable_timing=True), now))
        self._collect()

    def _collect(self) -> None:
        while self._on_gpu and self._on_gpu[0][2].query():
            name, start, end, when = self._on_gpu.popleft()
            self._add(name, start.elapsed_time(end), when)

    def _add(self, name: str, ms: float, when: float) -> None:
        count, total, least, most, _, _ = self._totals.get(name, (0, 0.0, ms, ms, ms, when))
        self._totals[name] = (count + 1, total + ms, min(least, ms), max(most, ms), ms, when)

    def summary(self) -> object:
        if self._on_gpu:
            self._on_gpu[-1][2].synchronize()
            self._collect()
        return self._totals

    def reset(self) -> None:
        self._on_gpu.clear()
        self._totals = {}
