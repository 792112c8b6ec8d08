"""One microbatch's tracker, which weighs its reductions so that they add up to the batch's."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence, Sized
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from regent import _torch
from regent._parallel.pipeline.transfers import send
from regent._parallel.pipeline.whole_batch.arguments import tensors_of
from regent._parallel.pipeline.whole_batch.dependence import (
    REDUCED,
    Dependence,
    Formula,
    FormulaStep,
    MaskedElements,
    Mixed,
    Rows,
    Term,
    WeightedTerm,
    mixed,
)
from regent._parallel.pipeline.whole_batch.dispatch_mode import DependenceMode, WholeBatch
from regent._parallel.pipeline.whole_batch.number_reads import NumberReads
from regent._parallel.pipeline.whole_batch.replay import Expression, Tape
from regent._parallel.pipeline.whole_batch.sizes import sized
from regent._tensor.places import Place
from regent._tensor.sharded.global_tensors import redistributed
from regent._tensor.tensor import WrapperTensor, place_of, spec_of
from regent._torch import saved_tensor_hooks

T = TypeVar("T")
_LABEL_LOSSES: dict[object, inspect.Signature] = {
    function: inspect.signature(function) for function in (F.cross_entropy, F.nll_loss)
}


class MicrobatchTracker(DependenceMode):
    """All that is known of one microbatch. Plain tensors count as being on `place`."""

    def __init__(
        self, batch: WholeBatch, index: int, rows: int, weight: float | None, place: Place
    ) -> None:
        super().__init__(batch, index, rows, weight)
        self.reads, self.tape, self._place = NumberReads(), Tape(), place
        #: Makes a tensor of an earlier stage the running stage's own.
        self.bring: Callable[[Tensor], Tensor] = _same
        #: Inside a custom function, whose backward would know nothing of a changed call.
        self.in_custom_function = False
        self.is_closed = False
        self._saved_tensor_hooks = saved_tensor_hooks()

    def close(self) -> None:
        self.is_closed, self.bring, self.tape = True, _same, Tape()
        super().close()

    def add_input(self, tensor: Tensor, whole: Callable[[Place], Tensor]) -> None:
        record = self.add(tensor, Rows(((-tensor.dim(), 1),)) if tensor.dim() else None)
        record.storage.is_replayable = not tensor.requires_grad
        self.tape.inputs[record] = whole

    @contextlib.contextmanager
    def untracked(self) -> Iterator[None]:
        """For calls that the script did not make, which a checkpoint will not repeat."""
        hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _same)
        context = contextlib.nullcontext() if saved_tensor_hooks() is None else hooks
        with _torch.no_overrides(), self.paused(), context:
            yield

    def may_change_calls(self) -> bool:
        """A checkpoint would make a call again, with the arguments that the script gave."""
        return not self.in_custom_function and saved_tensor_hooks() == self._saved_tensor_hooks

    def place_of(self, tensor: Tensor) -> Place:
        return place_of(tensor) if isinstance(tensor, WrapperTensor) else self._place

    def shape_of(self, tensor: Tensor) -> torch.Size:
        """With a `TrackedSize` for the dimension that has the rows."""
        rows, sizes = self.dependence(tensor), list(tensor.shape)
        if not isinstance(rows, Rows) or not rows.dims:
            return tensor.shape
        dim, whole = rows.dims[0][0], None
        if rows.selection is None and not sizes[dim] % self.rows:
            whole = sizes[dim] // self.rows * self.batch.rows
        sizes[dim] = sized(sizes[dim], whole, self.reads.add_number)
        return torch.Size(sizes)

    def contribution(self, tensor: Tensor) -> Tensor:
        """The contribution of a term, an affine formula, or what every microbatch has alike."""
        found, share = self.dependence(tensor) or Term(self.share), self.share
        assert isinstance(found, Term | Formula)
        with self.untracked():
            if isinstance(found, Term):
                result = weighted(tensor, found.weight)
            else:
                expression = Expression(found)
                estimates = [self.leaf_contribution(leaf, share) for leaf in expression.leaves]
                result = weighted(expression.evaluate(estimates, self.place_of(tensor)), share)
            if result is not tensor:
                self.add(result, Term(1.0, found.is_mean, found.doubt))
        return result

    def leaf_contribution(self, leaf: WeightedTerm, divisor: float = 1.0) -> Tensor:
        tensor = self.bring(leaf.tensor) if leaf.tensor.requires_grad else leaf.tensor
        return weighted(reduce_partial(tensor), leaf.weight / divisor)

    def whole(self, tensor: Tensor) -> Tensor | None:
        """The whole batch's value of a tensor that is computed from the batch alone."""
        with self.untracked(), torch.no_grad():
            return self.tape.whole(self.record(tensor), self.place_of(tensor))

    def tested(self, tensor: Tensor) -> Tensor:
        """What an ``if`` is to see, so that ``mask.all()`` takes the whole batch's branch."""
        if self.per_microbatch or not isinstance(self.dependence(tensor), REDUCED):
            return tensor
        whole = self.whole(tensor) if self.may_change_calls() else None
        return tensor if whole is None else whole

    def note_read(self, tensor: Tensor, value: object, reader: FrameType) -> None:
        """`reader` has turned `tensor` into a Python number, a list or an array."""
        found, is_number = self.dependence(tensor), type(value) in (int, float)
        whole = self.whole(tensor) if is_number and isinstance(found, REDUCED) else None
        if isinstance(found, Rows) and tensor.dim() and isinstance(value, Sized):
            self.lengths_read.add(len(value))
        if found is not None:
            with self.untracked():
                known = None if whole is None else whole.item()
            self.reads.add_number(value if is_number else None, known, reader)

    def averaged(self, selection: MaskedElements | None) -> Dependence:
        """A mask that is computed from the batch alone shows how much of the selection is here."""
        if selection is not None and selection.mask is not None:
            mask, record, time = selection.mask
            with self.untracked():
                is_unchanged = record.storage.time == time
                whole = self.tape.whole(record, self.place_of(mask)) if is_unchanged else None
                if whole is not None:
                    count = reduce_partial((mask != 0).sum(dtype=torch.double))
                    return Term(count / (whole != 0).sum(), is_mean=True)
        return super().averaged(selection)

    def of_mean_loss(
        self, function: Callable[..., Any], loss: Tensor, args: Sequence[object], kwargs: Any
    ) -> Dependence:
        """Of a `loss` with ``reduction="mean"``, whose divisor no operator shows."""
        values = [self.dependence(tensor) for tensor in tensors_of(args, kwargs)]
        found, rows = self.dependence(loss), next(filter(None, values))
        is_legacy = kwargs.get("size_average") is False or kwargs.get("reduce") is False
        if is_legacy or loss.dim() or any(isinstance(value, REDUCED) for value in values):
            return found
        if not isinstance(rows, Rows) or (isinstance(found, Mixed) and not found.lacks_count):
            return found
        if function not in _LABEL_LOSSES:
            is_sum = isinstance(found, Term) and not found.is_mean
            return self.averaged(rows.selection) if is_sum else found
        named = _LABEL_LOSSES[function].bind(*args, **kwargs).arguments
        target, weight = named["target"], named.get("weight")
        ignored = named.get("ignore_index", -100)
        if target.is_floating_point():
            return self.averaged(rows.selection)
        if weight is not None and self.dependence(weight):
            return mixed("the classes' weights depend on the microbatch")
        whole = self.whole(target) if self.dependence(target) else None
        with self.untracked():
            if whole is not None and (weight is None or self.in_custom_function):
                return Term(_count(target, weight, ignored) / _count(whole, weight, ignored), True)
            unknown = mixed("the labels are not computed from the batch alone", lacks_count=True)
            if self.in_custom_function or not self.dependence(target):
                return unknown
            # Where the classes all weigh nothing, the mean's own gradient is NaN.
            total = WeightedTerm(function(*args, **kwargs | {"reduction": "sum"}), 1.0)
            count = _count(target if whole is None else whole, weight, ignored).to(loss.dtype)
        divisor = WeightedTerm(count, 1.0) if whole is None else count
        step = FormulaStep(torch.div, ((total, divisor), {}))
        return Formula(unknown if whole is None else None, is_mean=True, step=step)


def _count(target: Tensor, weight: Tensor | None, ignored: int) -> Tensor:
    counted = target != ignored
    if weight is not None:
        counted = weight.detach()[target * counted] * counted
    return reduce_partial(counted.sum(dtype=torch.double))


def weighted(tensor: Tensor, weight: float | Tensor) -> Tensor:
    """A mean of nothing is NaN, and counts for 0."""
    if not isinstance(weight, Tensor) and weight in (0, 1):
        return tensor if weight else torch.zeros_like(tensor)
    tensor = tensor if tensor.is_floating_point() or tensor.is_complex() else tensor.double()
    if not isinstance(weight, Tensor):
        return tensor * weight
    if isinstance(tensor, WrapperTensor):
        weight = send(weight, place_of(tensor))
    return reduce_partial(tensor).masked_fill(weight == 0, 0) * weight.to(tensor.dtype)


def reduce_partial(tensor: Tensor) -> Tensor:
    """With its partial sum reduced, which strict mode would not let an operator do."""
    if isinstance(tensor, WrapperTensor) and (sharding := spec_of(tensor).sharding) is not None:
        return redistributed(tensor, sharding.without_partial())
    return tensor


def _same(value: T) -> T:
    return value
