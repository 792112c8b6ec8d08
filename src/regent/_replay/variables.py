"""The Python values that a function can be seen to read, and whether they are still the same.

Nothing here keeps a tensor or a module alive, because freeing one also outdates a recording.
"""

from __future__ import annotations

import dis
import functools
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from regent._tensor.tensor import WrapperTensor
from regent._torch import MODULE_BOOKKEEPING, hook_ids_and_children

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
#: Containers are compared item by item up to this length and depth, and by identity beyond.
_ITEMS, _DEPTH = 32, 2
_NO_SCALAR, _GONE = object(), object()
#: Their attributes are not followed.
_OPAQUE = (torch.Tensor, types.ModuleType)


def _mark(value: object, depth: int = _DEPTH) -> object:
    """Equal for two values only if a function would do the same with either."""
    kind = type(value)
    if kind in _SCALARS:
        return kind, value
    if isinstance(value, torch.Tensor):
        return id(value), isinstance(value, WrapperTensor) and value._ref.id
    if isinstance(value, list | tuple | dict) and depth and len(value) <= _ITEMS:
        items = (*value, *value.values()) if isinstance(value, dict) else value
        return kind, [_mark(item, depth - 1) for item in items]
    # An id alone could be a later object's. The reference to a dead one equals no other.
    return id(value), kind.__weakrefoffset__ and weakref.ref(value)


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _attribute(owner: weakref.ref[object], name: str) -> object:
    return _GONE if (alive := owner()) is None else vars(alive).get(name)


def _structure(owner: weakref.ref[nn.Module]) -> object:
    if (module := owner()) is None:
        return None
    hooks, children = hook_ids_and_children(module)
    return [*hooks, *(weakref.ref(child) for child in children if child is not None)]


def _names(code: types.CodeType) -> Iterator[tuple[str, bool]]:
    """The globals and attributes that `code` reads, each with whether it is a global."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD"):
            yield instruction.argval, instruction.opname == "LOAD_GLOBAL"
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)


class Variables:
    """A function's globals and closure, the attributes that it names, and those of its modules."""

    def __init__(self, function: Any, arguments: Any) -> None:
        self.modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        #: How to read each value, the value itself if it is a scalar, and its mark.
        self._marks: list[tuple[Callable[[], object], object, Any]] = []
        self._structures: list[tuple[weakref.ref[nn.Module], Any]] = []
        self._watch_all([function, *arguments])

    def _watch_all(self, values: list[object]) -> None:
        """Helpers are followed within the first function's file, and not into libraries."""
        names: set[str] = set()
        seen: set[int] = set()
        home = None
        objects: dict[int, object] = {}
        watched: set[tuple[int, str]] = set()
        while values:
            value = values.pop(0)
            if id(value) in seen:
                pass
            elif isinstance(value, nn.Module):
                self.watch_module(value)
            elif isinstance(value, types.MethodType):
                values += [value.__func__, value.__self__]
            elif isinstance(value, functools.partial):
                values += [value.func, *value.args, *value.keywords.values()]
            elif isinstance(value, types.FunctionType):
                if hasattr(value, "__wrapped__"):
                    values.insert(0, value.__wrapped__)
                elif value.__globals__ is (home := home or value.__globals__):
                    for name, is_global in dict.fromkeys(_names(value.__code__)):
                        if is_global:
                            values.append(self._watch(home.get, name))
                        else:
                            names.add(name)
                    values += [self._watch(_contents, cell) for cell in value.__closure__ or ()]
            elif type(value).__weakrefoffset__ and not isinstance(value, _OPAQUE):
                objects[id(value)] = value
            seen.add(id(value))
            for key, owner in () if values else objects.items():
                for name in names.intersection(getattr(owner, "__dict__", ())):
                    if (key, name) not in watched:
                        watched.add((key, name))
                        values.append(self._watch(_attribute, weakref.ref(owner), name))

    def _watch(self, read: Callable[..., object], *where: object) -> object:
        value = read(*where)
        scalar = value if type(value) in _SCALARS else _NO_SCALAR
        self._marks.append((functools.partial(read, *where), scalar, _mark(value)))
        return value

    def watch_module(self, root: nn.Module) -> None:
        for module in () if root in self.modules else root.modules():
            if module not in self.modules:
                self.modules.add(module)
                owner = weakref.ref(module)
                self._structures.append((owner, _structure(owner)))
                for name in vars(module).keys() - MODULE_BOOKKEEPING:
                    self._watch(_attribute, owner, name)

    def ignore_changed(self) -> None:
        """What the function itself writes, such as a count of its calls, is not an input."""
        self._marks = [each for each in self._marks if _mark(each[0]()) == each[2]]
        self._structures = [(owner, _structure(owner)) for owner, _ in self._structures]

    def are_unchanged(self) -> bool:
        """An owner that is gone does not count: the function may have built it for itself."""
        for read, scalar, mark in self._marks:
            if (value := read()) is not scalar and value is not _GONE and _mark(value) != mark:
                return False
        return all(_structure(owner) in (was, None) for owner, was in self._structures)
