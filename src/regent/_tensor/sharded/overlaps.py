"""Keep tensors that share memory aliased when they are copied to a mesh or back.

Windows of one sequence, such as inputs and their shifted labels, are distributed at every step and
almost never written. So each gets shards of its own, and only a write makes them exchange values.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from regent import _torch
from regent._ir.specs import CPU, Spec
from regent._tensor.activation import Activation
from regent._tensor.pending import defer, outdate, ready
from regent._tensor.sharded.redistributed_views import locate
from regent._tensor.sharded.redistribution import assign, moved, whole_storage
from regent._tensor.tensor import StorageLink, StorageMeta, WrapperTensor, sharding_of


class Region(NamedTuple):
    """Where a tensor lies in its storage, in one process."""

    storage: Hashable
    #: In bytes.
    start: int
    spec: Spec

    @staticmethod
    def of(tensor: torch.Tensor) -> Region:
        if isinstance(tensor, WrapperTensor):
            link = tensor._ref.storage.link
            if isinstance(link, _Overlap) and tensor._ref.spec is link._spec:
                return link._region._replace(storage=id(link._group))
            storage, start, strides = locate(tensor._ref)
            return Region(storage, start, Spec(tensor.shape, tuple(strides), tensor.dtype, CPU))
        spec = Spec(tensor.shape, tensor.stride(), tensor.dtype, CPU)
        return Region(tensor.device, tensor.data_ptr(), spec)

    @property
    def stop(self) -> int:
        return self.start + self.spec.nbytes

    def within(self, flat: torch.Tensor, origin: int) -> torch.Tensor:
        """Its part of `flat`, which has one element for each from the byte `origin` on."""
        offset = (self.start - origin) // self.spec.itemsize
        return flat.as_strided(self.spec.shape, self.spec.strides, offset)


def overlapping(tensors: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
    """The groups of two or more that may share elements."""
    by_storage: dict[Hashable, list[tuple[Region, torch.Tensor]]] = {}
    for tensor in tensors if len(tensors) > 1 else ():
        if tensor.numel():
            region = Region.of(tensor)
            by_storage.setdefault(region.storage, []).append((region, tensor))
    groups: list[list[torch.Tensor]] = []
    for members in by_storage.values():
        reach = min(region.start for region, _ in members)
        for region, tensor in sorted(members, key=lambda member: member[0].start):
            if region.start >= reach:
                groups.append([])
            groups[-1].append(tensor)
            reach = max(reach, region.stop)
    return [group for group in groups if len(group) > 1]


def _are_alike(group: Sequence[torch.Tensor]) -> bool:
    """Whether equal elements of memory mean equal values."""
    return len({(t.dtype, t.is_conj(), t.is_neg()) for t in group}) == 1


def share_plain(
    group: Sequence[torch.Tensor], copies: Sequence[torch.Tensor]
) -> Sequence[torch.Tensor]:
    """The plain `copies` of `group`, moved into one storage in which they overlap as it does."""
    if not _are_alike(group):
        return copies
    regions = [Region.of(tensor) for tensor in group]
    origin, stop = min(r.start for r in regions), max(r.stop for r in regions)
    with Activation(None):
        flat = copies[0].new_empty((stop - origin) // copies[0].itemsize)
        pairs = list(zip(regions, copies, strict=True))
        for region, copy in sorted(pairs, key=lambda pair: pair[1].requires_grad):
            once = tuple(slice(None if stride else 1) for stride in region.spec.strides)
            region.within(flat, origin)[once].copy_(copy[once])
        return [r.within(flat if c.requires_grad else flat.detach(), origin) for r, c in pairs]


def link_remote(group: Sequence[torch.Tensor], copies: Sequence[WrapperTensor]) -> None:
    """Have a write to one of the global `copies` of `group` reach the others."""
    refusal = None
    if not _are_alike(group) or any(copy.grad_fn is not None for copy in copies):
        refusal = "was distributed with an alias that has another dtype, or a graph"
    siblings: weakref.WeakSet[StorageMeta] = weakref.WeakSet(copy._ref.storage for copy in copies)
    for tensor, copy in zip(group, copies, strict=True):
        _Overlap(copy, Region.of(tensor)._replace(storage=None), siblings, refusal)


class _Overlap(StorageLink):
    def __init__(
        self,
        copy: WrapperTensor,
        region: Region,
        group: weakref.WeakSet[StorageMeta],
        refusal: str | None,
    ) -> None:
        super().__init__(copy._ref.storage, read_only=refusal)
        self._spec, self._region, self._group = copy._ref.spec, region, group
        #: The values of those that have been written since its last use, oldest first.
        self._unseen: dict[Region, WrapperTensor] = {}

    def written(self, view: WrapperTensor) -> None:
        whole = whole_storage(view, self._spec)
        value = moved(whole, sharding_of(whole), _REASON)
        for storage in self._group:
            if isinstance(other := storage.link, _Overlap) and other is not self:
                other._unseen.pop(self._region, None)
                other._unseen[self._region] = value
                defer(storage, _catch_up)
                outdate(storage)


_REASON = "a write to an overlapping tensor"


def _catch_up(view: WrapperTensor) -> None:
    storage = view._ref.storage
    link = storage.link
    assert isinstance(link, _Overlap)
    ready(storage)
    whole, unseen, link._unseen = whole_storage(view, link._spec), link._unseen, {}
    for region, value in unseen.items():
        is_shared, positions = _shared_elements(link._region, region)
        if positions is not None:
            with _torch.suspend_modes(), torch.no_grad():
                merged = value.flatten()[positions].where(is_shared, whole)
            assign(whole, merged, _REASON, notify=False)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=2)
def _shared_elements(target: Region, source: Region) -> tuple[torch.Tensor, torch.Tensor | None]:
    """For each element of `target`: whether it is in `source`, and which that is, row-major."""
    origin, stop = min(target.start, source.start), max(target.stop, source.stop)
    with _torch.no_dispatch():
        cpu = functools.partial(torch.arange, device=CPU)
        addresses = cpu((stop - origin) // target.spec.itemsize)
        owners = torch.full_like(addresses, -1)
        owners[source.within(addresses, origin).flatten()] = cpu(source.spec.numel)
        positions = target.within(owners, origin)
        is_shared = positions >= 0
        return is_shared, positions.clamp(min=0) if is_shared.any() else None
