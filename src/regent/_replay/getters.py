"""How to read the state of each kind of Python object, without running any of the script."""

from __future__ import annotations

import builtins
import collections
import contextvars
import functools
import gc
import threading
import types
import weakref
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy
import torch
from torch import nn

from regent import _torch
from regent._replay.variables import Getter
from regent._torch.stand_in import PLAIN_TYPES

_MISSING = object()
#: Of Regent's own objects, the attributes that hold the script's code.
_WRAPPED = ("__wrapped__", "function", "_propagate")


def _fields(*names: str) -> list[Getter]:
    return [Getter(attrgetter(name), label=f".{name}") for name in names]


def optional(read: Callable[[Any], object]) -> Callable[[Any], object]:
    def attempt(owner: object) -> object:
        try:
            return read(owner)
        except (AttributeError, LookupError, ValueError):
            return _MISSING

    return attempt


def _cached(wrapper: object) -> tuple[object, ...]:
    """The keys and results of an `lru_cache`, in an order that a hit does not change."""
    return tuple(sorted(gc.get_referents(wrapper), key=id))


def _array(array: numpy.ndarray[Any, Any]) -> bytes:
    return f"{array.dtype}{array.shape}{array.strides}".encode() + array.tobytes()


def is_dense_and_plain(value: Any) -> bool:
    is_plain = type(value) in PLAIN_TYPES or type(value) is nn.Parameter
    return is_plain and value.layout == torch.strided and not value.is_nested


def _plain_layout(tensor: torch.Tensor) -> str:
    return f"{tensor.shape}{tensor.stride()}{tensor.dtype}{tensor.device}{tensor.requires_grad}"


LENGTH, NAMESPACE = Getter(len), Getter(vars)
RAW_NAMESPACE = Getter(lambda owner: object.__getattribute__(owner, "__dict__"))
_KEYS, VALUES = Getter(dict.keys, True), Getter(dict.values, True)
_CODE, _SELF, GRADIENT = _fields("__code__", "__self__", "grad")
DEFINITION = _fields("__closure__", "__defaults__", "__kwdefaults__")
GLOBALS = Getter(lambda function: id(function.__globals__))
REMOTE = [
    Getter(attrgetter("_ref.spec"), label="'s shape or layout"),
    Getter(attrgetter("_ref.storage.state.place"), label="'s mesh or stream"),
]
_OrderedDict: Any = collections.OrderedDict
#: By native type. Subclasses' own methods are passed over, so that a check runs no script.
CONTAINERS: dict[type, list[Getter]] = {
    **{
        kind: [Getter(kind.__len__), Getter(kind.__iter__, True)]
        for kind in (list, tuple, set, frozenset, collections.deque)
    },
    dict: [Getter(dict.__len__), _KEYS, VALUES],
    _OrderedDict: [Getter(dict.__len__), Getter(_OrderedDict.keys, True)],
    types.MappingProxyType: [Getter(lambda proxy: gc.get_referents(proxy)[0])],
    bytearray: [Getter(bytes)],
    types.MethodType: [*_fields("__func__"), _SELF],
    types.MethodWrapperType: [*_fields("__name__"), _SELF],
    types.BuiltinMethodType: [*_fields("__name__"), _SELF],
    types.CellType: [Getter(optional(attrgetter("cell_contents")))],
    property: _fields("fget", "fset", "fdel"),
    staticmethod: _fields("__func__"),
    classmethod: _fields("__func__"),
    slice: _fields("start", "stop", "step"),
    functools.partial: _fields("func", "args", "keywords"),
    type(functools.cache(len)): [Getter(_cached, label="'s cache")],
    weakref.ref: [Getter(weakref.ref.__call__, label="()")],
    contextvars.ContextVar: [Getter(optional(contextvars.ContextVar.get), label=".get()")],
    numpy.ndarray: [Getter(_array)],
    types.SimpleNamespace: [],
    threading.local: [],
    types.FunctionType: [_CODE],
}
CONTAINERS[_OrderedDict].append(Getter(_OrderedDict.values, True))
CONTAINERS[collections.defaultdict] = [*CONTAINERS[dict], *_fields("default_factory")]
if _frozendict := vars(builtins).get("frozendict"):  # From Python 3.15 on.
    CONTAINERS[_frozendict] = [
        Getter(_frozendict.__len__),
        Getter(_frozendict.keys, True),
        Getter(_frozendict.values, True),
    ]
PLAIN, IDENTITY = Getter(_plain_layout), Getter(weakref.ref)
VALUE = Getter(lambda owner: (owner,))
#: Engine objects in a tensor's ``__dict__``.
_TENSOR_BOOKKEEPING = {"_ref", "_placer"}


@functools.cache
def _own_names(cls: type) -> frozenset[str]:
    """The attributes that a class's methods use."""
    members = [item for base in cls.__mro__ for item in vars(base).items()]
    codes = (value.__code__ for _, value in members if type(value) is types.FunctionType)
    return frozenset(name for name, _ in members).union(*(code.co_names for code in codes))


def added_attributes(names: set[str] | None, owner: Any) -> dict[str, object]:
    """Of one of Regent's objects, the attributes that the script added, or that hold its code."""
    own = _own_names(type(owner))  # type: ignore[arg-type]
    return {
        name: value
        for name, value in vars(owner).items()
        if name in _WRAPPED
        or ((names is None or name in names) and name not in own and not name.startswith("__"))
    }


def hooks_and_attributes(names: set[str] | None, tensor: torch.Tensor) -> tuple[object, ...]:
    """The script's hooks on a tensor, and its attributes."""
    own, hooks = vars(tensor), _torch.gradient_hooks(tensor)
    for handle in own.get("_placer", ()):
        hooks.pop(handle.id, None)
    if not hooks and names is not None and names.isdisjoint(own):
        return ()
    read = [name for name in own if names is None or name in names]
    attributes = [(name, own[name]) for name in read if name not in _TENSOR_BOOKKEEPING]
    return (*hooks.values(), *attributes)
