"""Word a violation: what happened, where each type arose, why it matters and what to write."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor

from regent._base.errors import RedistributeError, SpmdTypeError
from regent._base.source import Site, full_site, is_internal, user_frame
from regent._rules.checking import fixes
from regent._rules.checking.operands import Misplaced, Operand, Setup, Violation
from regent._rules.checking.operators import TypedCall, type_call
from regent._spmd.ambient import here
from regent._spmd.settings import Setting, setting_of

F = TypeVar("F", bound=Callable[..., Any])
_TORCH = os.path.dirname(torch.__file__) + os.sep
_SHOWN = 6


def is_library(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    return is_internal(path) or path.startswith(_TORCH) or path == contextlib.__file__


def caller() -> FrameType | None:
    """The nearest frame outside Regent and PyTorch."""
    frame: FrameType | None = sys._getframe()
    while frame and is_library(frame):
        frame = frame.f_back
    return frame


def _name(tensor: Tensor | None, otherwise: str) -> str:
    """What the script calls `tensor`."""
    frame = caller()
    line = user_frame(full_site()).line or ""
    scope = frame.f_locals.items() if frame and tensor is not None else ()
    names = [name for name, value in scope if value is tensor]
    return max(names, key=lambda name: name in line, default=otherwise)


def _line(site: Site) -> str:
    frame = user_frame(site)
    return f"{os.path.basename(frame.filename)}:{frame.lineno}  {frame.line or ''}".rstrip()


def error(
    violation: Violation,
    op: str,
    tensors: Sequence[Any],
    operands: Sequence[Operand] | None = None,
    retry: Callable[[Sequence[Operand]], object] | None = None,
    setup: Setup | None = None,
) -> SpmdTypeError:
    """`operands` describe `tensors`, and then any numbers. `retry` lets fixes be tried."""
    if operands is None:
        operands = [Setting.operand(setting_of(t), t, "the tensor") for t in tensors]
    names = [
        _name(tensor, _role(operand, at, len(tensors)))
        for at, (tensor, operand) in enumerate(zip(tensors, operands, strict=False))
    ]
    numbers = ["the number"] * (len(operands) - len(names))
    shown = ", ".join(names[:_SHOWN]) + ", ..." * (len(names) > _SHOWN)
    axis = f'"{violation.axis}"'
    everyone = [*names, *numbers, "its result"]

    def fill(text: str) -> str:
        culprits = [everyone[min(at, len(everyone) - 1)] for at in violation.culprits]
        call = f"{op}({shown})" if op.replace(".", "_").isidentifier() else op
        return text.format(*culprits, call=call, op=op, axis=axis)

    lines = [fill(violation.problem)]
    for at in dict.fromkeys(at for at in violation.culprits if at < len(tensors)):
        if not isinstance(tensors[at], Tensor):
            continue
        origins = setting_of(tensors[at]).label(tensors[at]).cell.origins
        if origin := origins.get(violation.axis):
            kind = operands[at].kinds.on(violation.axis)
            lines.append(f"  {_line(origin[0])}    {origin[1]}: {names[at]} is {kind}")
    lines += [f"  {_line(full_site())}", fill(violation.why)]
    if retry and setup and violation.axis is not None:
        described = operands[: len(tensors)]
        found = fixes.accepted(violation, described, list(map(id, tensors)), setup, retry)
        codes = [fix.code(_variable(names[fix.position]), axis) for fix in found]
        width = max(map(len, codes), default=0)
        lines += ["Each of these makes the call valid:"] * bool(found)
        lines += [f"  {c:{width}}  {fix.effect()}" for c, fix in zip(codes, found, strict=True)]
    lines += [fill(violation.remedy)] * bool(violation.remedy)
    if tensors and isinstance(tensors[0], Tensor):
        mesh = ", ".join(map(str, setting_of(tensors[0]).axes(tensors[0])))
        lines.append(f"Operands, on the mesh ({mesh}):" if mesh else "Operands:")
    for at in sorted({*range(min(len(names), _SHOWN)), *violation.culprits} & {*range(len(names))}):
        grad = ", needs a gradient" * operands[at].requires_grad
        lines.append(f"  {names[at]}: {operands[at].spec} {operands[at].typed.show()}{grad}")
    kind_of_error = RedistributeError if isinstance(violation, Misplaced) else SpmdTypeError
    return kind_of_error("\n".join(lines))


def refusal(
    violation: Violation, call: TypedCall, tensors: Sequence[Tensor], setup: Setup
) -> SpmdTypeError:
    """The error for an operator's call."""

    def retry(operands: Sequence[Operand]) -> object:
        return type_call(call.with_tensors(operands), setup)

    return error(violation, call.schema.name, tensors, call.operands, retry, setup)


def _role(operand: Operand, position: int, count: int) -> str:
    if operand.name not in ("self", "tensors"):
        return operand.name
    return "input" if count == 1 or operand.name == "self" else f"tensors[{position}]"


def _variable(name: str) -> str:
    return name if name.isidentifier() else "x"


def without_frames(failure: SpmdTypeError) -> SpmdTypeError:
    """`failure`, to be raised again with none of the frames below the one that caught it."""
    return failure.with_traceback(None) if here.filters_tracebacks else failure


def boundary(function: F) -> F:
    """Hide the frames that a type error passes inside `function`."""

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except SpmdTypeError as failure:
            raise without_frames(failure)  # noqa: B904

    return guarded  # type: ignore[return-value]
