"""What a worker times by itself."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from regent import _torch
from regent._simulator.calibration.references import plain_block
from regent._torch.device import device_module, synchronize

_ROUNDS, _WARM_UP = 7, 2


def median_seconds(work: Callable[[], object], clock: Callable[[], float]) -> float:
    times = []
    for _ in range(_WARM_UP + _ROUNDS):
        started = clock()
        work()
        times.append(clock() - started)
    return statistics.median(times[_WARM_UP:])


def _clock() -> float:
    if device_module.is_initialized():
        synchronize()
    return time.perf_counter()


def peaks(device: str) -> tuple[dict[str, float], float]:
    """FLOPs by dtype, and bytes, per second."""
    flops = {}
    for name in ("float64", "float32", "bfloat16", "float16"):
        for side in (128, 256, 768, 2048, 8192):  # Until one takes long enough to time.
            matrix = torch.randn(side, side, device=device).to(getattr(torch, name))
            seconds = median_seconds(lambda: matrix @ matrix, _clock)  # noqa: B023
            flops[name] = 2 * side**3 / seconds
            if seconds > 3e-3:
                break
    count = 1 << (26 if device != "cpu" else 22)
    pool = [torch.ones(count, device=device) for _ in range(16)]  # More than any cache holds.

    def copy_all() -> None:
        for source, target in zip(pool[::2], pool[1::2], strict=True):
            target.copy_(source)

    return flops, pool[0].nbytes * len(pool) / median_seconds(copy_all, _clock)


class _ProbeTimer(_torch.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seconds: defaultdict[str, float] = defaultdict(float)

    def __torch_dispatch__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        started = _clock()
        result = func(*args, **(kwargs or {}))
        self.seconds[func.overloadpacket.__name__.rstrip("_")] += _clock() - started
        return result


def operator_seconds(device: str) -> dict[str, float]:
    """By operator, in one step of the reference block."""
    step, runs = plain_block(device), []
    for _ in range(_WARM_UP + _ROUNDS):
        with _ProbeTimer() as watch:
            step()
        runs.append(watch.seconds)
    return {name: statistics.median(run[name] for run in runs[_WARM_UP:]) for name in runs[-1]}
