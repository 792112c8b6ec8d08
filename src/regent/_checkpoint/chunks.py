"""Saved state as chunks of tensors, wherever they are stored, and how to read any part of one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

import torch

from regent._checkpoint.rng_state import RngState
from regent._checkpoint.trees import Tree
from regent._common.boxes import Box, Runs, box_runs, overlaps
from regent._common.errors import RegentError
from regent._ir.layout import Factor, Sharding
from regent._rpc import payload

#: The most elements that a save puts in a chunk, or that are read from safetensors at a time.
CHUNK_ELEMENTS = 1 << 22
#: Gives the values in some boxes of one chunk.
ChunkReader: TypeAlias = Callable[[Sequence[Box]], Iterator[torch.Tensor]]


class CheckpointError(RegentError, RuntimeError):
    """Saved state is damaged, lost or does not fit, or could not be written."""

    __module__ = "regent.checkpoint"

    def __reduce__(self) -> tuple[object, ...]:
        """A worker has not imported the public module, so it would send a copy of the class."""
        return _error, self.args


def _error(*args: object) -> CheckpointError:
    return CheckpointError(*args)


def abbreviate(names: Sequence[str], limit: int = 6) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if names[limit:] else "")


class TensorSource(Protocol):
    """A tensor in a checkpoint, a snapshot or a safetensors file."""

    @property
    def key(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def readers(self) -> Iterator[tuple[Box, ChunkReader]]:
        """Its chunks, which tile it."""


class ChunkLocation(Protocol):
    def read(self) -> object: ...


@dataclass(eq=False)
class ControllerChunk:
    """The location of a chunk that is in the controller's own memory."""

    value: torch.Tensor

    def read(self) -> torch.Tensor:
        return self.value


class Chunk(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    location: ChunkLocation


class StoredTensor(NamedTuple):
    """A `TensorSource` in a checkpoint or a snapshot. A chunk can only be read whole."""

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    #: Of a per-rank tensor, the mesh axes that it varies along. They are its first dimensions.
    rank_axes: tuple[str, ...]
    was_remote: bool
    chunks: list[Chunk]

    def readers(self) -> Iterator[tuple[Box, ChunkReader]]:
        for chunk in self.chunks:
            box = tuple(slice(at, at + n) for at, n in zip(chunk.offsets, chunk.sizes, strict=True))
            yield box, functools.partial(self._read, chunk)

    def _read(self, chunk: Chunk, boxes: Sequence[Box]) -> Iterator[torch.Tensor]:
        data = read_stored(self.key, chunk.location)
        if not isinstance(data, torch.Tensor) or data.shape != chunk.sizes:
            raise CheckpointError(f"a chunk of {self.key} is not what its index describes")
        return (data[box].detach() for box in boxes)


class SavedState(NamedTuple):
    """Each name's tree has keys for leaves, which lead to a tensor or to some other value."""

    #: What errors call it.
    title: str
    trees: Mapping[str, Tree]
    tensors: Mapping[str, StoredTensor]
    values: Mapping[str, Callable[[], object]]
    #: The names of what was neither an object nor held a tensor.
    plain: Sequence[str]
    random: RngState | None


def read_stored(key: str, location: ChunkLocation) -> object:
    try:
        return location.read()
    except CheckpointError as error:
        raise CheckpointError(f"cannot read {key}: {error}") from error.__cause__


def stacked(sharding: Sharding, axes: Sequence[int]) -> Sharding:
    """Per-rank tensors as the shards of one, which has a leading dimension for each of `axes`."""
    leading = [(Factor(sharding.mesh[axis], (axis,)),) for axis in axes]
    return Sharding(sharding.mesh, (*leading, *sharding.cuts), sharding.partial)


def read_into(out: torch.Tensor | None, source: TensorSource, runs: Runs) -> None:
    """Read a part of `source`, one chunk at a time. With no `out`, only check that it can be."""
    for chunk, read in source.readers():
        if pairs := list(overlaps(runs, box_runs(chunk))):
            for (box, _), values in zip(pairs, read([box for _, box in pairs]), strict=True):
                if out is not None:
                    out[box].copy_(values)


def read_box(source: TensorSource, box: Box, dtype: torch.dtype) -> torch.Tensor:
    """Into a new tensor on this process's CPU."""
    out = payload.plain_empty([span.stop - span.start for span in box], dtype)
    read_into(out, source, box_runs(box))
    return out
