"""Fill tensors from stored chunks, with each worker reading only what overlaps its own shard."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from regent._common.boxes import whole_runs
from regent._ir.axis_types import View
from regent._ir.calls import LocalMesh
from regent._ir.layout import Factor, Point, Sharding
from regent._launch.engine import engine_of
from regent._parallel.sources import TensorSource, read_into, side_by_side
from regent._tensor.function_calls import Request
from regent._tensor.mesh import Mesh
from regent._tensor.places import Place
from regent._tensor.tensor import WrapperTensor, ref_of, sharding_of, spec_of, state_of, storage_of

#: How much is loaded between two updates of the progress bar, and when that appears.
_PROGRESS_BYTES, _PROGRESS_SECONDS = 1 << 29, 3


class TensorLoad(NamedTuple):
    tensor: torch.Tensor
    source: TensorSource
    #: The mesh axes along which each rank takes its own entry of the stored stack.
    rank_axes: tuple[int, ...] = ()


def memory_of(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are the same elements."""
    if isinstance(tensor, WrapperTensor):
        return storage_of(tensor), ref_of(tensor).offset, spec_of(tensor)
    return tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride(), tensor.dtype


def stacked(sharding: Sharding, axes: Sequence[int]) -> Sharding:
    """Per-rank tensors as the shards of one, which has a leading dimension for each of `axes`."""
    leading = [(Factor(sharding.mesh[axis], (axis,)),) for axis in axes]
    return Sharding(sharding.mesh, (*leading, *sharding.cuts), sharding.partial)


def tie_problems(tied: Mapping[str, TensorSource], dtype: torch.dtype) -> Iterator[str]:
    """Compare, a chunk at a time, what is stored under two names of one tensor of `dtype`."""
    (first, source), (name, other) = tied.items()
    pairs = side_by_side(source, other, dtype)
    equal = (((a == b) | ((a != a) & (b != b))).all() for a, b in pairs)
    if source.shape != other.shape or not all(equal):
        yield (
            f"{first} and {name} are one tensor here, and are stored with different values. Untie "
            f"them before parallelize: {name} = torch.nn.Parameter({name}.detach().clone())"
        )


def by_call(loads: Iterable[TensorLoad]) -> list[tuple[Place, list[TensorLoad]]]:
    """The loads of remote tensors, in groups that one call to the workers can take."""
    groups: dict[tuple[Place, bool, tuple[int, ...]], list[TensorLoad]] = {}
    for load in loads:
        if isinstance(load.tensor, WrapperTensor):
            state = state_of(load.tensor)
            key = state.place, state.view is View.PER_RANK, load.rank_axes
            groups.setdefault(key, []).append(load)
    return [(place, group) for (place, _, _), group in groups.items()]


def load_shards(name: str, loads: Sequence[TensorLoad], write: bool = True) -> None:
    """Fill the tensors, and wait for that. Without `write`, only read and check their sources."""
    for tensor, source, _ in loads:
        if not isinstance(tensor, WrapperTensor):
            read_into(tensor if write else None, source, whole_runs(source.shape))
    for place, group in by_call(loads):
        jobs, axes = [], group[0].rank_axes
        for tensor, source, _ in group:
            assert isinstance(tensor, WrapperTensor)
            if write:
                tensor.zero_()  # Only a whole overwrite clears the poison of an earlier failure.
            sharding = stacked(sharding_of(tensor), axes)
            jobs.append((tensor if write else None, source, sharding))
        arguments = (Mesh._of(place), jobs)
        request = Request(name, _read_shards, arguments, {}, place, False, takes_global=True)
        state, written = place.joined([], axes), range(len(request.tensors))
        engine_of(place).fill(functools.partial(request.observe, state, written))


def load_with_progress(name: str, loads: Sequence[TensorLoad]) -> None:
    """`load_shards`, with a progress bar if it takes long."""
    ends = list(itertools.accumulate(load.tensor.nbytes for load in loads))
    if not ends or ends[-1] <= _PROGRESS_BYTES:
        return load_shards(name, loads)
    from tqdm.auto import tqdm

    pairs = zip(ends, loads, strict=True)
    with tqdm(desc=name, total=ends[-1], unit="B", unit_scale=True, delay=_PROGRESS_SECONDS) as bar:
        for _, group in itertools.groupby(pairs, lambda pair: pair[0] // _PROGRESS_BYTES):
            load_shards(name, batch := [load for _, load in group])
            bar.update(sum(load.tensor.nbytes for load in batch))


# On the workers


def _read_shards(
    mesh: LocalMesh, jobs: Sequence[tuple[torch.Tensor | None, TensorSource, Sharding]]
) -> None:
    point = tuple(mesh.ranks.values())
    for shard, source, sharding in jobs:
        if not any(point[axis] for axis in sharding.partial_axes):
            _read(shard, source, sharding, point)


def _read(
    shard: torch.Tensor | None, source: TensorSource, sharding: Sharding, point: Point
) -> None:
    out = None if shard is None else shard[(None,) * (len(source.shape) - shard.dim())]
    read_into(out, source, sharding.shard_runs(point))
