"""Pickle the script's functions and classes. It does not import torch."""

from __future__ import annotations

import importlib
import inspect
import marshal
import pkgutil
import sys
import types
from typing import Any

import cloudpickle


def by_name(constant: Any) -> tuple[Any, ...]:
    """For a memory format. Left to itself, pickle finds one through any module that has imported
    torch, such as one of the script's, and the worker would have to import that module.
    """
    return pkgutil.resolve_name, (str(constant),)


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        # Some releases of cloudpickle erase the file name, and tracebacks need it. Format 2
        # ignores reference counts, so that equal calls make equal bytes.
        if type(obj) is types.CodeType:
            return marshal.loads, (marshal.dumps(obj, 2),)
        # Such as ``torch.backends.cpu``, which replaces itself with an object of its own class.
        if isinstance(obj, types.ModuleType) and type(obj) is not types.ModuleType:
            return importlib.import_module, (obj.__name__,)
        if type(obj).__name__ == "memory_format" and type(obj).__module__ == "torch":
            return by_name(obj)
        if isinstance(obj, type) and obj.__name__ == "SDPBackend":  # It goes by two names.
            return pkgutil.resolve_name, ("torch.nn.attention:SDPBackend",)
        if name := _global_draw(obj):  # A copy of the generator would repeat itself in each call.
            return pkgutil.resolve_name, (name,)
        return super().reducer_override(obj)


def _global_draw(obj: Any) -> str | None:
    """The name of `obj`, if it is a method of Python's or NumPy's global generator."""
    if isinstance(obj, types.MethodType | types.BuiltinMethodType):
        for module in ("random", "numpy.random"):
            namesake = getattr(sys.modules.get(module), obj.__name__, None)
            if namesake is not None and inspect.unwrap(namesake) == obj:
                return f"{module}:{obj.__name__}"
    return None
