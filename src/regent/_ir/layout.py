"""Which elements of a global tensor each rank holds.

A dimension is a product of factors, outermost first, and each factor lists the mesh axes that
split it, outermost first. An axis of size n cuts what the axes before it left into chunks of
``ceil(length / n)``, so the last ranks may hold less, or nothing.

That one form covers plain, ordered, strided and unevenly flattened shards. Flattening
``[7{dp}, 16]`` gives the dimension ``(7{dp} 16)``; a fused QKV weight is ``(3 h{tp})``.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import torch

from regent._common.boxes import Run, Runs

#: The size of each mesh axis, and one rank's coordinate on each.
MeshShape: TypeAlias = tuple[int, ...]
Point: TypeAlias = tuple[int, ...]


class Factor(NamedTuple):
    size: int
    axes: tuple[int, ...] = ()

    def owned(self, mesh: MeshShape, point: Point) -> range:
        start, length = 0, self.size
        for axis in self.axes:
            chunk = -(-length // mesh[axis])
            skipped = min(point[axis] * chunk, length)
            start, length = start + skipped, min(chunk, length - skipped)
        return range(start, start + length)


#: How one dimension is split. `join` gives the normal form, in which equal layouts are equal.
DimSharding: TypeAlias = tuple[Factor, ...]


def whole(size: int) -> DimSharding:
    return (Factor(size),)


def axes_of(cut: DimSharding) -> list[int]:
    return [axis for factor in cut for axis in factor.axes]


def _ways(axes: Iterable[int], mesh: MeshShape) -> int:
    return math.prod([mesh[axis] for axis in axes])


def join(factors: Iterable[Factor], mesh: MeshShape) -> DimSharding:
    """The cut of a dimension that is the product of `factors`."""
    merged: list[Factor] = []
    for factor in factors:
        if not factor.size:
            return whole(0)
        while merged:
            outer = merged[-1]
            ways = _ways(outer.axes, mesh)
            if not (outer.size == ways if factor.axes else outer.size % ways == 0):
                break
            factor = Factor(merged.pop().size * factor.size, outer.axes + factor.axes)
        if factor != (1, ()):
            merged.append(factor)
    return tuple(merged) or whole(1)


def split(cut: DimSharding, sizes: Sequence[int], mesh: MeshShape) -> list[DimSharding] | None:
    """Cuts of dimensions of these sizes that `join` to `cut`, if there are any."""
    if len(sizes) == 1:
        return [cut]
    if not axes_of(cut):
        return [whole(size) for size in sizes]
    left, cuts = list(cut), []
    for wanted in sizes[:-1]:
        factors = []
        while wanted > 1:
            size, axes = left[0]
            if wanted % size == 0:
                factors.append(left.pop(0))
                wanted //= size
                continue
            taken = len(axes) if wanted % _ways(axes, mesh) == 0 else None
            prefixes = (k for k in range(len(axes)) if _ways(axes[:k], mesh) == wanted)
            if size % wanted or (taken := taken if taken is not None else next(prefixes, -1)) < 0:
                return None
            factors.append(Factor(wanted, axes[:taken]))
            left[0], wanted = Factor(size // wanted, axes[taken:]), 1
        cuts.append(join(factors, mesh))
    return [*cuts, join(left, mesh)]


def keep(cut: DimSharding, axes: Collection[int], mesh: MeshShape) -> DimSharding:
    """`cut` as it would be if only `axes` split it."""
    return join([Factor(f.size, tuple(a for a in f.axes if a in axes)) for f in cut], mesh)


def coarsenings(cut: DimSharding, mesh: MeshShape) -> Iterator[tuple[int, int, DimSharding]]:
    """``(axis, position of its factor, what is left)`` for each axis that can be removed."""
    for at, (size, axes) in enumerate(cut):
        if axes:
            yield axes[-1], at, join([*cut[:at], Factor(size, axes[:-1]), *cut[at + 1 :]], mesh)


def local_size(cut: DimSharding, mesh: MeshShape, point: Point) -> int:
    return math.prod([len(factor.owned(mesh, point)) for factor in cut])


def owned_indices(cut: DimSharding, mesh: MeshShape, point: Point) -> torch.Tensor:
    """The global indices of a rank's elements along a dimension, ascending."""
    indices = torch.zeros(1, dtype=torch.int64, device="cpu")
    for factor in cut:
        owned = factor.owned(mesh, point)
        steps = torch.arange(owned.start, owned.stop, device="cpu")
        indices = (indices[:, None] * factor.size + steps).flatten()
    return indices


