"""Nested state as flat keys, which are those that `torch.distributed.checkpoint` would give."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import torch

Path: TypeAlias = tuple[str | int, ...]


def holds(value: Any, kinds: Any) -> bool:
    if isinstance(value, kinds):
        return True
    items = value.values() if isinstance(value, Mapping) else value
    return isinstance(value, Mapping | list | tuple) and any(holds(i, kinds) for i in items)


def _mapping_like(model: Any, items: dict[Any, Any]) -> Any:
    return type(model)(items) if type(model) in (Counter, OrderedDict) else items


def flatten(value: Any, path: Path, leaves: dict[str, tuple[Path, Any]]) -> Any:
    """Add the leaves of `value` to `leaves`, and return it with their keys in their place."""
    if isinstance(value, Mapping) and all(type(key) in (str, int, float, bool) for key in value):
        items = {key: flatten(item, (*path, str(key)), leaves) for key, item in value.items()}
        return _mapping_like(value, items)
    if isinstance(value, list) and holds(value, torch.Tensor | Mapping):
        return [flatten(item, (*path, at), leaves) for at, item in enumerate(value)]
    if isinstance(value, tuple) and holds(value, torch.Tensor):
        return tuple(flatten(item, (*path, at), leaves) for at, item in enumerate(value))
    key = ".".join(map(str, path))
    if key in leaves:
        raise ValueError(f"two parts of the state would both be saved as {key}. Rename one.")
    if not isinstance(value, torch.Tensor) and holds(value, torch.Tensor):
        raise TypeError(f"{key} holds tensors under keys that are neither strings nor numbers")
    leaves[key] = path, value
    return key


def unflatten(paths: Mapping[str, Path]) -> Any:
    """The tree of keys that has each at its path."""
    if (leaf := next((key for key, path in paths.items() if not path), None)) is not None:
        return leaf
    branches: dict[Any, dict[str, Path]] = {}
    for key, path in paths.items():
        branches.setdefault(path[0], {})[key] = path[1:]
    if branches and all(isinstance(step, int) for step in branches):
        return [unflatten(branches.get(at, {})) for at in range(max(branches) + 1)]
    return {step: unflatten(branch) for step, branch in branches.items()}


def keys_of(tree: Any) -> Iterator[str]:
    if isinstance(tree, str):
        yield tree
    else:
        for branch in tree.values() if isinstance(tree, Mapping) else tree:
            yield from keys_of(branch)


def rebuild(tree: Any, model: Any, leaf: Callable[[str, Any], Any]) -> Any:
    """`tree` with ``leaf(key, what model has there or None)`` for each key.

    PyTorch's own checkpoints turn a mapping's keys into strings and drop empty mappings, so those
    are taken from `model`.
    """
    if isinstance(tree, str):
        return leaf(tree, model)
    if not isinstance(tree, Mapping):
        listed = dict(enumerate(model)) if isinstance(model, list | tuple) else {}
        return type(tree)(rebuild(branch, listed.get(at), leaf) for at, branch in enumerate(tree))
    others = dict(model) if isinstance(model, Mapping) else {}
    spelled = {str(key): key for key in others}
    items = {}
    for step, branch in tree.items():
        key = step if step in others else spelled.get(step, step)
        items[key] = rebuild(branch, others.get(key), leaf)
    for key, other in others.items():
        if isinstance(other, Mapping) and not other:
            items.setdefault(key, other)
    return _mapping_like(model if type(model) is Counter else tree, items)
