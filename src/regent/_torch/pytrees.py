"""Nested containers."""

from __future__ import annotations

import torch
from torch.utils import _pytree

tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
tree_map_only = _pytree.tree_map_only


def tensor_paths(tree: object) -> tuple[str, ...]:
    """Where in `tree` its tensors are, as in ``[0]['loss']``."""
    leaves, _ = _pytree.tree_flatten_with_path(tree)
    return tuple(_pytree.keystr(path) for path, leaf in leaves if isinstance(leaf, torch.Tensor))
