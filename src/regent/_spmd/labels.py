"""Where the types of plain tensors are kept.

    tensor._spmd   a Label: the tensor's partition, and its Cell
    Cell           the types that it shares with its views
    storage._spmd  the storage's first Cell, for aliases that were made unseen

A cast shares its operand's storage under a new storage. The storages of one storage are aliases.
"""

from __future__ import annotations

import copy
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

from regent import _torch
from regent._ir.specs import overlap, span
from regent._ir.types import UNTYPED, AxisTypes
from regent._spmd.settings import Origins
from regent._typecheck.operands import Partition

ATTRIBUTE = "_spmd"


class PlainSharedTypes:
    labels = 0
    #: The bytes of the storage that it describes. None for all.
    extent: range | None = None
    aliases: list[PlainSharedTypes] | None = None
    #: The shape and partition of the tensor that it was made for, if that is sharded.
    layout: tuple[torch.Size, Partition] | None = None

    def __init__(self, types: AxisTypes, origins: Origins) -> None:
        self.types = types
        self.origins = origins


class PlainTensorType:
    __slots__ = ("partition", "storage")

    def __init__(self, storage: PlainSharedTypes, partition: Partition) -> None:
        self.storage = storage
        self.partition = partition
        storage.labels += 1

    def __del__(self) -> None:
        self.storage.labels -= 1

    def __reduce__(self) -> tuple[Any, ...]:
        """Types are not saved. What takes their place is false, and safe to load anywhere."""
        return OrderedDict, ()

    def __deepcopy__(self, memo: dict[int, Any]) -> PlainTensorType:
        if id(self.storage) not in memo:
            memo[id(self.storage)] = twin = copy.copy(self.storage)
            twin.labels, twin.aliases = 0, None
        return PlainTensorType(memo[id(self.storage)], self.partition)


def storage_of(tensor: Tensor) -> Any:
    is_dense = tensor.layout == torch.strided and _torch.has_storage(tensor)
    return tensor.untyped_storage() if is_dense else None


def extent_of(tensor: Tensor) -> range:
    if tensor.layout != torch.strided:
        return range(0)
    start = int(tensor.storage_offset()) * tensor.element_size()
    return range(start, start + span(tensor.shape, tensor.stride()) * tensor.element_size())


def existing(tensor: Tensor) -> PlainTensorType | None:
    """The tensor's label. One that has none takes that of the memory it views, if that is clear."""
    tensor = _torch.unwrapped(tensor)
    label: PlainTensorType | None = vars(tensor).get(ATTRIBUTE)
    if label or (first := getattr(storage_of(tensor), ATTRIBUTE, None)) is None:
        return label or None
    own = extent_of(tensor)
    around = [
        storage
        for storage in first.aliases or [first]
        if storage.extent is None
        or (storage.extent.start <= own.start and own.stop <= storage.extent.stop)
    ]
    live = [storage for storage in around if storage.labels and storage.types.by_axis] or around[
        -1:
    ]
    if len({frozenset(storage.types.by_axis.items()) for storage in live}) != 1:
        return None
    shape, partition = live[0].layout or (None, None)
    return attach(tensor, live[0], partition if shape == tensor.shape else None)


def label_of(tensor: Tensor) -> PlainTensorType:
    return existing(tensor) or separate(tensor, UNTYPED, {}, None)


def attach(tensor: Tensor, storage: PlainSharedTypes, partition: Partition) -> PlainTensorType:
    label = vars(tensor)[ATTRIBUTE] = PlainTensorType(storage, partition)
    return label


def label_new(tensor: Tensor, types: AxisTypes, origins: Origins, partition: Partition) -> None:
    """Label a tensor that an operator has just allocated."""
    storage = PlainSharedTypes(types, origins)
    tensor._spmd = PlainTensorType(storage, partition)  # type: ignore[attr-defined]
    if partition:
        storage.layout = (tensor.shape, partition)
    try:  # noqa: SIM105  # A context manager would add a tenth to each operator.
        tensor.untyped_storage()._spmd = storage  # type: ignore[attr-defined]
    except (NotImplementedError, RuntimeError):  # It is sparse.
        pass


def separate(
    tensor: Tensor, types: AxisTypes, origins: Origins, partition: Partition
) -> PlainTensorType:
    tensor = _torch.unwrapped(tensor)
    meta, storage = PlainSharedTypes(types, origins), storage_of(tensor)
    meta.extent, meta.layout = extent_of(tensor), (tensor.shape, partition)
    label = attach(tensor, meta, partition)
    if (first := getattr(storage, ATTRIBUTE, None)) is not None:
        meta.aliases = first.aliases = first.aliases or [first]
        meta.aliases[:] = [*(other for other in meta.aliases if other.labels), meta]
    elif storage is not None:
        setattr(storage, ATTRIBUTE, meta)
    return label


def covers(tensor: Tensor) -> bool:
    tensor = _torch.unwrapped(tensor)
    extent, storage = label_of(tensor).storage.extent, storage_of(tensor)
    whole = len(extent) if extent is not None else storage.nbytes() if storage is not None else 0
    return tensor.numel() * tensor.element_size() == len(extent_of(tensor)) == whole


def overlapping(tensor: Tensor) -> list[PlainSharedTypes]:
    tensor = _torch.unwrapped(tensor)
    storage = label_of(tensor).storage
    others = [other for other in storage.aliases or () if other is not storage and other.labels]
    return [other for other in others if overlap(other.extent, extent_of(tensor))]
