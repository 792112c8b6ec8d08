"""Weigh the losses that divide by a count of their own, where no operator shows which it is."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F

from regent._parallel.pipeline.whole_batch.arguments import leaves
from regent._parallel.pipeline.whole_batch.contributions import Contributions, settled
from regent._parallel.pipeline.whole_batch.dependence import (
    REDUCED,
    Dependence,
    Formula,
    Mixed,
    Rows,
    Term,
    mixed,
)
from regent._parallel.pipeline.whole_batch.formulas import FormulaStep, WeightedTerm

_BY_LABEL: dict[Any, inspect.Signature] = {
    function: inspect.signature(function) for function in (F.cross_entropy, F.nll_loss)
}


def of_mean_loss(
    contributions: Contributions, function: Callable[..., Any], loss: Any, args: Any, kwargs: Any
) -> Dependence:
    """The dependence of the `loss` that a function with ``reduction="mean"`` has returned."""
    tracker = contributions.tracker
    values = [tracker.of(tensor) for tensor in leaves((args, kwargs))]
    found, rows = tracker.of(loss), next(filter(None, values))
    is_legacy = kwargs.get("size_average") is False or kwargs.get("reduce") is False
    if is_legacy or loss.dim() or any(isinstance(value, REDUCED) for value in values):
        return found
    if not isinstance(rows, Rows) or (isinstance(found, Mixed) and not found.lacks_count):
        return found
    if function not in _BY_LABEL:
        is_sum = isinstance(found, Term) and not found.is_mean
        return tracker.averaged(rows.selection) if is_sum else found
    named = _BY_LABEL[function].bind(*args, **kwargs).arguments
    target, weight, ignored = named["target"], named.get("weight"), named.get("ignore_index", -100)
    if target.is_floating_point():
        return tracker.averaged(rows.selection)
    if weight is not None and tracker.of(weight):
        return mixed("the classes' weights depend on the microbatch")
    whole = contributions.whole(target) if tracker.of(target) else None
    with contributions.aside():
        if whole is not None and (weight is None or contributions.is_opaque):
            return Term(_count(target, weight, ignored) / _count(whole, weight, ignored), True)
        unknown = mixed("the labels are not computed from the batch alone", lacks_count=True)
        if contributions.is_opaque or not tracker.of(target):
            return unknown
        # Where the classes all weigh nothing, the mean's own gradient is NaN.
        total = WeightedTerm(function(*args, **kwargs | {"reduction": "sum"}), 1.0)
        count = _count(target if whole is None else whole, weight, ignored).to(loss.dtype)
    step = FormulaStep(
        torch.div, ((total, WeightedTerm(count, 1.0) if whole is None else count), {}), False
    )
    return Formula(unknown if whole is None else None, is_mean=True, step=step)


def _count(target: torch.Tensor, weight: torch.Tensor | None, ignored: int) -> torch.Tensor:
    counted = target != ignored
    if weight is not None:
        counted = weight.detach()[target * counted] * counted
    return settled(counted.sum(dtype=torch.double))
