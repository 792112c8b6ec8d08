"""Check a collective or a cast, run it, and type its result."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from regent._common.call_sites import call_site
from regent._ir.types import UNTYPED, Axis, AxisTypes, P, R, V
from regent._spmd import replicas, reports, reruns, steps
from regent._spmd.ambient import enforcing, here, unchecked
from regent._spmd.plain import PLAIN
from regent._spmd.settings import AxisGroup, Setting, setting_of
from regent._spmd.steps import CollectiveStep, Differentiable, Stepper
from regent._typecheck import axes as mesh_axes
from regent._typecheck import conversions, local
from regent._typecheck.conversions import GATHER, KEEP, SCATTER, SUM, Conversion
from regent._typecheck.operands import CheckMode, Operand, Setup, Typed, Violation


@functools.lru_cache(maxsize=4096)
def _type_conversion(
    conversion: Conversion, operand: Operand, axes: tuple[Axis, ...], setup: Setup
) -> tuple[AxisTypes, Typed]:
    if setup.check_mode is not CheckMode.UNCHECKED:
        mesh_axes.require_orthogonal([*axes, *operand.types.by_axis])
    return conversions.type_conversion(conversion, operand, axes, setup)


def team_of(tensor: Tensor, axis: Any) -> AxisGroup:
    return (PLAIN.team if torch.compiler.is_compiling() else reruns.team_of)(tensor, axis)


def apply(
    conversion: Conversion,
    step: CollectiveStep,
    x: Tensor,
    axis: Any,
    team: AxisGroup,
    in_place: bool,
) -> Tensor:
    is_noop = conversion.row is conversions.UNCHANGED and step.is_identity(x.dtype)
    if torch.compiler.is_compiling() or not _is_watched(x):
        return x if is_noop else _run(step, Stepper(team, steps.run), x, in_place)
    setting = setting_of(x)
    axes, operand = setting.resolve(x, axis), setting.operand(x)
    setup = setting.setup(x)
    is_checked = setting.is_checked(x) and enforcing()
    setup = setup if is_checked else setup._replace(check_mode=CheckMode.UNCHECKED)

    def judge(operands: Sequence[Operand]) -> tuple[AxisTypes, Typed]:
        return _type_conversion(conversion, operands[0], axes, setup)

    try:
        used, typed = judge([operand])
        if is_checked and (step.op_dtype or step.out_dtype):
            _require_untruncated(step, operand, axes, typed.types)
        if in_place and is_checked and not setup.needs_grad(operand):
            typed = overwritten(setting, x, operand, typed)
    except Violation as violation:
        raise reports.error(violation, conversion.function, [x], [operand], judge, setup) from None
    if is_checked:
        setting.use(x, used)
    if is_noop:
        return x
    if in_place and setup.needs_grad(operand):
        return copy_back(setting, x, apply(conversion, step, x, axis, team, False))
    with unchecked():
        result = _run(step, Stepper(team, functools.partial(_run_typed, axes)), x, in_place)
        if not in_place and step.is_identity(x.dtype):
            setting.separate(result)
    is_paused = here.check_mode is CheckMode.UNCHECKED or not setting.is_checked(x)
    if is_paused and not in_place:
        typed = Typed(typed.types.loosened() if setting.gradual else UNTYPED)
    if not in_place or setting.covers(x):
        note = f"calls {conversion.function}"
        setting.assign(result, typed, note, [x])
        storage = setting.label(
            result
        ).storage  # The step has typed it already, which hides the change.
        storage.origins = {**storage.origins, **dict.fromkeys(axes, (call_site(), note))}
    if here.debug and is_checked:
        replicas.check(result, conversion.function)
    return result


def _require_untruncated(
    step: CollectiveStep, operand: Operand, axes: Sequence[Axis], after: AxisTypes
) -> None:
    """The dtype options are casts, and the terms of a sum cannot be cast to integers."""
    source = operand.spec.dtype
    working, out = step.dtypes(source)
    terms = [*operand.types.axes(P), *(axes if step.action in (SUM, SCATTER) else ())]
    left = [axis for axis in terms if after.on(axis) is P]
    for dtype, pending in ((working, terms), (out, left)):
        truncates = _is_inexact(source) and not _is_inexact(dtype)
        if pending and (truncates or dtype == torch.bool != source):
            raise Violation(
                pending[0],
                [0],
                f"{{call}} casts {{0}} to {dtype} while a sum is pending on axis {{axis}}.",
                "Each rank would round its own term, and those do not add up to the rounded sum.",
                "Cast it after the sum is finished.",
            )


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _is_watched(tensor: Tensor) -> bool:
    setting = setting_of(tensor)
    return setting.gradual or here.checking or setting.is_typed(tensor)


def _run(step: CollectiveStep, stepper: Stepper, x: Tensor, in_place: bool) -> Tensor:
    if x.requires_grad and torch.is_grad_enabled():
        result: Tensor = Differentiable.apply(x, step, stepper)
        return x.copy_(result) if in_place else result
    if in_place:
        stepper.team.sum(x, in_place=True)
        return x
    result = stepper.run(step, stepper.team, x)
    return x.detach() if result is x else result


def _run_typed(
    axes: Sequence[Axis], step: CollectiveStep, team: AxisGroup, tensor: Tensor
) -> Tensor:
    """Type the result by what the step does to the data, which is all that backward needs."""
    setting = setting_of(tensor)
    with unchecked():
        result = steps.run(step, team, tensor)
    if result is not tensor and (setting.gradual or setting.tracks_backward()):
        kind = R if step.action in (SUM, GATHER) else V
        types = setting.typed(tensor).types.but(blank=False, pinned=False)
        setting.store(
            result, types if step.action == KEEP else types.declare(dict.fromkeys(axes, kind))
        )
    return result


def overwritten(setting: Setting, x: Tensor, operand: Operand, typed: Typed) -> Typed:
    """The types of `x` once a collective that autograd does not see has given it `typed`."""
    before = operand.types
    changed = [axis for axis, kind in typed.types.by_axis.items() if before.on(axis) is not kind]
    is_owned = before.pinned and all(before.on(axis) is V for axis in changed)
    if is_owned and x.requires_grad and x.is_leaf and not torch.is_grad_enabled():
        return operand.typed  # Each rank's parameter keeps its own gradient, equal or not.
    if changed and not operand.covers and not before.blank:
        raise Violation(
            changed[0],
            [0],
            "{call} would retype a part of a larger tensor on axis {axis}, and not the rest.",
            "A tensor and its views have one type, and it would be wrong for one of them.",
            "Reduce the whole tensor, or reduce out of place.",
        )
    local.require_unshared(0, before, typed.types, setting.overlapping(x))
    is_severed = before.severed or (bool(changed) and before.pinned)
    return typed._replace(types=typed.types.but(pinned=before.pinned, severed=is_severed))


def copy_back(setting: Setting, x: Tensor, result: Tensor) -> Tensor:
    """In place, where autograd is to know. The views of `x` follow its new history."""
    operand, typed = setting.operand(x), setting.typed(result)
    try:
        overwritten(setting, x, operand, typed)
    except Violation as violation:
        if enforcing():
            raise reports.error(violation, "all_reduce", [x], [operand]) from None
    with unchecked():
        x.copy_(result)
    setting.assign(x, typed, "calls all_reduce", [result])
    return x
