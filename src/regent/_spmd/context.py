"""The thread-local state of the type checker: the current mesh and the check mode."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed import ProcessGroup

from regent._ir.axis_types import CONSTANT, Axis, AxisTypes
from regent._torch import in_backward
from regent._typecheck.axes import MeshAxis
from regent._typecheck.operands import CheckMode


class CurrentMesh(NamedTuple):
    #: Without those of size 1. They are names while `remote_tensor` is set, and else `MeshAxis`.
    axes: tuple[Any, ...] = ()
    local_axes: frozenset[Axis] = frozenset()
    #: Those of size 1 too.
    by_name: Mapping[str, MeshAxis] = {}
    #: The process groups that came with it, by name and by their axes' layouts.
    groups: Mapping[object, ProcessGroup] = {}


NO_MESH = CurrentMesh()
_tokens: dict[object, object] = {}


class _CheckerState(threading.local):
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
    remote_tensor: torch.Tensor | None = None
    #: Whether a result of the running call may have a partition that a script must not see.
    unsettled = False
    #: Interned for the fields that a verdict depends on, so that a cache key needs only this.
    token: object = None


checker = _CheckerState()


class override:
    """A block in which some fields of `checker` have other values."""

    def __init__(self, **changes: object) -> None:
        self._changes = changes

    def __enter__(self) -> None:
        self._before = {name: getattr(checker, name) for name in (*self._changes, "token")}
        vars(checker).update(self._changes)
        options = (checker.checking, checker.strict, checker.is_global, checker.check_mode)
        checker.token = _tokens.setdefault((*checker.mesh[:2], *options, checker.numbers), object())

    def __exit__(self, *exception: object) -> None:
        vars(checker).update(self._before)


def unchecked() -> override:
    return override(check_mode=CheckMode.UNCHECKED)


def enforcing() -> bool:
    """Whether a violation is an error now. Forward rules say nothing about backward."""
    return checker.check_mode is not CheckMode.UNCHECKED and not in_backward()


def is_type_checking() -> bool:
    """Whether this thread is inside `typecheck`, and not inside `no_typecheck`."""
    if torch.compiler.is_compiling():
        return False
    return checker.checking and checker.check_mode is not CheckMode.UNCHECKED
