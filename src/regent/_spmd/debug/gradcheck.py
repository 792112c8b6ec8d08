"""Test that a function's backward is the adjoint of its forward, under the declared types.

For a step ``dx`` of an input and gradients ``g`` of the outputs, ``<g, dy>`` by finite differences
has to equal ``<backward(g), dx>``. Each has the type that it would in a real run, and a product
is summed over all ranks, except that the ranks of an I axis count once.

Some functions mean their backward to be something else, as with ``detach`` or a straight-through
estimator. So a difference is an error only if it is shown to come from the ranks.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from regent._ir.axis_types import EQUAL, UNTYPED, AxisTypes, I
from regent._spmd.debug import replicas
from regent._spmd.debug.rerun import Sample, SavedCall, Untestable


class _Product(NamedTuple):
    value: float
    #: The root of the sum of its squared terms, which is its size unless they happen to cancel.
    scale: float


def is_differentiable(sample: Sample) -> bool:
    return sample.requires_grad and sample.data.is_floating_point()


def fault(call: SavedCall, source: Sample) -> str | None:
    """What is wrong with the gradient of the input `source`, if anything is."""
    try:
        return _AdjointTrial(call, source, torch.float64, step=1e-6, tolerance=1e-4).fault()
    except Untestable:
        return _AdjointTrial(call, source, torch.float32, step=1e-3, tolerance=2e-2).fault()


class _AdjointTrial:
    def __init__(
        self, call: SavedCall, source: Sample, dtype: torch.dtype, step: float, tolerance: float
    ) -> None:
        self._call, self._ranks, self._source = call, call.ranks, source
        self._dtype, self._step, self._tolerance = dtype, step, tolerance
        self._point = self._cast(source)
        outputs = list(call.outputs.values())
        self._targets = {at: out for at, out in enumerate(outputs) if is_differentiable(out)}
        self._draws = itertools.count(1)

    def fault(self) -> str | None:
        name, types = self._source.name, self._source.typed.types.gradient()
        grad_outputs = self._grad_outputs(alike=False)
        grad = self._backward(grad_outputs)
        for axis in types.axes(*EQUAL):
            rows = self._ranks.rows(grad, [axis])
            if self._ranks.anywhere(replicas.differ(rows)):
                return (
                    f'the gradient of {name} has to be {types.on(axis)} on axis "{axis}", but the '
                    "ranks get different ones. A sum over that axis is missing."
                )
        if 1 in self._factors(grad_outputs, grad):
            return None
        # If all ranks have the same gradients, a sum over them is a product with their number.
        trials = [self._grad_outputs(alike=True) for _ in range(2)]
        first, second = (self._factors(trial, self._backward(trial)) for trial in trials)
        if not first & second:
            raise Untestable(f"the gradient of {name} is not the derivative of its forward")
        factor = min(first & second, key=lambda factor: abs(math.log(factor)))
        if factor == 1:
            return f"the gradient of {name} is right only if all ranks are given the same gradient."
        size, amount = (factor, "large") if factor > 1 else (1 / factor, "small")
        return (
            f"the gradient of {name} is {size:g} times too {amount}. A sum over the ranks is "
            f"{'taken once too often' if factor > 1 else 'missing'}."
        )

    def _factors(self, grad_outputs: Sequence[Tensor], grad: Tensor) -> set[float]:
        """Those numbers of ranks, and inverses of them, by which backward may exceed forward."""
        direction = self._noise(self._point, self._source.typed.types.used())
        slope, coarse = (self._slope(grad_outputs, direction, n * self._step) for n in (1, 3))
        if not (slope.scale and self._is_close(slope, coarse)):
            if slope.scale or self._ranks.anywhere(grad.any()):
                raise Untestable(f"it has no slope in {self._source.name} that can be measured")
            return {1}
        found = self._product([(grad, direction, self._source)])
        axes = list(self._ranks.groups)
        subsets = (s for n in range(len(axes) + 1) for s in itertools.combinations(axes, n))
        factors = {self._ranks.size(subset) ** power for subset in subsets for power in (1, -1)}
        return {f for f in factors if self._is_close(slope, _Product(found.value / f, 0))}

    def _is_close(self, a: _Product, b: _Product) -> bool:
        return abs(a.value - b.value) <= self._tolerance * a.scale

    def _grad_outputs(self, alike: bool) -> list[Tensor]:
        return [
            self._noise(out.data, UNTYPED if alike else out.typed.types.gradient())
            for out in self._targets.values()
        ]

    def _noise(self, like: Tensor, types: AxisTypes) -> Tensor:
        """Values in (-1, 1) that differ between the ranks wherever `types` allows.

        They are a hash, which needs no generator and is computed alike on plain and remote tensors.
        """
        rank = self._ranks.position([a for a, typ in types.by_axis.items() if typ not in EQUAL])
        count = like.new_ones(like.numel(), dtype=torch.float64).cumsum(0).view(like.shape)
        phase = count * 12.9898 + (count * 0 + rank) * 78.233 + next(self._draws) * 37.719
        return (phase.sin() * 43758.5453).frac()

    def _cast(self, sample: Sample) -> Tensor:
        return sample.data.to(self._dtype) if sample.data.is_floating_point() else sample.data

    def _inputs(self, point: Tensor) -> list[Tensor]:
        return [point if s is self._source else self._cast(s) for s in self._call.inputs.values()]

    def _backward(self, grad_outputs: Sequence[Tensor]) -> Tensor:
        # Backward may retype a leaf, and with it all its views. Later draws depend on the types.
        point = self._point.detach().clone().requires_grad_()

        def differentiate(outputs: list[Tensor]) -> Tensor:
            pairs = [(outputs[at], g) for at, g in zip(self._targets, grad_outputs, strict=True)]
            roots = [out for out, _ in pairs if out.requires_grad]
            given = [g.to(out.dtype, copy=True) for out, g in pairs if out.requires_grad]
            grad = torch.autograd.grad(roots, point, given, allow_unused=True)[0] if roots else None
            return torch.zeros_like(point) if grad is None else grad

        with torch.enable_grad():
            return self._call.rerun(self._inputs(point), differentiate).detach()

    def _slope(self, grad_outputs: Sequence[Tensor], direction: Tensor, step: float) -> _Product:
        ends = [(self._point + sign * step * direction).to(self._point.dtype) for sign in (1, -1)]
        high, low = (self._call.rerun(self._inputs(end), list) for end in ends)
        if self._ranks.anywhere(any(high[at].shape != low[at].shape for at in self._targets)):
            raise Untestable("the shapes of its results depend on the data")
        pairs = zip(self._targets.items(), grad_outputs, strict=True)
        return self._product([(g, (high[at] - low[at]) / (2 * step), y) for (at, y), g in pairs])

    def _product(self, factors: Sequence[tuple[Tensor, Tensor, Sample]]) -> _Product:
        value = squares = 0.0
        for a, b, sample in factors:
            copies = self._ranks.size(sample.typed.types.axes(I))
            terms = (a.double() * b.detach()).nan_to_num(0, 0, 0)
            value += self._ranks.total(terms.sum()) / copies
            squares += self._ranks.total(terms.square().sum()) / copies
        return _Product(value, math.sqrt(squares))
