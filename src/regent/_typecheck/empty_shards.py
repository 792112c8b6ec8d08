"""Lengths that stand in for an empty shard's, so that its rank gets the verdict of the others.

Sharding rules say nothing of a dimension of length 0, because a full tensor has no shards there.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from regent._ir.specs import Spec
from regent._typecheck.facts import Facts

Shape = Sequence[int]


def lengthened(specs: Sequence[Spec], is_reshape: bool) -> list[Spec]:
    """A call's operands and then its outputs, with a length in place of each 0."""
    shapes: Sequence[Shape] = [spec.shape for spec in specs]
    if is_reshape:
        shapes = _of_equal_size(*shapes)
    # No dimension has this length, so none that was cut to nothing passes for unchanged.
    length = 2 + max(itertools.chain(*shapes))
    return [
        Spec([size or length for size in shape], spec.strides, spec.dtype, spec.device)
        for shape, spec in zip(shapes, specs, strict=True)
    ]


def explains(facts: Facts | None, operands: Sequence[Spec], outputs: Sequence[Spec | None]) -> bool:
    """Whether the facts of the lengthened call account for the shapes of the real one.

    Some kernels give up on an empty operand: a convolution of no channels returns no channels.
    """
    if facts is None:
        return False
    known = {part for dims in facts.inputs.values() for parts in dims for part in parts}
    tensors = [(dims, operands[at]) for at, dims in facts.inputs.items()]
    return all(
        math.prod(part.size for part in parts) == size if size else not known.isdisjoint(parts)
        for dims, spec in (*tensors, *zip(facts.outputs, outputs, strict=True))
        if dims and spec
        for parts, size in zip(dims, spec.shape, strict=True)
    )


def _of_equal_size(before: Shape, after: Shape) -> tuple[Shape, Shape]:
    """Each empty dimension goes to the one in the same order, with the dimensions behind it."""
    is_paired = before.count(0) == after.count(0)
    sides: tuple[list[int], list[int]] = [], []
    for pair in zip(_runs(before, is_paired), _runs(after, is_paired), strict=True):
        runs = [[size or 2 for size in run] for run in pair]
        counts = [math.prod(run) for run in runs]
        for side, given, run, count in zip(sides, pair, runs, counts, strict=True):
            run[given.index(0)] *= math.lcm(*counts) // count
            side += run
    return sides


def _runs(shape: Shape, at_zeros: bool) -> list[Shape]:
    starts = [dim for dim, size in enumerate(shape) if at_zeros and not size][1:]
    return [shape[start:end] for start, end in itertools.pairwise([0, *starts, len(shape)])]
