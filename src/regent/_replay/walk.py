"""Find all the Python values that some code could have read, and take a snapshot of them.

It starts from the arguments, the function and the globals that the code names. It follows
containers wholly, and of objects, classes and modules the attributes that any of the code mentions.
"""

from __future__ import annotations

import collections
import functools
import importlib.util
import io
import logging
import operator
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from regent import _torch
from regent._common.limits import MAX_GUARDED_BYTES, MAX_GUARDED_VALUES
from regent._replay import getters, purity
from regent._replay.bytecode import mentions
from regent._replay.frames import Footprint
from regent._replay.variables import Getter, Origin, SnapshotLevel, Variables, picker
from regent._tensor.tensor import WrapperTensor

#: Regent and autograd read these on the script's behalf.
_IMPLICIT = {"__wrapped__", "forward", "backward", "setup_context", "_parameters"}


#: As a decorator it keeps the latest call's handle, which only a profiler reads.
_RECORD_FUNCTION = torch.profiler.record_function


class _Item(NamedTuple):
    value: Any
    origin: Origin
    #: For an object's ``__dict__``: how to read it.
    reads: list[Getter] | None = None
    #: Whether it was looked up in a module or a class.
    is_global: bool = False
    #: Whether only its identity matters.
    is_passed: bool = False
    #: For a closure: its variables.
    names: Sequence[str] = ()


