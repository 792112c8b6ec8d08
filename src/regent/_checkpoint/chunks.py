"""What saved state looks like, wherever it is kept, and how to read any part of a tensor."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch

from regent._common.errors import RegentError
from regent._rpc import payload

Box: TypeAlias = tuple[slice, ...]
#: For each dimension, stretches as ``(start in the piece, start in the whole, length)``.
Runs: TypeAlias = Sequence[Sequence[tuple[int, int, int]]]


class CheckpointError(RegentError, RuntimeError):
    """Saved state is damaged, lost or does not fit, or could not be written."""

    __module__ = "regent.checkpoint"

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker has not imported the public module, so it would send a copy of the class."""
        return _error, self.args


def _error(*args: object) -> CheckpointError:
    return CheckpointError(*args)


class Readable(Protocol):
    def read(self) -> Any: ...


class AtHand(NamedTuple):
    """A value in the controller's own memory."""

    value: Any

    def read(self) -> Any:
        return self.value


class Chunk(NamedTuple):
    """A box of a tensor's elements."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    where: Readable


class TensorForm(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    #: Of a per-rank tensor, the mesh axes that it varies along. They are its first dimensions.
    rank_axes: tuple[str, ...] = ()
    was_remote: bool = False


class StoredTensor(NamedTuple):
    form: TensorForm
    chunks: Sequence[Chunk]


class Saved(NamedTuple):
    """Each name's tree has keys for leaves, which lead to a tensor or to some other value."""

    #: How errors speak of it.
    title: str
    trees: Mapping[str, Any]
    tensors: Mapping[str, StoredTensor]
    values: Mapping[str, Callable[[], Any]]
    #: The names of what was neither an object nor held a tensor.
    plain: Sequence[str]
    random: Mapping[str, Any] | None


def whole_runs(shape: Sequence[int]) -> Runs:
    return [[(0, 0, size)] for size in shape]


def _shared(chunk: Chunk, runs: Runs) -> list[tuple[Box, Box]]:
    """``(where in the piece, where in the chunk)`` for each box that is in both."""
    by_dim = []
    for first, size, stretches in zip(chunk.offsets, chunk.sizes, runs, strict=True):
        spans = [(at - s, max(s, first), min(s + n, first + size)) for at, s, n in stretches]
        by_dim.append(
            [
                (slice(a + shift, b + shift), slice(a - first, b - first))
                for shift, a, b in spans
                if a < b
            ]
        )
    boxes = itertools.product(*by_dim)
    return [(tuple(pair[0] for pair in box), tuple(pair[1] for pair in box)) for box in boxes]


def parts(key: str, stored: StoredTensor, runs: Runs) -> Iterator[tuple[Box, torch.Tensor]]:
    """Where in the piece each part of it goes, and its values. One chunk is held at a time."""
    for chunk in stored.chunks:
        if boxes := _shared(chunk, runs):
            try:
                data = chunk.where.read()
            except CheckpointError as error:
                raise CheckpointError(f"cannot read {key}: {error}") from None
            if not isinstance(data, torch.Tensor) or data.shape != chunk.sizes:
                raise CheckpointError(f"a chunk of {key} is not what its index describes")
            for here, there in boxes:
                yield here, data[there].detach()


def read_into(piece: torch.Tensor, key: str, stored: StoredTensor, runs: Runs) -> None:
    for here, values in parts(key, stored, runs):
        piece[here].copy_(values)


def cpu_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Row-major, in a storage that holds nothing else."""
    return payload.plain_empty(tensor.shape, tensor.dtype).copy_(tensor.detach())
