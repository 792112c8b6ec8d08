"""The CUDA allocator's history."""

from __future__ import annotations

from typing import Any

import torch


def record_cuda_history(max_entries: int | None) -> None:
    """None stops it."""
    if max_entries is None:
        torch.cuda.memory._record_memory_history(enabled=None)
    else:
        torch.cuda.memory._record_memory_history(stacks="python", max_entries=max_entries)


def cuda_snapshot() -> dict[str, Any]:
    return torch.cuda.memory._snapshot()
