"""Work out a plain number's expression again, with the whole batch's values for what it read.

Nothing of the script's is run for it: only arithmetic, look-ups and a few pure functions.
"""

from __future__ import annotations

import ast
import inspect
import math
import numbers
import operator
from collections.abc import Mapping
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import torch

from regent._parallel.pipeline.whole_batch.arguments import mapped
from regent._parallel.pipeline.whole_batch.sizes import Size, plain, whole_of
from regent._parallel.pipeline.whole_batch.syntax import ParsedFile, assignments

_OPERATORS: dict[type, Any] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Mod: operator.mod},
    **{ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Pow: operator.pow},
    **{ast.USub: operator.neg, ast.Or: lambda left, right: left or right},
}
_BUILTINS = {each.__name__: each for each in (abs, float, int, len, max, min, round, sum)}
_MATH = {name: getattr(math, name) for name in ("ceil", "floor", "log", "prod", "sqrt")}


class Origin(NamedTuple):
    """An expression's value for the microbatch and for the whole batch. None where not known."""

    value: Any = None
    whole: Any = None
    #: Whether anything that was read from the microbatch is seen to go into it.
    is_read: bool = False

    @classmethod
    def of(cls, value: Any) -> Origin:
        """For a number or a shape, with any `Size` in it."""
        value = tuple(value) if isinstance(value, torch.Size) else value
        items = value if type(value) is tuple else (value,)
        if not all(isinstance(item, numbers.Real) for item in items):
            return cls()
        is_read = any(isinstance(item, Size) for item in items)
        return cls(mapped(plain, value), mapped(whole_of, value), is_read)


class Origins:
    """Of the expressions in one `frame`. `reads` has those that read from a tensor."""

    def __init__(self, frame: FrameType, source: ParsedFile, reads: Mapping[Any, Origin]) -> None:
        self._frame, self._source, self._reads = frame, source, reads
        self._following: set[str] = set()

    def of(self, node: ast.AST) -> Origin:
        if node in self._reads:
            return self._reads[node]
        match node:
            case ast.Constant(value):
                return Origin.of(value)
            case ast.Name():
                return self._variable(node)
            case ast.Attribute():
                return Origin.of(self._looked_up(node))
            case ast.BinOp(left, op, right) | ast.BoolOp(op, [left, right]):
                return self._applied(_OPERATORS.get(type(op)), left, right)
            case ast.UnaryOp(op, operand):
                return self._applied(_OPERATORS.get(type(op)), operand)
            case ast.Tuple(items) | ast.List(items):
                return self._applied(lambda *values: values, *items)
            case ast.Slice(lower, upper, None):
                ends = lower or ast.Constant(0), upper or ast.Constant(1 << 30)
                return self._applied(slice, *ends)
            case ast.Subscript(value, index):
                return self._applied(operator.getitem, value, index)
            case ast.Call(ast.Attribute(value, "numel"), []):
                return self._applied(math.prod, value)
            case ast.Call(ast.Attribute(owner, name), args, []) if name in _MATH:
                if isinstance(self._looked_up(owner), ModuleType):
                    return self._applied(_MATH[name], *args)
            case ast.Call(ast.Name(name), args, []) if self._lookup(name) is None:
                return self._applied(_BUILTINS.get(name), *args)
            case ast.Call(ast.Attribute(owner, _)):
                if isinstance(self._looked_up(owner), torch.Tensor):
                    return Origin()
        inner = (
            node.func.value if isinstance(node, ast.Call) and hasattr(node.func, "value") else None
        )
        return self._applied(None, *filter(None, [inner, *ast.iter_child_nodes(node)]))

    def _applied(self, function: Any, *operands: ast.AST) -> Origin:
        each = [self.of(operand) for operand in operands]
        value = _tried(function, [origin.value for origin in each])
        whole = _tried(function, [origin.whole for origin in each])
        is_read = any(origin.is_read for origin in each)
        if function is operator.getitem and value is not None:  # Such as the last of a shape.
            is_read = value != whole
        return Origin(value, whole, is_read)

    def _variable(self, node: ast.Name) -> Origin:
        found = Origin.of(current := self._lookup(node.id))
        if found.is_read or isinstance(current, torch.Tensor) or node.id in self._following:
            return found
        self._following.add(node.id)
        try:
            expressions = assignments(self._source, node)
            read = [(e, origin) for e in expressions if (origin := self.of(e)).is_read]
            for expression, origin in read:
                if found.value is None:
                    break
                if (step := self._increment(expression, node.id)) is not None:
                    return _accumulated(found.value, step)
                if origin.value == found.value and not _mentions(expression, node.id):
                    return origin
        finally:
            self._following.remove(node.id)
        return Origin(found.value, None, True) if read else found

    def _increment(self, expression: ast.expr, name: str) -> Origin | None:
        match expression:
            case ast.BinOp(ast.Name(own), ast.Add(), step) if own == name:
                return self.of(step)
        return None

    def _looked_up(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Name):
            return self._lookup(node.id)
        if not isinstance(node, ast.Attribute) or (owner := self._looked_up(node.value)) is None:
            return None
        return inspect.getattr_static(owner, node.attr, None)

    def _lookup(self, name: str) -> Any:
        return local(self._frame, name, self._frame.f_globals.get(name))


def local(frame: FrameType, name: str, default: Any = None) -> Any:
    variables = frame.f_locals
    value = variables.get(name, default)
    if type(variables) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        variables.clear()  # Before Python 3.13 it is a copy, which would keep activations alive.
    return value


def _tried(function: Any, values: list[Any]) -> Any:
    if function is None or any(value is None for value in values):
        return None
    try:
        return function(*values)
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return None


def _accumulated(total: Any, step: Origin) -> Origin:
    """A variable that a loop has added `step` to."""
    is_known = step.value and step.whole is not None and not total % step.value
    return Origin(total, total // step.value * step.whole if is_known else None, True)


def _mentions(expression: ast.expr, name: str) -> bool:
    return any(isinstance(each, ast.Name) and each.id == name for each in ast.walk(expression))
