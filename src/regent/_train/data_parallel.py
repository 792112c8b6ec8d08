"""Split the plain tensors among a call's arguments by rows, for the length of the call."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from regent._base import torch_private
from regent._rules.sharding.placements import S
from regent._tensor.containers import map_tensors, tensors_in
from regent._tensor.places import Place
from regent._tensor.sharded.distribution import copy_all
from regent._tensor.sharded.placing import sharding_for
from regent._tensor.tensor import WriteWatch, needs_grad


def _batch_rows(tensors: Sequence[torch.Tensor]) -> int:
    """The commonest number of rows. Vectors, such as positions, count only if nothing else does."""
    voters = [tensor for tensor in tensors if tensor.dim() > 1] or tensors
    counts = collections.Counter(len(tensor) for tensor in voters)
    return max(counts, key=lambda rows: (rows > 1, counts[rows]))


def _can_be_split(tensor: torch.Tensor) -> bool:
    is_ordinary = type(tensor) is torch.Tensor and torch_private.unwrapped(tensor) is tensor
    return is_ordinary and tensor.layout == torch.strided and not tensor.is_meta


@contextlib.contextmanager
def split_by_rows(arguments: list[Any], place: Place, axes: Sequence[str]) -> Iterator[None]:
    """The callee gets the caller's own containers, and what it writes reaches the originals."""
    sized = [tensor for tensor in tensors_in(arguments) if not tensor.is_nested and tensor.dim()]
    if not (plain := list(filter(_can_be_split, sized))):
        yield
        return
    rows, by_rows = _batch_rows(sized), dict.fromkeys(axes, S(0))
    shardings = [sharding_for(place, t.shape, by_rows if len(t) == rows else {}) for t in plain]
    copies = copy_all(plain, place, shardings, [needs_grad(tensor) for tensor in plain])
    originals = {id(copies[id(tensor)]): tensor for tensor in plain}
    watches = [WriteWatch([copies[id(tensor)]._handle.cell]) for tensor in plain]
    try:
        map_tensors(lambda tensor: copies.get(id(tensor), tensor), arguments, in_place=True)
        yield
    finally:
        map_tensors(lambda tensor: originals.get(id(tensor), tensor), arguments, in_place=True)
    for tensor, watch in zip(plain, watches, strict=True):
        if watch.saw_write:
            tensor.copy_(copies[id(tensor)])
