"""A pipeline's actions, what each waits for, and whether a list of them is complete."""

from __future__ import annotations

import enum
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeAlias


class Kind(enum.Enum):
    FORWARD = "F"
    BACKWARD = "B"
    INPUT_BACKWARD = "I"
    WEIGHT_BACKWARD = "W"
    SEND_FORWARD = "SEND_F"
    RECEIVE_FORWARD = "RECV_F"
    SEND_BACKWARD = "SEND_B"
    RECEIVE_BACKWARD = "RECV_B"

    @property
    def is_transfer(self) -> bool:
        return len(self.value) > 1


class Action(NamedTuple):
    """Written as stage, kind and microbatch: ``2F0`` is stage 2's forward of microbatch 0."""

    stage: int
    kind: Kind
    microbatch: int

    def __repr__(self) -> str:
        return f"{self.stage}{self.kind.value}{self.microbatch}"

    @classmethod
    def parse(cls, text: object) -> Action:
        kinds = [kind.value for kind in Kind]
        match = re.fullmatch(rf"(\d+)({'|'.join(kinds)})(\d+)", str(text).strip())
        if match is None:
            raise ValueError(
                f"{text!r} is no action. Write a stage, one of {', '.join(kinds)}, and a "
                "microbatch, as in '2F0'."
            )
        return cls(int(match[1]), Kind(match[2]), int(match[3]))

    def to(self, kind: Kind, shift: int = 0) -> Action:
        """Another action on this microbatch, `shift` stages later."""
        return Action(self.stage + shift, kind, self.microbatch)


#: Each rank's actions, in the order in which it does them.
ActionRows: TypeAlias = Sequence[Sequence[Action]]


def prerequisites(action: Action, present: Collection[Action]) -> list[Action]:
    """Those of `present` that must end before `action` starts."""
    gradient = (Kind.BACKWARD, Kind.INPUT_BACKWARD)
    match action.kind:
        case Kind.FORWARD:
            wanted = [action.to(Kind.RECEIVE_FORWARD), action.to(Kind.FORWARD, -1)]
        case Kind.BACKWARD | Kind.INPUT_BACKWARD:
            wanted = [action.to(Kind.FORWARD), action.to(Kind.RECEIVE_BACKWARD)]
            wanted += [action.to(kind, 1) for kind in gradient]
        case Kind.WEIGHT_BACKWARD:
            wanted = [action.to(Kind.INPUT_BACKWARD)]
        case Kind.SEND_FORWARD:
            wanted = [action.to(Kind.FORWARD)]
        case Kind.SEND_BACKWARD:
            wanted = [action.to(kind) for kind in gradient]
        case Kind.RECEIVE_FORWARD:
            wanted = [action.to(Kind.SEND_FORWARD, -1)]
        case Kind.RECEIVE_BACKWARD:
            wanted = [action.to(Kind.SEND_BACKWARD, 1)]
    return [other for other in wanted if other in present]


def with_transfers(row: Sequence[Action], ranks: int, stages: int) -> list[Action]:
    """`row` with a receive before, and a send after, each action whose neighbour is elsewhere."""
    result = []
    for action in row:
        has_earlier = ranks > 1 and action.stage > 0
        has_later = ranks > 1 and action.stage < stages - 1
        if action.kind is Kind.FORWARD:
            result += [action.to(Kind.RECEIVE_FORWARD)] * has_earlier
            result += [action, *[action.to(Kind.SEND_FORWARD)] * has_later]
        elif action.kind in (Kind.BACKWARD, Kind.INPUT_BACKWARD):
            result += [action.to(Kind.RECEIVE_BACKWARD)] * has_later
            result += [action, *[action.to(Kind.SEND_BACKWARD)] * has_earlier]
        elif action.kind is Kind.WEIGHT_BACKWARD:
            result.append(action)
    return result


def merged(row: Sequence[Action]) -> list[Action]:
    """`row` with each input backward that its weight backward follows made one backward."""
    result: list[Action] = []
    for action in row:
        if action.kind is Kind.WEIGHT_BACKWARD and result[-1:] == [action.to(Kind.INPUT_BACKWARD)]:
            result[-1] = action.to(Kind.BACKWARD)
        else:
            result.append(action)
    return result


def check_complete(rows: ActionRows, stages: int, microbatches: int) -> None:
    """Raise unless each action that a step needs is there once, on its stage's rank."""
    present: set[Action] = set()
    for rank, row in enumerate(rows):
        if not row:
            raise ValueError(f"rank {rank} has no actions, and every rank needs a stage")
        for action in row:
            if action.stage % len(rows) != rank:
                raise ValueError(
                    f"{action} is listed for rank {rank}, but stages go round-robin, so stage "
                    f"{action.stage} is on rank {action.stage % len(rows)}"
                )
            if action in present:
                raise ValueError(f"rank {rank} lists {action} twice")
            present.add(action)

    halves = (Kind.INPUT_BACKWARD, Kind.WEIGHT_BACKWARD)
    kinds = {action.kind for action in present}
    needed = []
    for forward in (Action(s, Kind.FORWARD, m) for s in range(stages) for m in range(microbatches)):
        needed.append(forward)
        split = [forward.to(kind) for kind in halves]
        if present.isdisjoint(split):
            needed += [forward.to(Kind.BACKWARD)] * (not kinds.isdisjoint({Kind.BACKWARD, *halves}))
        elif forward.to(Kind.BACKWARD) in present:
            raise ValueError(
                f"{forward.to(Kind.BACKWARD)} is {split[0]} and {split[1]} together. "
                "List either the whole or its halves."
            )
        else:
            needed += split
    if any(kind.is_transfer for kind in kinds):
        needed = with_transfers(needed, len(rows), stages)
    if missing := [action for action in needed if action not in present]:
        raise ValueError(f"the schedule lacks {_listed(missing)}")
    if spare := present.difference(needed):
        raise ValueError(f"no other rank matches {_listed(sorted(spare, key=repr))}")


def _listed(actions: Sequence[Action]) -> str:
    return ", ".join(map(repr, actions[:8])) + ", ..." * (len(actions) > 8)
