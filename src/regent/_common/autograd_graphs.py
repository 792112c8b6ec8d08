"""Walk an autograd graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch


def nodes_behind(roots: Sequence[Any]) -> Iterator[Any]:
    """Every node that backward from `roots`, which are tensors or edges, can reach."""
    starts = (getattr(root, "node", None) or root.grad_fn for root in roots)
    frontier = list(dict.fromkeys(filter(None, starts)))
    seen = {None, *frontier}
    for node in frontier:
        yield node
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                frontier.append(earlier)


def leaves_behind(roots: Sequence[Any]) -> list[Any]:
    """The tensors whose ``.grad`` that backward can reach."""
    own = [root for root in roots if isinstance(root, torch.Tensor) and root.is_leaf]
    found = [*own, *(getattr(node, "variable", None) for node in nodes_behind(roots))]
    return list({id(leaf): leaf for leaf in found if isinstance(leaf, torch.Tensor)}.values())