class Sharding(NamedTuple):
    mesh: MeshShape
    cuts: tuple[DimSharding, ...]
    #: ``(axis, reduction)`` for each axis along which ranks hold contributions, sorted.
    #: Only sums outlast the operator that makes them.
    partial: tuple[tuple[int, str], ...] = ()

    @staticmethod
    def replicated(mesh: MeshShape, shape: Sequence[int]) -> Sharding:
        return Sharding(mesh, tuple([whole(size) for size in shape]))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple([math.prod([factor.size for factor in cut]) for cut in self.cuts])

    @property
    def split_axes(self) -> list[int]:
        return [axis for cut in self.cuts for factor in cut for axis in factor.axes]

    @property
    def partial_axes(self) -> list[int]:
        return [axis for axis, _ in self.partial]

    @property
    def is_replicated(self) -> bool:
        return not (self.partial or self.split_axes)

    @property
    def is_even(self) -> bool:
        return all(f.size % _ways(f.axes, self.mesh) == 0 for cut in self.cuts for f in cut)

    @property
    def largest_shard(self) -> int:
        """The number of elements on the first rank, which never holds fewer than another."""
        count = 1
        for cut in self.cuts:
            for length, axes in cut:
                for axis in axes:
                    length = -(-length // self.mesh[axis])
                count *= length
        return count

    def without_partial(self) -> Sharding:
        """With every pending reduction taken."""
        return Sharding(self.mesh, self.cuts)

    def with_cut(self, dim: int, cut: DimSharding) -> Sharding:
        return Sharding(self.mesh, (*self.cuts[:dim], cut, *self.cuts[dim + 1 :]), self.partial)

    def local_shape(self, point: Point) -> tuple[int, ...]:
        return tuple([local_size(cut, self.mesh, point) for cut in self.cuts])

    def runs(self, dim: int, point: Point) -> Iterator[Run]:
        """A rank's runs of consecutive indices along `dim`."""
        factors, width = list(self.cuts[dim]), 1
        while len(factors) > 1 and not factors[-1].axes:
            width *= factors.pop().size
        starts = [0]
        for factor in factors[:-1]:
            starts = [s * factor.size + k for s in starts for k in factor.owned(self.mesh, point)]
        owned = factors[-1].owned(self.mesh, point)
        length = len(owned) * width
        for count, start in enumerate(starts if length else ()):
            yield count * length, (start * factors[-1].size + owned.start) * width, length

    def shard_runs(self, point: Point) -> Runs:
        return [list(self.runs(dim, point)) for dim in range(len(self.cuts))]

    def box(self, whole_tensor: torch.Tensor, point: Point) -> torch.Tensor:
        """A view of a rank's elements, with one dimension per factor."""
        factors = [factor for cut in self.cuts for factor in cut]
        ranges = [factor.owned(self.mesh, point) for factor in factors]
        factored = whole_tensor.view([factor.size for factor in factors])
        return factored[tuple(slice(r.start, r.stop) for r in ranges)]

    def shard(self, whole_tensor: torch.Tensor, point: Point) -> torch.Tensor:
        return self.box(whole_tensor, point).reshape(self.local_shape(point))


def dense_strides(shape: Sequence[int], like: Sequence[int]) -> tuple[int, ...]:
    """Strides without gaps for `shape`, with its dimensions in the order that `like` has them.

    A shard is laid out so, which makes every view of the whole tensor a view of the shard.
    """
    strides, step = [0] * len(shape), 1
    ordered = 0 not in like  # An expanded tensor has no order to keep.
    for dim in sorted(range(len(shape)), key=lambda d: (like[d] if ordered else 0, -d)):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)
