"""Run the script's recorded calls again, on other values.

The first backward needs the number of labels in the whole batch, before the other microbatches have
run. So a `Tape` keeps the calls that involve no parameter, and reruns those that lead to a count.

An `Expression` reruns the calls on reductions. An affine one needs only the microbatch's own terms,
each scaled up to a whole batch. Any other, such as a product of two means, needs all microbatches'.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regent._parallel.pipeline.transfers import send
from regent._parallel.pipeline.whole_batch.arguments import (
    ShapeOnly,
    UnsupportedArgument,
    leaves,
    mapped,
    tensors_of,
)
from regent._parallel.pipeline.whole_batch.dependence import (
    Formula,
    FormulaStep,
    TrackedStorage,
    TrackedTensor,
    WeightedTerm,
)
from regent._parallel.pipeline.whole_batch.sizes import TrackedSize
from regent._tensor.places import Place


class TapedCall(NamedTuple):
    function: Callable[..., object]
    #: Positional and keyword, with a `TrackedTensor` or a `ShapeOnly` for each tensor.
    arguments: Sequence[object]
    results: list[TrackedTensor]
    written: set[TrackedStorage]


class Tape:
    def __init__(self) -> None:
        #: For each tensor of the microbatch, what gives the whole batch's on a mesh.
        self.inputs: dict[TrackedTensor, Callable[[Place], Tensor]] = {}
        self._calls: list[TapedCall] = []

    def add(self, call: TapedCall) -> None:
        self._calls.append(call)
        for storage in call.written.union(value.storage for value in call.results):
            storage.is_replayable = True

    def whole(self, value: TrackedTensor, place: Place) -> Tensor | None:
        """None if it depends on a parameter, on chance, or on a size that was not followed."""
        if not value.storage.is_replayable:
            return None
        needed: set[TrackedTensor | TrackedStorage] = {value, value.storage}
        calls = []
        for call in reversed(self._calls):
            if not needed.isdisjoint((*call.results, *call.written)):
                operands = leaves(call.arguments, TrackedTensor, [])
                needed.update(operands, (each.storage for each in operands))
                calls.append(call)
        known: dict[TrackedTensor, Tensor] = {}
        fill = functools.partial(self._filled, known, place)
        try:
            for call in reversed(calls):
                args, kwargs = mapped(fill, call.arguments)
                results = tensors_of(call.function(*args, **kwargs))
                known.update(zip(call.results, results, strict=True))
            return fill(value)
        except (UnsupportedArgument, RuntimeError, IndexError, ValueError):
            return None

    def _filled(self, known: dict[TrackedTensor, Tensor], place: Place, item: object) -> Any:
        if isinstance(item, TrackedSize):
            if item.whole is None:
                raise UnsupportedArgument
            return item.whole
        if isinstance(item, ShapeOnly):
            if None in item.shape:
                raise UnsupportedArgument
            return torch.empty((), dtype=item.dtype, device=item.device).expand(item.shape)
        if not isinstance(item, TrackedTensor):
            return item
        if item not in known:
            if item in self.inputs:
                whole = self.inputs[item](place)
                known[item] = whole.clone() if item.storage.time else whole
            elif item.tensor is not None and item.storage.is_replayable:
                known[item] = send(item.tensor, place)
            else:
                raise UnsupportedArgument
        return known[item]


class Expression:
    """One formula as a function of its `leaves`."""

    def __init__(self, formula: Formula) -> None:
        steps: set[FormulaStep] = set()
        self.formula, frontier = formula, [formula]
        while frontier:
            step = frontier.pop().step
            assert step is not None
            if step not in steps:
                steps.add(step)
                leaves(step.arguments, Formula, frontier)
        self._steps = sorted(steps, key=lambda step: step.time)
        self.leaves = leaves([step.arguments for step in self._steps], WeightedTerm, [])

    def signature(self) -> object:
        """Equal for microbatches that have made the same calls."""

        def token(item: object) -> object:
            if isinstance(item, Formula) and item.step:
                return self._steps.index(item.step), item.output
            item = item.tensor if isinstance(item, WeightedTerm) else item
            return item.shape if isinstance(item, Tensor) else item

        names = [getattr(step.function, "__name__", "") for step in self._steps]
        return [mapped(token, step.arguments) for step in self._steps], names

    def evaluate(self, values: Sequence[Tensor], place: Place) -> Tensor:
        given = dict(zip(self.leaves, values, strict=True))
        results: dict[FormulaStep | None, list[Tensor]] = {}

        def fill(item: object) -> object:
            if isinstance(item, Formula):
                return results[item.step][item.output]
            return send(given[item] if isinstance(item, WeightedTerm) else item, place)

        for step in self._steps:
            args, kwargs = mapped(fill, step.arguments)
            with torch.set_grad_enabled(step.is_differentiated and torch.is_grad_enabled()):
                if step.writes:
                    args = (args[0].clone(), *args[1:])
                result = step.function(*args, **kwargs)
            results[step] = [args[0]] if step.writes else tensors_of(result)
        return results[self.formula.step][self.formula.output]
