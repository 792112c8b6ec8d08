"""Which code, of all that has no bytecode to inspect, can be left out of a replay.

That is C functions and types, and Regent's own entry points. Whatever is not listed here may have
state or an effect that nobody sees, so a function that uses it keeps running its Python.
"""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
import types
from typing import Any

import torch

from regent._common.call_sites import is_internal

_REGENT = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STDLIB = (sysconfig.get_path("stdlib") + os.sep, "<frozen")
_TORCH = os.path.dirname(torch.__file__) + os.sep

#: Modules whose functions and types keep all their state in their arguments.
_PURE_MODULES = frozenset(
    {
        *("builtins", "math", "cmath", "_operator", "operator", "itertools", "functools", "types"),
        *("_functools", "_abc", "collections", "_collections", "_bisect", "_heapq", "_struct"),
        *("re", "_sre", "weakref", "_weakref", "_contextvars", "_string", "unicodedata", "typing"),
        *("_typing", "binascii", "_json", "_statistics", "numpy", "torch"),
    }
)
_IMPURE_FUNCTIONS = frozenset(
    {
        *("open", "input", "breakpoint", "eval", "exec", "globals", "__import__"),
        *("__subclasses__", "fromfile", "from_file", "tofile", "dump", "cache_clear", "cache_info"),
        *("data_ptr", "storage_offset", "__lazy_import__"),
    }
)
#: Parts of the names of PyTorch's functions that ask a device or a peer, or wait for one.
_IMPURE_IN_TORCH = (
    *("distributed", "Memory", "_memory", "memoryS", "synchronize", "Event", "Reader"),
    "_threads",  # Unlike the flags, their number is not checked.
    "set_eval_frame",  # The frames that Dynamo takes over are not seen.
)
_PURE_FUNCTIONS = frozenset(
    {
        *("sys._getframe", "sys.exc_info", "sys.exception", "sys.intern", "sys.is_finalizing"),
        *("sys.getrecursionlimit", "sys.getfilesystemencoding", "sys._getframemodulename"),
        *("posix.fspath", "posix.getpid", "posix._path_normpath", "_thread.get_ident"),
        *("_thread.allocate_lock", "_thread.__enter__", "_thread.__exit__"),
    }
)
#: Types that have no state, or none that could change a result, by module or by name.
_STATELESS = frozenset(
    {
        *("NoneType", "bool", "int", "float", "complex", "str", "bytes", "range", "object", "code"),
        *("ellipsis", "NotImplementedType", "wrapper_descriptor", "method_descriptor"),
        *("getset_descriptor", "member_descriptor", "classmethod_descriptor"),
        *("types.GenericAlias", "types.UnionType", "typing", "re.Pattern", "datetime"),
        *("decimal.Decimal", "_collections._tuplegetter", "collections._tuplegetter"),
        *("functools._lru_list_elem", "operator.itemgetter", "_thread.lock", "_thread.RLock"),
        *("_abc._abc_data", "_struct.Struct", "numpy.ufunc", "numpy._ArrayFunctionDispatcher"),
        *("numpy.dtypes", "Token.MISSING", "PyCapsule", "instancemethod", "sentinel"),
        "functools._PlaceholderType",
        "lazy_import",  # Using one replaces the global that holds it.
    }
)
_STATEFUL_IN_TORCH = ("Script", "Storage", "Event", "Future", "Backward", "Accumulate", "Base")

#: Beneath src/regent. These only issue commands, or tell the capture of whatever else they do.
_PURE_FOLDERS = (
    *("_tensor", "_spmd", "spmd", "_parallel", "_replay", "_torch", "_sharding", "_ir", "_common"),
    *("_typecheck", "_remote", "_huggingface", "_profiler/timers", "_simulator/cuda", "__init__"),
)
_IMPURE_FILES = (
    *("_common/future", "_remote/pipes", "_remote/logs", "_remote/random"),
    *("_tensor/actor_tensors", "_tensor/sharded/explain"),
)
_IMPURE_METHODS = frozenset(
    {
        *(f"Mesh.{name}" for name in ("spawn", "pids", "healthy", "repair", "to_table", "stats")),
        *(f"Mesh.{name}" for name in ("replay", "close", "__exit__", "deactivate")),
        *("RemoteTensor.data_ptr", "RemoteTensor.untyped_storage"),
    }
)


