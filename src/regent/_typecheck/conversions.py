"""Collectives and casts: which exist, what each does in both directions, and the types it gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from regent._ir.axis_types import EQUAL, Axis, AxisType, AxisTypes, I, P, R, V
from regent._sharding.placements import Placement, S
from regent._typecheck.operands import (
    CheckMode,
    Operand,
    Setup,
    ShardOrderViolation,
    Typed,
    Violation,
    partition_of,
    severed,
    untyped,
)

# What a rank does. Each is linear, and appears below opposite its adjoint.
SUM, GATHER, SCATTER, EXCHANGE = "all-reduce", "all-gather", "reduce-scatter", "all-to-all"
KEEP, PICK, PLACE, FIRST = "keep", "pick own shard", "place among zeros", "zero but on first rank"
COMMUNICATES = (SUM, GATHER, SCATTER, EXCHANGE)


class ConversionRule(NamedTuple):
    forward: str
    backward: str
    expert: bool = False


#: By function, ``src`` and ``dst``. V stands for ``S(i)`` too, except to ``reinterpret``.
CONVERSIONS: dict[tuple[str, AxisType, AxisType], ConversionRule] = {
    ("all_reduce", P, R): ConversionRule(SUM, SUM),
    ("all_reduce", P, I): ConversionRule(SUM, KEEP),
    ("all_gather", V, R): ConversionRule(GATHER, SCATTER),
    ("all_gather", V, I): ConversionRule(GATHER, PICK),
    ("reduce_scatter", P, V): ConversionRule(SCATTER, GATHER),
    ("all_to_all", V, V): ConversionRule(EXCHANGE, EXCHANGE),
    ("convert", I, R): ConversionRule(KEEP, SUM),
    ("convert", R, I): ConversionRule(KEEP, FIRST, expert=True),
    ("convert", R, V): ConversionRule(PICK, PLACE),
    ("convert", I, V): ConversionRule(PICK, GATHER),
    ("convert", R, P): ConversionRule(FIRST, FIRST),
    ("convert", I, P): ConversionRule(FIRST, KEEP, expert=True),
    ("convert", V, P): ConversionRule(PLACE, PICK, expert=True),
    ("convert", V, V): ConversionRule(KEEP, KEEP),
    ("reinterpret", V, P): ConversionRule(KEEP, KEEP),
    ("reinterpret", R, V): ConversionRule(KEEP, KEEP, expert=True),
    ("reinterpret", R, P): ConversionRule(KEEP, KEEP, expert=True),
    ("reinterpret", I, V): ConversionRule(KEEP, SUM),
    ("reinterpret", I, P): ConversionRule(KEEP, SUM, expert=True),
    ("reinterpret", I, R): ConversionRule(KEEP, SUM, expert=True),
    ("reinterpret", R, I): ConversionRule(KEEP, FIRST, expert=True),
}


#: Of a cast to the type that its operand has.
UNCHANGED = ConversionRule(KEEP, KEEP)


def dimension(dim: int, ndim: int) -> int:
    if not -ndim <= dim < ndim:
        raise IndexError(f"dimension {dim} is out of range for {ndim} dimensions")
    return dim % ndim


def normal(placement: Placement, ndim: int) -> Placement:
    if isinstance(placement, S) and placement.groups == 1:
        return S(dimension(placement.dim, ndim))
    return placement


def local_type(placement: Placement) -> AxisType:
    return V if isinstance(placement, S) else placement


class Conversion(NamedTuple):
    """One call, checked against the table. The dimensions of ``S`` are not negative."""

    function: str
    src: Placement
    dst: Placement
    row: ConversionRule
    #: The dimension along which V shards are stacked, and the one that is unbound into them.
    stacked: int | None = None
    unbound: int | None = None

    @staticmethod
    def of(function: str, src: Placement, dst: Placement) -> Conversion:
        return Conversion(function, src, dst, find(function, src, dst))

    @property
    def keeps_shape(self) -> bool:
        return not (isinstance(self.src, S) or isinstance(self.dst, S))


def find(function: str, src: Placement, dst: Placement, expert_mode: bool = True) -> ConversionRule:
    for name, placement in (("src", src), ("dst", dst)):
        if not (placement.groups == 1 if isinstance(placement, S) else type(placement) is AxisType):
            raise ValueError(f"{name} must be R, I, V, P or S(dim), got {placement!r}")
    source = local_type(src)
    if src == dst and (function == "convert" or (function == "reinterpret" and src is source)):
        return UNCHANGED
    if function in ("all_reduce", "reduce_scatter") and src is V:
        source = P
    row = CONVERSIONS.get((function, source, local_type(dst)))
    sharded = isinstance(src, S) + isinstance(dst, S)
    if (function == "reinterpret" and sharded) or (function == "convert" and sharded == 2):
        row = None
    if row is None:
        pairs = ", ".join(f"{a} to {b}" for name, a, b in CONVERSIONS if name == function)
        raise ValueError(
            f"{function} cannot turn {src} into {dst}. It does {pairs}. "
            f"{route(src, dst)} does this one."
        )
    if row.expert and not expert_mode:
        raise ValueError(
            f"{function} from {src} to {dst} requires expert_mode=True, because it is rarely "
            f"what is meant. Forward: {row.forward}. Backward: {row.backward}."
        )
    return row


def route(src: Placement, dst: Placement) -> str:
    """The function that keeps the meaning of a value from `src` to `dst`."""
    source, goal = local_type(src), local_type(dst)
    if source is P and goal is not P:
        return "reduce_scatter" if goal is V else "all_reduce"
    if source is V and goal in EQUAL:
        return "all_gather"
    return "all_to_all" if isinstance(src, S) and isinstance(dst, S) and src != dst else "convert"


def type_conversion(
    conversion: Conversion, operand: Operand, axes: Sequence[Axis], setup: Setup
) -> tuple[AxisTypes, Typed]:
    """What becomes of the operand's types, and the result's. `axes` are outermost first."""
    types, needs_grad = operand.types, setup.needs_grad(operand)
    checked = setup.check_mode is not CheckMode.UNCHECKED
    if checked:
        if needs_grad and types.severed:
            raise severed(0)
        for axis in axes:
            _check_source(conversion, operand, axis, setup)
        if needs_grad:
            declares = conversion.src in EQUAL  # An undeclared leaf is what it is first said to be.
            undeclared = [axis for axis in axes if declares and not types.declared(axis)]
            types = types.declare(dict.fromkeys(undeclared, local_type(conversion.src))).used()
    result = types.declare(dict.fromkeys(axes, local_type(conversion.dst)))
    result = result.but(blank=False, pinned=needs_grad, severed=False, means=types.means - {*axes})
    return types, Typed(result, partition_of(_entries(conversion, operand, axes, setup, checked)))


def _check_source(conversion: Conversion, operand: Operand, axis: Axis, setup: Setup) -> None:
    wanted, found = local_type(conversion.src), operand.types.declared(axis)
    is_summed = conversion.row.forward in (SUM, SCATTER) or (
        conversion.function == "reinterpret" and (wanted, conversion.dst) == (V, P)
    )
    if found is None:
        if setup.strict and not setup.gradual and not operand.types.constant:
            raise untyped(axis, 0)
    elif found is V and is_summed and setup.checks_shards(axis) and axis in operand.typed.shards():
        raise Violation(
            axis,
            "{call} takes the ranks' values as terms of a sum, but {0} is sharded over {axis}.",
            "Different shards of one tensor would be added to each other.",
        )
    elif not (
        found is wanted
        or (is_summed and found in (V, P))
        or (wanted is P and operand.types.blank)
        or (found in EQUAL and wanted in EQUAL and not setup.needs_grad(operand))
    ):
        raise Violation(
            axis,
            f"{{call}} expects {{0}} to be {wanted.value} on axis {{axis}}, but it is "
            f"{found.value}.",
            _consequence(wanted, found, is_summed),
        )


def _consequence(wanted: AxisType, found: AxisType, is_summed: bool) -> str:
    if found is P:
        return "Each rank holds one term of a sum, which would be taken for a finished value."
    if is_summed:
        return "Every rank holds all of it already, so it would be counted once for each rank."
    if found is V:
        return "The ranks hold different values, which would be taken for copies of one."
    if wanted is V:
        return "The ranks hold copies of one value, which would be taken for different shards."
    twice = found is R
    return f"Its gradient would be summed over the ranks {'twice' if twice else 'nowhere'}."


def _entries(
    conversion: Conversion, operand: Operand, axes: Sequence[Axis], setup: Setup, checked: bool
) -> list[tuple[Axis, ...]]:
    src, dst, axes = conversion.src, conversion.dst, tuple(axes)
    entries = operand.typed.entries(len(operand.spec.shape))
    strict = [axis for axis in axes if checked and setup.checks_shards(axis)]
    shards = operand.typed.shards()
    for axis in strict:
        is_known = axis in shards or (setup.strict and axis not in operand.types.loose)
        if isinstance(src, S) and is_known and shards.get(axis) != src.dim:
            found = f"dimension {shards[axis]} is" if axis in shards else "none is known to be"
            raise Violation(
                axis,
                f"{{call}} expects dimension {src.dim} of {{0}} to be sharded over {{axis}}, but "
                f"{found}.",
                "The shards would be put together along the wrong dimension.",
            )
        is_kept = conversion.row.forward == KEEP
        if is_kept and isinstance(dst, S) and shards.get(axis, dst.dim) != dst.dim:
            raise Violation(
                axis,
                f"{{call}} moves no data, but {{0}} is S({shards[axis]}) on axis {{axis}}, and not "
                f"{dst}.",
                "The same shards would be taken for those of another tensor.",
                f"To move them, use redistribute with src=S({shards[axis]}).",
            )
        tail = entries[shards[axis]][-len(strict) :] if axis in shards else tuple(strict)
        if tail != tuple(strict):
            raise ShardOrderViolation(
                axis,
                "{call} removes axis {axis} from a dimension of {0} that other axes shard further.",
                "The shards that it joins are not neighbours in the full tensor.",
                "Remove the innermost axis first, or all of them at once in their order.",
            )
    entries = [tuple(axis for axis in entry if axis not in axes) for entry in entries]
    if conversion.unbound is not None:
        gone = entries.pop(conversion.unbound)
        if checked and (lost := [axis for axis in gone if setup.checks_shards(axis)]):
            raise ShardOrderViolation(
                lost[0],
                "{call} unbinds a dimension of {0} that is sharded over {axis}.",
                "No dimension of the result would be left for that axis to shard.",
                "Split it with dst=S(dim) instead.",
            )
    if conversion.stacked is not None:
        entries.insert(conversion.stacked, ())
    if isinstance(dst, S):
        entries[dst.dim] += axes
    return entries
