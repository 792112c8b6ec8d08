"""Mesh axes of an ordinary SPMD program, known by the pattern of their ranks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from regent._common.lazy import exported_by
from regent._ir.axis_types import Axis
from regent._sharding.placements import Placement
from regent._typecheck.conversions import local_type
from regent._typecheck.operands import Typed, Violation, partition_of

#: The latest name that each axis was given. Only messages use them.
names: dict[MeshAxis, str] = {}


@exported_by("regent.spmd")
@dataclass(frozen=True)
class MeshAxis:
    """An axis of a device mesh. Two that group the ranks alike are equal, whatever their names."""

    #: The size and stride of each factor of the pattern, outermost first.
    layout: tuple[tuple[int, int], ...]

    @staticmethod
    def of(size_or_pg: int | dist.ProcessGroup, stride: int | None = None) -> MeshAxis:
        """The axis of `size` ranks that are `stride` apart, or that of a process group."""
        if isinstance(size_or_pg, int):
            if size_or_pg < 1 or stride is None or stride < 1:
                raise ValueError(f"expected a positive size and stride, got {size_or_pg}, {stride}")
            return axis_through(range(0, size_or_pg * stride, stride))
        if stride is not None or not isinstance(size_or_pg, dist.ProcessGroup):
            raise TypeError(f"expected a process group, or a size and a stride; got {size_or_pg!r}")
        axis = axis_through(dist.get_process_group_ranks(size_or_pg))
        if size_or_pg.group_desc.startswith("mesh_"):
            names.setdefault(axis, size_or_pg.group_desc.removeprefix("mesh_"))
        return axis

    def __repr__(self) -> str:
        return names.get(self) or f"MeshAxis({', '.join(f'{n}:{s}' for n, s in self.layout)})"

    @property
    def names(self) -> frozenset[str]:
        """The name that a mesh gave this axis, as a set that is empty if none did."""
        return frozenset([names[self]] if self in names else [])

    def size(self) -> int:
        """The number of ranks along this axis."""
        return math.prod(size for size, _ in self.layout)

    def isorthogonal(self, *others: MeshAxis) -> bool:
        """Whether these can be different axes of one mesh."""
        factors = sorted((abs(s), n) for axis in (self, *others) for n, s in axis.layout)
        return all(b % (a * size) == 0 for (a, size), (b, _) in itertools.pairwise(factors))


def axis_through(ranks: Sequence[int]) -> MeshAxis:
    """The axis that has `ranks` as a group. ValueError if they follow no strided pattern."""
    layout: list[tuple[int, int]] = []
    left = [rank - ranks[0] for rank in ranks]
    while len(left) > 1:
        stride = left[1]
        size = next((k for k, rank in enumerate(left) if rank != k * stride), len(left))
        layout.insert(0, (size, stride))
        left = left[::size]
    axis = MeshAxis(tuple(layout))
    if offsets_of(axis) != [rank - ranks[0] for rank in ranks]:
        raise ValueError(f"the ranks {list(ranks)} are no axis of a mesh")
    return axis


def offsets_of(axis: MeshAxis) -> list[int]:
    """The ranks of a group along `axis`, counted from its first."""
    return _sums([range(0, size * stride, stride) for size, stride in axis.layout])


def position_on(axis: MeshAxis, rank: int) -> int:
    """Where a rank of the world stands in its group along `axis`."""
    position = 0
    for size, stride in axis.layout:
        position = position * size + rank // stride % size
    return position


def _sums(choices: Iterable[Iterable[int]]) -> list[int]:
    return [sum(terms) for terms in itertools.product(*choices)]


def _span(axes: Iterable[MeshAxis]) -> list[int]:
    return _sums(offsets_of(axis) for axis in axes)


def flattened(axes: Sequence[MeshAxis]) -> MeshAxis:
    """The one axis that runs through `axes`, outermost first."""
    if axes and not axes[0].isorthogonal(*axes[1:]):
        raise ValueError(f"the axes {list(axes)} overlap, so they cannot be flattened into one")
    return axis_through(_span(axes))


def _mesh_axes(axes: Iterable[Axis]) -> list[MeshAxis]:
    """The axes of remote tensors are names, which have no layout to compare."""
    return [axis for axis in axes if isinstance(axis, MeshAxis)]


def require_orthogonal(axes: Iterable[Axis]) -> None:
    for a, b in itertools.combinations(dict.fromkeys(_mesh_axes(axes)), 2):
        if not a.isorthogonal(b):
            raise Violation(
                a,
                f'{{call}} has types on both {{axis}} and "{b}", which overlap.',
                "A tensor's axes must be different dimensions of one mesh.",
                "Relabel it with reinterpret_mesh, or make one mesh current.",
                culprits=[],
            )


def components(axis: MeshAxis, known: Iterable[Axis]) -> tuple[MeshAxis, ...]:
    """Those of `known` that `axis` flattens, outermost first. Failing that, `axis` itself."""
    offsets = offsets_of(axis)
    inside = [other for other in {*_mesh_axes(known)} if set(offsets_of(other)) < set(offsets)]
    inside.sort(key=lambda other: -offsets.index(offsets_of(other)[1]))
    if inside and _span(inside) == offsets:
        return tuple(inside)
    return (axis,) if axis.size() > 1 else ()


def regroup(typed: Typed, target: Iterable[MeshAxis]) -> Typed:
    """The same types, expressed in terms of the `target` axes wherever they overlap."""
    source = _mesh_axes(typed.types.by_axis)
    arriving = [axis for axis in target if axis not in source]
    by_axis, loose = dict(typed.types.by_axis), set(typed.types.loose)
    entries = typed.entries(len(typed.partition or ()))
    while arriving:
        new, old = [arriving.pop()], list[MeshAxis]()
        while found := [a for a in source if a not in old and not _apart(a, new)]:
            old += found
            new += [axis for axis in arriving if not _apart(axis, old)]
            arriving = [axis for axis in arriving if axis not in new]
        if not old:
            continue
        types = {by_axis.pop(axis) for axis in old}
        if sorted(_span(old)) != sorted(_span(new)) or len(types) > 1:
            raise _cannot_regroup(old, new, "the same ranks, with one type on each side")
        by_axis |= dict.fromkeys(new, types.pop())
        loose |= set(new) if loose >= set(old) else set()
        entries = [_regrouped(entry, old, new) for entry in entries]
    after = typed.types.but(by_axis=by_axis, loose=loose & set(by_axis))
    return Typed(after, partition_of(entries))


def _apart(axis: MeshAxis, others: Iterable[MeshAxis]) -> bool:
    return all(axis.isorthogonal(other) for other in others)


def _regrouped(
    entry: tuple[Any, ...], old: list[MeshAxis], new: list[MeshAxis]
) -> tuple[Axis, ...]:
    start = next((at for at, axis in enumerate(entry) if axis in old), None)
    if start is None:
        return entry
    run = entry[start : start + len(old)]
    for order in itertools.permutations(new):
        if set(run) == set(old) and _span(order) == _span(run):
            return (*entry[:start], *order, *entry[start + len(old) :])
    raise _cannot_regroup(old, new, "one dimension together, in the same order")


def _cannot_regroup(old: list[MeshAxis], new: list[MeshAxis], need: str) -> Violation:
    return Violation(
        old[0],
        f"{{call}} cannot tell the types of {{0}} on {old} in terms of {new}.",
        f"Both groups of axes have to cover {need}.",
    )


def require_within(typed: Typed, target: Sequence[MeshAxis]) -> None:
    if left := [axis for axis in _mesh_axes(typed.types.by_axis) if axis not in target]:
        raise _cannot_regroup(left, list(target), "the same ranks")


def require_type(typed: Typed, axis: MeshAxis, typ: Placement) -> None:
    found = typed.types.on(axis)
    if axis.size() > 1 and found is not local_type(typ):
        problem = f"{{call}} makes {{0}} {found or 'untyped'} on axis {{axis}}, not {typ}."
        raise Violation(axis, problem, "Relabelling moves no data, so it changes no meaning.")
