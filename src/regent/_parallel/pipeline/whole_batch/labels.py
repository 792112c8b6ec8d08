"""Follow the rows through an operator by the labels of its sharding rule.

Microbatches split the rows as data parallelism does, so those rules already say which operators
keep rows apart.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from regent._ir.schemas import Schema
from regent._ir.specs import Spec
from regent._sharding.rule import Call, Factors, find

Dims: TypeAlias = tuple[tuple[int, int], ...]
MIXES, REDUCES = "mixes", "reduces"


class _Shape(NamedTuple):
    """All that a rule may know of a tensor here. It is quicker to make than a `Spec`."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


def _frozen(value: Any, is_runtime: bool = False) -> Any:
    if isinstance(value, torch.Tensor):
        return _Shape(value.shape, value.dtype, value.device)
    if isinstance(value, list | tuple):
        return tuple([_frozen(item, is_runtime) for item in value])
    if isinstance(value, torch.Generator):
        return None
    return type(value)() if is_runtime and isinstance(value, int | float) else value


def _thawed(value: Any) -> Any:
    if isinstance(value, _Shape):
        return Spec(value.shape, None, value.dtype, value.device)
    return tuple(map(_thawed, value)) if type(value) is tuple else value


def _labels(dim: Any) -> list[tuple[Any, int]]:
    """The labels of one dimension, each with the size of the factors before it."""
    if not isinstance(dim, list):
        return [] if dim is None else [(dim, 1)]
    sizes = [part.size for part in dim]
    return [(p.label, math.prod(sizes[:at])) for at, p in enumerate(dim) if p.label is not None]


def follow(
    schema: Schema,
    named: Mapping[str, Any],
    outputs: Sequence[torch.Tensor | None],
    dims: tuple[Dims, ...],
) -> Any:
    """Each output's `Rows.dims`, `MIXES` or `REDUCES`. None if no rule covers the call."""
    frozen = tuple((k, _frozen(v, schema.runtime_names[k])) for k, v in named.items())
    return _follow(schema, frozen, _frozen(outputs), dims)


@functools.lru_cache(maxsize=4096)
def _follow(
    schema: Schema,
    named: tuple[tuple[str, Any], ...],
    outputs: tuple[_Shape | None, ...],
    dims: tuple[Dims, ...],
) -> Any:
    rule, call = find(schema), Call(schema, dict(_thawed(named)), _thawed(outputs))
    factors = rule(call) if rule and any(dims) and len(call.operands) == len(dims) else None
    if not isinstance(factors, Factors):
        return None
    inputs: Any = factors.inputs
    if isinstance(inputs, Mapping):
        inputs = [inputs.get(name) for name in call.operand_names]
    common: dict[Any, int] | None = None
    for at, candidates in enumerate(dims):
        if candidates:
            labelled = inputs[at] if at < len(inputs) else None
            own = [(_labels(labelled[dim])[:1], n) for dim, n in candidates] if labelled else []
            found = {label: n for first, n in own for label, _ in first}
            is_single = all(call.operands[at].shape[dim] == 1 for dim, _ in candidates)
            if not found and is_single and call.operand_names[at].startswith("attn_"):
                continue  # The rule takes a mask of one row for one that broadcasts.
            common = found if common is None else {k: n for k, n in common.items() if k in found}
    if not common:
        return MIXES

    def places(output: Any, labels: Mapping[Any, int]) -> Dims:
        numbered = enumerate(output or (), -len(output or ()))
        each = [(at, label, before) for at, dim in numbered for label, before in _labels(dim)]
        return tuple((at, before * labels[label]) for at, label, before in each if label in labels)

    if not factors.outputs or not places(factors.outputs[0], common):
        return REDUCES
    apart = {label: n for label, n in common.items() if label not in factors.pieces_for}
    return [places(output, apart) for output in factors.outputs] if apart else MIXES
