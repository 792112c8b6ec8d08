"""What the rule table says of one call, in terms of the operands that the type rules see."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import torch

import regent._sharding.ops  # noqa: F401
from regent._ir.schemas import Kwargs, Schema
from regent._ir.specs import Spec
from regent._sharding import rule
from regent._sharding.rule import Call, DimFactor, Factors
from regent._sharding.strategy import Parts, StrategySpace
from regent._typecheck.operands import is_inexact


class Facts(NamedTuple):
    #: The labels of each operand, by position. An operand that is absent has to be whole.
    inputs: Mapping[int, Parts]
    #: None for an output that is absent, or that nothing reads.
    outputs: Sequence[Parts | None]
    #: Sets of operands in which the call is jointly linear.
    linear: Sequence[frozenset[int]] = ()
    #: Terms, such as a bias, that are added to a product.
    once: frozenset[int] = frozenset()
    #: Labels that the kernel alone cannot work on in shards.
    whole: Collection[Hashable] = ()
    #: Labels that the call averages over.
    averaged: Collection[Hashable] = ()
    #: Whether an output that lacks a label is a sum over it.
    sums: bool = True
    #: Whether its average divides by a count that depends on the data.
    is_weighted: bool = False


#: Looking facts up takes the call's outputs, and few verdicts need them.
LazyFacts = Callable[[], Facts | None]


def look_up(
    schema: Schema, named: Kwargs, names: Sequence[str], outputs: Sequence[Spec | None] | None
) -> Facts | None:
    """`named` has a `Spec` for each tensor, and `names` says which argument each operand is."""
    function = rule.find(schema)
    if not outputs:
        return None
    call = Call(schema, named, outputs)
    remaining = list(enumerate(names))
    at = [remaining.pop([n for _, n in remaining].index(name))[0] for name in call.operand_names]
    try:
        factors = function(call) if function else _alias(call)
        if not isinstance(factors, Factors):
            return None
        space = StrategySpace(call, factors, ())
    except ValueError:  # The shapes do not fit, which the kernel will say better.
        return None

    def positions(operands: Sequence[rule.Operand]) -> frozenset[int]:
        return frozenset(at[index] for operand in operands for index in call.positions(operand))

    present = [spec for spec in outputs if spec]
    groups = [group for group in factors.linear if _keeps_sums(call, group, present)]
    return Facts(
        dict(zip(at, space.inputs, strict=True)),
        [
            parts if spec and index not in factors.unread else None
            for index, (parts, spec) in enumerate(zip(space.outputs, outputs, strict=True))
        ],
        [positions(group) for group in groups],
        positions(factors.once),
        [*factors.decompose_on, *factors.assisted, *factors.inseparable],
        factors.averaged,
        factors.reduction == "sum" and all(spec.dtype != torch.bool for spec in present),
        "ignore_index" in call.args,
    )


def _alias(call: Call) -> Factors | None:
    """For views that have no rule because they change nothing."""
    (output, *others), source = call.outputs, call.operands[:1]
    if not (call.op.is_view and source and output) or others or output is not source[0]:
        return None
    return Factors([rule.labels(output)], [rule.labels(output)], linear=[(0,)])


def _keeps_sums(call: Call, group: Sequence[rule.Operand], outputs: Sequence[Spec]) -> bool:
    """Rounding to another floating type is linear enough. Truncating to an integer is not."""
    sources = [call.operands[index].dtype for operand in group for index in call.positions(operand)]
    return all(
        output.dtype != torch.bool
        and (is_inexact(output.dtype) or not any(map(is_inexact, sources)))
        for output in outputs
    )


def of_einsum(
    equation: str, shapes: Sequence[Sequence[int]], linear: Sequence[frozenset[int]]
) -> Facts:
    """The facts that an equation states. ``_`` is a dimension that has to be whole."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if not arrow or len(terms) != len(shapes):
        raise ValueError(f"{equation!r} does not read 'inputs->output' for {len(shapes)} operands")

    def labels(term: str, spare: int) -> list[Hashable]:
        before, _, after = term.partition("...")
        if not all(letter.isalpha() or letter == "_" for letter in before + after):
            raise ValueError(f"{term!r} in {equation!r} may hold only letters, '_' and one '...'")
        middle = range(-spare, 0) if "..." in term else ()
        return [None if word == "_" else word for word in (*before, *middle, *after)]

    inputs, widest = {}, 0
    for position, (term, shape) in enumerate(zip(terms, shapes, strict=True)):
        spare = len(shape) - len(term.replace("...", ""))
        if spare < 0 or (spare and "..." not in term):
            raise ValueError(f"{term!r} in {equation!r} does not fit {len(shape)} dimensions")
        dims = zip(labels(term, spare), shape, strict=True)
        inputs[position] = [[DimFactor(*dim)] for dim in dims]
        widest = max(widest, spare)
    known = {part.label for dims in inputs.values() for (part,) in dims}
    if unknown := set(labels(right, widest)) - known - {None}:
        raise ValueError(f"the output of {equation!r} has {unknown.pop()!r}, and no input does")
    return Facts(inputs, [[[DimFactor(label, 2)] for label in labels(right, widest)]], linear)
