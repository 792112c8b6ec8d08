"""The local rules: each axis is typed by itself, from the types of the values that are read."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from regent._ir.axis_types import CONSTANT, EQUAL, ZERO, Axis, AxisType, AxisTypes, I, P, R, V
from regent._typecheck.facts import Facts, LazyFacts
from regent._typecheck.operands import CheckMode, Operand, Setup, Violation, untyped

_OWN_RANK = "Each rank holds one term of a sum"


def result_on(
    axis: Axis, operands: Sequence[Operand], read: Collection[int], facts: LazyFacts, setup: Setup
) -> AxisType | None:
    """The type on `axis` of what is computed from the operands at the positions `read`."""
    column: dict[int, AxisType] = {}
    for at in read:
        if typ := operands[at].types.on(axis):
            column[at] = typ
        elif setup.strict and not setup.gradual:
            raise untyped(axis, at)
    wanted = {at for at in column if setup.needs_grad(operands[at])}
    require_uniform(axis, column, wanted)
    partial = {at for at, typ in column.items() if typ is P}
    if partial:
        blank = {at for at in read if operands[at].types.blank or not operands[at].spec.numel}
        unread = set(range(len(operands))) - set(read)
        if _passes_sums(column, partial - blank, blank | unread, facts()):
            return P
        if partial - blank:
            raise _not_linear(axis, column, sorted(partial - blank), facts())
        column |= dict.fromkeys(partial, R)
    if V in column.values():
        return V
    # What needs no gradient adapts to what does, and a Python number to any tensor.
    tensors = [at for at in read if operands[at].types not in (CONSTANT, ZERO)]
    types = {column[at] for at in wanted or tensors or column if at in column}
    return I if types == {I} else R if types else None


def require_uniform(axis: Axis, column: Mapping[int, AxisType], wanted: Collection[int]) -> None:
    """Nothing sums the gradient of an I, so every rank has to use it in the same way."""
    for invariant in (at for at in wanted if column[at] is I):
        for at, typ in column.items():
            if typ in (V, P) or (typ is R and at in wanted):
                raise Violation(
                    axis,
                    "{call} mixes {0}, which is Invariant on axis {axis}, with {1}, which is "
                    f"{typ.value}.",
                    "Each rank would get only its own part of the gradient of {0}, and nothing "
                    "would add the parts up.",
                    culprits=[invariant, at],
                )


def _passes_sums(
    column: Mapping[int, AxisType], partial: set[int], spare: set[int], facts: Facts | None
) -> bool:
    """`spare` operands are zeros, empty or overwritten, so they may count as terms too."""
    if facts is None:
        return False
    others = {typ for at, typ in column.items() if at not in partial and at not in spare}
    varies = any(typ is V for typ in column.values())
    if facts.once and partial == facts.once and varies and others <= {V}:
        return True  # A bias that is itself a sum, added to the terms of a product.
    groups = (group | facts.once for group in facts.linear)
    return not varies and any(partial <= group <= partial | spare for group in groups)


def _not_linear(
    axis: Axis, column: Mapping[int, AxisType], partial: Sequence[int], facts: Facts | None
) -> Violation:
    first = partial[0]
    groups = [group | facts.once for group in facts.linear] if facts else []
    groups = [group for group in groups if first in group]
    varying = [at for at, typ in column.items() if typ is V]
    if groups and varying:
        return Violation(
            axis,
            "{call} mixes {0}, which is Partial on axis {axis}, with {1}, which is Varying.",
            _OWN_RANK + ", and each term would meet a different value.",
            culprits=[first, varying[0]],
        )
    for group in groups:
        if group >= set(partial) and (terms := sorted(group & column.keys() - set(partial))):
            return Violation(
                axis,
                "{call} adds {1} to {0}, which is Partial on axis {axis}.",
                _OWN_RANK + ", so {1} would be counted once for each rank.",
                culprits=[first, terms[0]],
            )
    if groups and len(partial) > 1:
        return Violation(
            axis,
            "{call} multiplies {0} by {1}, and both are Partial on axis {axis}.",
            _OWN_RANK + ", and the product of two sums is not the sum of the ranks' products.",
            culprits=partial[:2],
        )
    return Violation(
        axis,
        "{call} needs finished values, but {0} is Partial on axis {axis}.",
        _OWN_RANK + ", and {op}(a) + {op}(b) is not {op}(a + b).",
        culprits=[first],
    )


def written_on(
    axis: Axis,
    at: int,
    target: Operand,
    value: AxisType | None,
    setup: Setup,
    *,
    erased: bool,
    differentiable: bool,
) -> AxisType | None:
    """The type of `target` once a `value` is written to it. With `erased`, nothing of it stays."""
    types = target.types
    before = types.on(axis)
    if value is None or before is None or before is value:
        return value or before
    is_loose = axis in types.loose
    is_pinned = types.pinned and setup.check_mode is not CheckMode.TRANSPARENT
    is_fixed = (target.requires_grad or is_pinned) and not is_loose
    if P in (before, value):
        if is_fixed or not (types.blank or (erased and is_loose)):
            raise Violation(
                axis,
                f"{{call}} writes a value that is {value.value} on axis {{axis}} to {{0}}, which "
                f"is {before.value}.",
                "Its views, and what is left of it, would be taken for what they are not.",
                "Assign the result to a new name instead.",
                culprits=[at],
            )
        return value
    if before is V or (value in EQUAL and not differentiable):
        return before
    if is_fixed:
        raise Violation(
            axis,
            f"{{call}} would turn {{0}}, which has a gradient, from {before.value} to "
            f"{value.value} on axis {{axis}}.",
            "Its replicas would drift apart." if value is V else "Its gradient would be scaled.",
            "Assign the result to a new name instead.",
            culprits=[at],
        )
    return value


def require_unshared(
    at: int, before: AxisTypes, after: AxisTypes, aliases: Sequence[AxisTypes]
) -> None:
    """A cast shares its operand's memory, under types that a write must leave true."""
    for alias in aliases:
        for axis, typ in after.by_axis.items():
            theirs = alias.declared(axis)
            breaks = alias.by_axis.get(axis) in EQUAL and typ not in EQUAL
            if breaks or (theirs and before.on(axis) is not typ):
                raise Violation(
                    axis,
                    f"{{call}} would leave {{0}} {typ.value} on axis {{axis}}, but a cast shares "
                    f"its memory with a tensor that is {alias.by_axis[axis].value}.",
                    "The type of that tensor would no longer describe its data.",
                    "Write to a clone, or delete the other tensor first. A view at an index that "
                    "differs by rank is such a cast too: write with index_put or torch.where.",
                    culprits=[at],
                )
