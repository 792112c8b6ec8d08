"""Decide whether one result of a function tells what its later results will look like."""

from __future__ import annotations

import dis
import functools
import itertools
import types
from typing import Any

import torch

from regent._ir.opaque import OpaqueRef
from regent._torch import tree_leaves


def has_plain_values(result: Any) -> bool:
    """Whether it holds anything but tensors, references and None."""
    return not all(leaf is None or _stays_remote(leaf) for leaf in tree_leaves(result))


def is_settled(function: Any, result: Any, optional_tensors: bool) -> bool:
    """Whether the script may go on without waiting for a later call's result.

    A tensor that turns out otherwise raises when it is read. But the script acts at once on None,
    or on an empty list, which the data may have decided. With `optional_tensors`, they only mark
    where there is no tensor.
    """
    if result is None:
        function = function.__func__ if isinstance(function, types.MethodType) else function
        return isinstance(function, types.FunctionType) and _returns_nothing(function.__code__)
    if optional_tensors:
        return any(map(_stays_remote, tree_leaves(result)))
    return all(map(_stays_remote, tree_leaves(result, is_leaf=_is_empty)))


def _stays_remote(value: Any) -> bool:
    return isinstance(value, torch.Tensor | OpaqueRef)


def _is_empty(value: Any) -> bool:
    return not tree_leaves(value)


@functools.lru_cache(maxsize=1024)
def _returns_nothing(code: types.CodeType) -> bool:
    """Whether every ``return`` in it is of the constant None."""
    for before, step in itertools.pairwise(dis.get_instructions(code)):
        if step.opname == "RETURN_CONST" and step.argval is not None:
            return False
        loads_none = before.opname == "LOAD_CONST" and before.argval is None
        if step.opname == "RETURN_VALUE" and (step.is_jump_target or not loads_none):
            return False
    return True
