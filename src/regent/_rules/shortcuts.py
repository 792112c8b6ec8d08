"""Predict the commonest operators without FakeTensor, which takes milliseconds a call.

A shortcut answers only for plain cases. Anything else, an invalid call included, is left to
the general prediction.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from regent._base import torch_private
from regent._rules.outputs import Output, describe, fresh
from regent._rules.schemas import Schema
from regent._rules.specs import CPU, Spec, broadcast, contiguous_strides

#: Their results are the same on the meta device as on any other.
_DEVICE_BLIND = {
    *("view", "_unsafe_view", "t", "transpose", "permute", "expand", "unsqueeze", "squeeze"),
    *("select", "slice", "mm", "bmm", "addmm"),
}


def sole_output(schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Output | None:
    """The one tensor that a call which writes nothing returns, if that is easy to tell."""
    specs = [value for value in args if isinstance(value, Spec)]
    if (
        not (schema.is_aten and specs and len(schema.returns) == 1)
        or any(isinstance(value, Spec) for value in kwargs.values())
        or any(s.device != specs[0].device or s.conj or s.neg or not s.numel for s in specs)
    ):
        return None
    try:
        with torch_private.no_dispatch():
            if schema.name in _DEVICE_BLIND:
                return _on_meta(schema, args, kwargs, specs)
            if torch.Tag.pointwise in schema.op.tags and not schema.random:
                return _elementwise(schema, args, kwargs, specs)
    except Exception:
        return None
    return None


def _call(schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any], operands: Any) -> Any:
    feed = iter(operands)
    return schema.op(*[next(feed) if isinstance(a, Spec) else a for a in args], **kwargs)


def _on_meta(
    schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any], specs: Sequence[Spec]
) -> Output | None:
    operands = [spec.empty("meta") for spec in specs]
    result = _call(schema, args, kwargs, operands)
    if any(spec.dtype != result.dtype for spec in specs):
        return None
    (output,) = describe([result], operands)
    return output._replace(spec=Spec(result.shape, result.stride(), result.dtype, specs[0].device))


def _elementwise(
    schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any], specs: Sequence[Spec]
) -> Output | None:
    """The real kernel gives the dtype, on one element. Contiguous operands give the strides."""
    if "memory_format" in kwargs or any(s.strides != contiguous_strides(s.shape) for s in specs):
        return None
    operands = [torch.ones([1] * len(s.shape), dtype=s.dtype, device=CPU) for s in specs]
    result = _call(schema, args, kwargs, operands)
    shape = broadcast([spec.shape for spec in specs])
    if result.dim() != len(shape) or describe([result], operands)[0].storage < len(specs):
        return None
    return fresh(Spec(shape, None, result.dtype, specs[0].device), len(specs))
