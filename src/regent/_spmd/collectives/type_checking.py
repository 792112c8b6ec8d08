"""Check a collective or a cast, run it, and type its result."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from regent import _torch
from regent._common.call_sites import call_site
from regent._ir.axis_types import UNTYPED, Axis, AxisTypes, P, R, V
from regent._spmd import type_errors
from regent._spmd.adapters import PLAIN, TensorAdapter, adapter_of, is_remote, is_typed
from regent._spmd.axis_groups import AxisGroup
from regent._spmd.collectives import execution
from regent._spmd.collectives.execution import CollectiveStep, Differentiable, Run
from regent._spmd.collectives.transforms import LinearMap
from regent._spmd.context import checker, enforcing, unchecked
from regent._spmd.debug import replicas, rerun
from regent._typecheck import axes as mesh_axes
from regent._typecheck import conversions, local
from regent._typecheck.conversions import GATHER, KEEP, SCATTER, SUM, Conversion
from regent._typecheck.operands import CheckMode, Operand, Setup, Typed, Violation, is_inexact


@functools.lru_cache(maxsize=4096)
def _type_conversion(
    conversion: Conversion, operand: Operand, axes: tuple[Axis, ...], setup: Setup
) -> tuple[AxisTypes, Typed]:
    if setup.check_mode is not CheckMode.UNCHECKED:
        mesh_axes.require_orthogonal([*axes, *operand.types.by_axis])
    return conversions.type_conversion(conversion, operand, axes, setup)


def axis_group_of(tensor: Tensor, axis: object) -> AxisGroup:
    return (PLAIN.group if torch.compiler.is_compiling() else rerun.axis_group_of)(tensor, axis)


def apply(
    conversion: Conversion,
    step: CollectiveStep,
    axis: object,
    group: AxisGroup,
    in_place: bool,
    x: Tensor,
) -> Tensor:
    _require_backward_dtype(conversion.function, step, x)
    if _torch.is_transforming():
        return _under_transform(conversion, step, axis, group, in_place, x)
    is_noop = conversion.row is conversions.UNCHANGED and step.is_identity(x.dtype)
    if torch.compiler.is_compiling() or not (is_remote(x) or checker.checking or is_typed(x)):
        return x if is_noop else _run(step, group, execution.run, x, in_place)
    adapter = adapter_of(x)
    axes, operand, setup = adapter.resolve(x, axis), adapter.operand(x), adapter.setup(x)
    is_checked = adapter.is_checked(x) and enforcing()
    setup = setup if is_checked else setup._replace(check_mode=CheckMode.UNCHECKED)

    def check(operands: Sequence[Operand]) -> tuple[AxisTypes, Typed]:
        return _type_conversion(conversion, operands[0], axes, setup)

    try:
        used, typed = check([operand])
        if is_checked and (step.op_dtype or step.out_dtype):
            _require_untruncated(step, operand, axes, typed.types)
        if in_place and is_checked and not setup.needs_grad(operand):
            typed = overwritten(adapter, x, operand, typed)
    except Violation as violation:
        raise type_errors.error(
            violation, conversion.function, [x], [operand], check, setup
        ) from None
    if is_checked:
        adapter.use(x, used)
    if is_noop:
        return x
    if in_place and setup.needs_grad(operand):
        return copy_back(adapter, x, apply(conversion, step, axis, group, False, x))
    with unchecked():
        result = _run(step, group, functools.partial(_run_typed, axes), x, in_place)
        if not in_place and step.is_identity(x.dtype):
            adapter.separate(result)
    is_paused = checker.check_mode is CheckMode.UNCHECKED or not adapter.is_checked(x)
    if is_paused and not in_place:
        typed = Typed(typed.types.loosened() if adapter.is_remote else UNTYPED)
    if not in_place or adapter.covers(x):
        note = f"calls {conversion.function}"
        adapter.assign(result, typed, note, [x])
        # The step has typed it already, which hides the change from `assign`.
        storage = adapter.metadata(result).storage
        storage.origins = {**storage.origins, **dict.fromkeys(axes, (call_site(), note))}
    if checker.debug and is_checked:
        replicas.check(result, conversion.function)
    return result


def _under_transform(
    conversion: Conversion,
    step: CollectiveStep,
    axis: object,
    group: AxisGroup,
    in_place: bool,
    x: Tensor,
) -> Tensor:
    again = functools.partial(apply, conversion, step._replace(async_op=False), axis, group)
    if _torch.is_vmap_innermost():  # No dimension is negative, so a last one shifts none.
        return _torch.beneath_vmap(functools.partial(again, in_place), x)
    run: Run = execution.run
    if is_typed(inner := _torch.unwrapped(x)):
        run = functools.partial(_run_typed, adapter_of(inner).resolve(inner, axis))
    result = LinearMap(step, group, run, functools.partial(again, False))(x)
    return x.copy_(result) if in_place else result


def _require_backward_dtype(function: str, step: CollectiveStep, x: Tensor) -> None:
    backward = step.backward(x.dtype)
    needs_grad = x.requires_grad and torch.is_grad_enabled()
    if needs_grad and step.adjoint in (SUM, SCATTER) and backward.op_dtype is None:
        for dtype in (x.dtype, *step.dtypes(x.dtype), backward.out_dtype):
            if dtype is not None and dtype.itemsize < 4:
                raise ValueError(
                    f"the backward of this {function} sums gradients over the ranks, and {dtype} "
                    "would round them. Choose the dtype of that sum, as in "
                    "backward_options={'op_dtype': torch.float32}."
                )


def _require_untruncated(
    step: CollectiveStep, operand: Operand, axes: Sequence[Axis], after: AxisTypes
) -> None:
    """The dtype options are casts, and the terms of a sum cannot be cast to integers."""
    source = operand.spec.dtype
    working, out = step.dtypes(source)
    terms = [*operand.types.axes(P), *(axes if step.action in (SUM, SCATTER) else ())]
    left = [axis for axis in terms if after.on(axis) is P]
    for dtype, pending in ((working, terms), (out, left)):
        truncates = is_inexact(source) and not is_inexact(dtype)
        if pending and (truncates or dtype == torch.bool != source):
            raise Violation(
                pending[0],
                f"{{call}} casts {{0}} to {dtype} while a sum is pending on axis {{axis}}.",
                "Each rank would round its own term, and those do not add up to the rounded sum.",
                "Cast it after the sum is finished.",
            )


def _run(step: CollectiveStep, group: AxisGroup, run: Run, x: Tensor, in_place: bool) -> Tensor:
    if x.requires_grad and torch.is_grad_enabled():
        result: Tensor = Differentiable.apply(x, step, group, run)
        return x.copy_(result) if in_place else result
    if in_place:
        group.all_reduce(x, in_place=True)
        return x
    result = run(step, group, x)
    return x.detach() if result is x else result


def _run_typed(
    axes: Sequence[Axis], step: CollectiveStep, group: AxisGroup, tensor: Tensor
) -> Tensor:
    """Type the result by what the step does to the data, which is all that backward needs."""
    adapter = adapter_of(tensor)
    with unchecked():
        result = execution.run(step, group, tensor)
    if result is not tensor and (adapter.is_remote or adapter.tracks_backward()):
        typ, moves = R if step.action in (SUM, GATHER) else V, step.action != KEEP
        types = adapter.typed(tensor).types.but(blank=False, pinned=False)
        adapter.store(result, types.declare(dict.fromkeys(axes, typ)) if moves else types)
    return result


def overwritten(adapter: TensorAdapter, x: Tensor, operand: Operand, typed: Typed) -> Typed:
    """The types of `x` once a collective that autograd does not see has given it `typed`."""
    before = operand.types
    retyped = [axis for axis, typ in typed.types.by_axis.items() if before.on(axis) is not typ]
    is_owned = before.pinned and all(before.on(axis) is V for axis in retyped)
    if is_owned and x.requires_grad and x.is_leaf and not torch.is_grad_enabled():
        return operand.typed  # Each rank's parameter keeps its own gradient, equal or not.
    if retyped and not operand.covers and not before.blank:
        raise Violation(
            retyped[0],
            "{call} would retype a part of a larger tensor on axis {axis}, and not the rest.",
            "A tensor and its views have one type, and it would be wrong for one of them.",
            "Reduce the whole tensor, or reduce out of place.",
        )
    local.require_unshared(0, before, typed.types, adapter.overlapping(x))
    is_severed = before.severed or (bool(retyped) and before.pinned)
    return typed._replace(types=typed.types.but(pinned=before.pinned, severed=is_severed))


def copy_back(adapter: TensorAdapter, x: Tensor, result: Tensor) -> Tensor:
    """In place, where autograd is to know. The views of `x` follow its new history."""
    operand, typed = adapter.operand(x), adapter.typed(result)
    try:
        overwritten(adapter, x, operand, typed)
    except Violation as violation:
        if enforcing():
            raise type_errors.error(violation, "all_reduce", [x], [operand]) from None
    with unchecked():
        x.copy_(result)
    adapter.assign(x, typed, "calls all_reduce", [result])
    return x
