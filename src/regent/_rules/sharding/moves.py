"""Plan a redistribution: the cheapest sequence of moves from one sharding to another.

Only a factor's innermost axis can be removed, and a new axis arrives innermost. The search
runs over whole shardings, so it shrinks a tensor before it communicates and gathers last.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from regent._rules.sharding.costs import Costs
from regent._rules.sharding.layout import Cut, MeshShape, Sharding, coarsenings

COLLECTIVES = ("all_gather", "all_reduce", "reduce_scatter", "all_to_all")


class Move(NamedTuple):
    """A collective, ``slice`` (keep this rank's piece) or ``zero`` (keep on the first rank)."""

    kind: str
    axes: tuple[int, ...]
    before: Sharding
    after: Sharding
    #: ``(dimension, factor)`` that the axis leaves in `before`, and that it joins in `after`.
    leaves: tuple[int, int] | None = None
    joins: tuple[int, int] | None = None

    @property
    def ranks(self) -> int:
        return math.prod(self.before.mesh[axis] for axis in self.axes)

    @property
    def reduction(self) -> str:
        return dict(self.before.partial).get(self.axes[0], "sum")

    def nbytes(self, itemsize: int) -> int:
        """The size of the tensor unsplit along this move's axes, as the other axes split it."""
        return self.before.largest_shard * itemsize * (self.ranks if self.leaves else 1)

    def seconds(self, itemsize: int, costs: Costs) -> float:
        copying = 2 * self.after.largest_shard * itemsize / costs.memory
        if self.kind not in COLLECTIVES:
            return copying
        return copying + costs.collective(self.kind, self.ranks, self.nbytes(itemsize))


@functools.lru_cache(maxsize=4096)
def _approaches(target: Cut, mesh: MeshShape) -> dict[Cut, list[tuple[int, int, Cut]]]:
    """For each cut that leads to `target` by adding axes: ``(axis, factor, next cut)``."""
    found: dict[Cut, list[tuple[int, int, Cut]]] = {target: []}
    frontier = [target]
    for finer in frontier:
        for axis, factor, coarser in coarsenings(finer, mesh):
            if coarser not in found:
                frontier.append(coarser)
            found.setdefault(coarser, []).append((axis, factor, finer))
    return found


def _moves(now: Sharding, target: Sharding) -> Iterator[Move]:
    mesh = now.mesh
    approaches = [_approaches(cut, mesh) for cut in target.cuts]
    arrivals = [
        (axis, (dim, factor), finer)
        for dim, cut in enumerate(now.cuts)
        for axis, factor, finer in approaches[dim].get(cut, ())
    ]
    taken = {*now.split_axes, *now.partial_axes}
    for axis, joins, finer in arrivals:
        after = now.with_cut(joins[0], finer)
        if axis not in taken:
            yield Move("slice", (axis,), now, after, joins=joins)
        elif axis in now.partial_axes:
            rest = tuple(pending for pending in now.partial if pending[0] != axis)
            yield Move("reduce_scatter", (axis,), now, after._replace(partial=rest), joins=joins)
    for dim, cut in enumerate(now.cuts):
        for axis, factor, coarser in () if cut in approaches[dim] else coarsenings(cut, mesh):
            after = now.with_cut(dim, coarser)
            yield Move("all_gather", (axis,), now, after, (dim, factor))
            for arriving, joins, finer in arrivals:
                if arriving == axis and joins[0] != dim:
                    moved = after.with_cut(joins[0], finer)
                    yield Move("all_to_all", (axis,), now, moved, (dim, factor), joins)
    unwanted = [pending for pending in now.partial if pending not in target.partial]
    for count in range(1, len(unwanted) + 1):
        for fused in itertools.combinations(unwanted, count):
            if len({reduction for _, reduction in fused}) == 1:
                rest = tuple(pending for pending in now.partial if pending not in fused)
                axes = tuple(axis for axis, _ in fused)
                yield Move("all_reduce", axes, now, now._replace(partial=rest))
    if not unwanted:
        for pending in target.partial:
            if pending[0] not in taken:
                after = now._replace(partial=tuple(sorted((*now.partial, pending))))
                yield Move("zero", (pending[0],), now, after)


@functools.lru_cache(maxsize=16_384)
def cheapest(
    source: Sharding, target: Sharding, itemsize: int, costs: Costs
) -> tuple[float, tuple[Move, ...]]:
    """The predicted seconds, and the moves."""
    order = itertools.count()
    frontier: list[tuple[float, int, Sharding, tuple[Move, ...]]] = [(0.0, 0, source, ())]
    visited = set()
    while True:
        seconds, _, now, path = heapq.heappop(frontier)
        if now == target:
            return seconds, path
        if now not in visited:
            visited.add(now)
            for move in _moves(now, target):
                if move.after not in visited:
                    total = seconds + move.seconds(itemsize, costs)
                    heapq.heappush(frontier, (total, next(order), move.after, (*path, move)))
