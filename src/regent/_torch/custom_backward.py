"""Running code around the script's own backward."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch


def around_node(node: Any, wrapper: Callable[..., object]) -> None:
    """Have the engine call ``wrapper(backward, *grads)`` for one custom function's `node`."""
    real, weak = type(node).apply, weakref.ref(node)
    earlier = vars(node).get("apply")

    def backward(*grads: object) -> object:
        return earlier(*grads) if earlier else real(weak(), *grads)

    node.apply = lambda *grads: wrapper(backward, *grads)


def saved_tensor_hooks() -> tuple[Callable[..., object], Callable[..., torch.Tensor]] | None:
    """The innermost pair of this thread's, such as a checkpoint's. None if there is none."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)  # type: ignore[attr-defined, unused-ignore]
