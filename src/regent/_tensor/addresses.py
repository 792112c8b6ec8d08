"""Addresses for tensors that have no memory in this process.

Savers and adapters find tied weights by comparing ``data_ptr()``. These compare and align as real
ones do. They are negative and wider than a pointer, so native code that checks its arguments
refuses them.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable

import torch


def of(storage: Hashable) -> int:
    """Where a storage begins, for as long as the object that stands for it lives."""
    return -(hash(storage) % 2**64 + 1 << 64)


def storage_at(tensor: torch.Tensor, address: int) -> torch.UntypedStorage:
    """The empty storage that PyTorch keeps for `tensor`, which claims to begin at `address`."""
    storage = torch.Tensor.untyped_storage(tensor)
    vars(storage)["data_ptr"] = functools.partial(int, address)
    return storage
