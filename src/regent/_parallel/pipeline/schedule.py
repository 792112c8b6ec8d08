"""A pipeline schedule: data, and the passes over it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from regent._common.grid import as_integer
from regent._parallel.pipeline import actions, timeline
from regent._parallel.pipeline.actions import Action, Kind
from regent._parallel.pipeline.builtin_schedules import BY_NAME
from regent._parallel.pipeline.timeline import Timeline


@dataclass(frozen=True, init=False, repr=False)
class Schedule:
    """For each rank of a pipeline, its actions in order. Stage s is on rank ``s % ranks``.

    An action is written as stage, kind and microbatch, as in ``"2F0"``. The kinds are ``F``
    (forward), ``B`` (backward), and its halves ``I`` (for the inputs) and ``W`` (for the weights).
    A row is a sequence of actions, or one string of them. Rows that lack an action, repeat one
    or would deadlock raise `ValueError`.
    """

    rows: tuple[tuple[Action, ...], ...]
    stages: int
    microbatches: int

    def __init__(self, rows: Iterable[str | Iterable[str | Action]]) -> None:
        if isinstance(rows, str):
            raise TypeError("a Schedule takes a row for each rank. Use Schedule.named or from_csv.")
        split = (row.replace(",", " ").split() if isinstance(row, str) else row for row in rows)
        parsed = tuple(tuple(map(Action.parse, row)) for row in split)
        if not any(parsed):
            raise ValueError("a schedule needs at least one action")
        stages = 1 + max(action.stage for row in parsed for action in row)
        microbatches = 1 + max(action.microbatch for row in parsed for action in row)
        actions.check_complete(parsed, stages, microbatches)
        vars(self).update(rows=parsed, stages=stages, microbatches=microbatches)
        self.simulate()

    @classmethod
    def named(cls, name: str, ranks: int, microbatches: int, stages: int | None = None) -> Schedule:
        """``"gpipe"``, ``"1f1b"``, ``"interleaved"`` or ``"zero_bubble"``.

        `stages` is a multiple of `ranks`, by default one for each.
        """
        if name not in BY_NAME:
            raise ValueError(f"there is no schedule {name!r}, only {tuple(BY_NAME)}")
        stages = ranks if stages is None else stages
        for what, count in {"ranks": ranks, "microbatches": microbatches, "stages": stages}.items():
            as_integer(count, what, least=1)
        if stages % ranks:
            raise ValueError(f"{stages} stages do not divide among {ranks} ranks")
        order = BY_NAME[name]
        return cls(order(range(rank, stages, ranks), microbatches) for rank in range(ranks))

    @classmethod
    def from_csv(cls, text: str) -> Schedule:
        """The inverse of `to_csv`. It also reads what spreadsheets save."""
        rows = (re.findall(r'[^\s,;"\ufeff]+', line) for line in text.splitlines())
        return cls(filter(None, rows))

    def to_csv(self) -> str:
        """A line of actions for each rank."""
        return "".join(",".join(map(repr, row)) + "\n" for row in self.rows)

    def __repr__(self) -> str:
        return f"Schedule({[' '.join(map(repr, row)) for row in self.rows]})"

    @property
    def ranks(self) -> int:
        """The number of pipeline ranks."""
        return len(self.rows)

    def with_transfers(self) -> Schedule:
        """With matched sends and receives between neighbouring stages of different ranks.

        A schedule that has them already keeps them where they are.
        """
        if any(action.kind.is_transfer for row in self.rows for action in row):
            return self
        return Schedule(actions.with_transfers(row, self.ranks, self.stages) for row in self.rows)

    def merged(self) -> Schedule:
        """With each ``I`` that its ``W`` follows at once made one ``B``."""
        return Schedule(map(actions.merged, self.rows))

    def forward_only(self) -> Schedule:
        """Just the forwards, in their order."""
        return Schedule([a for a in row if a.kind is Kind.FORWARD] for row in self.rows)

    def simulate(
        self,
        forward: float = 1,
        input_backward: float = 1,
        weight_backward: float = 1,
        transfer: float = 0,
    ) -> Timeline:
        """When each action would run, given how long each takes. ``B`` takes both its halves."""
        costs = {
            Kind.FORWARD: forward,
            Kind.INPUT_BACKWARD: input_backward,
            Kind.WEIGHT_BACKWARD: weight_backward,
            Kind.BACKWARD: input_backward + weight_backward,
        }
        if not (all(0 < cost < math.inf for cost in costs.values()) and 0 <= transfer < math.inf):
            raise ValueError("computing takes a positive time, and a transfer no negative one")
        return timeline.simulate(self.rows, costs, transfer)