def is_installed(path: str) -> bool:
    """Whether the file is a library's, and not the script's."""
    return is_internal(path) or path.startswith((*_STDLIB, _TORCH)) or f"-packages{os.sep}" in path


def is_library(owner: type | types.ModuleType) -> bool:
    name = str(owner.__module__ if isinstance(owner, type) else vars(owner).get("__name__"))
    top = name.partition(".")[0]
    path = getattr(sys.modules.get(top), "__file__", None)
    return top in sys.builtin_module_names or (isinstance(path, str) and is_installed(path))


def is_plumbing(path: str) -> bool:
    """Whether Regent calls code in this file for its own ends, and not on the script's behalf."""
    if path.startswith(_TORCH):
        return not path.startswith(("nn", "ao"), len(_TORCH))
    folder = path.rpartition(f"-packages{os.sep}")[2].partition(os.sep)[0]
    is_stdlib = path.startswith(_STDLIB) and f"-packages{os.sep}" not in path
    return is_stdlib or path == "<string>" or folder in ("numpy", "cloudpickle", "zmq")


def is_pure_entry(code: types.CodeType) -> bool:
    """Of a function of Regent's."""
    path = code.co_filename.removeprefix(_REGENT).replace(os.sep, "/")
    if code.co_name in ("__del__", "per_rank", "strict"):
        return True
    is_impure = path.startswith(_IMPURE_FILES) or code.co_qualname in _IMPURE_METHODS
    return path.startswith(_PURE_FOLDERS) and not is_impure


def pickles_arguments(code: types.CodeType) -> bool:
    """Of a function of Regent's."""
    return code.co_filename.startswith(f"{_REGENT}_remote") and code.co_name != "per_rank"


_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_NATIVE_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)


def is_immutable(cls: type) -> bool:
    return bool(cls.__flags__ & _IMMUTABLE_TYPE or not cls.__flags__ & _HEAP_TYPE)


@functools.lru_cache(maxsize=1024)
def native_base(cls: type) -> type:
    """The nearest class that is written in C."""

    def is_native(base: type) -> bool:
        if base.__name__ == "Generic":  # In C from Python 3.12 on, and only a mixin.
            return False
        methods = [each for each in vars(base).values() if type(each) in _NATIVE_METHODS]
        return is_immutable(base) or any(each.__objclass__ is base for each in methods)

    return next(filter(is_native, cls.__mro__))


def is_stateless(cls: type) -> bool:
    """Of a native type."""
    module, name = cls.__module__, cls.__name__
    if module.partition(".")[0] == "torch":
        is_stateful = any(part in name for part in _STATEFUL_IN_TORCH) or "distributed" in module
        return name == "ScriptFunction" or not is_stateful
    return module in _STATELESS or f"{module}.{name}".removeprefix("builtins.") in _STATELESS


def name_of(function: Any) -> str:
    """Of a C function, with the module that has it or its class."""
    owner, module = getattr(function, "__self__", None), getattr(function, "__module__", None)
    if isinstance(owner, types.ModuleType):
        module = owner.__name__
    elif module is None and owner is not None:
        module = native_base(owner if isinstance(owner, type) else type(owner)).__module__
    return f"{module or 'builtins'}.{function.__name__}"


def is_pure(function: Any) -> bool:
    """Whether a C function reads and writes only its arguments, or what a recording checks."""
    name = name_of(function)
    package = name.partition(".")[0]
    if package == "torch" and not isinstance(getattr(function, "__self__", None), torch.Tensor):
        if any(part in name for part in _IMPURE_IN_TORCH):
            return False
    elif name.startswith("numpy.random"):
        return False
    is_listed = package in _PURE_MODULES and function.__name__ not in _IMPURE_FUNCTIONS
    return is_listed or name in _PURE_FUNCTIONS
