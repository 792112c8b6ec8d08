"""Find the function of PyTorch's own Python API that makes a given operator call.

An operator object parses its arguments by its schema, which costs as much as a small kernel.
``torch.add`` has its parser compiled in.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from regent import _torch
from regent._ir.schemas import Args, Kwargs
from regent._ir.writes import schema_of
from regent._torch import Op

Kernel = Callable[..., object]


class _Dispatched(Exception):
    """Stops a trial before its kernel runs."""


class _BindingProbe(_torch.DispatchMode):
    def __torch_dispatch__(
        self, op: Op, types: object, args: Args = (), kwargs: Any = None
    ) -> NoReturn:
        raise _Dispatched(op, schema_of(op).named(args, kwargs or {}))


def _dispatched(function: Kernel, args: Args, kwargs: Kwargs) -> object:
    """The first operator that the call reaches, with its arguments."""

    def identity(value: object) -> object:
        if isinstance(value, list | tuple):
            return [identity(item) for item in value]
        return id(value) if isinstance(value, torch.Tensor) else (type(value), repr(value))

    try:
        with _BindingProbe():
            function(*args, **kwargs)
    except _Dispatched as seen:
        op, named = seen.args
        return op, {name: identity(value) for name, value in named.items()}
    except Exception:
        pass
    return None


def binding_for(op: Op, args: Args, kwargs: Kwargs) -> Kernel:
    """A function that is seen to turn these arguments into this very call, or else `op` itself."""
    own = _torch.fast_callable(op)
    if op.namespace == "aten" and (expected := _dispatched(own, args, kwargs)):
        for candidate in _torch.bindings_named(op.overloadpacket.__name__):
            if _dispatched(candidate, args, kwargs) == expected:
                return candidate
    return own
