"""This machine's identity, its cores, and the GPUs that torch would see. It imports no torch."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
import sys
from pathlib import Path


def visible_gpus() -> int:
    if (torch := sys.modules.get("torch")) is not None:
        return int(torch.cuda.device_count())
    found = importlib.util.find_spec("torch")
    library = os.path.join(os.path.dirname((found and found.origin) or ""), "lib/libtorch_cuda.so")
    return gpus_by_driver() if os.path.exists(library) else 0


def gpus_by_driver() -> int:
    """Counted without starting CUDA, which would fix the order of the devices."""
    count = ctypes.c_uint()
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")  # Unlike CUDA's own driver, it survives a fork.
    except OSError:
        return 0
    if nvml.nvmlInit_v2() or nvml.nvmlDeviceGetCount_v2(ctypes.byref(count)):
        return 0
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return count.value
    names = [*(name.strip() for name in listed.split(",")), ""]
    is_valid = [n.startswith(("GPU-", "MIG-")) or n in map(str, range(count.value)) for n in names]
    return is_valid.index(False)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


@functools.cache
def this_host() -> str:
    """Equal for processes that share a kernel and a network."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"
