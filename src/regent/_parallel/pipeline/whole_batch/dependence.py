"""How a microbatch's tensor relates to the one that the whole batch would have given."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch

from regent._common.call_sites import Site, call_site, library_line, user_line


@dataclass(eq=False)
class MaskedElements:
    """Elements that were picked by value, so their number is not in proportion to the rows."""

    #: What `tracking` knows of the mask, if one mask picked them.
    mask: Any = None


class Rows(NamedTuple):
    """The whole batch's tensor is the microbatches' put side by side."""

    #: A dimension, counted from the end, and how many times the rows repeat along it: a flattened
    #: ``[time, rows]`` has ``(-1, time)``. With one row there can be several candidates, and
    #: after an operator that has no rule there may be none.
    dims: tuple[tuple[int, int], ...] = ()
    selection: MaskedElements | None = None


@dataclass(frozen=True, eq=False)
class Term:
    """The whole batch's tensor is the sum of a contribution from each microbatch."""

    #: The contribution is the tensor times this. That is 1 for a sum.
    weight: float | torch.Tensor = 1.0
    #: Whether it has been divided by a count.
    is_mean: bool = False
    #: Set if it was scaled by a number that may or may not be a count.
    doubt: Mixed | None = None

    def weighs(self, weight: float | torch.Tensor) -> bool:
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
    #: The `formulas.FormulaStep` that computes it, once the torch function has returned.
    step: Any = None
    output: int = 0

    def unrecorded(self) -> Mixed:
        """What it amounts to if it has no step."""
        return self.nonlinear or mixed("reductions of different kinds are added", lacks_count=True)


#: The batch's own order, and that of a tensor which is only made to the size of the rows.
BATCH, ANY = "batch", "any"


class Order(NamedTuple):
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


class TrackedOperand(NamedTuple):
    """A tensor argument of an operator."""

    name: str
    tensor: torch.Tensor
    dependence: Dependence
    is_zero: bool = False
    order: Order = Order()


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
        return ValueError(
            f"microbatches cannot give {what} as the whole batch would: {self.why}.\n"
            f"{self.lines()}\n{remedy}"
        )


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
