"""What a code object can read, as far as its bytecode tells.

A pattern that is not recognised, as in a later Python, counts as reading more, never less.
"""

from __future__ import annotations

import dis
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

_ATTRIBUTES = frozenset(
    {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR", "IMPORT_FROM"}
)
_GLOBALS = frozenset(
    {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
)
#: The builtins that take an attribute's name as their second argument.
BY_NAME = (getattr, hasattr, setattr, delattr)
#: The methods beneath those. A profile function does not see them called.
ATTRIBUTE_SLOTS = frozenset({"__getattribute__", "__setattr__", "__delattr__"})
_LISTERS = ("vars", "dir")
_OPENERS = frozenset({*_LISTERS, *(builtin.__name__ for builtin in BY_NAME)})
#: They take names, and make what looks those up in C.
_GETTER_MAKERS = ("attrgetter", "methodcaller")
_STORES = frozenset(
    f"{verb}_{what}"
    for verb in ("STORE", "DELETE")
    for what in ("ATTR", "SUBSCR", "SLICE", "GLOBAL")
)
_MUTATORS = frozenset(
    {"append", "extend", "insert", "pop", "remove", "clear", "update", "setdefault", "setattr"}
)
_PATH = re.compile(r"[\w.]+")


class _Instruction(NamedTuple):
    name: str
    value: Any
    offset: int
    line: int
    #: What it adds to the stack. None for a jump.
    effect: int | None


#: A variable and the attributes that are taken of it, as ``("self", "config")``. Empty for any
#: other expression.
Path: TypeAlias = tuple[str, ...]


class Lookup(NamedTuple):
    """A call such as ``getattr(owner, name)``."""

    owner: Path = ()
    name: Path = ()
    is_constant: bool = False


class Mentions(NamedTuple):
    #: Attributes, and strings that could name one, each with a line that mentions it.
    names: dict[str, int]
    #: Each global with the attributes that are taken of it at once, as in ``("F", "relu")``.
    paths: dict[Path, int]
    #: The variables of its closure, likewise.
    cells: dict[str, int]
    #: Modules that it imports, with how many levels up.
    imports: list[tuple[str, int]]
    #: By the offset of the call.
    lookups: dict[int, Lookup]
    #: The objects whose ``__dict__`` it uses, as they can be found when it starts.
    opened: set[Path]
    #: The codes of the functions and classes that it defines.
    nested: list[CodeType]


def _instructions(code: CodeType) -> Iterator[_Instruction]:
    """With one name for all ways to load a variable, some of which load two."""
    for each in dis.get_instructions(code):
        name, line = each.opname, (each.positions and each.positions.lineno) or code.co_firstlineno
        if name in ("EXTENDED_ARG", "KW_NAMES", "NOP", "PRECALL"):
            continue
        if parts := re.findall(r"(LOAD|STORE)_(?:FAST|DEREF)", name):
            values = each.argval if len(parts) > 1 else [each.argval]
            for part, value in zip(parts, values, strict=True):
                yield _Instruction(part, value, each.offset, line, 1 if part == "LOAD" else -1)
        elif name == "CALL":
            yield _Instruction(name, each.arg, each.offset, line, -1 - (each.arg or 0))
        else:
            is_jump = each.opcode in dis.hasjrel
            change = None if is_jump else dis.stack_effect(each.opcode, each.arg)
            name = "LOAD_CONST" if name in ("LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT") else name
            yield _Instruction(name, each.argval, each.offset, line, change)


def _strings(constant: object) -> Iterator[str]:
    if isinstance(constant, str) and _PATH.fullmatch(constant):
        yield from constant.split(".")
    elif isinstance(constant, tuple | frozenset):
        for item in constant:
            yield from _strings(item)


def _call(steps: Sequence[_Instruction], at: int) -> tuple[int, list[Sequence[_Instruction]]]:
    """The offset where the global at `at` is called, and the arguments. None if they branch."""
    depth, ends = 0, {0: at}
    for index in range(at + 1, len(steps)):
        step = steps[index]
        if step.name == "CALL" and step.value == depth:
            spans = [(ends.get(n, at), ends.get(n + 1, at)) for n in range(depth)]
            return step.offset, [steps[start + 1 : end + 1] for start, end in spans]
        if step.effect is None or (depth := depth + step.effect) < 1:
            break
        ends[depth] = index
    return -1, []


def _path(steps: Sequence[_Instruction]) -> Path:
    is_variable = bool(steps) and steps[0].name in ("LOAD", "LOAD_GLOBAL")
    is_path = is_variable and all(step.name == "LOAD_ATTR" for step in steps[1:])
    return tuple(step.value for step in steps) if is_path else ()


def _takes_one_key(before: _Instruction, after: Sequence[_Instruction]) -> bool:
    """Whether the steps around a ``__dict__`` only ask it about a constant key."""
    names = [step.name for step in after]
    if names[:1] == ["CONTAINS_OP"]:
        return before.name == "LOAD_CONST"
    if after and after[0].name in _ATTRIBUTES and after[0].value == "get":
        return names[1:2] == ["LOAD_CONST"] and names[2:3] in (["CALL"], ["LOAD_CONST"])
    return names[:2] in (["LOAD_CONST", "BINARY_SUBSCR"], ["LOAD_CONST", "BINARY_OP"])


def _takes_one_constant(after: Sequence[_Instruction]) -> bool:
    """Whether the steps after a function call it so."""
    return [step.name for step in after if step.name != "PUSH_NULL"][:2] == ["LOAD_CONST", "CALL"]


def _is_in_loop(step: _Instruction, steps: Sequence[_Instruction]) -> bool:
    jumps = (each for each in steps if "BACKWARD" in each.name and "NO_INTERRUPT" not in each.name)
    return any(jump.value <= step.offset < jump.offset for jump in jumps)


def may_write(code: CodeType) -> bool:
    """Whether it assigns to anything but its own variables, or changes a container."""
    is_in_place = (name.endswith("_") and not name.startswith("_") for name in code.co_names)
    return (
        any(is_in_place)
        or not _MUTATORS.isdisjoint(code.co_names)
        or any(
            step.name in _STORES or (step.name == "STORE" and step.value in code.co_freevars)
            for step in _instructions(code)
        )
    )


def may_catch(code: CodeType) -> bool:
    """Whether it has a ``try`` statement, or uses `contextlib.suppress`."""
    pairs = itertools.pairwise(step.name for step in _instructions(code))
    has_handler = any(a == "PUSH_EXC_INFO" and b != "WITH_EXCEPT_START" for a, b in pairs)
    return has_handler or "suppress" in code.co_names


@functools.lru_cache(maxsize=8192)
def mentions(code: CodeType) -> Mentions:
    steps = list(_instructions(code))
    found = Mentions({}, {}, {}, [], {}, set(), [c for c in code.co_consts if type(c) is CodeType])
    stored = [step.value for step in steps if step.name == "STORE"]
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    steady = {*parameters, *code.co_freevars}.difference(stored)

    def opens(path: Path) -> None:
        found.opened.add(path if path and path[0] in steady else ())

    for at, step in enumerate(steps):
        makes_getter = step.name.startswith("LOAD") and step.value in _GETTER_MAKERS
        if makes_getter and not _takes_one_constant(steps[at + 1 : at + 4]):
            opens(())
        if step.name in _ATTRIBUTES:
            found.names.setdefault(step.value, step.line)
            if step.name == "STORE_ATTR":
                found.names[step.value] = step.line
            if step.value in ATTRIBUTE_SLOTS and _is_in_loop(step, steps):
                opens(())  # The names that it was given are gone by the time that it returns.
            if step.value == "__dict__":
                start = at - 1
                while steps[start].name == "LOAD_ATTR":
                    start -= 1
                path = _path(steps[start:at])
                if not _takes_one_key(steps[start - 1], steps[at + 1 : at + 4]):
                    opens(path)
        elif step.name in ("LOAD_CONST", "RETURN_CONST"):
            for name in _strings(step.value):
                found.names.setdefault(name, step.line)
        elif step.name in ("LOAD", "STORE") and step.value in code.co_freevars:
            found.cells.setdefault(step.value, step.line)
        elif step.name == "IMPORT_NAME":
            found.imports.append((step.value, steps[at - 2].value))
            if steps[at - 1].value is None:  # ``import a.b`` gives ``a``.
                found.imports.append((step.value.partition(".")[0], 0))
        elif step.name == "MATCH_CLASS":
            opens(())
        elif step.name in _GLOBALS:
            end = at + 1
            while steps[end].name in ("LOAD_ATTR", "LOAD_METHOD"):
                end += 1
            found.paths.setdefault(tuple(each.value for each in steps[at:end]), step.line)
            if step.value not in _OPENERS:
                continue
            if step.effect != 2:  # It is handed on, and C code would call it unseen.
                opens(())
                continue
            offset, arguments = _call(steps, at)
            owner, naming, *_ = [*arguments, steps[:0], steps[:0]]
            if step.value in _LISTERS:
                opens(_path(owner))
            else:
                is_constant = [each.name for each in naming] == ["LOAD_CONST"]
                is_constant = is_constant and naming[0].value != "__dict__"
                found.lookups[offset] = Lookup(_path(owner), _path(naming), is_constant)
    return found
