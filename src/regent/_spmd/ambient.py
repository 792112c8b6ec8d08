"""What this thread has said about checking: the current mesh and the check mode."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from regent._ir.types import CONSTANT, AxisTypes
from regent._torch import in_backward
from regent._typecheck.operands import CheckMode, Setup


class CurrentMesh(NamedTuple):
    #: Without those of size 1.
    axes: tuple[Any, ...] = ()
    local_axes: frozenset[Any] = frozenset()
    #: Those of size 1 too.
    by_name: Mapping[str, Any] = {}
    #: The process groups that came with it, by name and by their axes' layouts.
    groups: Mapping[Any, Any] = {}


NO_MESH = CurrentMesh()
_tokens: dict[tuple[Any, ...], object] = {}


class _Here(threading.local):
    mesh = NO_MESH
    #: Whether a ``typecheck`` block is open.
    checking = False
    strict = True
    is_global = False
    debug = False
    tracing = False
    filters_tracebacks = True
    check_mode = CheckMode.CHECKED
    #: The types of the numbers in the PyTorch call that is running.
    numbers: AxisTypes = CONSTANT
    #: While meta tensors stand in for remote ones, one of those.
    model: torch.Tensor | None = None
    #: Stands in cache keys for all that `setup` reads here.
    token: object = None


here = _Here()


class changed:
    """A block in which some of `here` is different."""

    def __init__(self, **changes: Any) -> None:
        self._changes = changes

    def __enter__(self) -> None:
        self._before = {name: getattr(here, name) for name in (*self._changes, "token")}
        vars(here).update(self._changes)
        state = (
            *here.mesh[:2],
            here.checking,
            here.strict,
            here.is_global,
            here.check_mode,
            here.numbers,
        )
        here.token = _tokens.setdefault(state, object())

    def __exit__(self, *exception: object) -> None:
        vars(here).update(self._before)


def unchecked() -> changed:
    return changed(check_mode=CheckMode.UNCHECKED)


def enforcing() -> bool:
    """Whether a violation is an error now. Forward rules say nothing about backward."""
    return here.check_mode is not CheckMode.UNCHECKED and not in_backward()


def setup(axes: tuple[Any, ...], gradual: bool) -> Setup:
    mesh = here.mesh
    named = [name for name, axis in mesh.by_name.items() if axis in mesh.local_axes]
    return Setup(
        axes,
        strict=here.checking and here.strict,
        is_global=here.is_global,
        local_axes=frozenset(named) if gradual and mesh.by_name else mesh.local_axes,
        gradual=gradual,
        check_mode=here.check_mode if enforcing() else CheckMode.UNCHECKED,
        grad_enabled=torch.is_grad_enabled(),
    )


def is_type_checking() -> bool:
    """Whether this thread is inside `typecheck`, and not inside `no_typecheck`."""
    if torch.compiler.is_compiling():
        return False
    return here.checking and here.check_mode is not CheckMode.UNCHECKED
