"""Run a collective or a cast under ``torch.func``'s ``grad``, ``vjp`` and ``jvp``."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from regent._spmd.adapters import SelfTypedFunction
from regent._spmd.axis_groups import AxisGroup
from regent._spmd.collectives.execution import CollectiveStep, Run
from regent._spmd.context import checker, override, unchecked
from regent._typecheck.operands import CheckMode


@dataclasses.dataclass(frozen=True)
class LinearMap:
    step: CollectiveStep
    group: AxisGroup
    run: Run
    #: Takes the place of `run` in the call that the script made, which is checked.
    checked: Callable[[Tensor], Tensor] | None = None
    check_mode: CheckMode = dataclasses.field(default_factory=lambda: checker.check_mode)

    def __call__(self, x: Tensor) -> Tensor:
        with unchecked():  # Each transform makes an autograd function, which declares nothing.
            return _Transformed.apply(x, self)

    def unwrapped(self, x: Tensor) -> Tensor:
        with override(check_mode=self.check_mode):
            return self.checked(x) if self.checked else self.run(self.step, self.group, x)

    def transposed(self, dtype: torch.dtype) -> LinearMap:
        step = self.step.backward(dtype)._replace(async_op=False)
        return LinearMap(step, self.group, self.run)


class _Transformed(SelfTypedFunction):
    """The transforms unwrap its operand, and differentiate it by its own rules."""

    @staticmethod
    def forward(x: Tensor, linear: LinearMap) -> Tensor:
        result = linear.unwrapped(x)
        return x.view_as(x) if result is x else result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, ctx.linear = inputs
        ctx.dtype = x.dtype

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.linear.transposed(ctx.dtype)(grad), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Any:
        return ctx.linear(tangent)

    @staticmethod
    def vmap(info: object, dims: tuple[Any, ...], x: Tensor, linear: LinearMap) -> Any:
        """No dimension of a step is negative, so a last one shifts none."""
        result = linear(x.movedim(dims[0], -1))
        return result, result.dim() - 1
