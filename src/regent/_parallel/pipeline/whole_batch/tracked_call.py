"""Run a microbatch's torch functions, and note what their operators alone do not show.

The script's reductions keep the values that they have for the microbatch. Only where a count or a
size meets rows, as in ``x / mask.sum()``, does the call get the whole batch's in its place.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from regent import _torch
from regent._parallel.pipeline.whole_batch import call_cache
from regent._parallel.pipeline.whole_batch.arguments import ShapeOnly, leaves, mapped, tensors_of
from regent._parallel.pipeline.whole_batch.dependence import (
    ANY,
    REDUCED,
    Dependence,
    Formula,
    FormulaStep,
    MaskedElements,
    Mixed,
    RowOrder,
    Rows,
    Term,
    WeightedTerm,
    mixed,
    worst,
)
from regent._parallel.pipeline.whole_batch.replay import TapedCall
from regent._parallel.pipeline.whole_batch.single_row import with_two_rows
from regent._parallel.pipeline.whole_batch.sizes import TrackedSize, plain, whole_of
from regent._parallel.pipeline.whole_batch.tracker import MicrobatchTracker

_SCALES = {"mul": 1, "multiply": 1, "div": -1, "divide": -1, "truediv": -1, "true_divide": -1}
_ARITHMETIC = {*_SCALES, "add", "sub", "rsub", "pow", "rdiv", "rtruediv", "clamp"}
#: These take counts as positions within the microbatch, so they must get the microbatch's.
_LAYOUTS = {"view", "reshape", "expand", "split", "narrow", "repeat_interleave", "grouped_mm"}
#: Their second argument lends only its shape or its dtype.
_SHAPE_ONLY = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
#: The functions that take a shape.
_SHAPING = {
    *("zeros", "ones", "empty", "full", "rand", "randn", "randint", "arange", "expand", "repeat"),
    *("new_zeros", "new_ones", "new_empty", "new_full", "broadcast_to", "view", "reshape"),
}
_FILLING = {"tensor", "as_tensor", "new_tensor", "full", "new_full"}
_TAKE_NUMBERS = {
    *(*_ARITHMETIC, *_SHAPING, "eq", "ne", "lt", "le", "gt", "ge"),
    *("tensor", "as_tensor", "randperm", "eye", "linspace"),
}
_TRACKED: tuple[type[Tensor | TrackedSize], ...] = (Tensor, TrackedSize)
_UNKNOWN_NUMBER = "a number that depends on the microbatch is used"


@functools.cache
def _canonical(name: str) -> tuple[str, bool]:
    """``__iadd__``, ``__radd__`` and ``add_`` are all ``add``. Also says whether it writes."""
    stem = name.strip("_")
    if not name.startswith("__"):
        return stem, name.endswith("_") and name != "requires_grad_"
    if stem[0] == "i" and stem[1:] in _ARITHMETIC:
        return stem[1:], True
    return stem[1:] if stem in ("radd", "rmul") else stem, stem == "setitem"


def run(tracker: MicrobatchTracker, func: Callable[..., object], args: Any, kwargs: Any) -> object:
    with _torch.no_overrides():
        if _canonical(getattr(func, "__name__", ""))[0] in _TAKE_NUMBERS:
            args = tracker.reads.with_sizes(args)
        key = call_cache.cache_key(tracker, func, args, kwargs)
    if found := tracker.batch.call_cache.get(key):
        return call_cache.run_cached(tracker, found, func, args, kwargs)
    return TrackedCall(tracker, func, args, kwargs).run(key)


class TrackedCall:
    """One call of a torch function."""

    def __init__(
        self, tracker: MicrobatchTracker, function: Callable[..., object], args: Any, kwargs: Any
    ) -> None:
        self._name, self._writes = _canonical(getattr(function, "__name__", ""))
        self._tracker, self._function, self._args, self._kwargs = tracker, function, args, kwargs
        self._writes &= bool(args)
        found = leaves((args, kwargs), _TRACKED, [])
        self._sizes = [item for item in found if isinstance(item, TrackedSize)]
        self._tensors = [item for item in found if not isinstance(item, TrackedSize)]
        self._records = [tracker.record(tensor) for tensor in self._tensors]
        self._given = [tracker.current(record) for record in self._records]
        #: By id: what stands for a tensor in a formula.
        self._inputs: dict[int, object] = {}
        self._has_rows = any(isinstance(each, Rows) for each in self._given)
        self._has_terms = any(isinstance(each, Term | Formula) for each in self._given)
        #: Whether the call has got the microbatch's own counts or sizes, in place of the whole's.
        self._has_counts = self._has_sizes = False

    def run(self, cache_key: Hashable | None) -> object:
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
            outputs = tensors_of(self._args[0] if self._writes else result)
            for at, output in enumerate(outputs):
                found = tracker.dependence(output)
                better = doubled[at] if len(doubled) == len(outputs) else None
                if better and better != found:
                    tracker.assign(output, found := better)
                if (corrected := self._corrected(found, output, at)) is not found:
                    like = found if isinstance(found, Rows) else None
                    tracker.assign(output, tracker.tolerated(corrected, like))
            if taped and not tracker.has_drawn:
                self._tape(taped, result)
            elif cache_key and not (taped or (self._sizes and self._name in _ARITHMETIC)):
                call_cache.store(tracker, cache_key, result)
        return result

    # Before the call

    def _take_counts(self) -> None:
        """A count is a reduction of the batch alone, so its whole value can be had now."""
        each = list(zip(self._tensors, self._records, self._given, strict=True))
        counts = [(t, v) for t, v, d in each if isinstance(d, REDUCED) and v.storage.is_replayable]
        others = [of for _, record, of in each if not record.storage.is_replayable]
        if self._name in _LAYOUTS or self._name in _SHAPE_ONLY or worst(others):
            return
        if self._tracker.in_custom_function or not (self._has_rows or others):
            return
        wholes = [(t, record, self._tracker.whole(t)) for t, record in counts]
        known = [(t, v, w) for t, v, w in wholes if w is not None and w.shape == t.shape]
        by_id = {id(tensor): whole for tensor, _, whole in known}
        if not self._has_rows:
            self._inputs, self._has_counts = dict(by_id), bool(known)
            self._tracker.counts = [record for _, record, _ in known]
        elif self._may_change():
            for whole in by_id.values():
                self._tracker.add(whole, None)
            self._replace(lambda item: by_id.get(id(item), item))

    def _take_sizes(self) -> None:
        """Arithmetic on rows gets the whole batch's sizes, unless it computes positions."""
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
        return not is_weighted and self._tracker.may_change_calls()

    def _knows_sizes(self) -> bool:
        return all(size.whole is not None for size in self._sizes)

    def _replace(self, function: Callable[[object], object]) -> None:
        self._args, self._kwargs = mapped(function, (self._args, self._kwargs))

    # After it

    def _corrected(self, found: Dependence, output: Tensor, at: int) -> Dependence:
        name, args, kwargs = self._name, self._args, self._kwargs
        if kwargs.get("reduction") in ("mean", "batchmean") and self._has_rows:
            found = self._tracker.of_mean_loss(self._function, output, args, kwargs)
        if name == "grad" and not all(map(self._is_plain_sum, tensors_of(args[:1]))):
            return mixed("the gradient of a mean is taken, which depends on the number of rows")
        if name == "setitem" and self._has_terms and not (self._has_rows or worst(self._given)):
            found = self._assigned(found)
        if isinstance(found, Mixed):
            return found
        if isinstance(found, Term | Formula) and name in _SCALES and len(args) > 1:
            size = args[1] if isinstance(args[1], TrackedSize) else None
            if size and size.whole and isinstance(found, Term):
                factor = (size.whole / plain(size)) ** _SCALES[name]
                return Term(found.weight * factor, is_mean=True)
            if not found.is_mean and self._tracker.reads.doubts(args[1]):
                why = f"a sum is scaled by {args[1]}, which may or may not depend on the microbatch"
                found = dataclasses.replace(found, doubt=mixed(why, lacks_count=True))
        is_unrecorded = isinstance(found, Formula) and found.step is None
        if is_unrecorded or self._has_counts or self._has_sizes:
            return self._recorded(found, at)
        if self._sizes and found is None:
            order = RowOrder(ANY, ANY if name == "arange" else None)
            self._tracker.record(output).storage.order = order
            return self._made_of_sizes(output)
        return found

    def _made_of_sizes(self, output: Tensor) -> Dependence:
        """Of a tensor that has no rows as operands, such as ``torch.zeros(x.shape[0])``."""
        name, numbers = self._name, [arg for arg in self._args if isinstance(arg, int)]
        shape = next((arg for arg in self._args if isinstance(arg, tuple | list)), numbers)
        dims = [(at, 1) for at, n in enumerate(shape, -len(shape)) if isinstance(n, TrackedSize)]
        if name == "arange" and len(output) in map(plain, self._sizes):
            dims = [(-1, 1)]
        elif name not in _SHAPING or len(shape) != output.dim():
            dims = []
        if len(dims) == 1:
            return Rows(tuple(dims), None if self._knows_sizes() else MaskedElements())
        if name in ("randperm", "eye", "linspace", "logspace", "getitem"):
            return mixed(f"{name} gives each row a value by its position")
        return mixed(_UNKNOWN_NUMBER, lacks_count=True) if name in _FILLING else None

    def _assigned(self, found: Dependence) -> Dependence:
        """Of a tensor that has had a reduction written into part of it."""
        if isinstance(found, Term) and found.weighs(self._tracker.share):
            return found
        terms = [each for each in self._given if isinstance(each, Term | Formula)]
        nonlinear = [each.nonlinear for each in terms if isinstance(each, Formula)]
        if any(map(self._tracker.dependence, tensors_of(self._args[1:2]))):
            nonlinear.append(mixed("a reduction over the rows is an index"))
        is_mean, doubt = all(each.is_mean for each in terms), worst(each.doubt for each in terms)
        return Formula(worst(nonlinear), is_mean, doubt)

    def _is_plain_sum(self, tensor: Tensor) -> bool:
        found = self._tracker.dependence(tensor)
        return found.weighs(1.0) if isinstance(found, Term) else not isinstance(found, REDUCED)

    def _recorded(self, found: Dependence, at: int) -> Dependence:
        """`found` as a formula that can be evaluated, if the call can be made again."""
        if self._has_sizes and not (self._has_terms and self._knows_sizes()):
            return mixed(_UNKNOWN_NUMBER, lacks_count=True)
        if not isinstance(found, Formula):
            found = Formula(None, True, getattr(found, "doubt", None))
        elif self._name in _SCALES and (self._has_counts or self._has_sizes):
            found = dataclasses.replace(found, is_mean=True)
        written = {record.storage for record in self._records}
        if self._writes:  # That one has been copied before the call.
            written.remove(self._records[0].storage)
        has_effects = self._tracker.has_drawn or not written.isdisjoint(self._tracker.writes)
        if self._has_rows or self._tracker.in_custom_function or has_effects:
            return found.unrecorded()
        return dataclasses.replace(found, step=self.step(), output=at)

    def step(self) -> FormulaStep:
        """The call as it is kept in a formula. It takes no rows."""
        arguments = mapped(self._input, (self._args, self._kwargs))
        return FormulaStep(self._function, arguments, self._writes)

    def _input(self, item: object) -> object:
        if not isinstance(item, Tensor):
            return whole_of(item) if self._has_sizes else plain(item)
        if id(item) not in self._inputs:
            given = next(of for t, of in zip(self._tensors, self._given, strict=True) if t is item)
            self._inputs[id(item)] = self._copy(item, given)
        return self._inputs[id(item)]

    def _copy(self, tensor: Tensor, given: Dependence) -> object:
        if isinstance(given, Formula):  # It has the same dependence once it is detached.
            detached = Formula(step=FormulaStep(torch.detach, ((given,), {})))
            return given if tensor.requires_grad else detached
        with self._tracker.untracked(), torch.set_grad_enabled(tensor.requires_grad):
            copy = tensor.clone()
        if isinstance(given, Term):
            return WeightedTerm(copy, given.weight)
        return WeightedTerm(copy, self._tracker.share) if tensor.requires_grad else copy

    # Calls on the batch alone

    def _taped(self) -> Sequence[object] | None:
        """The arguments as `replay` keeps them. None if it cannot."""
        name, args, pattern = self._name, self._args, None
        if args and (name.endswith("_like") or name.startswith("new_")):
            pattern = args[0]
        elif name in _SHAPE_ONLY and len(args) > 1:
            pattern = args[1]
        each = zip(self._tensors, self._records, strict=True)
        if not all(record.storage.is_replayable or t is pattern for t, record in each):
            return None
        return mapped(self._kept, (args, self._kwargs))

    def _kept(self, item: object) -> object:
        if not isinstance(item, Tensor):
            return item
        if (record := self._tracker.record(item)).storage.is_replayable:
            return record
        shape = tuple(map(whole_of, self._tracker.shape_of(item)))
        return ShapeOnly(shape, item.dtype, item.device)

    def _tape(self, arguments: Sequence[object], result: object) -> None:
        writes = self._tracker.writes
        results = [self._tracker.record(tensor) for tensor in tensors_of(result)]
        touched = [*writes, *(record.storage for record in results)]
        if not (writes and any(storage.outside for storage in touched)):
            self._tracker.tape.add(TapedCall(self._function, arguments, results, set(writes)))
