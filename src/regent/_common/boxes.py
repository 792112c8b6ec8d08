"""Where two parts of one tensor overlap, for checkpoints, remote buffers and resharding.

A part, such as a shard or a stored chunk, is a product over dimensions of runs of consecutive
indices. Nothing here imports torch, because actors need it too.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

Box: TypeAlias = tuple[slice, ...]
#: ``(start in the part, start in the whole tensor, length)`` along one dimension.
Run: TypeAlias = tuple[int, int, int]
#: Each dimension's runs, ascending.
Runs: TypeAlias = Sequence[Sequence[Run]]


def box_runs(box: Iterable[slice | range]) -> Runs:
    return [[(0, span.start, span.stop - span.start)] for span in box]


def box_shape(box: Box) -> list[int]:
    return [span.stop - span.start for span in box]


def whole_box(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def whole_runs(shape: Sequence[int]) -> Runs:
    return box_runs(map(range, shape))


def intersect(first: Sequence[Run], second: Sequence[Run]) -> list[Run]:
    """``(start in the first part, start in the second, length)`` of the indices in both."""
    shared, at = [], 0
    for local, start, length in first:
        while at < len(second):
            other_local, other, other_length = second[at]
            low, high = max(start, other), min(start + length, other + other_length)
            if low < high:
                shared.append((local + low - start, other_local + low - other, high - low))
            if other + other_length > start + length:
                break
            at += 1
    return shared


def overlaps(first: Runs, second: Runs) -> Iterator[tuple[Box, Box]]:
    """``(box in the first part, box in the second)`` for each box that is in both."""
    return _boxes([intersect(*pair) for pair in zip(first, second, strict=True)])


def block_shape(shape: Sequence[int], limit: int) -> list[int]:
    """Steps along each dimension that cut `shape` into row-major blocks of at most `limit`."""
    return [limit // (math.prod(shape[dim + 1 :]) or 1) or 1 for dim in range(len(shape))]


def blocks(shape: Sequence[int], runs: Runs, limit: int) -> Iterator[tuple[Box, Box]]:
    """``(box in the part, box in the whole)`` for each block, of at most `limit` elements."""
    return _boxes(
        [(a + at, b + at, min(step, n - at)) for a, b, n in along for at in range(0, n, step)]
        for along, step in zip(runs, block_shape(shape, limit), strict=True)
    )


def _boxes(runs: Iterable[Sequence[Run]]) -> Iterator[tuple[Box, Box]]:
    for box in itertools.product(*runs):
        yield tuple(slice(a, a + n) for a, _, n in box), tuple(slice(b, b + n) for _, b, n in box)
