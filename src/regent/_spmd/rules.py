"""Operations on types alone, from which an ``spmd_typecheck`` hook is composed.

Each takes tensors or `NdimWithSpmdType` values, touches no data, and returns the latter.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from regent._common.errors import SpmdTypeError
from regent._ir.axis_types import UNTYPED, AxisTypes, P, V
from regent._ir.specs import CPU, Spec
from regent._sharding.placements import Placement, S
from regent._spmd import type_annotations, type_errors
from regent._spmd.adapters import adapter_of, operand_of
from regent._spmd.debug import replicas
from regent._typecheck import conversions
from regent._typecheck.conversions import EXCHANGE, GATHER, PICK, PLACE, SCATTER, Conversion
from regent._typecheck.facts import of_einsum
from regent._typecheck.operands import Operand, Partition, Setup, Typed, Violation
from regent._typecheck.operators import type_values

__all__ = [
    "NdimWithSpmdType",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "convert",
    "einsum",
    "ignore",
    "output",
    "reduce_scatter",
    "reinterpret",
]

T = TypeVar("T")


@dataclass(frozen=True)
class NdimWithSpmdType:
    """A value as the checker sees it: a number of dimensions, and its types."""

    ndim: int
    kinds: AxisTypes = UNTYPED
    partition: Partition = None
    #: A tensor that it was derived from, which says on what mesh it is.
    source: Tensor | None = field(default=None, repr=False, compare=False)


Value = Tensor | NdimWithSpmdType


def _operand(value: object, name: str) -> Operand:
    if isinstance(value, Tensor):
        type_annotations.account_for(value)
        return operand_of(value, name)
    if not isinstance(value, NdimWithSpmdType):
        raise TypeError(f"expected a tensor or the result of a rule, got {type(value).__name__}")
    spec = Spec((2,) * value.ndim, None, torch.float32, CPU)
    return Operand(name, spec, value.kinds, value.partition, value.kinds.pinned)


def _derive(
    name: str,
    values: Sequence[Value],
    rule: Callable[[Sequence[Operand], Tensor, Setup], tuple[int, Typed]],
    out: Tensor | None,
) -> Value:
    operands = [_operand(value, f"operand {at}") for at, value in enumerate(values)]
    sources = [value if isinstance(value, Tensor) else value.source for value in values]
    source = next((tensor for tensor in sources if tensor is not None), None)
    source = torch.empty(0, device="meta") if source is None else source
    try:
        ndim, typed = rule(operands, source, adapter_of(source).setup(source))
    except Violation as violation:
        raise type_errors.error(violation, f"rules.{name}", values, operands) from None
    result = NdimWithSpmdType(ndim, *typed, source)
    return result if out is None else output(out, result)


def einsum(
    equation: str,
    *operands: Value,
    linear_in: Sequence[int | Sequence[int]] = (),
    out: Tensor | None = None,
) -> Value:
    """The type of a computation that is shaped as `equation`, such as ``"mk,nk->mn"``.

    A letter that the output lacks is summed over, ``_`` is a dimension that has to be whole, and
    ``...`` passes dimensions through.

    Args:
        linear_in: The operands that may be P: ``(0, 1)`` each alone, ``((0, 1),)`` both at once.
        out: A real result to give the type to, which is then returned.
    """
    groups = [frozenset([group] if isinstance(group, int) else group) for group in linear_in]
    if any(at not in range(len(operands)) for group in groups for at in group):
        count = len(operands)
        raise ValueError(f"linear_in={linear_in} names an operand that is not among {count}")

    def rule(given: Sequence[Operand], source: Tensor, setup: Setup) -> tuple[int, Typed]:
        facts = of_einsum(equation, [operand.spec.shape for operand in given], groups)
        return len(facts.outputs[0] or ()), type_values(given, facts, setup)

    return _derive("einsum", operands, rule, out)


def _converted(
    function: str, x: Value, axis: object, src: Placement, dst: Placement, out: Tensor | None
) -> Value:
    def rule(given: Sequence[Operand], source: Tensor, setup: Setup) -> tuple[int, Typed]:
        ndim = len(given[0].spec.shape)
        start, goal = (conversions.normal(side, ndim) for side in (src, dst))
        row = conversions.find(function, start, goal)
        stacks = not (isinstance(src, S) or isinstance(dst, S))
        stacked = 0 if stacks and row.forward in (GATHER, PLACE, EXCHANGE) else None
        unbound = 0 if stacks and row.forward in (SCATTER, PICK, EXCHANGE) else None
        conversion = Conversion(function, start, goal, row, stacked, unbound)
        axes = adapter_of(source).resolve(source, axis)
        _, typed = conversions.type_conversion(conversion, given[0], axes, setup)
        return ndim + (stacked is not None) - (unbound is not None), typed

    return _derive(function, [x], rule, out)


def all_reduce(
    x: Value, axis: object, *, src: Placement = P, dst: Placement, out: Tensor | None = None
) -> Value:
    """The type of ``spmd.all_reduce``."""
    return _converted("all_reduce", x, axis, src, dst, out)


def all_gather(
    x: Value, axis: object, *, src: Placement = V, dst: Placement, out: Tensor | None = None
) -> Value:
    """The type of ``spmd.all_gather``."""
    return _converted("all_gather", x, axis, src, dst, out)


def reduce_scatter(
    x: Value, axis: object, *, src: Placement = P, dst: Placement = V, out: Tensor | None = None
) -> Value:
    """The type of ``spmd.reduce_scatter``."""
    return _converted("reduce_scatter", x, axis, src, dst, out)


def all_to_all(
    x: Value, axis: object, *, src: Placement = V, dst: Placement = V, out: Tensor | None = None
) -> Value:
    """The type of ``spmd.all_to_all``."""
    return _converted("all_to_all", x, axis, src, dst, out)


def convert(
    x: Value, axis: object, *, src: Placement, dst: Placement, out: Tensor | None = None
) -> Value:
    """The type of ``spmd.convert``."""
    return _converted("convert", x, axis, src, dst, out)


def reinterpret(
    x: Value, axis: object, *, src: Placement, dst: Placement, out: Tensor | None = None
) -> Value:
    """The type of ``spmd.reinterpret``."""
    return _converted("reinterpret", x, axis, src, dst, out)


def ignore(*tensors: Tensor | None) -> None:
    """Declare that these arguments take no part in the value of any output."""
    type_annotations.account_for(*tensors)


def output(out: T, typed: object) -> T:
    """Give the real result `out`, or each of a sequence of them, the types of `typed`."""
    if isinstance(out, list | tuple):
        if not isinstance(typed, list | tuple) or len(typed) != len(out):
            raise SpmdTypeError(f"{len(out)} outputs need as many types, got {typed!r}")
        for pair in zip(out, typed, strict=True):
            output(*pair)
    elif isinstance(out, Tensor):
        if typed is None:
            raise SpmdTypeError("an output is a tensor, and the hook gives no type for it")
        operand = _operand(typed, "type")
        if len(operand.spec.shape) != out.dim():
            raise SpmdTypeError(
                f"the output has {out.dim()} dimensions, and its type has {len(operand.spec.shape)}"
            )
        type_annotations.account_for(out)
        types = operand.types.but(blank=False, pinned=out.requires_grad)
        adapter_of(out).assign(out, Typed(types, operand.partition), "returns it")
        replicas.check(out, "the hook")
    return out
