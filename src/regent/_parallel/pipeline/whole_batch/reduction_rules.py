"""What an operator makes of operands that are reductions over the rows."""

from __future__ import annotations

import torch
from torch import Tensor

from regent._parallel.pipeline.whole_batch.dependence import (
    Formula,
    OperatorCall,
    Term,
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


def of_reductions(call: OperatorCall, share: float) -> Term | Formula:
    """`share` is the microbatch's fraction of the rows."""
    name, reduced = call.schema.functional_name, [each for each in call.operands if each.dependence]
    values = [each.dependence for each in reduced if isinstance(each.dependence, Term | Formula)]
    weight, nonlinear = getattr(values[0], "weight", 1.0), None
    if all(each.name in _ADDENDS.get(name, ()) for each in reduced):
        # What every microbatch adds alike counts once only if their weights add up to one.
        if _count_addends(call, _ADDENDS[name]) > len(reduced):
            weight = share
    elif len(reduced) > 1 or not _is_linear(call, reduced[0].name, reduced[0].tensor):
        divisor = call.operands[-1]
        if name == "div" and divisor.dependence and not divisor.tensor.requires_grad:
            nonlinear = mixed("the divisor is not computed from the batch alone", lacks_count=True)
        else:
            is_count = not any(each.tensor.requires_grad for each in reduced)
            nonlinear = mixed(f"{name} is not linear in a reduction over the rows", is_count)
    nonlinear = worst([nonlinear, *(getattr(value, "nonlinear", None) for value in values)])
    is_mean, doubt = all(value.is_mean for value in values), worst(v.doubt for v in values)
    # A mean of nothing is NaN, which would reach the gradient of whatever it is multiplied by.
    may_be_empty = torch.is_tensor(weight) and len(call.operands) > 1
    is_alike = all(isinstance(value, Term) and value.weighs(weight) for value in values)
    if is_alike and not nonlinear and not may_be_empty:
        return Term(weight, is_mean, doubt)
    return Formula(nonlinear, is_mean, doubt)


def _count_addends(call: OperatorCall, names: tuple[str, ...]) -> int:
    """Those that are not known to be zero."""
    tensors = [each for each in call.operands if each.name in names]
    count = sum(isinstance(n, int | float | complex) and n != 0 for n in map(call.named.get, names))
    return count + sum(bool(each.dependence) or not each.record.storage.is_zero for each in tensors)


def _is_linear(call: OperatorCall, name: str, operand: Tensor) -> bool:
    schema, output = call.schema, call.outputs[0]
    if call.named.get("rounding_mode") or output is None or output.dtype == torch.bool:
        return False
    if operand.is_floating_point() and not (output.is_floating_point() or output.is_complex()):
        return False
    return schema.is_view or _LINEAR.get(schema.functional_name, "") in (None, name)
