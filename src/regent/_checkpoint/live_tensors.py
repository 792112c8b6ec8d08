"""Read any tensor a box at a time, wherever its values are."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from regent._checkpoint.chunks import Chunk, ControllerChunk, StoredTensor
from regent._common.boxes import Box, box_runs, box_shape, overlaps, whole_box
from regent._ir.calls import LocalMesh
from regent._ir.layout import Sharding
from regent._launch.engine import engine_of
from regent._parallel.deferred.assembly import as_source
from regent._parallel.deferred.tensor import DeferredTensor, recipe_of
from regent._parallel.sources import ChunkReader, TensorSource
from regent._rpc import payload
from regent._tensor import reads
from regent._tensor.function_calls import Request
from regent._tensor.mesh import Mesh
from regent._tensor.sharded.redistribution import reduce_partial
from regent._tensor.tensor import WrapperTensor, place_of, spec_of


def source_of(key: str, tensor: torch.Tensor) -> TensorSource:
    """It has the values that `tensor` has when it is read."""
    tensor, shape = tensor.detach(), tuple(tensor.shape)
    if isinstance(tensor, DeferredTensor):
        return as_source(key, recipe_of(tensor))
    if isinstance(tensor, WrapperTensor):
        return _OnMesh(key, shape, reduce_partial(tensor, f"saving {key}"))
    chunk = Chunk((0,) * len(shape), shape, ControllerChunk(tensor))
    return StoredTensor(key, shape, tensor.dtype, (), False, [chunk])


@dataclass(eq=False)
class _OnMesh:
    """Each rank sends what it holds of a box, so the ranks exchange nothing."""

    key: str
    shape: tuple[int, ...]
    tensor: WrapperTensor

    def readers(self) -> Iterator[tuple[Box, ChunkReader]]:
        yield whole_box(self.shape), lambda boxes: map(self._fetch, boxes)

    def _fetch(self, box: Box) -> torch.Tensor:
        tensor, place = self.tensor, place_of(self.tensor)
        if (sharding := spec_of(tensor).sharding) is None:
            return reads.agreed_value(tensor[box])  # type: ignore[arg-type]
        grid = place.grid
        holders = [
            worker
            for worker in grid.group(grid.workers[0], sharding.split_axes)
            if any(overlaps(sharding.shard_runs(grid.point(worker)), box_runs(box)))
        ]
        arguments, name = (Mesh._of(place), tensor, sharding, box), f"saving {self.key}"
        request = Request(name, _held_parts, arguments, {}, place, False, takes_global=True)
        out = payload.plain_empty(box_shape(box), tensor.dtype)
        for parts in engine_of(place).fetch(request, holders, list).result():
            for part, values in parts:
                out[part].copy_(values)
        return out


def _held_parts(
    mesh: LocalMesh, shard: torch.Tensor, sharding: Sharding, box: Box
) -> list[tuple[Box, torch.Tensor]]:
    runs = sharding.shard_runs(tuple(mesh.ranks.values()))
    # Sending a view would expose the shard's memory, all of which is then checked for writes.
    return [(part, shard[own].clone()) for own, part in overlaps(runs, box_runs(box))]
