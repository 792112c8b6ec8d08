"""Tensors whose values lie elsewhere, and how to read any part of one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeAlias

import torch

from regent._common.boxes import Box, Runs, box_runs, box_shape, overlaps
from regent._rpc import payload

#: Gives the values in some boxes of one chunk.
ChunkReader: TypeAlias = Callable[[Sequence[Box]], Iterator[torch.Tensor]]


class TensorSource(Protocol):
    """A tensor in a checkpoint, a snapshot, a safetensors file or a mesh, or made from those."""

    @property
    def key(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def readers(self) -> Iterator[tuple[Box, ChunkReader]]:
        """Its chunks, which tile it. Raises at the first if it is known to have changed."""


def read_into(out: torch.Tensor | None, source: TensorSource, runs: Runs) -> None:
    """Read a part of `source`, one chunk at a time. With no `out`, only check that it can be."""
    for chunk, read in source.readers():
        if pairs := list(overlaps(runs, box_runs(chunk))):
            for (box, _), values in zip(pairs, read([box for _, box in pairs]), strict=True):
                if out is not None:
                    out[box].copy_(values)


def read_box(source: TensorSource, box: Box, dtype: torch.dtype) -> torch.Tensor:
    """Into a new tensor on this process's CPU."""
    out = payload.plain_empty(box_shape(box), dtype)
    read_into(out, source, box_runs(box))
    return out


def side_by_side(
    first: TensorSource, second: TensorSource, dtype: torch.dtype
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The same part of two sources of one shape, a chunk at a time."""
    for box, _ in first.readers():
        yield read_box(first, box, dtype), read_box(second, box, dtype)
