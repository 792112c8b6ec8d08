"""Word a violation: what happened, where each type arose, why it matters and what to write.

A message quotes the script: the call that is running, and the variables that hold its operands.
"""

from __future__ import annotations

import ast
import itertools
import linecache
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import FrameType
from typing import TypeVar

import torch
from torch import Tensor

from regent import _torch
from regent._common.call_sites import Site, full_site, user_frame
from regent._common.errors import RedistributeError, SpmdTypeError
from regent._ir.axis_types import Axis
from regent._sharding.placements import S
from regent._spmd.context import checker
from regent._spmd.metadata import SharedTypes
from regent._typecheck import fixes
from regent._typecheck.axes import MeshAxis
from regent._typecheck.operands import Operand, Setup, ShardOrderViolation, Violation

T = TypeVar("T")
#: Types a call on the given operands, or raises `Violation`.
Rule = Callable[[Sequence[Operand]], T]
#: Of a call with more operands than this, only the culprits are listed.
_SHOWN = 6
#: Names in schemas that tell a reader no more than a position does.
_ANONYMOUS = ("", "x", "self", "other", "mat", "vec", "batch", "tensor", "tensors", "end", "src")
_DELEGATES = ("torch.nn.modules.", "torch.nn.utils.", "torch.optim.")
_LONGEST_QUOTE = 60
_OPERATIONS = (ast.Call, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Subscript, ast.AugAssign)


