"""Collectives on one backend, with the same results on gloo and NCCL for every dtype.

Sums use the backend's own reductions. The other reductions move bytes and fold locally,
because backends disagree on which of them exist and on what a NaN does to a maximum.
Every function takes contiguous tensors and waits for what it starts.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from regent._base import torch_private

_FOLDS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "sum": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}
_SUMMABLE = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128, torch.int8, torch.uint8, torch.int32, torch.int64),
}


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return _numbers(tensor).view(torch.uint8)


def _numbers(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.as_strided((tensor.numel(),), (1,))
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat


def _fold(stacked: torch.Tensor, reduction: str) -> torch.Tensor:
    return functools.reduce(_FOLDS[reduction], stacked.unbind(0))


def all_gather(backend: Any, piece: torch.Tensor) -> torch.Tensor:
    """``s -> [N, *s]``"""
    stacked = piece.new_empty((backend.size(), *piece.shape))
    torch_private.all_gather_flat(backend, _bytes(stacked), _bytes(piece)).wait()
    return stacked


def all_to_all(backend: Any, pieces: torch.Tensor) -> torch.Tensor:
    """``[N, *s] -> [N, *s]``: rank k's row j becomes rank j's row k."""
    received = torch.empty_like(pieces)
    backend.alltoall_base(_bytes(received), _bytes(pieces), [], []).wait()
    return received


def all_reduce_(backend: Any, tensor: torch.Tensor, reduction: str) -> torch.Tensor:
    """``s -> s``, in place."""
    if reduction == "sum" and tensor.dtype in _SUMMABLE:
        backend.allreduce([_numbers(tensor)]).wait()
        return tensor
    return tensor.copy_(_fold(all_gather(backend, tensor), reduction))


def reduce_scatter(backend: Any, pieces: torch.Tensor, reduction: str) -> torch.Tensor:
    """``[N, *s] -> s``. On gloo the built-in one is an all-reduce, at twice the traffic."""
    if reduction == "sum" and pieces.dtype in _SUMMABLE and pieces.is_cuda:
        piece = pieces.new_empty(pieces.shape[1:])
        torch_private.reduce_scatter_flat(backend, _numbers(piece), _numbers(pieces)).wait()
        return piece
    return _fold(all_to_all(backend, pieces), reduction)


def start_broadcast(backend: Any, tensor: torch.Tensor, root: int) -> Any:
    """Start copying `root`'s tensor over the others'. The caller waits."""
    options = dist.BroadcastOptions()  # type: ignore[attr-defined, unused-ignore]
    options.rootRank = root
    return backend.broadcast([_bytes(tensor)], options)


def start_sum(backend: Any, tensor: torch.Tensor, root: int) -> Any:
    """Start adding the others' tensors to `root`'s, which may clobber theirs. The caller waits."""
    options = dist.ReduceOptions()  # type: ignore[attr-defined, unused-ignore]
    options.rootRank = root
    return backend.reduce([_numbers(tensor)], options)
