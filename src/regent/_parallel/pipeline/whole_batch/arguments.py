"""Walk the arguments of a torch function. Pytrees are slower, and do not open slices."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch

T = TypeVar("T")


class UnsupportedArgument(Exception):
    """Ends a walk over a call's arguments, at one that it cannot handle."""


class ShapeOnly(NamedTuple):
    """Stands for a tensor whose values do not matter. It is quicker to make than a `Spec`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def tensors_of(*trees: object) -> list[torch.Tensor]:
    return leaves(trees, torch.Tensor, [])


def leaves(tree: Iterable[object], kind: type[T] | tuple[type[T], ...], found: list[T]) -> list[T]:
    """`found`, with each item of `tree` that is a `kind` appended."""
    for item in tree.values() if type(tree) is dict else tree:
        if isinstance(item, kind):
            found.append(item)
        elif isinstance(item, tuple | list) or type(item) is dict:
            leaves(item, kind, found)
        elif type(item) is slice:
            leaves((item.start, item.stop), kind, found)
    return found


def mapped(function: Callable[[object], object], tree: Any) -> Any:
    kind = type(tree)
    if kind is tuple or kind is list or kind is torch.Size:
        return kind([mapped(function, item) for item in tree])
    if kind is dict:
        return {key: mapped(function, item) for key, item in tree.items()}
    if kind is slice:
        return slice(*mapped(function, (tree.start, tree.stop, tree.step)))
    return function(tree)
