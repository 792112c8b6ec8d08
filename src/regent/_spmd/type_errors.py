"""Turn a `Violation` of the type rules into an `SpmdTypeError`, and trim its traceback."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import ParamSpec, TypeVar

from torch import Tensor

from regent._common.call_sites import full_site, user_line
from regent._common.errors import SpmdTypeError
from regent._spmd.adapters import TensorAdapter, adapter_of, shared_types_of
from regent._spmd.context import checker
from regent._spmd.error_messages import Rule, ViolationReport
from regent._typecheck.axes import MeshAxis
from regent._typecheck.operands import Operand, Setup, Violation

T = TypeVar("T")
Params = ParamSpec("Params")


def error(
    violation: Violation,
    op: str,
    tensors: Sequence[object],
    operands: Sequence[Operand] | None = None,
    retry: Rule[object] | None = None,
    setup: Setup | None = None,
    written: Collection[int] = (),
) -> SpmdTypeError:
    """`operands` describe `tensors`, and then any numbers. `retry` lets fixes be tried."""
    if operands is None:
        real = [tensor for tensor in tensors if isinstance(tensor, Tensor)]
        operands = [TensorAdapter.operand(adapter_of(tensor), tensor) for tensor in real]
    report = ViolationReport(violation, op, tensors, operands, shared_types_of)
    if not (tensors and isinstance(first := tensors[0], Tensor)):
        return report.error(())
    adapter, axis, offered = adapter_of(first), violation.axis, []
    if retry and setup and axis is not None:
        ranks = axis.size() if isinstance(axis, MeshAxis) else adapter.group(first, axis).size
        offered = report.fixes(retry, setup, written, ranks)
    return report.error(adapter.axes(first), offered)


def enforce(
    rule: Rule[T], op: str, tensors: Sequence[object], operands: Sequence[Operand], setup: Setup
) -> T:
    """``rule(operands)``. A violation becomes an error, with the fixes that `rule` accepts."""
    try:
        return rule(operands)
    except Violation as violation:
        raise error(violation, op, tensors, operands, rule, setup) from None


def error_at_caller(problem: str, remedy: str) -> SpmdTypeError:
    return SpmdTypeError(f"{problem}\n  {user_line(full_site())}\n{remedy}")


def without_frames(failure: SpmdTypeError) -> SpmdTypeError:
    """`failure`, to be raised again with none of the frames below the one that caught it."""
    return failure.with_traceback(None) if checker.filters_tracebacks else failure


def boundary(function: Callable[Params, T]) -> Callable[Params, T]:
    """Hide the frames that a type error passes inside `function`."""

    @functools.wraps(function)
    def guarded(*args: Params.args, **kwargs: Params.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except SpmdTypeError as failure:
            raise without_frames(failure)  # noqa: B904

    return guarded
