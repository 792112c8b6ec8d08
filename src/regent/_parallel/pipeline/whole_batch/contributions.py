"""What a microbatch contributes to a reduction over the whole batch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from regent import _torch
from regent._parallel.pipeline.transfers import send
from regent._parallel.pipeline.whole_batch.dependence import REDUCED, Formula, Rows, Term
from regent._parallel.pipeline.whole_batch.formulas import Expression, WeightedTerm
from regent._parallel.pipeline.whole_batch.reads import Reads
from regent._parallel.pipeline.whole_batch.replay import Tape
from regent._parallel.pipeline.whole_batch.tracking import Tracker
from regent._tensor.places import Place
from regent._tensor.sharded.placing import redistributed
from regent._tensor.tensor import WrapperTensor, place_of, spec_of
from regent._torch.custom_backward import saved_tensor_hooks


class Contributions:
    """All that is known of one microbatch. Plain tensors count as being on `place`."""

    def __init__(self, tracker: Tracker, place: Place) -> None:
        self.tracker, self.reads, self.tape, self._place = tracker, Reads(), Tape(), place
        #: Makes a tensor of an earlier stage the running stage's own.
        self.bring: Callable[[Any], Any] = _same
        #: Inside a custom function, whose backward would know nothing of a changed call.
        self.is_opaque = False
        self.is_closed = False
        self._saved_tensor_hooks = saved_tensor_hooks()
        tracker.fraction = self._fraction_selected

    def close(self) -> None:
        self.is_closed, self.bring = True, _same
        self.tape.clear()
        self.tracker.close()

    def add_input(self, tensor: torch.Tensor, whole: Callable[[Place], torch.Tensor]) -> None:
        value = self.tracker.add(tensor, Rows(((-tensor.dim(), 1),)) if tensor.dim() else None)
        value.storage.is_replayable = not tensor.requires_grad
        self.tape.inputs[value] = whole

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For calls that the script did not make, which a checkpoint will not repeat."""
        hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, _same)
        context = contextlib.nullcontext() if saved_tensor_hooks() is None else hooks
        with _torch.no_overrides(), self.tracker.paused(), context:
            yield

    def may_change_calls(self) -> bool:
        """A checkpoint would make a call again, with the arguments that the script gave."""
        return not self.is_opaque and saved_tensor_hooks() == self._saved_tensor_hooks

    def place_of(self, tensor: torch.Tensor) -> Place:
        return place_of(tensor) if isinstance(tensor, WrapperTensor) else self._place

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """The contribution of a term, an affine formula, or what every microbatch has alike."""
        share = self.tracker.share
        found = self.tracker.of(tensor) or Term(share)
        assert isinstance(found, Term | Formula)
        with self.aside():
            if isinstance(found, Term):
                result = weighted(tensor, found.weight)
            else:
                expression = Expression(found)
                estimates = [self.of_leaf(leaf, share) for leaf in expression.leaves]
                result = weighted(expression.evaluate(estimates, self.place_of(tensor)), share)
            if result is not tensor:
                self.tracker.add(result, Term(1.0, found.is_mean, found.doubt))
        return result

    def of_leaf(self, leaf: WeightedTerm, divisor: float = 1.0) -> torch.Tensor:
        tensor = self.bring(leaf.tensor) if leaf.tensor.requires_grad else leaf.tensor
        return weighted(settled(tensor), leaf.weight / divisor)

    def whole(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The whole batch's value of a tensor that is computed from the batch alone."""
        with self.aside(), torch.no_grad():
            return self.tape.whole(self.tracker.value(tensor), self.place_of(tensor))

    def tested(self, tensor: torch.Tensor) -> torch.Tensor:
        """What an ``if`` is to see, so that ``mask.all()`` takes the whole batch's branch."""
        if self.tracker.per_microbatch or not isinstance(self.tracker.of(tensor), REDUCED):
            return tensor
        whole = self.whole(tensor) if self.may_change_calls() else None
        return tensor if whole is None else whole

    def note_read(self, tensor: torch.Tensor, value: Any) -> None:
        """The script has turned `tensor` into a Python number, a list or an array."""
        found, is_number = self.tracker.of(tensor), type(value) in (int, float)
        whole = self.whole(tensor) if is_number and isinstance(found, REDUCED) else None
        if isinstance(found, Rows) and tensor.dim() and not is_number:
            self.tracker.lengths_read.add(len(value))
        if found is not None:
            with self.aside():
                known = None if whole is None else whole.item()
            self.reads.add_number(value if is_number else None, known)

    def _fraction_selected(self, selection: Any) -> torch.Tensor | None:
        mask, value, time = selection
        if value.storage.time != time:
            return None
        with self.aside():
            whole = self.tape.whole(value, self.place_of(mask))
            if whole is None:
                return None
            return settled((mask != 0).sum(dtype=torch.double)) / (whole != 0).sum()


def weighted(tensor: torch.Tensor, weight: float | torch.Tensor) -> torch.Tensor:
    """A mean of nothing is NaN, and counts for 0."""
    if not isinstance(weight, torch.Tensor) and weight in (0, 1):
        return tensor if weight else torch.zeros_like(tensor)
    tensor = tensor if tensor.is_floating_point() or tensor.is_complex() else tensor.double()
    if not isinstance(weight, torch.Tensor):
        return tensor * weight
    if isinstance(tensor, WrapperTensor):
        weight = send(weight, place_of(tensor))
    return settled(tensor).masked_fill(weight == 0, 0) * weight.to(tensor.dtype)  # type: ignore[union-attr, unused-ignore]


def settled(tensor: torch.Tensor) -> torch.Tensor:
    """With its pending sum taken, which strict mode would not let an operator do."""
    if isinstance(tensor, WrapperTensor) and (sharding := spec_of(tensor).sharding) is not None:
        return redistributed(tensor, sharding.finished())
    return tensor


def _same(value: Any) -> Any:
    return value
