"""The global check: running on shards must give the shards of running on full tensors.

Shapes and size arguments are local, so the rule is asked about the local call, and each axis
is followed from the label that it shards in an operand to that label in the outputs.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import TypeAlias

from regent._ir.axis_types import Axis, AxisTypes, P, V
from regent._sharding.rule import DimFactor
from regent._sharding.strategy import Parts
from regent._typecheck.facts import Facts, LazyFacts
from regent._typecheck.operands import Operand, Partition, Setup, Typed, Violation, partition_of

#: Axes, and then how many local elements follow them.
Run: TypeAlias = tuple[tuple[Axis, ...], int]
#: The entry of a dimension that was only broadcast, and so goes with any sharding. Where such a
#: dimension was flattened with others, it stands for the axes of its run.
FREE = Ellipsis
_LOCAL = "To work on the shards as they are, use local_map."


@dataclass(frozen=True)
class Strided:
    """A dimension into which a sharded one was flattened behind another.

    Composite operators do that on their way to a matrix product, and undo it afterwards.
    """

    runs: tuple[Run, ...]


#: What shards one dimension.
Entry: TypeAlias = tuple[Axis, ...] | Strided | EllipsisType


def _runs(entry: Entry, size: int) -> list[Run]:
    if isinstance(entry, Strided):
        return list(entry.runs)
    return [(entry if isinstance(entry, tuple) else (FREE,), size)]


def _entry(runs: Sequence[Run]) -> Entry:
    merged: list[Run] = []
    for axes, size in runs:
        if axes == (FREE,) and size == 1:
            continue
        if merged and not axes:
            merged[-1] = (merged[-1][0], merged[-1][1] * size)
        elif axes or size > 1:
            merged.append((axes, size))
    return Strided(tuple(merged)) if len(merged) > 1 else merged[0][0] if merged else ()


def _axes(entry: Entry) -> list[Axis]:
    return [axis for axes, _ in _runs(entry, 0) for axis in axes if axis is not FREE]


def _bound(entry: Entry) -> Entry:
    """`entry`, with its free runs taken to be whole."""
    if not isinstance(entry, Strided):
        return entry
    return _entry([(() if FREE in axes else axes, size) for axes, size in entry.runs])


def _fits(entry: Entry, wanted: Entry) -> bool:
    if _bound(entry) == wanted:
        return True
    if not isinstance(entry, Strided) or _bound(entry) == entry:
        return False
    factors = _split(wanted, [DimFactor(None, size) for _, size in entry.runs])
    return factors is not None and all(
        FREE in axes or axes == factor
        for (axes, _), factor in zip(entry.runs, factors, strict=True)
    )


def _split(entry: Entry, parts: Sequence[DimFactor]) -> list[Entry] | None:
    """The entry of each factor of a dimension."""
    entry = entry if len(parts) == 1 else _bound(entry)
    if len(parts) == 1 or not _axes(entry):
        return [entry, *[()] * (len(parts) - 1)]
    left, entries = _runs(entry, math.prod(part.size for part in parts)), []
    for _, size in parts[:-1]:
        taken = [left.pop(0)] if size == 1 and left and left[0][1] == 1 else []
        while size > 1:
            axes, length = left[0]
            if size % length and length % size:
                return None
            if size % length:
                left[0], length = ((), length // size), size
            else:
                del left[0]
            taken.append((axes, length))
            size //= length
        entries.append(_entry(taken))
    return [*entries, _entry(left)]


def settled(partition: Partition) -> Partition:
    """What a script may see of a partition. Raises if a sharded dimension is left buried."""
    entries = []
    for entry in map(_bound, partition or ()):
        if isinstance(entry, Strided) and any(size > 1 for _, size in entry.runs[:-1]):
            raise Violation(
                entry.runs[-1][0][0],
                "{call} puts a dimension sharded over {axis} behind another one.",
                "The rank's elements are then no single shard of the result's dimension.",
                "Keep the sharded dimension outermost, or apart. " + _LOCAL,
            )
        entries.append(tuple(_axes(entry)))
    return partition_of(entries)


def flattened(
    shape: Sequence[int], entries: Sequence[tuple[Axis, ...]], span: slice
) -> list[Entry]:
    """The entries once the dimensions in `span` are one."""
    merged = _entry(list(zip(entries[span], shape[span], strict=True)))
    return [*entries[: span.start], merged, *entries[span.stop :]]


def inferred(
    shape: Sequence[int],
    entries: Sequence[Entry],
    sizes: Sequence[int],
    found: Sequence[Entry],
    dim: int,
) -> Sequence[Entry]:
    """The entries `found` for a reshape to `sizes`, given that `dim` was written as -1.

    A shard of length n that becomes ``(1, n)`` fits either dimension being the sharded one. If
    the 1 is new and inferred, it is what grows with the full tensor: a rank has one head.
    """

    def ones_before(lengths: Sequence[int], end: int) -> int:
        return len(list(itertools.takewhile(lambda size: size == 1, reversed(lengths[:end]))))

    inner = next((at for at in range(dim, len(sizes)) if found[at] or sizes[at] > 1), dim)
    if inner == dim or not found[inner] or found[inner] not in entries:
        return found
    if ones_before(sizes, inner) <= ones_before(shape, entries.index(found[inner])):
        return found
    return [*found[:dim], found[inner], *[()] * (inner - dim), *found[inner + 1 :]]


def _entries(operand: Operand, setup: Setup) -> list[Entry]:
    """An operand's entries on the axes that are checked."""

    def checked(axes: Sequence[Axis]) -> tuple[Axis, ...]:
        varying = (FREE, *operand.types.axes(V))
        return tuple(axis for axis in axes if axis in varying and setup.checks_shards(axis))

    spec, given = operand.spec, operand.partition or ()
    entries = []
    for dim, size in enumerate(spec.shape):
        entry = given[dim] if len(given) == len(spec.shape) else ()
        if entry is not FREE:
            entry = _entry([(checked(axes), length) for axes, length in _runs(entry, size)])
        entries.append(entry or (FREE if size > 1 and not spec.strides[dim] else ()))
    return entries


