"""Placements: how users say, one mesh axis at a time, what a `Sharding` says as a whole."""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from regent._common.grid import as_integer
from regent._common.lazy import exported_by
from regent._ir import layout
from regent._ir.axis_types import AxisType, I, P, R
from regent._ir.layout import DimSharding, Factor, Sharding


@exported_by("regent")
@dataclass(frozen=True)
class S:
    """Split dimension `dim` over a mesh axis.

    With `groups`, the dimension is that many equal blocks and each block is split, as the
    query, key and value blocks of a fused projection must be.
    """

    dim: int
    groups: int = 1

    def __post_init__(self) -> None:
        as_integer(self.dim, "the dimension of S")
        as_integer(self.groups, "groups", least=1)

    def __repr__(self) -> str:
        return f"S({self.dim})" if self.groups == 1 else f"S({self.dim}, groups={self.groups})"

    def backward_type(self) -> S:
        """The type of the gradient."""
        return self


Placement: TypeAlias = S | AxisType
Placements: TypeAlias = Mapping[str, Placement]


def nearest(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the choice most like `word`."""
    matches = difflib.get_close_matches(str(word), list(choices), n=1, cutoff=0)
    return f" The nearest is {matches[0]!r}." if matches else ""


def axis_of(name: str, names: Sequence[str]) -> int:
    if name not in names:
        raise ValueError(
            f"the mesh has no axis {name!r}, only {tuple(names)}.{nearest(name, names)}"
        )
    return names.index(name)


def place(start: Sharding, names: Sequence[str], placements: Placements) -> Sharding:
    """`start` with the named axes placed anew. On one dimension, later axes go innermost.

    Axes that are already where they are asked to be keep their order with the unnamed ones.
    """
    mesh, shape = start.mesh, start.shape
    named = {axis_of(name, names): placement for name, placement in placements.items()}
    others = set(range(len(mesh))) - set(named)
    cuts = [layout.keep(cut, others, mesh) for cut in start.cuts]
    partial = [pending for pending in start.partial if pending[0] in others]
    by_dim: dict[int, list[tuple[int, S]]] = {}
    for axis, placement in named.items():
        if isinstance(placement, S):
            dim = _checked_dim(placement, names[axis], shape)
            if mesh[axis] > 1 and shape[dim]:
                by_dim.setdefault(dim, []).append((axis, S(dim, placement.groups)))
        elif placement is P:
            partial += [(axis, "sum")] * (mesh[axis] > 1)
        elif placement is not R and placement is not I:
            raise TypeError(f"a placement is R, P or S(dim); got {names[axis]}={placement!r}")
    for dim, wanted in by_dim.items():
        present = [pair for pair in _splits(dim, start.cuts[dim]) if pair[0] in named]
        if present == wanted and layout.axes_of(cuts[dim]):
            cuts[dim] = start.cuts[dim]
            continue
        for axis, split in wanted:
            cuts[dim] = _add_axis(cuts[dim], axis, split, start)
    return Sharding(mesh, tuple(cuts), tuple(sorted(partial)))


def _splits(dim: int, cut: DimSharding) -> list[tuple[int, S]]:
    """The axes that split a dimension, outermost first, each with its placement."""
    return [
        (axis, S(dim, math.prod(outer.size for outer in cut[:at])))
        for at, factor in enumerate(cut)
        for axis in factor.axes
    ]


def _checked_dim(placement: S, axis: str, shape: Sequence[int]) -> int:
    if not -len(shape) <= placement.dim < len(shape):
        closest = f"S({len(shape) - 1 if placement.dim > 0 else 0})" if shape else "R"
        raise ValueError(
            f"{axis}={placement} names a dimension that a tensor of shape {list(shape)} lacks. "
            f"The nearest is {closest}."
        )
    if shape[placement.dim] % placement.groups:
        raise ValueError(f"{axis}={placement} needs equal groups, and the shape is {list(shape)}")
    return placement.dim % len(shape)


def _add_axis(cut: DimSharding, axis: int, placement: S, start: Sharding) -> DimSharding:
    groups, size = placement.groups, start.shape[placement.dim]
    parts = layout.split(cut, (groups, size // groups), start.mesh)
    if parts is None:
        raise ValueError(f"{placement} does not line up with how that dimension is already split")
    factors = [*parts[0], *parts[1]]
    already = [at for at in range(len(parts[0]), len(factors)) if factors[at].axes]
    at = already[-1] if already else len(factors) - 1
    factors[at] = Factor(factors[at].size, (*factors[at].axes, axis))
    return layout.join(factors, start.mesh)


def placements_of(sharding: Sharding, names: Sequence[str]) -> dict[str, Placement]:
    """In the mesh's order, except that the axes on one dimension come outermost first."""
    found: dict[int, Placement] = dict.fromkeys(sharding.partial_axes, P)
    order = list(range(len(names)))
    for dim, cut in enumerate(sharding.cuts):
        splits = dict(_splits(dim, cut))
        found.update(splits)
        for position, axis in zip(sorted(splits), splits, strict=True):
            order[position] = axis
    return {names[axis]: found.get(axis, R) for axis in order}


def show(sharding: Sharding, names: Sequence[str]) -> str:
    """Text such as ``[8{dp}, (3 64{tp})] partial over pp``."""

    def factor(f: Factor) -> str:
        return f"{f.size}{{{','.join(names[axis] for axis in f.axes)}}}" if f.axes else str(f.size)

    dims = [factor(c[0]) if len(c) == 1 else f"({' '.join(map(factor, c))})" for c in sharding.cuts]
    pending = ", ".join(names[axis] for axis in sharding.partial_axes)
    return f"[{', '.join(dims)}]" + (f" partial over {pending}" if pending else "")
