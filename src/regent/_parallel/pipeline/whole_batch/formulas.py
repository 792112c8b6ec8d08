"""The calls that the script has made on reductions, kept so that they can be made on other values.

An affine formula needs only the microbatch's own terms, each scaled up to a whole batch. Any other,
such as the product of two means that balances a mixture of experts, needs every microbatch's.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from regent._parallel.pipeline.transfers import send
from regent._parallel.pipeline.whole_batch.arguments import leaves, mapped
from regent._parallel.pipeline.whole_batch.dependence import Formula
from regent._tensor.places import Place


@dataclass(eq=False)
class WeightedTerm:
    """A copy of a term, which the script cannot write to, and its weight."""

    tensor: torch.Tensor
    weight: float | torch.Tensor


@dataclass(eq=False)
class FormulaStep:
    function: Callable[..., Any]
    #: Positional and keyword. Each tensor in them is a `WeightedTerm`, a `Formula` or a constant.
    arguments: Any
    #: Whether it writes to its first argument.
    writes: bool
    is_differentiated: bool = field(default_factory=torch.is_grad_enabled)
    time: int = field(default_factory=itertools.count().__next__)


class Expression:
    """One formula as a function of its `leaves`."""

    def __init__(self, formula: Formula) -> None:
        self.formula, steps, frontier = formula, set(), [formula]
        while frontier:
            if (step := frontier.pop().step) not in steps:
                steps.add(step)
                frontier += leaves(step.arguments, Formula)
        self._steps: list[FormulaStep] = sorted(steps, key=lambda step: step.time)
        self.leaves: list[WeightedTerm] = leaves(
            [step.arguments for step in self._steps], WeightedTerm
        )

    def signature(self) -> Any:
        """Equal for microbatches that have made the same calls."""

        def token(item: Any) -> Any:
            if isinstance(item, Formula):
                return self._steps.index(item.step), item.output
            item = item.tensor if isinstance(item, WeightedTerm) else item
            return item.shape if isinstance(item, torch.Tensor) else item

        return [mapped(token, step.arguments) for step in self._steps], [
            getattr(step.function, "__name__", "") for step in self._steps
        ]

    def evaluate(self, values: Sequence[torch.Tensor], place: Place) -> torch.Tensor:
        known: dict[Any, Any] = dict(zip(self.leaves, values, strict=True))
        fill = functools.partial(_filled, known, place)
        for step in self._steps:
            args, kwargs = mapped(fill, step.arguments)
            with torch.set_grad_enabled(step.is_differentiated and torch.is_grad_enabled()):
                if step.writes:
                    args = (args[0].clone(), *args[1:])
                result = step.function(*args, **kwargs)
            known[step] = [args[0]] if step.writes else leaves([result])
        return fill(self.formula)


def _filled(known: dict[Any, Any], place: Place, item: Any) -> Any:
    if isinstance(item, Formula):
        return known[item.step][item.output]
    return send(known[item] if isinstance(item, WeightedTerm) else item, place)
