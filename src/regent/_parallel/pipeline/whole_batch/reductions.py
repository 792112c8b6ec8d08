"""What an operator makes of operands that are reductions over the rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from regent._ir.schemas import Schema
from regent._parallel.pipeline.whole_batch.dependence import (
    Formula,
    Mixed,
    Term,
    TrackedOperand,
    mixed,
    worst,
)

PRODUCTS = {"mm", "bmm", "mv", "dot", "vdot"}
#: These are linear in any one operand, or in the one that is named.
_LINEAR = {
    **dict.fromkeys(("mul", *PRODUCTS)),
    **dict.fromkeys(("div", "neg", "clone", "_to_copy", "sum", "mean", "cumsum", "trace"), "self"),
    **dict.fromkeys(("index", "index_select", "gather", "masked_select", "flip", "roll"), "self"),
    **dict.fromkeys(("repeat", "_unsafe_view", "tril", "triu"), "self"),
}
#: These are linear in the named arguments together.
_ADDENDS = {
    **dict.fromkeys(("add", "sub", "rsub", "where"), ("self", "other")),
    **dict.fromkeys(("stack", "cat"), ("tensors",)),
    "lerp": ("self", "end"),
    "masked_fill": ("self", "value"),
    "index_put": ("self", "values"),
    "copy": ("src",),
    "fill": ("value",),
}


def of_reductions(
    schema: Schema,
    named: Mapping[str, Any],
    operands: Sequence[TrackedOperand],
    output: torch.Tensor | None,
    share: float,
) -> Term | Formula:
    """`share` is the microbatch's fraction of the rows."""
    name, reduced = schema.functional_name, [each for each in operands if each.dependence]
    values: list[Any] = [each.dependence for each in reduced]
    weight, nonlinear = getattr(values[0], "weight", 1.0), None
    if all(each.name in _ADDENDS.get(name, ()) for each in reduced):
        # What every microbatch adds alike counts once only if their weights add up to one.
        if _count_addends(name, named, operands) > len(reduced):
            weight = share
    elif len(reduced) > 1 or not _is_linear(schema, named, reduced[0], output):
        nonlinear = _why_nonlinear(name, operands)
    nonlinear = worst([nonlinear, *(getattr(value, "nonlinear", None) for value in values)])
    is_mean, doubt = all(value.is_mean for value in values), worst(v.doubt for v in values)
    # A mean of nothing is NaN, which would reach the gradient of whatever it is multiplied by.
    may_be_empty = torch.is_tensor(weight) and len(operands) > 1
    is_alike = all(isinstance(value, Term) and value.weighs(weight) for value in values)
    if is_alike and not nonlinear and not may_be_empty:
        return Term(weight, is_mean, doubt)
    return Formula(nonlinear, is_mean, doubt)


def _count_addends(name: str, named: Mapping[str, Any], operands: Sequence[TrackedOperand]) -> int:
    """Those that are not known to be zero."""
    tensors = [each for each in operands if each.name in _ADDENDS[name]]
    numbers = [named.get(key) for key in _ADDENDS[name]]
    count = sum(isinstance(number, int | float | complex) and number != 0 for number in numbers)
    return count + sum(bool(each.dependence) or not each.is_zero for each in tensors)


def _is_linear(
    schema: Schema, named: Mapping[str, Any], operand: TrackedOperand, output: torch.Tensor | None
) -> bool:
    if named.get("rounding_mode") or output is None or output.dtype == torch.bool:
        return False
    if operand.tensor.is_floating_point() and not (
        output.is_floating_point() or output.is_complex()
    ):
        return False
    return schema.is_view or _LINEAR.get(schema.functional_name, "") in (None, operand.name)


def _why_nonlinear(name: str, operands: Sequence[TrackedOperand]) -> Mixed:
    if name == "div" and operands[-1].dependence and not operands[-1].tensor.requires_grad:
        return mixed("the divisor is not computed from the batch alone", lacks_count=True)
    is_count = not any(each.dependence and each.tensor.requires_grad for each in operands)
    return mixed(f"{name} is not linear in a reduction over the rows", is_count)
