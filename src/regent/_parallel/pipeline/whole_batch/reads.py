"""Recognise the plain numbers that the script has computed from a microbatch.

``len(x)``, ``x.item()`` and ``1.0 / x.shape[0]`` cannot give a `Size`. So each read is noted at its
place in the source, and a number that meets a tensor is traced to those, by `origins`. One that
cannot be traced and may come from a read is doubted, which raises if it has scaled the loss.
"""

from __future__ import annotations

import ast
import dis
import numbers
import os
import sys
from types import CodeType, FrameType
from typing import Any

from regent._common.call_sites import is_internal
from regent._parallel.pipeline.whole_batch.origins import Origin, Origins, local
from regent._parallel.pipeline.whole_batch.sizes import Size, sized
from regent._parallel.pipeline.whole_batch.syntax import node_at

_TORCH, _PIPELINE = f"{os.sep}torch{os.sep}", f"{os.sep}pipeline{os.sep}"
_READERS = {"len", "int", "float", "item", "numel", "tolist", "numpy"}


def caller(frame: FrameType | None = None, through_regent: bool = True) -> FrameType | None:
    """The script's or a library's frame that is running. None if Regent's own code is asking."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        path = frame.f_code.co_filename
        if not is_internal(path):
            if _TORCH not in path:
                return frame
        elif not through_regent and _PIPELINE not in path:
            return None
        frame = frame.f_back
    return None


class Reads:
    """One microbatch's."""

    def __init__(self) -> None:
        #: The latest value of each expression that has read from a tensor.
        self._origins: dict[Any, Origin] = {}
        #: The plain numbers among them: which function read each, on which line, for which object.
        self._numbers: list[tuple[Origin, CodeType, int, int]] = []
        #: The functions that have been handed a `Size`.
        self._sized: set[CodeType] = set()

    def size(self, value: Any, whole: Any) -> Any:
        return sized(value, whole, self.add_number)

    def add_shape(self, frame: FrameType, shape: Any) -> None:
        self._origins[_node(frame)[1]] = origin = Origin.of(shape)
        if origin.is_read:
            self._sized.add(frame.f_code)

    def add_number(self, value: Any, whole: Any) -> None:
        """A `value` of None stands for a list or an array."""
        if (value is None or value != whole) and (frame := caller(through_regent=False)):
            origin, node = Origin(value, whole, True), _node(frame)[1]
            if isinstance(node, ast.Call) and _name(node.func) in _READERS:
                self._origins[node] = origin
            self._numbers.append((origin, frame.f_code, frame.f_lineno, id(local(frame, "self"))))

    def recognised(self, args: Any) -> Any:
        """A call's arguments, with a `Size` for each number that comes from a read."""
        if not (self._numbers or self._sized) or not _has_number(args) or not (frame := caller()):
            return args
        node = _node(frame)[1]
        if isinstance(node, ast.Call):
            return self._matched(frame, node.args, args)
        return tuple(self._size(a, self._operand(frame, a)) if _is_number(a) else a for a in args)

    def _matched(self, frame: FrameType, nodes: list[ast.expr], args: Any) -> Any:
        """Counted from the end, since a method's first argument is not written."""
        found = list(args)
        for at, node in zip(range(len(found) - 1, -1, -1), reversed(nodes), strict=False):
            if isinstance(node, ast.Starred):
                break
            if type(found[at]) in (tuple, list) and isinstance(node, ast.Tuple | ast.List):
                found[at] = self._matched(frame, node.elts, found[at])
            elif _is_number(found[at]):
                found[at] = self._size(found[at], self._origin(frame, node, found[at]))
        return type(args)(found)

    def _size(self, number: Any, origin: Origin) -> Any:
        if not origin.is_read:
            return number
        number = int(number) if isinstance(number, numbers.Integral) else float(number)
        return self.size(number, origin.whole if origin.value == number else None)

    def _operand(self, frame: FrameType, number: Any) -> Origin:
        """The origin of the `number` that the running operator or method takes."""
        match _node(frame)[1]:
            case ast.BinOp(left, _, right) | ast.Compare(left, _, [right]):
                if (origin := self._origin(frame, right, number)).value == number:
                    return origin
                other = self._origin(frame, left, number)
                return other if other.value == number else origin
            case ast.AugAssign(value=node) | ast.Call(args=[*_, node]):
                return self._origin(frame, node, number)
        place = frame.f_code, frame.f_lineno  # Without the source, as at a prompt.
        near = [origin for origin, *where, _ in self._numbers if tuple(where) == place]
        return near[-1] if near else Origin()

    def _origin(self, frame: FrameType, node: ast.expr, number: Any) -> Origin:
        """A parameter is followed to the caller's argument."""
        origin, code = Origins(frame, _node(frame)[0], self._origins).of(node), frame.f_code
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
        passed = [
            value for name in names & {*parameters} if _is_number(value := local(frame, name))
        ]
        outer = caller(frame.f_back) if passed and frame.f_back and not origin.is_read else None
        if outer is None or not isinstance(call := _node(outer)[1], ast.Call):
            return origin
        for argument in [*call.args, *(keyword.value for keyword in call.keywords)]:
            found = self._origin(outer, argument, number)
            if found.is_read and found.value in passed:
                return found if isinstance(node, ast.Name) else Origin(origin.value, None, True)
        return origin

    def doubts(self, number: Any) -> bool:
        """Whether a plain `number`, which scales a sum, may come from a read after all."""
        if not (self._numbers or self._sized) or not _is_number(number) or not (frame := caller()):
            return False
        code, node = frame.f_code, _node(frame)[1]
        operands = ast.iter_child_nodes(node) if node else ()
        if any(isinstance(each, ast.Constant) and each.value == number for each in operands):
            return False
        near = [o for o, at, *_ in self._numbers if at is code or "-packages" not in at.co_filename]
        if self._operand(frame, number).value == number:
            return any(origin.value == number != 1 for origin in near)
        return code in self._sized or any(not isinstance(origin.value, float) for origin in near)

    def may_be_kept(self, owner: object, attribute: Any, number: Any) -> bool:
        """Whether a `number` that has been stored in an attribute may come from a read."""
        return _is_number(number) and any(
            (reader == id(owner) and origin.value == number) or _stores(code, line, attribute)
            for origin, code, line, reader in self._numbers
        )


def _node(frame: FrameType) -> Any:
    return node_at(frame.f_code.co_filename, frame.f_code, frame.f_lasti)


def _name(node: ast.expr) -> str:
    return getattr(node, "id", None) or getattr(node, "attr", "")


def _is_number(item: Any) -> bool:
    return isinstance(item, numbers.Real) and not isinstance(item, Size | bool)


def _has_number(items: Any) -> bool:
    return any(_has_number(i) if type(i) in (tuple, list) else _is_number(i) for i in items)


def _stores(code: CodeType, line: int, attribute: Any) -> bool:
    return any(
        each.opname == "STORE_ATTR" and each.argval == attribute and each.positions[0] == line  # type: ignore[index]
        for each in dis.get_instructions(code)
    )
