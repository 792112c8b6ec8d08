"""This machine's identity, its cores, and the GPUs that torch would see. It imports no torch."""

from __future__ import annotations

import functools
import os
import sys
from pathlib import Path

from regent._common.gpus import ACCELERATOR, torch_is_built_for


def visible_gpus() -> int:
    if (torch := sys.modules.get("torch")) is not None:
        return int(getattr(torch, ACCELERATOR.type).device_count())
    return ACCELERATOR.device_count() if torch_is_built_for(ACCELERATOR.type) else 0


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def available_memory() -> int:
    """In bytes, with the page cache that the kernel would give up."""
    fields = Path("/proc/meminfo").read_text().split()
    return int(fields[fields.index("MemAvailable:") + 1]) << 10


@functools.cache
def this_host() -> str:
    """Equal for processes that share a kernel and a network."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"
