"""Find the expression that a frame is evaluating, and the assignments around it."""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
from types import CodeType
from typing import Any, TypeAlias

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_EVALUATED = (ast.BinOp, ast.AugAssign, ast.Compare, ast.Call, ast.Attribute)
#: Where a node ends tells it from the others of its kind: a method call begins at its name.
End: TypeAlias = tuple[Any, Any]


class ParsedFile:
    """One file's."""

    def __init__(self, text: str) -> None:
        self._nodes: dict[End, list[ast.AST]] = {}
        self._scopes: dict[ast.AST, ast.AST] = {}
        try:
            tree = ast.parse(text)
        except SyntaxError:
            return
        for parent in ast.walk(tree):
            scope = parent if isinstance(parent, _SCOPES) else self._scopes.get(parent, tree)
            self._scopes.update(dict.fromkeys(ast.iter_child_nodes(parent), scope))
            if isinstance(parent, _EVALUATED):
                self._nodes.setdefault((parent.end_lineno, parent.end_col_offset), []).append(
                    parent
                )

    def node(self, position: tuple[Any, ...]) -> ast.AST | None:
        line, end_line, column, end_column = position
        found: list[Any] = self._nodes.get((end_line, end_column), [])
        inside = [each for each in found if (each.lineno, each.col_offset) <= (line, column)]
        return inside[-1] if inside else None

    def statements(self, node: ast.AST) -> list[ast.AST]:
        """All that is in the function of `node`, or in the functions around that."""
        scope = self._scopes[node]
        own = [each for each in ast.walk(scope) if self._scopes.get(each) is scope]
        return own + (self.statements(scope) if isinstance(scope, _SCOPES) else [])


@functools.lru_cache(maxsize=64)
def _parsed(text: str) -> ParsedFile:
    return ParsedFile(text)


@functools.lru_cache(maxsize=4096)
def node_at(path: str, code: CodeType, offset: int) -> tuple[ParsedFile, ast.AST | None]:
    """None if the source is not to be had. Code objects of different files can be equal."""
    source = _parsed("".join(linecache.getlines(path)))
    position = next(itertools.islice(code.co_positions(), offset // 2, None))
    return source, None if None in position else source.node(position)


@functools.lru_cache(maxsize=4096)
def assignments(source: ParsedFile, node: ast.Name) -> list[ast.expr]:
    """The expressions that are assigned to the variable. ``a += b`` counts as ``a + b``."""
    found: list[ast.expr] = []
    for each in source.statements(node):
        if isinstance(each, ast.AugAssign) and _is_name(each.target, node.id):
            found.append(ast.BinOp(each.target, each.op, each.value))
        elif isinstance(each, ast.Assign | ast.AnnAssign | ast.NamedExpr) and each.value:
            for target in each.targets if isinstance(each, ast.Assign) else [each.target]:
                found += _assigned(target, each.value, node.id)
    return found


def _assigned(target: ast.expr, value: ast.expr, name: str) -> list[ast.expr]:
    if not isinstance(target, ast.Tuple):
        return [value] if _is_name(target, name) else []
    if not isinstance(value, ast.Tuple):
        parts = [ast.Subscript(value, ast.Constant(at)) for at in range(len(target.elts))]
        value = ast.Tuple(list(parts))
    pairs = zip(target.elts, value.elts, strict=False)
    return [found for left, right in pairs for found in _assigned(left, right, name)]


def _is_name(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name
