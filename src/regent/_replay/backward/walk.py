"""Run autograd over a graph with no gradient.

No formula runs then. Autograd only checks that saved tensors are unchanged, and releases them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from regent import _torch
from regent._spmd.adapters import SelfTypedFunction
from regent._tensor.tensor import (
    WrapperTensor,
    wrap,
)

aten = torch.ops.aten
#: Runs autograd's engine from some roots, given their gradients and whether to retain the graph.
RunEngine: TypeAlias = Callable[[Sequence[torch.Tensor], Sequence[torch.Tensor], bool], object]


class _NoGradient(SelfTypedFunction):
    @staticmethod
    def forward(ctx: object, *roots: torch.Tensor) -> torch.Tensor:
        with _torch.no_dispatch():
            return torch.zeros((), device="cpu")

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class _NoKernels(_torch.DispatchMode):
    """A few formulas call their kernel even with no gradient, and leave it to return nothing."""

    def __torch_dispatch__(
        self, op: _torch.Op, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if op is aten.detach.default:  # Autograd unpacks a saved result so.
            return wrap(args[0]._ref) if isinstance(args[0], WrapperTensor) else op(*args)
        if op.is_view and args[0] is not None:  # An error describes a view that has been written.
            return op(*args, **(kwargs or {}))
        count = len(_torch.schema(op).returns)
        return (None,) * count if count > 1 else None


def walk(engine: RunEngine, roots: Sequence[torch.Tensor], retain_graph: bool) -> None:
    with torch.enable_grad():
        start = _NoGradient.apply(*roots)
    with _NoKernels():
        engine((start,), (start,), retain_graph)
