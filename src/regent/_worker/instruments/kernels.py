"""Run PyTorch's profiler, for what happens beneath a command: GPU kernels, above all."""

from __future__ import annotations

import json
import os
import tempfile
import time

import torch

from regent._common.gpus import ACCELERATOR

_KEPT = {"cpu_op", "kernel", "gpu_memcpy", "gpu_memset", *ACCELERATOR.trace_categories}


class KernelProfiler:
    def __init__(self, on_gpu: bool, owns_process: bool) -> None:
        self._on_gpu, self._owns_process = on_gpu, owns_process
        self._profile: torch.autograd.profiler.profile | None = None

    def start(self) -> None:
        if self._owns_process:  # A process has one profiler, which threads cannot share.
            # Unlike ``torch.profiler``, this does not spend seconds importing the compiler.
            device = ACCELERATOR.type if self._on_gpu else None
            self._profile = torch.autograd.profiler.profile(use_device=device, use_kineto=True)
            self._profile.__enter__()

    def stop(self) -> list[dict[str, object]]:
        """Chrome trace events, whose ``ts`` and ``dur`` are nanoseconds of the monotonic clock."""
        profile, self._profile = self._profile, None
        if profile is None:
            return []
        profile.__exit__(None, None, None)  # It waits for the GPU.
        with tempfile.TemporaryDirectory() as folder:
            profile.export_chrome_trace(path := os.path.join(folder, "trace.json"))
            with open(path, encoding="utf-8", errors="replace") as file:
                trace = json.load(file, strict=False)
        base = trace.get("baseTimeNanoseconds", 0) + time.monotonic_ns() - time.time_ns()
        return [
            event | {"ts": base + round(event["ts"] * 1000), "dur": round(event["dur"] * 1000)}
            for event in trace["traceEvents"]
            if event.get("ph") == "X" and event.get("cat") in _KEPT
        ]
