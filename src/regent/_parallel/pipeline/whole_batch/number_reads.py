"""Recognise the plain numbers that the script has computed from a microbatch.

``len(x)``, ``x.item()`` and ``1.0 / x.shape[0]`` cannot give a `TrackedSize`. So each read is noted
at its place in the source, and `source_eval` traces a number that meets a tensor to those. One that
cannot be traced and may come from a read is doubted, which raises if it has scaled the loss.
"""

from __future__ import annotations

import ast
import dis
import numbers
import sys
from collections.abc import Iterable, Sequence
from types import CodeType, FrameType
from typing import Any, TypeGuard

from regent._common.call_sites import is_internal
from regent._parallel.pipeline.whole_batch.sizes import TrackedSize, sized
from regent._parallel.pipeline.whole_batch.source_eval import (
    Evaluated,
    Evaluator,
    local,
    names_in,
    running_node,
)

_READERS = {"len", "int", "float", "item", "numel", "tolist", "numpy"}


def caller(frame: FrameType | None = None, through_regent: bool = True) -> FrameType | None:
    """The script's or a library's frame that is running. None if Regent's own code is asking."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if not is_internal(frame.f_code.co_filename):
            if module.partition(".")[0] != "torch":
                return frame
        elif not through_regent and not module.startswith("regent._parallel.pipeline."):
            return None
        frame = frame.f_back
    return None


class NumberReads:
    """The numbers and shapes that one microbatch's script has read from its tensors."""

    def __init__(self) -> None:
        #: The latest value of each expression that has read from a tensor.
        self._expressions: dict[ast.AST | None, Evaluated] = {}
        #: The plain numbers among them: which function read each, on which line, for which object.
        self._numbers: list[tuple[Evaluated, CodeType, int, int]] = []
        #: The functions that have been handed a `TrackedSize`.
        self._sized: set[CodeType] = set()

    def add_shape(self, frame: FrameType, shape: object) -> None:
        self._expressions[running_node(frame)] = traced = Evaluated.of(shape)
        if traced.is_read:
            self._sized.add(frame.f_code)

    def add_number(self, value: object, whole: object, frame: FrameType | None = None) -> None:
        """A `value` of None stands for a list or an array."""
        if (value is None or value != whole) and (frame := caller(frame, through_regent=False)):
            traced, node = Evaluated(value, whole, True), running_node(frame)
            function = node.func if isinstance(node, ast.Call) else None
            if getattr(function, "id", getattr(function, "attr", None)) in _READERS:
                self._expressions[node] = traced
            self._numbers.append((traced, frame.f_code, frame.f_lineno, id(local(frame, "self"))))

    def with_sizes(self, args: Sequence[object]) -> Sequence[object]:
        """A call's arguments, with a `TrackedSize` for each number that comes from a read."""
        if not (self._numbers or self._sized) or not _has_number(args) or not (frame := caller()):
            return args
        if isinstance(node := running_node(frame), ast.Call):
            return self._matched(frame, node.args, args)
        return tuple(self._size(a, self._operand(frame, a)) if _is_number(a) else a for a in args)

    def _matched(self, frame: FrameType, nodes: list[ast.expr], args: Any) -> Sequence[object]:
        """Counted from the end, since a method's first argument is not written."""
        found = list(args)
        for at, node in zip(range(len(found) - 1, -1, -1), reversed(nodes), strict=False):
            if isinstance(node, ast.Starred):
                break
            if type(found[at]) in (tuple, list) and isinstance(node, ast.Tuple | ast.List):
                found[at] = self._matched(frame, node.elts, found[at])
            elif _is_number(found[at]):
                found[at] = self._size(found[at], self._evaluate(frame, node))
        return type(args)(found)

    def _size(self, number: float, traced: Evaluated) -> object:
        if not traced.is_read:
            return number
        number = int(number) if isinstance(number, numbers.Integral) else float(number)
        return sized(number, traced.whole if traced.value == number else None, self.add_number)

    def _operand(self, frame: FrameType, number: float) -> Evaluated:
        """Evaluate the `number` that the running operator or method takes."""
        match running_node(frame):
            case ast.BinOp(left, _, right) | ast.Compare(left, _, [right]):
                if (traced := self._evaluate(frame, right)).value == number:
                    return traced
                other = self._evaluate(frame, left)
                return other if other.value == number else traced
            case ast.AugAssign(value=node) | ast.Call(args=[*_, node]):
                return self._evaluate(frame, node)
        place = frame.f_code, frame.f_lineno  # Without the source, as at a prompt.
        near = [traced for traced, *where, _ in self._numbers if tuple(where) == place]
        return near[-1] if near else Evaluated()

    def _evaluate(self, frame: FrameType, node: ast.expr) -> Evaluated:
        """A parameter is followed to the caller's argument."""
        traced, code = Evaluator(frame, self._expressions).of(node), frame.f_code
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        values = (local(frame, name) for name in names_in(node).intersection(parameters))
        passed = list(filter(_is_number, values))
        outer = caller(frame.f_back) if passed and frame.f_back and not traced.is_read else None
        if outer is None or not isinstance(call := running_node(outer), ast.Call):
            return traced
        for argument in [*call.args, *(keyword.value for keyword in call.keywords)]:
            found = self._evaluate(outer, argument)
            if found.is_read and found.value in passed:
                return found if isinstance(node, ast.Name) else Evaluated(traced.value, None, True)
        return traced

    def doubts(self, number: object) -> bool:
        """Whether a plain `number`, which scales a sum, may come from a read after all."""
        if not (self._numbers or self._sized) or not _is_number(number) or not (frame := caller()):
            return False
        code, node = frame.f_code, running_node(frame)
        operands = ast.iter_child_nodes(node) if node else ()
        if any(isinstance(each, ast.Constant) and each.value == number for each in operands):
            return False
        near = [o for o, at, *_ in self._numbers if at is code or "-packages" not in at.co_filename]
        if self._operand(frame, number).value == number:
            return any(traced.value == number != 1 for traced in near)
        return code in self._sized or any(not isinstance(traced.value, float) for traced in near)

    def may_be_kept(self, owner: object, attribute: object, number: object) -> bool:
        """Whether a `number` that has been stored in an attribute may come from a read."""
        return _is_number(number) and any(
            (reader == id(owner) and traced.value == number) or _stores(code, line, attribute)
            for traced, code, line, reader in self._numbers
        )


def _is_number(item: object) -> TypeGuard[float]:
    return isinstance(item, numbers.Real) and not isinstance(item, TrackedSize | bool)


def _has_number(items: Iterable[Any]) -> bool:
    return any(_has_number(i) if type(i) in (tuple, list) else _is_number(i) for i in items)


def _stores(code: CodeType, line: int, attribute: object) -> bool:
    return any(
        each.opname == "STORE_ATTR" and each.argval == attribute and each.positions[0] == line  # type: ignore[index]
        for each in dis.get_instructions(code)
    )
