"""Where random operators get their seeds, and along which axes their draws differ."""

from __future__ import annotations

import contextvars
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from regent._base import torch_private
from regent._rules.specs import CPU
from regent._rules.templates import Seeding
from regent._rules.types import varying_axes
from regent._tensor.places import Place, State
from regent._tensor.session import Session


@dataclass(frozen=True, eq=False)
class Salts:
    """A seed of its own for each worker, installed by `regent.random.set_state`."""

    session: Session | None = None
    by_worker: Mapping[int, int] = field(default_factory=dict)


NO_SALTS = Salts()


class _Installed:
    #: Process-wide, like the generator that it goes with.
    salts = NO_SALTS


installed = _Installed()
#: The dimensions named by the enclosing `per_rank`: empty for all, None outside of one.
per_rank_dims: contextvars.ContextVar[tuple[str, ...] | None] = contextvars.ContextVar(
    "per_rank_dims", default=None
)


def next_seed(generator: torch.Generator | None = None) -> int:
    device = CPU if generator is None else generator.device
    with torch_private.no_dispatch():
        return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


def per_rank_axes(place: Place) -> tuple[int, ...]:
    dims = per_rank_dims.get()
    return () if dims is None else place.grid.axes(dims)


def seeding(place: Place, operands: Sequence[State]) -> tuple[Seeding, State]:
    """How ranks must seed a draw that involves `operands`, and the state of its result."""
    grid, state = place.grid, place.joined(operands, per_rank_axes(place))
    salts = installed.salts.by_worker if installed.salts.session is place.session else {}
    salted = [
        axis
        for axis in range(len(grid.shape) if salts else 0)
        if any(salts.get(w) != salts.get(grid.group(w, (axis,))[0]) for w in grid.workers)
    ]
    return Seeding(grid, varying_axes(state.types), salts), place.joined([state], salted)
