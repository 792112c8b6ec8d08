"""Declarations about users' own functions. A library can make them without loading the checker."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

__all__ = [
    "register_autograd_function",
    "register_decomposition",
    "register_local_autograd_function",
    "register_local_backward_hook",
    "register_no_typecheck",
]

C = TypeVar("C", bound=type)
F = TypeVar("F", bound=Callable[..., object])

local_functions: weakref.WeakSet[type] = weakref.WeakSet()
legacy_functions: weakref.WeakSet[type] = weakref.WeakSet()
decompositions: dict[type, Callable[..., object]] = {}
local_hooks: list[Callable[..., object]] = []
unchecked_code: set[CodeType] = set()


def _require_function(cls: object) -> None:
    if not (isinstance(cls, type) and hasattr(cls, "apply") and hasattr(cls, "backward")):
        raise TypeError(f"expected a subclass of torch.autograd.Function, got {cls!r}")


def register_local_autograd_function(cls: C) -> C:
    """Promise that an autograd function never communicates. It is typed as a nonlinear operator."""
    _require_function(cls)
    local_functions.add(cls)
    return cls


def register_autograd_function(cls: C) -> C:
    """Have the static method ``typecheck_forward`` of `cls` run in place of ``apply``.

    It has to call ``apply`` and annotate the result. A class with the newer ``spmd_typecheck``
    hook needs no registration.
    """
    _require_function(cls)
    hooks = [name for name in ("spmd_typecheck", "typecheck_forward") if hasattr(cls, name)]
    if len(hooks) != 1:
        raise TypeError(
            f"{cls.__name__} must define one of spmd_typecheck and typecheck_forward, and it "
            f"defines {'both' if hooks else 'neither'}"
        )
    if not callable(getattr(cls, hooks[0])):
        raise TypeError(f"{cls.__name__}.{hooks[0]} must be a static method")
    if hooks == ["typecheck_forward"]:
        legacy_functions.add(cls)
    return cls


def register_decomposition(cls: type, ref_impl: Callable[..., object] | None = None) -> Any:
    """Type an autograd function by running `ref_impl`, its plain equivalent, on meta tensors.

    Without `ref_impl` this is a decorator for it.
    """
    _require_function(cls)
    if ref_impl is None:
        return functools.partial(register_decomposition, cls)
    if not callable(ref_impl):
        raise TypeError(f"the reference implementation must be callable, got {ref_impl!r}")
    decompositions[cls] = ref_impl
    return ref_impl


def register_local_backward_hook(fn: F) -> F:
    """Promise that a module's backward hook leaves the types of gradients as they are."""
    if fn not in local_hooks:
        local_hooks.append(fn)
    return fn


def register_no_typecheck(fn: F) -> F:
    """Suspend checking of plain tensors whenever `fn` is running, without wrapping it."""
    code = getattr(inspect.unwrap(fn), "__code__", None)
    if code is None:
        raise TypeError(f"expected a Python function, got {fn!r}")
    unchecked_code.add(code)
    return fn
