"""Mark a backward that has no derivative of its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from regent._rpc.payload import plain_empty


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Differentiating its results raises.

    PyTorch's decorator sees to that only if an incoming gradient needs a gradient itself. So a
    gradient penalty would count as a constant.
    """
    guarded = torch.autograd.function.once_differentiable(lambda ctx, _, *g: backward(ctx, *g))

    def once(ctx: Any, *grads: Any) -> Any:
        anchor = (
            plain_empty((), torch.float32).requires_grad_() if torch.is_grad_enabled() else None
        )
        return guarded(ctx, anchor, *grads)

    return once
