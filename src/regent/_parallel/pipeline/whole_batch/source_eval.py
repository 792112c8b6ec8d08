"""Evaluate a plain number's source expression again, with the whole batch's value of each read.

Nothing of the script's is run for it: only arithmetic, look-ups and a few pure functions.
"""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import linecache
import math
import numbers
import operator
from collections.abc import Callable, Mapping
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

import torch

from regent._parallel.pipeline.whole_batch.arguments import mapped
from regent._parallel.pipeline.whole_batch.sizes import TrackedSize, plain, whole_of

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_EVALUATED = (ast.BinOp, ast.AugAssign, ast.Compare, ast.Call, ast.Attribute)
_OPERATORS: dict[type, Any] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Mod: operator.mod},
    **{ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Pow: operator.pow},
    **{ast.USub: operator.neg, ast.Or: lambda left, right: left or right},
}
_BUILTINS: dict[str, Any] = {
    each.__name__: each for each in (abs, float, int, len, max, min, round, sum)
}
_MATH = {name: getattr(math, name) for name in ("ceil", "floor", "log", "prod", "sqrt")}


class ParsedFile:
    """A source file's syntax tree, indexed by position."""

    def __init__(self, text: str) -> None:
        #: By where they end, since a method call's position begins at the method's name.
        self._nodes: dict[object, list[ast.expr | ast.stmt]] = {}
        self._scopes: dict[ast.AST, ast.AST] = {}
        try:
            tree = ast.parse(text)
        except SyntaxError:
            return
        for node in ast.walk(tree):
            scope = node if isinstance(node, _SCOPES) else self._scopes.get(node, tree)
            self._scopes.update(dict.fromkeys(ast.iter_child_nodes(node), scope))
            if isinstance(node, _EVALUATED):
                self._nodes.setdefault((node.end_lineno, node.end_col_offset), []).append(node)

    def node_at(self, code: CodeType, offset: int) -> ast.AST | None:
        line, end_line, column, end = next(itertools.islice(code.co_positions(), offset // 2, None))
        ending = self._nodes.get((end_line, end), [])
        inside = [each for each in ending if (each.lineno, each.col_offset) <= (line, column)]
        return inside[-1] if inside else None

    def statements(self, node: ast.AST) -> list[ast.AST]:
        """All that is in the function of `node`, or in the functions around that."""
        scope = self._scopes[node]
        own = [each for each in ast.walk(scope) if self._scopes.get(each) is scope]
        return own + (self.statements(scope) if isinstance(scope, _SCOPES) else [])


_parsed = functools.lru_cache(maxsize=64)(ParsedFile)


@functools.lru_cache(maxsize=4096)
def _locate(path: str, code: CodeType, offset: int) -> tuple[ParsedFile, ast.AST | None]:
    """It takes the path because code objects of different files can be equal."""
    source = _parsed("".join(linecache.getlines(path)))
    return source, source.node_at(code, offset)


def running_node(frame: FrameType) -> ast.AST | None:
    """What `frame` is evaluating. None if the source is not to be had."""
    return _locate(frame.f_code.co_filename, frame.f_code, frame.f_lasti)[1]


class Evaluated(NamedTuple):
    """An expression's value for the microbatch and for the whole batch. None where not known."""

    value: Any = None
    whole: Any = None
    #: Whether anything that was read from the microbatch is seen to go into it.
    is_read: bool = False

    @classmethod
    def of(cls, value: object) -> Evaluated:
        """For a number or a shape, with any `TrackedSize` in it."""
        value = tuple(value) if isinstance(value, torch.Size) else value
        items = value if type(value) is tuple else (value,)
        if not all(isinstance(item, numbers.Real) for item in items):
            return cls()
        is_read = any(isinstance(item, TrackedSize) for item in items)
        return cls(mapped(plain, value), mapped(whole_of, value), is_read)


class Evaluator:
    """Evaluates the expressions of one `frame`. `reads` has those that read from a tensor."""

    def __init__(self, frame: FrameType, reads: Mapping[ast.AST | None, Evaluated]) -> None:
        self._frame, self._reads = frame, reads
        self._source, _ = _locate(frame.f_code.co_filename, frame.f_code, frame.f_lasti)
        self._following: set[str] = set()

    def of(self, node: ast.AST) -> Evaluated:
        if node in self._reads:
            return self._reads[node]
        match node:
            case ast.Constant(value):
                return Evaluated.of(value)
            case ast.Name():
                return self._variable(node)
            case ast.Attribute():
                return Evaluated.of(self._looked_up(node))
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
                    return Evaluated()
        inner = getattr(node.func, "value", None) if isinstance(node, ast.Call) else None
        return self._applied(None, *filter(None, [inner, *ast.iter_child_nodes(node)]))

    def _applied(self, function: Callable[..., object] | None, *operands: ast.AST) -> Evaluated:
        each = [self.of(operand) for operand in operands]
        value = _tried(function, [result.value for result in each])
        whole = _tried(function, [result.whole for result in each])
        is_read = any(result.is_read for result in each)
        if function is operator.getitem and value is not None:  # Such as the last of a shape.
            is_read = value != whole
        return Evaluated(value, whole, is_read)

    def _variable(self, node: ast.Name) -> Evaluated:
        found = Evaluated.of(current := self._lookup(node.id))
        if found.is_read or isinstance(current, torch.Tensor) or node.id in self._following:
            return found
        self._following.add(node.id)
        try:
            expressions = _assignments(self._source, node)
            read = [(e, result) for e in expressions if (result := self.of(e)).is_read]
            for expression, result in read:
                if found.value is None:
                    break
                match expression:
                    case ast.BinOp(ast.Name(name), ast.Add(), step) if name == node.id:
                        return _accumulated(found.value, self.of(step))
                if result.value == found.value and node.id not in names_in(expression):
                    return result
        finally:
            self._following.remove(node.id)
        return Evaluated(found.value, None, True) if read else found

    def _looked_up(self, node: ast.AST) -> object:
        if isinstance(node, ast.Name):
            return self._lookup(node.id)
        if not isinstance(node, ast.Attribute) or (owner := self._looked_up(node.value)) is None:
            return None
        return inspect.getattr_static(owner, node.attr, None)

    def _lookup(self, name: str) -> object:
        return local(self._frame, name, self._frame.f_globals.get(name))


def local(frame: FrameType, name: str, default: object = None) -> object:
    variables = frame.f_locals
    value = variables.get(name, default)
    if type(variables) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        variables.clear()  # Before Python 3.13 it is a copy, which would keep activations alive.
    return value


def _tried(function: Callable[..., object] | None, values: list[object]) -> object:
    if function is None or any(value is None for value in values):
        return None
    try:
        return function(*values)
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return None


def _accumulated(total: float, step: Evaluated) -> Evaluated:
    """A variable that a loop has added `step` to."""
    is_known = step.whole is not None and _tried(operator.mod, [total, step.value]) == 0
    return Evaluated(total, total // step.value * step.whole if is_known else None, True)


def names_in(expression: ast.expr) -> set[str]:
    return {each.id for each in ast.walk(expression) if isinstance(each, ast.Name)}


@functools.lru_cache(maxsize=4096)
def _assignments(source: ParsedFile, node: ast.Name) -> list[ast.expr]:
    """The expressions that are assigned to the variable. ``a += b`` counts as ``a + b``."""
    found: list[ast.expr] = []
    for each in source.statements(node):
        if isinstance(each, ast.AugAssign):
            found += _assigned(each.target, ast.BinOp(each.target, each.op, each.value), node.id)
        elif isinstance(each, ast.Assign | ast.AnnAssign | ast.NamedExpr) and each.value:
            for target in each.targets if isinstance(each, ast.Assign) else [each.target]:
                found += _assigned(target, each.value, node.id)
    return found


def _assigned(target: ast.expr, value: ast.expr, name: str) -> list[ast.expr]:
    if not isinstance(target, ast.Tuple):
        return [value] if isinstance(target, ast.Name) and target.id == name else []
    if not isinstance(value, ast.Tuple):
        value = ast.Tuple([ast.Subscript(value, ast.Constant(i)) for i in range(len(target.elts))])
    pairs = zip(target.elts, value.elts, strict=False)
    return [found for left, right in pairs for found in _assigned(left, right, name)]
