"""Run a microbatch's torch functions, and note what their operators alone do not show.

The script's reductions keep the values that they have for the microbatch. Only where a count or a
size meets rows, as in ``x / mask.sum()``, does the call get the whole batch's in its place.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from regent import _torch
from regent._parallel.pipeline.whole_batch import repeats, shapes
from regent._parallel.pipeline.whole_batch.arguments import leaves, mapped
from regent._parallel.pipeline.whole_batch.contributions import Contributions
from regent._parallel.pipeline.whole_batch.dependence import (
    ANY,
    REDUCED,
    Dependence,
    Formula,
    Mixed,
    Order,
    Rows,
    Term,
    mixed,
    worst,
)
from regent._parallel.pipeline.whole_batch.formulas import FormulaStep, WeightedTerm
from regent._parallel.pipeline.whole_batch.means import of_mean_loss
from regent._parallel.pipeline.whole_batch.replay import Pattern
from regent._parallel.pipeline.whole_batch.single_rows import with_two_rows
from regent._parallel.pipeline.whole_batch.sizes import Size, plain, whole_of

_SCALES = {"mul": 1, "multiply": 1, "div": -1, "divide": -1, "truediv": -1, "true_divide": -1}
_ARITHMETIC = {*_SCALES, "add", "sub", "rsub", "pow", "rdiv", "rtruediv", "clamp"}
#: These take counts as positions within the microbatch, so they must get the microbatch's.
_LAYOUTS = {"view", "reshape", "expand", "split", "narrow", "repeat_interleave", "grouped_mm"}
#: Their second argument lends only its shape or its dtype.
_PATTERNS = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_TAKE_NUMBERS = {
    *(*_ARITHMETIC, *shapes.SHAPING, "eq", "ne", "lt", "le", "gt", "ge"),
    *("tensor", "as_tensor", "randperm", "eye", "linspace"),
}
_TRACKED = (torch.Tensor, Size)


@functools.cache
def _canonical(name: str) -> tuple[str, bool]:
    """``__iadd__``, ``__radd__`` and ``add_`` are all ``add``. Also says whether it writes."""
    stem = name.strip("_")
    if not name.startswith("__"):
        return stem, name.endswith("_") and name != "requires_grad_"
    if stem[0] == "i" and stem[1:] in _ARITHMETIC:
        return stem[1:], True
    return stem[1:] if stem in ("radd", "rmul") else stem, stem == "setitem"


def run(contributions: Contributions, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    tracker, (name, _) = contributions.tracker, _canonical(getattr(function, "__name__", ""))
    with _torch.no_overrides():
        if name in _TAKE_NUMBERS:
            args = contributions.reads.recognised(args)
        signature = repeats.signature_of(tracker, function, args, kwargs)
    if found := tracker.batch.repeats.get(signature):
        return repeats.repeat(tracker, found, function, args, kwargs)
    return TrackedCall(contributions, function, args, kwargs).run(signature)


class TrackedCall:
    """One call of a torch function."""

    def __init__(
        self, contributions: Contributions, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> None:
        self._contributions, self._tracker = contributions, contributions.tracker
        self._name, self._writes = _canonical(getattr(function, "__name__", ""))
        self._function, self._args, self._kwargs = function, args, kwargs
        self._writes &= bool(args)
        found = leaves((args, kwargs), _TRACKED)
        self._sizes = [item for item in found if isinstance(item, Size)]
        self._tensors = [item for item in found if not isinstance(item, Size)]
        self._values = [self._tracker.value(tensor) for tensor in self._tensors]
        self._given = [self._tracker.now(value) for value in self._values]
        #: By id: what stands for a tensor in a formula.
        self._inputs: dict[int, Any] = {}
        self._has_rows = any(isinstance(each, Rows) for each in self._given)
        self._has_terms = any(isinstance(each, Term | Formula) for each in self._given)
        #: Whether the call has got the microbatch's own counts or sizes, in place of the whole's.
        self._has_counts = self._has_sizes = False

    def run(self, signature: Hashable | None) -> Any:
        tracker = self._tracker
        with _torch.no_overrides():
            taped = self._taped()
            if any(isinstance(each, REDUCED) for each in self._given):
                self._take_counts()
            if self._sizes and self._name in _ARITHMETIC:
                self._take_sizes()
            doubled = self._with_two_rows()
            if self._writes and (self._has_terms or self._has_counts) and not self._has_rows:
                self._input(self._args[0])
        tracker.writes, tracker.has_drawn = [], False
        try:
            result = self._function(*self._args, **self._kwargs)
        finally:
            tracker.counts = ()
        with _torch.no_overrides():
            outputs = leaves([self._args[0] if self._writes else result])
            for at, output in enumerate(outputs):
                found = tracker.of(output)
                better = doubled[at] if len(doubled) == len(outputs) else None
                if better and better != found:
                    tracker.assign(output, found := better)
                if (corrected := self._corrected(found, output, at)) is not found:
                    like = found if isinstance(found, Rows) else None
                    tracker.assign(output, tracker.tolerated(corrected, like))
            if taped and not tracker.has_drawn:
                self._tape(taped, result)
            elif signature and not (taped or (self._sizes and self._name in _ARITHMETIC)):
                repeats.remember(tracker, signature, result)
        return result

    # Before the call

    def _take_counts(self) -> None:
        """A count is a reduction of the batch alone, so its whole value can be had now."""
        each = list(zip(self._tensors, self._values, self._given, strict=True))
        counts = [
            (t, v) for t, v, of in each if isinstance(of, REDUCED) and v.storage.is_replayable
        ]
        others = [of for _, value, of in each if not value.storage.is_replayable]
        if self._name in _LAYOUTS or self._name in _PATTERNS or worst(others):
            return
        if self._contributions.is_opaque or not (self._has_rows or others):
            return
        wholes = [(t, value, self._contributions.whole(t)) for t, value in counts]
        known = [(t, v, w) for t, v, w in wholes if w is not None and w.shape == t.shape]
        by_id = {id(tensor): whole for tensor, _, whole in known}
        if not self._has_rows:
            self._inputs, self._has_counts = by_id, bool(known)
            self._tracker.counts = [value for _, value, _ in known]
        elif self._may_change():
            for whole in by_id.values():
                self._tracker.add(whole, None)
            self._replace(lambda item: by_id.get(id(item), item))

    def _take_sizes(self) -> None:
        is_position = not any(tensor.is_floating_point() for tensor in self._tensors)
        is_position &= not any(isinstance(size, float) for size in self._sizes)
        if self._has_terms and not self._has_rows:
            self._has_sizes = True
        elif is_position and _SCALES.get(self._name) != -1:
            return
        elif self._may_change() and self._knows_sizes():
            self._replace(whole_of)
        else:
            self._has_sizes = True

    def _with_two_rows(self) -> list[Dependence]:
        tracker = self._tracker
        if tracker.rows > 1 or tracker.batch.rows == 1 or not self._has_rows:
            return []
        found = with_two_rows(tracker, self._function, (self._args, self._kwargs), self._writes)
        return [None if tracker.per_microbatch and isinstance(of, Mixed) else of for of in found]

    def _may_change(self) -> bool:
        """Given weights are for the microbatch's own mean, so its divisor must stay."""
        is_weighted = self._tracker.given_weight is not None and self._name in _SCALES
        return not is_weighted and self._contributions.may_change_calls()

    def _knows_sizes(self) -> bool:
        return all(size.whole is not None for size in self._sizes)

    def _replace(self, function: Callable[[Any], Any]) -> None:
        self._args, self._kwargs = mapped(function, (self._args, self._kwargs))

    # After it

    def _corrected(self, found: Dependence, output: torch.Tensor, at: int) -> Dependence:
        name, args, kwargs = self._name, self._args, self._kwargs
        if kwargs.get("reduction") in ("mean", "batchmean") and self._has_rows:
            found = of_mean_loss(self._contributions, self._function, output, args, kwargs)
        if name == "grad" and not all(map(self._is_plain_sum, leaves(args[:1]))):
            return mixed("the gradient of a mean is taken, which depends on the number of rows")
        if name == "setitem" and self._has_terms and not (self._has_rows or worst(self._given)):
            found = self._assigned(found)
        if isinstance(found, Mixed):
            return found
        if isinstance(found, Term | Formula) and name in _SCALES and len(args) > 1:
            if isinstance(args[1], Size) and isinstance(found, Term) and args[1] and args[1].whole:
                factor = (args[1].whole / plain(args[1])) ** _SCALES[name]
                return Term(found.weight * factor, is_mean=True)
            found = self._doubted(found, args[1])
        is_unrecorded = isinstance(found, Formula) and found.step is None
        if is_unrecorded or self._has_counts or self._has_sizes:
            return self._recorded(found, at)
        if self._sizes and found is None:
            self._tracker.value(output).storage.order = Order(
                ANY, ANY if name == "arange" else None
            )
            return shapes.of_sized(name, output, args, self._sizes)
        return found

    def _assigned(self, found: Dependence) -> Dependence:
        """Of a tensor that has had a reduction written into part of it."""
        if isinstance(found, Term) and found.weighs(self._tracker.share):
            return found
        terms = [each for each in self._given if isinstance(each, Term | Formula)]
        nonlinear = [each.nonlinear for each in terms if isinstance(each, Formula)]
        if any(map(self._tracker.of, leaves(self._args[1:2]))):
            nonlinear.append(mixed("a reduction over the rows is an index"))
        is_mean, doubt = all(each.is_mean for each in terms), worst(each.doubt for each in terms)
        return Formula(worst(nonlinear), is_mean, doubt)

    def _is_plain_sum(self, tensor: torch.Tensor) -> bool:
        found = self._tracker.of(tensor)
        return found.weighs(1.0) if isinstance(found, Term) else not isinstance(found, REDUCED)

    def _doubted(self, found: Term | Formula, number: Any) -> Term | Formula:
        if found.is_mean or not self._contributions.reads.doubts(number):
            return found
        why = f"a sum is scaled by {number}, which may or may not depend on the microbatch"
        return dataclasses.replace(found, doubt=mixed(why, lacks_count=True))

    def _recorded(self, found: Dependence, at: int) -> Dependence:
        """`found` as a formula that can be evaluated, if the call can be made again."""
        if self._has_sizes and not (self._has_terms and self._knows_sizes()):
            return mixed("a number that depends on the microbatch is used", lacks_count=True)
        if not isinstance(found, Formula):
            found = Formula(None, True, getattr(found, "doubt", None))
        elif self._name in _SCALES and (self._has_counts or self._has_sizes):
            found = dataclasses.replace(found, is_mean=True)
        written = {value.storage for value in self._values}
        if self._writes:  # That one has been copied before the call.
            written.remove(self._values[0].storage)
        if self._has_rows or self._contributions.is_opaque or self._tracker.has_drawn:
            return found.unrecorded()
        if not written.isdisjoint(self._tracker.writes):
            return found.unrecorded()
        return dataclasses.replace(found, step=self.step(), output=at)

    def step(self) -> FormulaStep:
        """The call as it is kept in a formula. It takes no rows."""
        arguments = mapped(self._input, (self._args, self._kwargs))
        return FormulaStep(self._function, arguments, self._writes)

    def _input(self, item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            return whole_of(item) if self._has_sizes else plain(item)
        if id(item) not in self._inputs:
            given = next(of for t, of in zip(self._tensors, self._given, strict=True) if t is item)
            self._inputs[id(item)] = self._copy(item, given)
        return self._inputs[id(item)]

    def _copy(self, tensor: torch.Tensor, given: Dependence) -> Any:
        if isinstance(given, Formula):  # It has the same dependence once it is detached.
            detached = Formula(step=FormulaStep(torch.detach, ((given,), {}), writes=False))
            return given if tensor.requires_grad else detached
        with self._contributions.aside(), torch.set_grad_enabled(tensor.requires_grad):
            copy = tensor.clone()
        if isinstance(given, Term):
            return WeightedTerm(copy, given.weight)
        return WeightedTerm(copy, self._tracker.share) if tensor.requires_grad else copy

    # Calls on the batch alone

    def _taped(self) -> Any:
        """The arguments as `replay` keeps them. None if it cannot."""
        name, args, pattern = self._name, self._args, None
        if args and (name.endswith("_like") or name.startswith("new_")):
            pattern = args[0]
        elif name in _PATTERNS and len(args) > 1:
            pattern = args[1]
        each = zip(self._tensors, self._values, strict=True)
        if not all(value.storage.is_replayable or t is pattern for t, value in each):
            return None
        return mapped(self._kept, (args, self._kwargs))

    def _kept(self, item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            return item
        if (value := self._tracker.value(item)).storage.is_replayable:
            return value
        shape = tuple(map(whole_of, shapes.shape_of(self._contributions, item)))
        return Pattern(shape, item.dtype, item.device)

    def _tape(self, arguments: Any, result: Any) -> None:
        writes = self._tracker.writes
        results = [self._tracker.value(tensor) for tensor in leaves([result])]
        touched = [*writes, *(value.storage for value in results)]
        if not (writes and any(storage.outside for storage in touched)):
            self._contributions.tape.add(self._function, arguments, results, writes)