def is_library(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in ("regent", "torch", "contextlib")


def _caller() -> FrameType | None:
    """The frame of the line that an error names."""
    wanted = user_frame(full_site())
    frame: FrameType | None = sys._getframe()
    while frame and (frame.f_code.co_filename, frame.f_lineno) != (wanted.filename, wanted.lineno):
        frame = frame.f_back
    return frame


def _running_source(frame: FrameType | None) -> str | None:
    """The source of the operation that `frame` is at, if that is at hand and short."""
    if frame is None:
        return None
    code = frame.f_code
    first, last, start, end = next(itertools.islice(code.co_positions(), frame.f_lasti // 2, None))
    if first is None or first != last:
        return None
    text = linecache.getline(code.co_filename, first).encode()[start:end].decode(errors="replace")
    try:
        (statement,) = ast.parse(text).body
    except (SyntaxError, ValueError):
        return None
    node = statement.value if isinstance(statement, ast.Expr) else statement
    return text if isinstance(node, _OPERATIONS) and len(text) <= _LONGEST_QUOTE else None


def _is_delegated(frame: FrameType | None) -> bool:
    """Whether `frame` called a module, an optimizer or the like, which made the faulty call."""
    inner: FrameType | None = sys._getframe()
    while inner and inner is not frame:
        if str(inner.f_globals.get("__name__")).startswith(_DELEGATES) or not is_library(inner):
            return True
        inner = inner.f_back
    return False


def _named_tensors(frame: FrameType | None) -> list[tuple[str, Tensor]]:
    """The tensors that `frame` has an expression for. Those on its line come first."""
    if frame is None:
        return []
    words = set(re.findall(r"\w+", linecache.getline(frame.f_code.co_filename, frame.f_lineno)))
    scope = {name: value for name, value in frame.f_globals.items() if name in words}
    scope |= {name: value for name, value in frame.f_locals.items() if name.isidentifier()}
    return list(_reachable(dict(sorted(scope.items(), key=lambda item: item[0] not in words))))


def _reachable(scope: Mapping[str, object]) -> Iterator[tuple[str, Tensor]]:
    """Variables, then modules' parameters and buffers, and then the gradients of those."""
    found = [(name, value) for name, value in scope.items() if isinstance(value, Tensor)]
    for name, module in scope.items():
        if isinstance(module, torch.nn.Module):
            for path, tensor in (*module.named_parameters(name), *module.named_buffers(name)):
                found.append((re.sub(r"\.(\d+)\b", r"[\1]", path), tensor))
    yield from found
    for name, tensor in found:
        # Asking a view whether it is a leaf rebuilds its history, which can fail.
        if not _torch.is_view(tensor) and tensor.is_leaf and tensor.grad is not None:
            yield f"{name}.grad", tensor.grad


def _public_name(op: str) -> str:
    """What users call an ATen operator."""
    name = re.sub(r"^(_foreach_|_fused_|_unsafe_|_safe_|_?native_|_)", "", op)
    return "to" if name == "to_copy" else name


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


class ViolationReport:
    def __init__(
        self,
        violation: Violation,
        op: str,
        tensors: Sequence[object],
        operands: Sequence[Operand],
        shared_types_of: Callable[[object], SharedTypes | None],
    ) -> None:
        self._violation, self._op, self._tensors = violation, _public_name(op), tensors
        self._operands = operands[: len(tensors)]
        self._culprits = [at for at in dict.fromkeys(violation.culprits) if at < len(tensors)]
        self._shared = {
            at: types for at in self._culprits if (types := shared_types_of(tensors[at]))
        }
        frame = _caller()
        known = _named_tensors(frame)
        by_identity = {id(tensor): name for name, tensor in reversed(known)}
        self._variables = [by_identity.get(id(tensor)) for tensor in tensors]
        self._names = [
            self._variables[at] or _role(operand, at, len(tensors))
            for at, operand in enumerate(self._operands)
        ]
        #: For culprits that the script has no name for, that of another view of their memory.
        self._bases: dict[int, str] = {}
        for at, shared in self._shared.items():
            views = (name for name, tensor in known if shared_types_of(tensor) is shared)
            if not self._variables[at] and (base := next(views, None)):
                self._bases[at], self._names[at] = base, f"a view of {base}"
        self._others = ["the number"] * (len(operands) - len(tensors)) + ["its result"]
        is_function = self._op.replace(".", "_").isidentifier()
        quote = _running_source(frame) if is_function else None
        self._call = quote or self._op
        if quote and _is_delegated(frame):
            self._call = f"{self._op}, inside {quote},"

    def error(self, mesh: Sequence[Axis], offered: Sequence[str] = ()) -> SpmdTypeError:
        violation, fill = self._violation, self._fill
        lines = [fill(violation.problem), *self._history(), fill(violation.why), *offered]
        lines += [fill(violation.remedy), *self._listing(", ".join(map(str, mesh)))]
        is_order = isinstance(violation, ShardOrderViolation)
        return (RedistributeError if is_order else SpmdTypeError)("\n".join(filter(None, lines)))

    def _fill(self, text: str) -> str:
        everyone = [*self._names, *self._others]
        culprits = [everyone[min(at, len(everyone) - 1)] for at in self._violation.culprits]
        if self._culprits and not self._variables[self._culprits[0]]:
            text = text.replace("({0}", "(...")  # A description does not belong in code.
        axis = f'"{self._violation.axis}"'
        return text.format(*culprits, call=self._call, op=self._op, axis=axis)

    def _history(self) -> list[str]:
        """The lines where the culprits got their types, and then the one at fault."""
        axis = self._violation.axis
        notes: dict[str, dict[str, None]] = {}
        for at, shared in self._shared.items():
            if origin := shared.origins.get(axis):
                dim = None if at in self._bases else self._operands[at].typed.shards().get(axis)
                typ = self._operands[at].types.on(axis) if dim is None else S(dim)
                note = f"{origin[1]}: {self._bases.get(at, self._names[at])} is {typ}"
                notes.setdefault(line(origin[0]), {})[note] = None
        fault = line(full_site())
        notes[fault] = notes.pop(fault, {})
        return _columns([(place, "; ".join(said)) for place, said in notes.items()], gap=4)

    def fixes(
        self, retry: Rule[object], setup: Setup, written: Collection[int], ranks: int
    ) -> list[str]:
        identities = list(map(id, self._tensors))
        rows = []
        problem = (self._violation, self._operands, identities, setup, retry)
        for fix in fixes.accepted(*problem, ranks, written):
            variable = self._variables[fix.position]
            if fix.conversion.keeps_shape:
                variable = variable or self._bases.get(fix.position)
            code = fix.code(variable or "...", _spelled)
            is_gradient = bool(variable and variable.endswith(".grad"))
            if is_gradient and not fix.conversion.keeps_shape:
                continue
            if variable and (variable.isidentifier() or is_gradient):
                code = f"{variable} = {code}"
            subject = "" if variable else f"of {self._names[fix.position]}: "
            rows.append((code, subject + fix.effect()))
        heading = "Write this first:" if len(rows) == 1 else "Write one of these first:"
        return [heading, *_columns(rows, gap=2)] if rows else []

    def _listing(self, mesh: str) -> Iterator[str]:
        if not self._tensors:
            return
        yield f"Operands of {self._op}" + (f", on the mesh ({mesh}):" if mesh else ":")
        shown = range(len(self._names)) if len(self._names) <= _SHOWN else sorted(self._culprits)
        for name, operand in {self._names[at]: self._operands[at] for at in shown}.items():
            grad = ", needs a gradient" * operand.requires_grad
            yield f"  {name}: {operand.spec} {operand.typed.show()}{grad}"


def _spelled(axis: Axis) -> str:
    is_named = not isinstance(axis, MeshAxis) or str(axis) in checker.mesh.by_name
    return f'"{axis}"' if is_named else "group"
