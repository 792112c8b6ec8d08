"""Word a violation: what happened, where each type arose, why it matters and what to write."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor

from regent._common.call_sites import Site, full_site, user_frame
from regent._common.errors import RedistributeError, SpmdTypeError
from regent._ir.types import EQUAL, Axis, P
from regent._sharding.placements import S
from regent._spmd import quoting
from regent._spmd.ambient import here
from regent._spmd.settings import Setting, setting_of
from regent._typecheck import fixes
from regent._typecheck.axes import MeshAxis
from regent._typecheck.operands import Misplaced, Operand, Setup, Violation
from regent._typecheck.operators import TypedCall, type_call

F = TypeVar("F", bound=Callable[..., Any])
Retry = Callable[[Sequence[Operand]], object]
#: Of a call with more operands than this, only the culprits are listed.
_SHOWN = 6
#: Names in schemas that tell a reader no more than a position does.
_ANONYMOUS = ("", "x", "self", "other", "mat", "vec", "batch", "tensor", "tensors", "end", "src")


def line(site: Site) -> str:
    """Text such as ``train.py:41  h = x @ w``."""
    frame = user_frame(site)
    return f"{os.path.basename(frame.filename)}:{frame.lineno}  {frame.line or ''}".rstrip()


def _columns(rows: Sequence[tuple[str, str]], gap: int) -> list[str]:
    width = max((len(left) for left, right in rows if right), default=0) + gap
    return [f"  {left:{width}}{right}".rstrip() for left, right in rows]


def _role(operand: Operand, position: int, count: int) -> str:
    if operand.name.rstrip("12") in _ANONYMOUS:
        return "the input" if count == 1 else f"operand {position + 1}"
    return operand.name if " " in operand.name else f"the {operand.name}"


class _ViolationReport:
    def __init__(
        self, violation: Violation, op: str, tensors: Sequence[Any], operands: Sequence[Operand]
    ) -> None:
        self._violation, self._op, self._tensors = violation, quoting.public_name(op), tensors
        self._operands = operands[: len(tensors)]
        self._culprits = [at for at in dict.fromkeys(violation.culprits) if at < len(tensors)]
        frame = quoting.caller()
        known = quoting.named_tensors(frame)
        by_identity = {id(tensor): name for name, tensor in reversed(known)}
        self._variables = [by_identity.get(id(tensor)) for tensor in tensors]
        self._names = [
            self._variables[at] or _role(operand, at, len(tensors))
            for at, operand in enumerate(self._operands)
        ]
        #: For culprits that the script has no name for, that of another view of their memory.
        self._bases: dict[int, str] = {}
        for at in (at for at in self._culprits if not self._variables[at]):
            if base := next((name for name, t in known if _share_types(t, tensors[at])), None):
                self._bases[at], self._names[at] = base, f"a view of {base}"
        self._others = ["the number"] * (len(operands) - len(tensors)) + ["its result"]
        is_function = self._op.replace(".", "_").isidentifier()
        quote = quoting.running(frame) if is_function else None
        self._call = quote or self._op
        if quote and quoting.is_delegated(frame):
            self._call = f"{self._op}, inside {quote},"

    def fill(self, text: str) -> str:
        everyone = [*self._names, *self._others]
        culprits = [everyone[min(at, len(everyone) - 1)] for at in self._violation.culprits]
        if self._culprits and not self._variables[self._culprits[0]]:
            text = text.replace("({0}", "(...")  # A description does not belong in code.
        axis = f'"{self._violation.axis}"'
        return text.format(*culprits, call=self._call, op=self._op, axis=axis)

    def history(self) -> list[str]:
        """The lines where the culprits got their types, and then the one at fault."""
        axis = self._violation.axis
        notes: dict[str, dict[str, None]] = {}
        for at in self._culprits:
            tensor = self._tensors[at]
            origins = setting_of(tensor).label(tensor).storage.origins if _is_tensor(tensor) else {}
            if origin := origins.get(axis):
                dim = None if at in self._bases else self._operands[at].typed.shards().get(axis)
                kind = self._operands[at].types.on(axis) if dim is None else S(dim)
                note = f"{origin[1]}: {self._bases.get(at, self._names[at])} is {kind}"
                notes.setdefault(line(origin[0]), {})[note] = None
        fault = line(full_site())
        notes[fault] = notes.pop(fault, {})
        return _columns([(place, "; ".join(said)) for place, said in notes.items()], gap=4)

    def fixes(self, retry: Retry, setup: Setup, written: Collection[int]) -> list[str]:
        axis, first = self._violation.axis, self._tensors[0]
        ranks = (
            axis.size() if isinstance(axis, MeshAxis) else setting_of(first).team(first, axis).size
        )
        identities = list(map(id, self._tensors))
        rows = []
        for fix in fixes.accepted(
            self._violation, self._operands, identities, setup, retry, ranks=ranks, written=written
        ):
            variable = self._variables[fix.position]
            if fix.keeps_shape:
                variable = variable or self._bases.get(fix.position)
            code = fix.code(variable or "...", _spelled)
            is_gradient = bool(variable and variable.endswith(".grad"))
            if is_gradient and not fix.keeps_shape:
                continue
            if variable and (variable.isidentifier() or is_gradient):
                code = f"{variable} = {code}"
            subject = "" if variable else f"of {self._names[fix.position]}: "
            rows.append((code, subject + fix.effect()))
        heading = "Write this first:" if len(rows) == 1 else "Write one of these first:"
        return [heading, *_columns(rows, gap=2)] if rows else []

    def operands(self) -> Iterator[str]:
        if not self._tensors:
            return
        first = self._tensors[0]
        mesh = ", ".join(map(str, setting_of(first).axes(first))) if _is_tensor(first) else ""
        yield f"Operands of {self._op}" + (f", on the mesh ({mesh}):" if mesh else ":")
        shown = range(len(self._names)) if len(self._names) <= _SHOWN else sorted(self._culprits)
        for name, operand in {self._names[at]: self._operands[at] for at in shown}.items():
            grad = ", needs a gradient" * operand.requires_grad
            yield f"  {name}: {operand.spec} {operand.typed.show()}{grad}"


def _is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def _share_types(*tensors: Any) -> bool:
    if not all(_is_tensor(tensor) and setting_of(tensor).is_typed(tensor) for tensor in tensors):
        return False
    return len({id(setting_of(tensor).label(tensor).storage) for tensor in tensors}) == 1


def _spelled(axis: Axis) -> str:
    is_named = not isinstance(axis, MeshAxis) or str(axis) in here.mesh.by_name
    return f'"{axis}"' if is_named else "group"


def error(
    violation: Violation,
    op: str,
    tensors: Sequence[Any],
    operands: Sequence[Operand] | None = None,
    retry: Retry | None = None,
    setup: Setup | None = None,
    written: Collection[int] = (),
) -> SpmdTypeError:
    """`operands` describe `tensors`, and then any numbers. `retry` lets fixes be tried."""
    if operands is None:
        operands = [Setting.operand(setting_of(t), t) for t in tensors]
    report = _ViolationReport(violation, op, tensors, operands)
    lines = [report.fill(violation.problem), *report.history(), report.fill(violation.why)]
    offered = []
    if retry and setup and tensors and violation.axis is not None:
        offered = report.fixes(retry, setup, written)
    lines += [*offered, report.fill(violation.remedy), *report.operands()]
    kind_of_error = RedistributeError if isinstance(violation, Misplaced) else SpmdTypeError
    return kind_of_error("\n".join(filter(None, lines)))


def refusal(
    violation: Violation, call: TypedCall, tensors: Sequence[Tensor], setup: Setup
) -> SpmdTypeError:
    """The error for an operator's call."""

    def retry(operands: Sequence[Operand]) -> object:
        """The other positions of an optimizer's lists may be wrong too. Each has its own error."""
        try:
            return type_call(call.with_tensors(operands), setup)
        except Violation as later:
            elsewhere = call.schema.by_position and not {*later.culprits} & {*position}
            if not elsewhere:
                raise
            return None

    length = max((len(v) for v in call.named.values() if type(v) is list), default=0) or 1
    position = range(min(violation.culprits, default=0) % length, len(tensors), length)
    names = call.schema.written((), call.named)
    written = [at for at, operand in enumerate(call.tensors) if operand.name in names]
    if len(violation.culprits) == 2 and violation.culprits[1] in written:
        violation = _as_write(violation, call.operands)
    operands = call.operands
    for at, tensor in enumerate(tensors):  # Local mode types remote tensors without their specs.
        if setting_of(tensor).gradual:
            operands[at] = operands[at]._replace(
                partition=setting_of(tensor).label(tensor).partition
            )
    return error(violation, call.schema.name, tensors, operands, retry, setup, written)


def _as_write(violation: Violation, operands: Sequence[Operand]) -> Violation:
    """A step on an unreduced gradient is told as such, and not as a sum with a wrong term."""
    source, target = (operands[at].types.on(violation.axis) for at in violation.culprits)
    if source is not P or target not in EQUAL:
        return violation
    return Violation(
        violation.axis,
        violation.culprits,
        "{call} updates {1} with {0}, which is Partial on axis {axis}.",
        "Each rank would apply only its own term of the sum, and the replicas would drift apart.",
    )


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
