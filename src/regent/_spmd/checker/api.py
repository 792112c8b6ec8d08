"""`typecheck`, `no_typecheck` and the other blocks that switch checking on and off."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch

from regent._spmd import autograd_functions, gradient_types
from regent._spmd.checker import dtensor, selections
from regent._spmd.checker.dispatch_mode import checker_modes, log
from regent._spmd.context import checker, is_type_checking, override, unchecked
from regent._spmd.local_map import Infer, Params, T, check_tree
from regent._typecheck.operands import CheckMode


@contextlib.contextmanager
def typecheck(
    strict_mode: str | None = None, local: bool | None = None, *, debug: bool | None = None
) -> Iterator[None]:
    """Check plain tensors in this block. Remote ones are always checked, in local mode.

    Blocks nest, and an option that is left out stays as it is.

    Args:
        strict_mode: ``"strict"``, the default, wants every operand typed on every axis in play
            and every autograd function declared. ``"permissive"`` skips what is missing.
        local: False also demands that each operator on shards gives the shards of what it would
            give on full tensors.
        debug: Test declarations against the data, which communicates and waits at every step.
    """
    if strict_mode not in (None, "strict", "permissive"):
        raise ValueError(f"strict_mode must be 'strict' or 'permissive', got {strict_mode!r}")
    options = {
        "strict": checker.strict if strict_mode is None else strict_mode == "strict",
        "is_global": checker.is_global if local is None else not local,
        "debug": checker.debug if debug is None else bool(debug),
    }
    for part in dtensor, autograd_functions, gradient_types, selections:
        part.install()
    with override(checking=True, check_mode=CheckMode.CHECKED, **options), checker_modes():
        yield


def local() -> contextlib.AbstractContextManager[None]:
    """Leave global mode for this block. Results lose their specs."""
    return contextlib.nullcontext() if torch.compiler.is_compiling() else override(is_global=False)


class _Paused:
    def __init__(self, in_types: object, out_types: object) -> None:
        self._types = (in_types, out_types)
        self._open: list[override] = []

    def __enter__(self) -> None:
        if self._types != (Infer, Infer):
            raise TypeError("a block has no results, so types need no_typecheck as a decorator")
        if not torch.compiler.is_compiling():
            self._open.append(unchecked())
            self._open[-1].__enter__()

    def __exit__(self, *exception: object) -> None:
        if not torch.compiler.is_compiling():
            self._open.pop().__exit__()

    def __call__(self, function: Callable[Params, T]) -> Callable[Params, T]:
        in_types, out_types = self._types

        @functools.wraps(function)
        def paused(*args: Params.args, **kwargs: Params.kwargs) -> T:
            if torch.compiler.is_compiling():
                return function(*args, **kwargs)
            check_tree(args, in_types, "in_types")
            with unchecked():
                result = function(*args, **kwargs)
            check_tree(result, out_types, "out_types", trusted=True)
            return result

        return paused


def no_typecheck(
    fn: Callable[..., object] | None = None,
    /,
    *,
    in_types: object = Infer,
    out_types: object = Infer,
) -> Any:
    """Suspend checking, in a block or a decorated function. Results are left undeclared.

    A decorator can assert `in_types` and declare `out_types`, written as for `local_map`.
    """
    paused = _Paused(in_types, out_types)
    return paused if fn is None else paused(fn)


@contextlib.contextmanager
def trace(enabled: bool = True) -> Iterator[None]:
    """Log each operator's line, and its operands' and results' types, to ``regent.spmd``."""
    with contextlib.ExitStack() as stack:
        if enabled:
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.INFO)
            if not log.hasHandlers():
                log.addHandler(handler := logging.StreamHandler())
                stack.callback(log.removeHandler, handler)
            stack.enter_context(checker_modes())
        stack.enter_context(override(tracing=bool(enabled)))
        yield


def traceback_filtering(mode: str = "auto") -> contextlib.AbstractContextManager[None]:
    """With ``"off"``, the tracebacks of type errors keep Regent's own frames."""
    return override(filters_tracebacks=mode != "off")


class _TypeChecking:
    """True while `is_type_checking` is."""

    def __bool__(self) -> bool:
        return is_type_checking()


TYPE_CHECKING = _TypeChecking()