class Walk:
    """Takes a snapshot. It holds the objects, so it must not outlive the call that it is for.

    The roots are the function, its positional arguments and its keyword arguments.
    """

    def __init__(self, roots: Sequence[object], footprint: Footprint) -> None:
        self.objects: list[Any] = []
        self.origins: list[Origin] = []
        self.positions: dict[int, int] = {}
        #: By id, what has no state to follow.
        self.constants: dict[int, object] = {}
        #: What has state that cannot be checked.
        self.doubts: list[tuple[str, Origin]] = []
        self.is_complete = True
        #: By the id of a stock optimizer or scheduler, an attribute of it that may have been read.
        self.optimizer_reads: dict[int, str] = {}
        self._footprint, self._reached = footprint, set[int]()
        self._ran = {id(code) for code, _ in footprint.codes.values()}
        self._opens_all = footprint.pickles or object in footprint.opened
        self._names, self._optimizer_names = {*_IMPLICIT, *footprint.names}, {*footprint.names}
        self._lookups: dict[Callable[..., object], list[tuple[tuple[Any, ...], _Item]]] = {}
        self._looked_up: set[tuple[int, str, bool]] = set()
        self._opened: set[int] = set()
        #: Whether to follow `sys.modules`. Libraries only ask it what has been imported.
        self._opens_modules = False
        self._attributes: dict[object, list[Getter]] = {}
        self._slots: dict[type, list[Getter]] = {}
        self._opened_bases = {base for cls in footprint.opened for base in cls.__mro__}
        wanted = None if self._opens_all else self._names
        self._tensor_read = Getter(functools.partial(getters.hooks_and_attributes, wanted))
        self._added_read = Getter(functools.partial(getters.added_attributes, wanted))
        for code, names in footprint.codes.values():
            self._add_code(code, names)
        self._open(torch.Tensor)
        name = getattr(roots[0], "__name__", type(roots[0]).__name__)
        origins = Origin(None, name), Origin(None, "args", False), Origin(None, "kwargs", False)
        items, levels, size = [*map(_Item, roots, origins)], [], 0
        while items:
            level, items = self._level(items)
            levels.append(level)
            if (size := size + len(items)) > MAX_GUARDED_VALUES:
                origin = items[len(items) // 2].origin
                self.doubts.append(("one of more values than are worth checking", origin))
                self.is_complete = False
                break
        self.variables = Variables(levels, footprint, self.objects)

    def unreached(self, footprint: Footprint) -> types.CodeType | None:
        """Code that ran although no root leads to it, so that its own variables are unknown."""
        codes = [code for code, _ in footprint.codes.values()]
        nested = {id(inner) for code in codes for inner in code.co_consts}
        for code in codes:
            is_known = id(code) in self._reached or id(code) in nested
            is_generated = code.co_filename == "<string>"  # A dataclass's methods, say.
            if not (is_known or is_generated or purity.is_installed(code.co_filename)):
                return code
        return None

    # Modules and classes. These are kept, and so their tables can be read directly.

    def _add_code(self, code: types.CodeType, names: dict[str, Any]) -> None:
        found = mentions(code)
        self._names.update(found.names, [code.co_name])
        spelled = (*found.names, *code.co_varnames, *code.co_freevars, code.co_filename)
        if not purity.is_installed(code.co_filename) or any("optim" in name for name in spelled):
            self._optimizer_names.update(found.names)
        if not purity.is_installed(code.co_filename) and "modules" in found.names:
            self._opens_modules |= any(path[0] == "sys" for path in (*found.paths, *found.imports))
        for path in found.paths:
            self._add_path(names, path)
        for name, level in found.imports:
            if level:
                name = importlib.util.resolve_name("." * level + name, names.get("__package__"))
            self._look_up(sys.modules, name, Origin(None, name))

    def _add_path(self, table: dict[str, Any], path: Sequence[str]) -> None:
        """Of a module that is only a step on the way, one attribute is read."""
        if path[0] not in table:
            self._look_up(table, path[0], Origin(None, path[0]))
            table = vars(sys.modules["builtins"])
        for at, name in enumerate(path, 1):
            value = table.get(name)
            is_step = at < len(path) and issubclass(type(value), types.ModuleType)
            is_step = is_step and path[at] in vars(value) and not hasattr(type(value), path[at])
            self._look_up(table, name, Origin(None, ".".join(path[:at])), is_step)
            if not is_step:
                break
            table = vars(value)

    def _look_up(self, table: Any, key: str, origin: Origin, is_passed: bool = False) -> None:
        if (id(table), key, is_passed) not in self._looked_up:
            self._looked_up.add((id(table), key, is_passed))
            function = operator.getitem if key in table else operator.contains
            item = _Item(function(table, key), origin, None, True, is_passed)
            self._lookups.setdefault(function, []).append(((table, key), item))

    def _open(self, owner: type | types.ModuleType) -> None:
        if id(owner) in self._opened or (isinstance(owner, type) and purity.is_immutable(owner)):
            return
        self._opened.add(id(owner))
        self.constants[id(owner)] = owner
        table, is_class = vars(owner), isinstance(owner, type)
        root = Origin(None, str(owner.__name__ if is_class else table.get("__name__")))
        self._lookups.setdefault(len, []).append(((table,), _Item(len(table), root)))
        is_open = self._is_opened(type(owner)) or owner in self._opened_bases
        is_open = is_open and not purity.is_library(owner)
        for key, value in list(table.items()):
            is_special = type(key) is str and key.startswith("__")
            is_method = is_class and (callable(value) or type(value) is classmethod)
            if owner is RemovableHandle and key == "next_id":
                continue  # It changes whenever a hook is registered, and only makes keys.
            if type(value) is property and isinstance(value.fget, types.BuiltinFunctionType):
                continue  # One of pybind's, which only reads an instance.
            if key in self._names or (is_method if is_special else is_open):
                self._look_up(table, key, root.then(f".{key}"))
        for other in (type(owner), *(owner.__mro__[1:] if isinstance(owner, type) else ())):
            self._open(other)

    def _is_opened(self, cls: type) -> bool:
        is_covered = self._opens_all and not issubclass(cls, logging.Logger)
        return is_covered or cls in self._footprint.opened

    # Objects

    def _level(self, items: list[_Item]) -> tuple[SnapshotLevel, list[_Item]]:
        constants, holders, objects, repeats, firsts = (list[int]() for _ in range(5))
        groups: dict[Getter, list[tuple[int, _Item]]] = {}
        for at, item in enumerate(items):
            value, origin = item.value, item.origin
            if item.reads is None and (first := self.positions.get(id(value))) is not None:
                repeats.append(at)
                firsts.append(first)
                continue
            reads = None if item.is_passed else self._reads(item, origin)
            if reads is None:
                constants.append(at)
                self.constants[id(value)] = value
                continue
            if item.reads is None and not issubclass(type(value), tuple | frozenset):
                objects.append(len(holders))
                self.positions[id(value)] = len(self.objects)
                self.objects.append(value)
                self.origins.append(origin)
            for read in reads:
                groups.setdefault(read, []).append((len(holders), item))
            holders.append(at)
        lookups, self._lookups = self._lookups, {}
        groups = dict(sorted(groups.items(), key=lambda group: group[0].is_many))
        following = [item for entries in lookups.values() for _, item in entries]
        for read, members in groups.items():
            for _, item in members:
                following += self._held(item, read)
        level = SnapshotLevel(
            [item.origin for item in items],
            constants,
            picker(constants),
            [items[at].value for at in constants],
            holders,
            picker(holders),
            [type(items[at].value) for at in holders],
            picker(objects),
            repeats,
            picker(repeats),
            picker(firsts),
            [(read, picker([at for at, _ in members])) for read, members in groups.items()],
            [
                (function, [*map(list, zip(*(arguments for arguments, _ in entries), strict=True))])
                for function, entries in lookups.items()
            ],
        )
        return level, following

    def _reads(self, item: _Item, origin: Origin) -> list[Getter] | None:
        """How to get what a value holds. None for a constant."""
        value = item.value
        cls: Any = type(value)
        if value is None or cls is str or cls is int or cls is bool:
            return None
        if item.reads is not None:
            return item.reads
        if value is sys.modules and not self._opens_modules:
            return [getters.LENGTH]
        if cls in (dict, collections.OrderedDict, list, tuple, set):
            return [getters.LENGTH, *(getters.CONTAINERS[cls][1:] if value else ())]
        if issubclass(cls, type | types.ModuleType):
            return self._open(value)  # type: ignore[func-returns-value]
        if cls is types.FunctionType and item.is_global and self._is_idle(value):
            return None
        self._open(cls)
        if issubclass(cls, torch.Tensor):
            return self._tensor_reads(value, origin)
        if cls.__module__.partition(".")[0] == "regent" and not issubclass(cls, nn.Module | tuple):
            return self._regent_reads(value, origin)
        if cls is _RECORD_FUNCTION:
            return None
        base = purity.native_base(cls)
        if issubclass(base, tuple):
            base = tuple
        if base is types.BuiltinMethodType or base.__base__ is types.BuiltinMethodType:
            if not (item.is_global or purity.is_pure(value)):  # C code may call it unseen.
                return self._doubt(purity.name_of(value), origin)
            owner = type(value.__self__)
            is_static = value.__self__ is None or issubclass(owner, type | types.ModuleType)
            is_static = is_static or "pybind11" in f"{owner}" or owner.__name__ == "PyCapsule"
            return None if is_static else getters.CONTAINERS[types.BuiltinMethodType]
        if base is numpy.ndarray and (value.dtype.hasobject or value.nbytes > MAX_GUARDED_BYTES):
            return self._doubt("a large array", origin)
        if base in getters.CONTAINERS:
            reads = getters.CONTAINERS[base]
            if base is types.FunctionType:
                reads = [*reads, *self._definition(value)]
        elif _is_constant(value, base):
            return None
        elif purity.is_stateless(base):
            if cls is base or cls.__module__ == "typing":
                return None
            reads = [] if base is object else [Getter(base.__repr__)]
        else:
            what = "an iterator" if hasattr(cls, "__next__") else f"a {cls.__name__}"
            return self._doubt("a file" if issubclass(cls, io.IOBase) else what, origin)
        if cls.__dictoffset__ or base is threading.local:
            is_overridden = isinstance(cls.__getattribute__, types.FunctionType)
            reads = [*reads, getters.RAW_NAMESPACE if is_overridden else getters.NAMESPACE]
        return [*reads, *self._slots_of(cls)]

    def _regent_reads(self, value: object, origin: Origin) -> list[Getter] | None:
        """Its own state is for a recording to check, but the script may have added to it."""
        cls: Any = type(value)
        if hasattr(cls, "__next__"):
            return self._doubt("an iterator", origin)
        is_value = cls.__eq__ is not object.__eq__ or not cls.__weakrefoffset__
        if not cls.__dictoffset__:
            return None if is_value else [getters.IDENTITY]
        return [getters.VALUE if is_value else getters.IDENTITY, self._added_read]

    def _is_idle(self, function: types.FunctionType) -> bool:
        """Most of a library's functions that some code names never run, and hold nothing."""
        code = function.__code__
        is_bare = not (vars(function) or function.__closure__)
        return is_bare and id(code) not in self._ran and purity.is_installed(code.co_filename)

    def _doubt(self, what: str, origin: Origin) -> list[Getter]:
        self.doubts.append((what, origin))
        return []

    def _tensor_reads(self, tensor: torch.Tensor, origin: Origin) -> list[Getter]:
        """Whatever a call may change, and the values, are for a recording to check."""
        if isinstance(tensor, WrapperTensor):
            return [*getters.REMOTE, self._tensor_read]
        if getters.is_dense_and_plain(tensor):
            has_gradient = tensor.requires_grad and tensor.is_leaf
            return [getters.PLAIN, self._tensor_read, *([getters.GRADIENT] if has_gradient else [])]
        return self._doubt(f"a {type(tensor).__name__} that is not dense", origin)

    def _definition(self, function: types.FunctionType) -> list[Getter]:
        code = function.__code__
        self._reached.add(id(code))
        if self._footprint.pickles and not purity.is_installed(code.co_filename):
            codes = [code]  # It may have run on the workers.
            for each in codes:
                self._add_code(each, function.__globals__)
                codes += mentions(each).nested
        elif id(code) not in self._ran:
            return []
        if (id(code), id(function.__globals__)) not in self._footprint.codes:
            self._add_code(code, function.__globals__)
        return [*getters.DEFINITION, getters.GLOBALS]

    def _slots_of(self, cls: type) -> list[Getter]:
        if cls not in self._slots:
            bases = [base for base in cls.__mro__ if "__slots__" in vars(base)]
            self._slots[cls] = [
                Getter(getters.optional(slot.__get__), label=f".{name}")
                for base in bases
                for name, slot in vars(base).items()
                if type(slot) is types.MemberDescriptorType
                and (name in self._names or self._is_opened(cls))
            ]
        return self._slots[cls]

    def _held(self, item: _Item, read: Getter) -> Iterator[_Item]:
        owner, origin = item.value, item.origin
        is_fixed = issubclass(type(owner), nn.Module | types.FunctionType)
        found = read.function(owner)
        if read is getters.NAMESPACE or read is getters.RAW_NAMESPACE:
            yield _Item(found, origin.then("", is_fixed), self._attribute_reads(owner, found))
        elif read is self._added_read:
            yield _Item(found, origin, getters.CONTAINERS[dict])
        elif read is getters.DEFINITION[0] and found:
            yield _Item(found, Origin(None, ""), names=owner.__code__.co_freevars)
        elif not read.is_many:
            is_passed = read in (getters.IDENTITY, getters.VALUE, *getters.REMOTE)
            yield _Item(found, origin.then(read.label, is_fixed), is_passed=is_passed)
        elif read.function in (dict.values, collections.OrderedDict.values):
            kind: Any = dict if read is getters.VALUES else collections.OrderedDict
            keys = kind.keys(owner)
            for key, value in list(zip(keys, found, strict=False)):
                label = f"[{key!r}]" if type(key) is str else "[...]"
                label = label if item.reads is None else f".{key}"
                is_module = owner is sys.modules and isinstance(value, types.ModuleType)
                is_passed = is_module and purity.is_library(value)
                yield _Item(value, origin.then(label), is_passed=is_passed)
        elif read.names:
            for name, value in zip(read.names, found, strict=True):
                yield _Item(value, origin.then(f".{name}"))
        elif read.function in (dict.keys, collections.OrderedDict.keys):
            yield from (_key(key, origin) for key in list(found))
        elif read.function in (set.__iter__, frozenset.__iter__):
            yield from (_key(key, origin.then("[...]")) for key in list(found))
        else:
            for at, each in enumerate(list(found)):
                yield _Item(each, origin.then(item.names[at] if item.names else f"[{at}]"))

    def _attribute_reads(self, owner: object, table: dict[str, Any]) -> list[Getter]:
        """Those that are mentioned have to stay as they are, or else to stay absent."""
        cls, names = type(owner), self._names
        is_regents = any(base.__module__.partition(".")[0] == "regent" for base in cls.__mro__)
        if _torch.is_stock_optimizer(cls):
            names = set(table) if cls in self._footprint.opened else self._optimizer_names
            for name in names.intersection(table) - {"step", "optimizer"}:
                self.optimizer_reads[id(owner)] = name
        elif self._is_opened(cls) or is_regents or issubclass(cls, types.SimpleNamespace):
            return getters.CONTAINERS[dict]
        read = {name for name in table if name in names}
        if issubclass(cls, collections.UserDict):  # Regent opens these, to place their tensors.
            read |= table.keys() & {"data"}
        elif hasattr(cls, "__dataclass_fields__"):
            read |= {name for name, each in table.items() if issubclass(type(each), torch.Tensor)}
        # Most of what a check would otherwise do is for modules' empty tables of hooks.
        tables = read & _torch.MODULE_BOOKKEEPING if issubclass(cls, nn.Module) else ()
        empty = {name for name in tables if isinstance(table[name], dict | set) and not table[name]}
        key = frozenset(read), frozenset(empty), names is self._names
        if key not in self._attributes:
            reads = self._attributes[key] = [
                Getter(frozenset(names - read).isdisjoint, label="'s attributes")
            ]
            if empty:
                pick = _attribute_picker(sorted(empty))
                reads.append(Getter(lambda table: any(pick(table)), label="'s hooks or members"))
            if followed := tuple(sorted(read - empty)):
                reads.append(Getter(_attribute_picker(followed), True, names=followed))
        return self._attributes[key]


def _key(key: object, origin: Origin) -> _Item:
    """Libraries keep registries of hundreds of their classes, in which they only look one up."""
    return _Item(key, origin, is_passed=isinstance(key, type) and purity.is_library(key))


def _attribute_picker(names: Sequence[str]) -> Callable[[dict[str, object]], Sequence[object]]:
    return operator.itemgetter(*names) if len(names) > 1 else lambda table: (table[names[0]],)


def _is_constant(value: object, base: type) -> bool:
    if base.__module__.startswith("pybind11"):
        return purity.is_stateless(type(value)) and type(value).__module__.startswith("torch")
    return value is sys.stdout or value is sys.stderr or issubclass(base, numpy.generic)
