"""Mark a backward that has no derivative of its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch

from regent._rpc.payload import plain_empty

T = TypeVar("T")


def once_differentiable(backward: Callable[..., T]) -> Callable[..., T]:
    """Differentiating its results raises.

    PyTorch's decorator sees to that only if an incoming gradient needs a gradient itself. So a
    gradient penalty would count as a constant.
    """
    guarded = torch.autograd.function.once_differentiable(lambda ctx, _, *g: backward(ctx, *g))

    def once(ctx: object, *grads: torch.Tensor | None) -> T:
        if not torch.is_grad_enabled():
            return guarded(ctx, None, *grads)
        return guarded(ctx, plain_empty((), torch.float32).requires_grad_(), *grads)

    return once
