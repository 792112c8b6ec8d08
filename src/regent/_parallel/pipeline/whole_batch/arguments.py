"""Walk the arguments of a torch function. Pytrees are slower, and do not open slices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def leaves(tree: Any, kinds: Any = torch.Tensor, found: list[Any] | None = None) -> list[Any]:
    found = [] if found is None else found
    for item in tree.values() if type(tree) is dict else tree:
        if isinstance(item, kinds):
            found.append(item)
        elif isinstance(item, tuple | list) or type(item) is dict:
            leaves(item, kinds, found)
        elif type(item) is slice:
            leaves((item.start, item.stop), kinds, found)
    return found


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    kind = type(tree)
    if kind is tuple or kind is list or kind is torch.Size:
        return kind([mapped(function, item) for item in tree])
    if kind is dict:
        return {key: mapped(function, item) for key, item in tree.items()}
    if kind is slice:
        return slice(*mapped(function, (tree.start, tree.stop, tree.step)))
    return function(tree)
