"""The one pickler of the script's functions, classes and values. It does not import torch."""

from __future__ import annotations

import importlib
import inspect
import io
import marshal
import pickle
import pkgutil
import sys
import types
from collections.abc import Callable

import cloudpickle

from regent._rpc import triton_kernels


def by_name(constant: object) -> tuple[Callable[[str], object], tuple[str]]:
    """For a memory format. Left to itself, pickle finds one through any module that has imported
    torch, such as one of the script's, and the worker would have to import that module.
    """
    return pkgutil.resolve_name, (str(constant),)


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self,
        file: io.BytesIO,
        reducer: Callable[[object], object] | None = None,
        buffer_callback: Callable[[pickle.PickleBuffer], bool] | None = None,
    ) -> None:
        """`reducer` is asked first about each object, and returns None to leave it."""
        super().__init__(file, pickle.HIGHEST_PROTOCOL, buffer_callback=buffer_callback)
        self._reducer = reducer

    def reducer_override(self, obj: object) -> object:
        if self._reducer is not None and (reduced := self._reducer(obj)) is not None:
            return reduced
        if type(obj) is types.CodeType:
            return _reduce_code(obj)
        # Such as ``torch.backends.cpu``, which replaces itself with an object of its own class.
        if isinstance(obj, types.ModuleType) and type(obj) is not types.ModuleType:
            return importlib.import_module, (obj.__name__,)
        if type(obj).__name__ == "memory_format" and type(obj).__module__ == "torch":
            return by_name(obj)
        if isinstance(obj, type) and obj.__name__ == "SDPBackend":  # It goes by two names.
            return pkgutil.resolve_name, ("torch.nn.attention:SDPBackend",)
        if name := _global_rng_method(obj):  # A copy would repeat its numbers in each call.
            return pkgutil.resolve_name, (name,)
        return triton_kernels.reduce(obj) or super().reducer_override(obj)


def _reduce_code(code: types.CodeType) -> object:
    """Some releases of cloudpickle erase the file name, and tracebacks need it. Marshal's format 2
    ignores reference counts, so that equal calls make equal bytes.
    """
    try:
        return marshal.loads, (marshal.dumps(code, 2),)
    except ValueError:  # It has no slices, which are constants from Python 3.14 on.
        return _with_constants, (code.replace(co_consts=()), code.co_consts)


def _with_constants(code: types.CodeType, constants: tuple[object, ...]) -> types.CodeType:
    return code.replace(co_consts=constants)


def _global_rng_method(obj: object) -> str | None:
    """The name of `obj`, if it is a method of Python's or NumPy's global generator."""
    if isinstance(obj, types.MethodType | types.BuiltinMethodType):
        for module in ("random", "numpy.random"):
            namesake = getattr(sys.modules.get(module), obj.__name__, None)
            if namesake is not None and inspect.unwrap(namesake) == obj:
                return f"{module}:{obj.__name__}"
    return None
