"""A captured training step: its operators, its tensors, and when their memory is held."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from regent._ir.specs import Spec
from regent._sharding.placements import Placements
from regent._sharding.strategy import StrategySpace

#: The name of the model's unit that stores something, or the number of the call of a unit that
#: computes it. It is empty for what comes before them all.
Home: TypeAlias = str | int


@dataclass(eq=False)
class StepNode:
    #: ``parameter``, ``batch``, ``constant`` or ``op``.
    kind: str
    inputs: list[Spec]
    outputs: list[Spec | None]
    #: None for what can only run replicated.
    problem: StrategySpace | None = None
    #: ``(output, input)`` for each output that is an input, written in place.
    in_place: Sequence[tuple[int, int]] = ()
    is_view: bool = False
    #: How many operators or tensors it stands for.
    count: int = 0
    #: How many of those have each home.
    homes: Counter[Home] = field(default_factory=Counter)
    #: Of a parameter: how many times the optimizer reads or writes a tensor of its size.
    passes: int = 0
    #: What the user requires of its first output.
    pins: Placements = field(default_factory=dict)


@dataclass(eq=False)
class Tensor:
    name: str
    spec: Spec
    node: StepNode
    output: int
    #: ``(node, which input, phase)``. A parameter's node uses its gradient.
    uses: list[tuple[StepNode, int, str]] = field(default_factory=list)
    storage: StepStorage = field(init=False)
    #: Whether it is a parameter, or a view of one.
    is_weight: bool = False
    #: ``(module, side)`` wherever it is a module's first argument or result, in order.
    crossings: list[tuple[str, str]] = field(default_factory=list)
    needs_grad: bool = False


@dataclass(eq=False)
class StepStorage:
    name: str
    #: It is split as this is.
    like: Tensor
    start: int
    home: Home
    itemsize: int
    end: int | None = None
    holders: int = 0
    is_gradient: bool = False
    #: Of a parameter: where forward uses it.
    users: set[Home] = field(default_factory=set)

    @property
    def is_permanent(self) -> bool:
        return self.start == 0 and self.end is None

    @property
    def is_kept(self) -> bool:
        """Whether it lasts from one microbatch to the next."""
        return self.is_permanent or self.is_gradient


@dataclass
class CapturedStep:
    nodes: list[StepNode] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    storages: list[StepStorage] = field(default_factory=list)
    parameters: dict[str, Tensor] = field(default_factory=dict)
    #: The number of operators, which are the points of its schedule.
    length: int = 0
    #: The point at which backward begins.
    turn: int = 0
    #: The units at which a pipeline's stage could begin, and by home how many of them it is past.
    splits: list[str] = field(default_factory=list)
    part_of: dict[Home, int] = field(default_factory=dict)
