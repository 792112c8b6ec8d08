"""The private names that the index of a `torch.distributed.checkpoint` is pickled with."""

from __future__ import annotations

from typing import Any

__all__ = ["CHECKPOINT_INDEX_GLOBALS", "checkpoint_storage_info"]

CHECKPOINT_INDEX_GLOBALS = {
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch.distributed.checkpoint.metadata", "_MEM_FORMAT_ENCODING"),
    ("torch.serialization", "_get_layout"),
}


def checkpoint_storage_info(file: str, offset: int, length: int) -> Any:
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)
