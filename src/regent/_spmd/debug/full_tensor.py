"""Put the ranks' shards of a tensor together, as its types say, and tell which types would fit.

``rows`` is every rank's shard, under one leading dimension for each of some mesh axes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from regent._ir.axis_types import Axis, AxisTypes, P, R, V
from regent._typecheck.operands import Typed, partition_of


def is_defined(typed: Typed, axis: Axis) -> bool:
    """Whether the shards along `axis` stand for one tensor. Those of a plain V do not."""
    typ = typed.types.on(axis)
    return axis in typed.shards() if typ is V else typ is not None


def assembled(rows: Tensor, axes: Sequence[Axis], typed: Typed) -> Tensor:
    """The full tensor. Of replicas it takes the first, so they have to be compared elsewhere."""
    shards = typed.shards()
    for at, axis in reversed(list(enumerate(axes))):
        if axis not in shards:
            is_sum = typed.types.on(axis) is P
            rows = rows.sum(at, dtype=rows.dtype) if is_sum else rows.select(at, 0)
    left = [axis for axis in axes if axis in shards]
    groups = [
        [*(left.index(axis) for axis in entry if axis in left), len(left) + dim]
        for dim, entry in enumerate(typed.entries(rows.dim() - len(left)))
    ]
    shape = [math.prod(rows.shape[at] for at in group) for group in groups]
    return rows.permute([at for group in groups for at in group]).reshape(shape)


def layouts(axes: Sequence[Axis], ndim: int) -> Iterator[Typed]:
    """Every way in which shards along `axes` can make up a full tensor, replicas first."""
    for choice in itertools.product([R, P, *range(ndim)], repeat=len(axes)):
        chosen = dict(zip(axes, choice, strict=True))
        types = AxisTypes({axis: V if isinstance(c, int) else c for axis, c in chosen.items()})
        sharding = [[axis for axis in axes if chosen[axis] == dim] for dim in range(ndim)]
        for entries in itertools.product(*map(itertools.permutations, sharding)):
            yield Typed(types, partition_of(entries))


def shown(typed: Typed, axes: Sequence[Axis]) -> str:
    """The types on `axes`, and the order of any that share a dimension."""
    types = AxisTypes({axis: typ for axis, typ in typed.types.by_axis.items() if axis in axes})
    typed = typed._replace(types=types)
    shared = [entry for entry in typed.entries(len(typed.partition or ())) if len(entry) > 1]
    return typed.show() + "".join(f" with {' outside '.join(map(str, e))}" for e in shared)