def require_gradient_shards(tensor: Operand, gradient: Operand, setup: Setup) -> None:
    """The axes that shard `gradient` shard `tensor` alike. Along others its shards are equal."""
    unknown = () if setup.strict else set(tensor.types.axes(V)) - set(tensor.typed.shards())
    axes = [a for a in gradient.typed.shards() if setup.checks_shards(a) and a not in unknown]
    own, given = (
        [(axis, dim) for axis, dim in operand.typed.shards().items() if axis in axes]
        for operand in (tensor, gradient)
    )
    if own != given:
        raise Violation(
            next((axis for axis, dim in given if (axis, dim) not in own), axes[0]),
            "{call} needs a gradient that is sharded as {1} is, and {0} differs on axis {axis}.",
            "Elements would get the gradients of others.",
            culprits=[1, 0],
        )


class ShardPropagator:
    """Follows the operands' shards through one call."""

    def __init__(self, operands: Sequence[Operand], read: Sequence[int], setup: Setup) -> None:
        """Operands outside `read` are only overwritten, and take any sharding if they have none."""
        self._operands, self._read, self._setup = operands, read, setup
        self._entries = [_entries(operand, setup) for operand in operands]
        for at, operand in enumerate(operands):
            is_open = operand.types.blank or operand.types.by_axis.keys() <= operand.types.loose
            if at not in read and not any(self._entries[at]) and is_open:
                self._entries[at] = [FREE] * len(operand.spec.shape)
        #: An operand that each axis shards.
        self._sharded = {
            axis: at for at, dims in enumerate(self._entries) for e in dims for axis in _axes(e)
        }

    @property
    def matters(self) -> bool:
        return bool(self._sharded) or any(FREE in self._entries[at] for at in self._read)

    def require_placed(self) -> None:
        """Every V axis has to shard a dimension."""
        for at in self._read:
            types = self._operands[at].types
            placed = {axis for entry in self._entries[at] for axis in _axes(entry)}
            for axis in filter(self._setup.checks_shards, set(types.axes(V)) - placed):
                if axis not in types.means and self._setup.strict:
                    raise Violation(
                        axis,
                        "{call} needs to know which dimension of {0} is sharded over {axis}.",
                        "In global mode the ranks' values are shards of one tensor.",
                        "Declare it, as in assert_type({0}, {{{axis}: S(0)}}). " + _LOCAL,
                        culprits=[at],
                    )

    def require_affine(self, facts: LazyFacts) -> None:
        """The ranks' own means stand for their average, which only an affine call preserves."""
        read = {at: self._operands[at].types for at in self._read}
        pending = {axis: None for types in read.values() for axis in types.means}
        for axis in filter(self._setup.checks_shards, pending):
            means = [at for at, types in read.items() if axis in types.means]
            unequal = [at for at, t in read.items() if t.on(axis) in (V, P) and not t.blank]
            if others := [at for at in unequal if at not in means]:
                problem = "{call} combines {0}, each rank's own mean over {axis}, with {1}, "
                raise _unfinished_mean(axis, problem + "which differs by rank.", means[0], *others)
            found = facts()
            if not (found and any({*means} <= group | found.once for group in found.linear)):
                problem = "{call} needs finished values, but {0} is each rank's own mean over "
                raise _unfinished_mean(axis, problem + "{axis}.", means[0])

    def outputs(self, facts: Facts | None, types: AxisTypes) -> list[Typed]:
        """Refine the local types of the outputs."""
        if facts is None:
            for axis, at in self._sharded.items():
                raise Violation(
                    axis,
                    "{call} has no rule for {0}, which is sharded over {axis}.",
                    "Nothing says that it treats the shards as it would the full tensor.",
                    "For an operator of your own, use regent.register_rule. " + _LOCAL,
                    culprits=[at],
                )
            return [Typed(types)]
        by_label = self._by_label(facts)
        return [self._output(parts, by_label, facts, types) for parts in facts.outputs]

    def _by_label(self, facts: Facts) -> dict[Hashable, Entry]:
        kept = {part.label for dims in facts.outputs for parts in dims or () for part in parts}
        holders: dict[Hashable, list[tuple[int, Entry]]] = {}
        for at, entries in enumerate(self._entries):
            dims = facts.inputs.get(at)
            if dims is None and at not in self._read:
                continue
            for dim, entry in enumerate(entries):
                parts = dims[dim] if dims else [DimFactor(None, 0)]
                factors = _split(entry, parts)
                for (label, size), factor in zip(parts, factors or [entry], strict=False):
                    is_whole = label in facts.whole and label not in facts.averaged
                    if _axes(factor) and (factors is None or label is None or is_whole):
                        raise _needs_whole(_axes(factor)[0], at, dim)
                    if label is not None and (factor or size > 1 or label not in kept):
                        holders.setdefault(label, []).append((at, factor))
        by_label: dict[Hashable, Entry] = {}
        owners: dict[Axis, tuple[Hashable, int]] = {}
        for label, held in holders.items():
            bound = [(at, entry) for at, entry in held if entry is not FREE]
            first, finest = max(bound, key=lambda h: len(_axes(h[1])), default=(0, FREE))
            by_label[label] = _bound(finest)
            for at, entry in bound:
                if not _fits(entry, by_label[label]):
                    raise _mismatch(first, by_label[label], at, entry)
            for axis in _axes(by_label[label]):
                other, at = owners.setdefault(axis, (label, first))
                if other != label:
                    raise Violation(
                        axis,
                        "{call} needs {0} and {1} sharded alike, but {axis} shards a different "
                        "dimension of each.",
                        "Each rank would compute only its diagonal block of the result.",
                        culprits=[at, first],
                    )
        return by_label

    def _output(
        self, dims: Parts | None, by_label: dict[Hashable, Entry], facts: Facts, types: AxisTypes
    ) -> Typed:
        if dims is None:
            return Typed(types)
        present = {part.label for parts in dims for part in parts}
        summed, means = [], set(types.means)
        for label, entry in by_label.items():
            for axis in _axes(entry):
                if label in present:
                    if types.on(axis) is P:
                        raise self._not_a_sum(axis)
                elif label in facts.averaged and facts.is_weighted:
                    raise Violation(
                        axis,
                        "{call} averages over rows of {0} that are sharded over {axis}.",
                        "Each rank would divide by its own count of targets. Padding and class "
                        "weights make those differ, so the means do not average to the whole's.",
                        'Use reduction="sum", and divide by the count that all_reduce gives.',
                        culprits=[self._sharded[axis]],
                    )
                elif label in facts.averaged:
                    means.add(axis)
                else:
                    self._require_sum(axis, facts)
                    summed.append(axis)
        entries = []
        for parts in dims:
            found = [by_label.get(part.label, ()) for part in parts]
            runs = [
                run
                for entry, part in zip(found, parts, strict=True)
                for run in _runs(entry, part.size)
            ]
            is_free = _entry(runs) == (FREE,) or all(entry is FREE for entry in found)
            entries.append(FREE if is_free else _entry(runs))
        types = types.declare(dict.fromkeys(summed, P)).but(means=means)
        return Typed(types, partition_of(entries))

    def _require_sum(self, axis: Axis, facts: Facts) -> None:
        if not facts.sums:
            raise Violation(
                axis,
                "{call} reduces a dimension of {0} that is sharded over {axis}.",
                "Each rank would see only its own elements, and only a sum can be left pending.",
                culprits=[self._sharded[axis]],
            )
        for at in sorted(facts.once):
            types = self._operands[at].types
            if types.on(axis) is not P and not types.blank:
                raise Violation(
                    axis,
                    "{call} leaves a sum pending over {axis}, and adds {0} to every term.",
                    "It would be counted once for each rank.",
                    "Add it after the sum is finished.",
                    culprits=[at],
                )

    def _not_a_sum(self, axis: Axis) -> Violation:
        partial = [at for at in self._read if self._operands[at].types.on(axis) is P]
        return Violation(
            axis,
            "{call} adds {0}, which is Partial on axis {axis}, to a result sharded as {1} is.",
            "Each rank would add its own term alone.",
            culprits=[partial[0], self._sharded[axis]],
        )


def _unfinished_mean(axis: Axis, problem: str, *culprits: int) -> Violation:
    return Violation(
        axis,
        problem,
        "One process would use the mean of the full tensor.",
        "Sum the means with all_reduce, and divide by the size of the axis.",
        culprits[:2],
    )


def _needs_whole(axis: Axis, at: int, dim: int) -> Violation:
    problem = f"{{call}} needs dimension {dim} of {{0}} whole, but it is sharded over {{axis}}."
    why = "Running it on the shards would not give the shards of running it on full tensors."
    return Violation(axis, problem, why, _LOCAL, culprits=[at])


def _mismatch(first: int, wanted: Entry, second: int, found: Entry) -> Violation:
    missing = [axis for axis in _axes(wanted) if axis not in _axes(found)]
    how = "is not" if missing else "has its axes in another order"
    return Violation(
        (missing or _axes(wanted) or _axes(found))[0],
        f"{{call}} pairs a dimension of {{0}} that is sharded over {{axis}} with one of {{1}} that "
        f"{how}.",
        "Elements would meet that do not belong together.",
        culprits=[first, second],
    )
