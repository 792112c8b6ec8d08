"""How a microbatch's tensor relates to the one that the whole batch would have given.

It is the same (None), some of its `Rows`, a `Term` of it, a `Formula` of such terms, or `Mixed`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from regent._common.call_sites import Site, call_site, library_line, user_line
from regent._ir.schemas import Schema

#: Dimensions, counted from the end, each with how many times the rows repeat along it.
RowDims: TypeAlias = tuple[tuple[int, int], ...]
#: The batch's own order of rows, and that of a tensor which is only made to their number.
BATCH, ANY = "batch", "any"
MASK_DTYPES = (torch.bool, torch.uint8)


@dataclass(eq=False)
class MaskedElements:
    """Elements that were picked by value, so their number is not in proportion to the rows."""

    #: If one mask picked them: the mask, its record, and when it was last written.
    mask: tuple[Tensor, TrackedTensor, int] | None = None


class Rows(NamedTuple):
    """The whole batch's tensor is the microbatches' put side by side."""

    #: A flattened ``[time, rows]`` has ``(-1, time)``. With one row there can be several
    #: candidates, and after an operator that has no rule there may be none.
    dims: RowDims = ()
    selection: MaskedElements | None = None

    def lie_along(self, dim: int) -> bool:
        return len(self.dims) == 1 and self.dims[0][0] == dim


@dataclass(frozen=True, eq=False)
class Term:
    """The whole batch's tensor is the sum of a contribution from each microbatch."""

    #: The contribution is the tensor times this. That is 1 for a sum.
    weight: float | Tensor = 1.0
    #: Whether it has been divided by a count.
    is_mean: bool = False
    #: Set if it was scaled by a number that may or may not be a count.
    doubt: Mixed | None = None

    def weighs(self, weight: float | Tensor) -> bool:
        if isinstance(self.weight, float) and isinstance(weight, float):
            return math.isclose(self.weight, weight, rel_tol=1e-14)
        return self.weight is weight


@dataclass(frozen=True, eq=False)
class Formula:
    """The whole batch's tensor is a function of terms that no one weight gives."""

    #: None if the function is affine, as a mean plus a sum is.
    nonlinear: Mixed | None = None
    is_mean: bool = False
    doubt: Mixed | None = None
    #: The call that computes it, once the torch function has returned, and which result it is.
    step: FormulaStep | None = None
    output: int = 0

    def unrecorded(self) -> Mixed:
        """What it amounts to if it has no step."""
        return self.nonlinear or mixed("reductions of different kinds are added", lacks_count=True)


@dataclass(eq=False)
class WeightedTerm:
    """A copy of a term, which the script cannot write to, and its weight."""

    tensor: Tensor
    weight: float | Tensor


@dataclass(eq=False)
class FormulaStep:
    function: Callable[..., object]
    #: Positional and keyword. Each tensor in them is a `WeightedTerm`, a `Formula` or a constant.
    arguments: Sequence[object]
    #: Whether it writes to its first argument.
    writes: bool = False
    is_differentiated: bool = field(default_factory=torch.is_grad_enabled)
    time: int = field(default_factory=itertools.count().__next__)


class Mixed(NamedTuple):
    """The whole batch's tensor cannot be had from the microbatches'."""

    why: str
    site: Site
    #: Whether all that is missing is a count, which ``weight=`` would give.
    lacks_count: bool = False

    def lines(self) -> str:
        """The script's line at which it happened, and the library's."""
        site = self.site or call_site()
        return "\n".join(f"  {line}" for line in (user_line(site), library_line(site)) if line)

    def error(self, what: str) -> ValueError:
        remedy = _COUNT_REMEDY if self.lacks_count else _MIXING_REMEDY
        problem = f"microbatches cannot give {what} as the whole batch would: {self.why}."
        return ValueError(f"{problem}\n{self.lines()}\n{remedy}")


_COUNT_REMEDY = (
    "Reduce with mean() or sum(), or divide by x.shape[0] or by a tensor that is computed from the "
    "batch alone. If the result is a mean, weight= can say how many terms it has."
)
_MIXING_REMEDY = (
    "Use microbatches=1, or pass per_microbatch=True to the Pipeline to let such code see one "
    "microbatch at a time, as in gradient accumulation."
)

#: None is a tensor that is the same for every microbatch, as a parameter is.
Dependence: TypeAlias = Rows | Term | Formula | Mixed | None
#: The kinds of tensor that no longer have the rows.
REDUCED = (Term, Formula, Mixed)


def mixed(why: str, lacks_count: bool = False) -> Mixed:
    return Mixed(why, call_site(), lacks_count)


def worst(values: Iterable[Dependence]) -> Mixed | None:
    """The first that is `Mixed`, preferring one that ``weight=`` would not mend."""
    found = [value for value in values if isinstance(value, Mixed)]
    return min(found, key=lambda value: value.lacks_count, default=None)


def overwritten(own: Dependence, written: Dependence) -> Dependence:
    """A tensor's dependence after part of its memory was written through another view."""
    if written is None or own is written:
        return own
    if found := worst((own, written)):
        return found
    if isinstance(written, Rows) and not isinstance(own, REDUCED):
        return own or Rows()
    if isinstance(written, Term):
        if isinstance(own, Term) and own.weighs(written.weight):
            return own
        if own is None and written.is_mean and isinstance(written.weight, float):
            return written
    return mixed("reductions of different kinds are written into one tensor", lacks_count=True)


def after_move(dependence: Dependence, ndim_before: int, ndim: int) -> Dependence:
    """The dependence of what a collective or a copy has made, past the dispatcher."""
    if isinstance(dependence, Rows) and ndim != ndim_before:
        return Rows() if ndim else mixed("its reduction is not known", lacks_count=True)
    return dependence.unrecorded() if isinstance(dependence, Formula) else dependence


def from_end(dim: int, tensor: Tensor) -> int:
    ndim = tensor.dim() or 1
    return dim % ndim - ndim


class RowOrder(NamedTuple):
    """How a tensor's rows are arranged. Each sort makes an order of its own."""

    rows: Hashable = BATCH
    #: If it holds positions in the microbatch, which are good only as indices: in which order.
    into: Hashable | None = None

    @property
    def is_sorted(self) -> bool:
        return self.rows not in (BATCH, ANY)

    @property
    def is_plain(self) -> bool:
        return self.into is None and not self.is_sorted


@dataclass(eq=False, slots=True)
class TrackedStorage:
    """What a tensor shares with its views."""

    #: The `storage_key` of one that the microbatch did not make.
    outside: Hashable | None = None
    #: Whether `replay` can compute it for the whole batch.
    is_replayable: bool = False
    is_zero: bool = False
    order: RowOrder = field(default_factory=RowOrder)
    #: What has been written to it, when, and through which view.
    written: Dependence = None
    time: int = 0
    writer: int = 0


@dataclass(eq=False, slots=True)
class TrackedTensor:
    """The record of one tensor, and of its copies on later stages."""

    dependence: Dependence
    storage: TrackedStorage
    time: int = 0
    #: The tensor itself, if the microbatch did not make it.
    tensor: Tensor | None = None


class TrackedOperand(NamedTuple):
    """A tensor argument of an operator."""

    name: str
    tensor: Tensor
    dependence: Dependence
    record: TrackedTensor
    order: RowOrder


class OperatorCall(NamedTuple):
    """What the rules see of a call that has an operand which depends on the batch."""

    schema: Schema
    named: Mapping[str, Any]
    operands: Sequence[TrackedOperand]
    outputs: Sequence[Tensor | None]
    #: How many the microbatch has.
    rows: int
