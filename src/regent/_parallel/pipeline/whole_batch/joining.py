"""Put the microbatches' results together into the whole batch's."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from regent._parallel.pipeline.transfers import send
from regent._parallel.pipeline.whole_batch.dependence import Formula, Mixed, Rows, Term, mixed
from regent._parallel.pipeline.whole_batch.replay import Expression
from regent._parallel.pipeline.whole_batch.tracker import MicrobatchTracker
from regent._tensor.places import Place


@dataclass
class MicrobatchPart:
    """One microbatch's part of a tensor: its rows, its contribution, or the whole."""

    tensor: Tensor
    dtype: torch.dtype
    place: Place
    rows: Rows | None = None
    is_term: bool = False
    #: If it must be computed from whole terms: its formula, and the contribution to each leaf.
    expression: Expression | None = None
    terms: list[Tensor] = field(default_factory=list)

    @property
    def is_shared(self) -> bool:
        return not (self.rows or self.is_term or self.expression)


def part_of(tensor: Tensor, tracker: MicrobatchTracker, what: str) -> MicrobatchPart:
    """`what` names the tensor in an error."""
    part = MicrobatchPart(tensor, tensor.dtype, tracker.place_of(tensor))
    found = tracker.dependence(tensor)
    if isinstance(found, Term | Formula):
        found = tracker.tolerated(found.doubt) or found
    if isinstance(found, Rows) and tracker.record(tensor).storage.order.is_sorted:
        found = tracker.tolerated(mixed("its rows are sorted"), found)
    if isinstance(found, Formula) and found.step is None:
        found = found.unrecorded()
    if isinstance(found, Formula | Mixed) and (whole := tracker.whole(tensor)) is not None:
        return MicrobatchPart(whole, part.dtype, part.place)
    if isinstance(found, Mixed):
        raise found.error(what)
    if isinstance(found, Formula) and (found.nonlinear or not tensor.is_floating_point()):
        part.expression = Expression(found)
        with tracker.untracked():
            part.terms = [tracker.leaf_contribution(leaf) for leaf in part.expression.leaves]
    elif isinstance(found, Term | Formula):
        tracker.assign(tensor, found)
        part.tensor, part.is_term = tracker.contribution(tensor), True
    else:
        part.rows = found
    return part


def part_of_result(tensor: Tensor, tracker: MicrobatchTracker) -> MicrobatchPart:
    if not tensor.dim():
        _take_for_mean(tensor, tracker)
    return part_of(tensor, tracker, "this result")


def part_of_loss(loss: Tensor, tracker: MicrobatchTracker) -> MicrobatchPart:
    found = tracker.dependence(loss)
    if isinstance(found, Rows):  # One row's own loss, as a sum or as a mean.
        unknown = Mixed("it is not reduced over the rows", None, lacks_count=True)
        tracker.assign(loss, tracker.tolerated(unknown))
    elif found is None:
        tracker.assign(loss, Term(tracker.share, is_mean=True))
    _take_for_mean(loss, tracker)
    return part_of(loss, tracker, "the loss")


def _take_for_mean(number: Tensor, tracker: MicrobatchTracker) -> None:
    """By giving weights, the script says that it is a mean whether or not that can be seen."""
    found = tracker.dependence(number)
    if tracker.given_weight is None:
        return
    if isinstance(found, Formula) and found.nonlinear:
        found = found.doubt or found.nonlinear
    if isinstance(found, Term | Formula):
        lacks_count = not found.is_mean or found.doubt is not None or tracker.batch.needs_weight
    else:
        lacks_count = isinstance(found, Mixed) and found.lacks_count
    if lacks_count:
        tracker.assign(number, Term(tracker.given_weight, is_mean=True))


def totals(parts: Sequence[MicrobatchPart | None], what: str) -> list[Tensor]:
    """The whole batch's value of each leaf of the formula that the `parts` have in common."""
    expression = next(part.expression for part in parts if part and part.expression)
    signature = expression.signature()
    alike = [p for p in parts if p and p.expression and p.expression.signature() == signature]
    if len(alike) < len(parts):
        why = expression.formula.unrecorded()
        raise why._replace(why=f"{why.why}, and they compute it in different ways").error(what)
    each = zip(*(part.terms for part in alike), strict=True)
    return [_sum([term.detach() for term in terms], alike[-1].place) for terms in each]


def _sum(tensors: Sequence[Tensor], place: Place) -> Tensor:
    return functools.reduce(torch.add, [send(tensor, place) for tensor in tensors])


def joined(parts: Sequence[MicrobatchPart], shares: Sequence[float], what: str) -> Tensor:
    """`shares` are the microbatches' fractions of the batch."""
    last = parts[-1]
    if any(part.expression for part in parts):
        values = totals(parts, what)
        assert last.expression is not None
        return last.expression.evaluate(values, last.place).to(last.dtype)
    if any(part.is_term for part in parts):
        each = zip(parts, shares, strict=True)
        total = _sum([p.tensor if p.is_term else p.tensor * share for p, share in each], last.place)
        is_exact = last.dtype.is_floating_point or not total.is_floating_point()
        return (total if is_exact else total.round()).to(last.dtype)
    rows = next((part.rows for part in parts if part.rows), None)
    if rows is None:
        return last.tensor
    tensors = [send(part.tensor, last.place) for part in parts]
    if not all(tensor.dim() for tensor in tensors):  # A single row has been squeezed away.
        return torch.cat([torch.atleast_1d(tensor) for tensor in tensors])
    dim, repeats = rows.dims[0] if rows.dims else (-tensors[0].dim(), 1)
    if repeats == 1:
        return torch.cat(tensors, dim)
    return torch.cat([t.unflatten(dim, (repeats, -1)) for t in tensors], dim).flatten(dim - 1, dim)
