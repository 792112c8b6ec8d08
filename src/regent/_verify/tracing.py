"""Watch the tensors that cross each module's boundary, forward and backward."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeGuard

import torch
from torch import nn

from regent import _torch
from regent._ir.axis_types import View
from regent._tensor.tensor import WrapperTensor, needs_grad, state_of


class BoundaryKey(NamedTuple):
    """Names one tensor alike in every run of a step."""

    module: str
    #: How often the module had been called before.
    call: int
    #: ``"input"`` or ``"output"``, and which of them.
    side: str
    position: int | str


#: Is given ``(boundary, whether this is its gradient)`` and the value.
OnValue = Callable[[tuple[BoundaryKey, bool], torch.Tensor], None]


def _is_comparable(value: object) -> TypeGuard[torch.Tensor]:
    """Per-rank tensors have no counterpart in one process, and rounding may flip an index."""
    if isinstance(value, WrapperTensor) and state_of(value).view is View.PER_RANK:
        return False
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


class BoundaryTracer:
    """Hooks `root` permanently, so give it a copy."""

    def __init__(self, root: nn.Module, observe: OnValue, on_boundary: Callable[[str], None]):
        self._observe, self._on_boundary = observe, on_boundary
        self._calls: Counter[str] = Counter()
        self._running: list[tuple[str, int]] = []
        #: In forward order: each boundary and the module that called the one it belongs to.
        #: A module's name alone marks where it began.
        self.order: list[tuple[BoundaryKey, str] | str] = []
        for name, module in root.named_modules():
            module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True)
            module.register_forward_hook(partial(self._leave, name), always_call=True)

    @property
    def _innermost(self) -> str:
        return self._running[-1][0] if self._running else ""

    def _enter(
        self, name: str, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[tuple[object, ...], dict[str, object]] | None:
        if _torch.in_backward():  # Recomputation.
            return None
        self._on_boundary(self._innermost)
        call, aliases = self._calls[name], dict[int, torch.Tensor]()

        def watched(position: int | str, value: object) -> object:
            if not _is_comparable(value):
                return value
            if id(value) not in aliases:
                # An alias gets this module's share of the gradient, and no other user's.
                aliases[id(value)] = value.view_as(value) if needs_grad(value) else value
                self._watch(BoundaryKey(name, call, "input", position), aliases[id(value)])
            return aliases[id(value)]

        args = tuple(watched(position, value) for position, value in enumerate(args))
        kwargs = {key: watched(key, value) for key, value in kwargs.items()}
        self._calls[name] += 1
        self._running.append((name, call))
        self.order.append(name)
        return args, kwargs

    def _leave(self, name: str, module: nn.Module, args: object, result: object) -> None:
        if _torch.in_backward() or not self._running or self._innermost != name:
            return
        self._on_boundary(name)
        _, call = self._running.pop()
        for position, value in enumerate(_torch.tree_leaves(result)):
            if _is_comparable(value):
                self._watch(BoundaryKey(name, call, "output", position), value)

    def _watch(self, boundary: BoundaryKey, value: torch.Tensor) -> None:
        def on_gradient(grad: torch.Tensor | None) -> None:
            if grad is not None and _is_comparable(grad):
                self._observe((boundary, True), grad)

        self.order.append((boundary, self._innermost))
        self._observe((boundary, False), value)
        if needs_grad(value) and not value.is_leaf:
            value.register_hook(on_gradient)
