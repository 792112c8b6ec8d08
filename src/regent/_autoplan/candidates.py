"""Solve for the candidates of one captured step: one for each way to store its parameters."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from regent._autoplan import solver
from regent._autoplan.lowering import lower
from regent._autoplan.plan import Plan
from regent._autoplan.program import Choices, Chosen, Programs
from regent._autoplan.step import StepStorage
from regent._autoplan.trial import PlanningJob

#: The model of costs is no more exact than this, so the solver need not be.
_TOLERANCE = 0.02

#: How many seconds of the workers a second of the controller is worth, where it sets the pace.
_CONTROLLER_WEIGHT = 10


class Family(NamedTuple):
    #: The axes that are fully sharded.
    full: tuple[int, ...]
    #: Whether the other axes may split weights. If not, they can only split the data.
    splits_weights: bool


class Candidate(NamedTuple):
    space: Space
    family: Family
    chosen: Chosen
    #: The best that it could do, which the engine may not reach.
    seconds: float
    peak: float
    #: The bytes below which it is not worth simulating, such as its parameters and their state.
    least: float
    #: Of a pipeline: the part at which each stage begins, and then the number of parts.
    bounds: tuple[int, ...] = ()


@dataclass
class Effort:
    """What is left of the solver's time, and the largest gap that it has settled for."""

    seconds: float
    gap: float = 0.0

    def solve(self, graph: solver.ChoiceGraph, room: float) -> solver.Solution | None:
        started = time.monotonic()
        solution = solver.solve(graph, room, self.seconds, _TOLERANCE)
        self.seconds -= time.monotonic() - started
        if solution is not None:
            self.gap = max(self.gap, solution.gap)
        elif self.seconds <= 0:
            self.gap = 1.0
        return solution


class Space:
    """The ways to run a step whole, on all the ranks."""

    #: The seconds that none of its candidates can beat.
    floor = 0.0
    #: Whether later spaces are worth exploring only if nothing fits yet.
    is_deep = False

    def __init__(self, job: PlanningJob, programs: Programs, effort: Effort) -> None:
        self.job, self.programs, self._effort = job, programs, effort
        self._axes = [axis for axis, size in enumerate(programs.mesh) if size > 1]
        self._data_parallel: dict[int, Chosen] = {}

    def families(self) -> Iterator[Family]:
        programs = self.programs
        pinned = {name for tensor in programs.step.parameters.values() for name in tensor.node.pins}
        free = [axis for axis in self._axes if programs.names[axis] not in pinned]
        for count in range(len(free) + 1):
            for full in itertools.combinations(free, count):
                yield Family(full, False)
                if len(full) < len(self._axes):
                    yield Family(full, True)

    def solve(self, family: Family, budget: float) -> Candidate | None:
        """One axis at a time. Each leaves to the later ones as much as they could divide."""
        programs = self.programs
        chosen, is_plain = programs.replicated(), True
        for axis in self._axes:
            splits = family.splits_weights and axis not in family.full
            is_plain &= not splits
            if is_plain:
                chosen = self._split_data(chosen, axis)
                continue
            choices = programs.choices(chosen, axis, splits)
            room = budget * math.prod(programs.mesh[axis + 1 :])
            if not (solution := self._effort.solve(self._graph(choices, family.full), room)):
                return None
            chosen = self._taken(choices, solution)
        return self._candidate(family, chosen, budget)

    def with_fewer_operators(self, candidate: Candidate, budget: float) -> Candidate | None:
        """For a step whose workers wait for the controller, so that their time counts little."""
        if not candidate.family.splits_weights:
            return None
        programs = self.programs.with_toll(_CONTROLLER_WEIGHT * self.job.hardware.controller.op)
        return Space(self.job, programs, self._effort).solve(candidate.family, budget)

    def can_shrink(self, family: Family) -> bool:
        """Whether a smaller budget may give another candidate."""
        return family.splits_weights

    def neighbours(self, candidate: Candidate) -> Iterator[Candidate]:
        """Candidates so like it that only the simulator can tell which is faster."""
        return iter(())

    def held(self, candidate: Candidate) -> list[tuple[solver.Allocation, StepStorage]]:
        """The memory of its fullest rank."""
        blocks = self.programs.settled(candidate.chosen, candidate.family.full).blocks
        return list(zip(blocks, self.programs.step.storages, strict=True))

    def peak_of(self, candidate: Candidate) -> int:
        return self.job.simulate(self.lower(candidate)).peak

    def _graph(self, choices: Choices, full: tuple[int, ...]) -> solver.ChoiceGraph:
        return self.programs.graph(choices, full)

    def _candidate(self, family: Family, chosen: Chosen, budget: float) -> Candidate:
        step, only = self.programs.step, [0] * len(chosen)
        graph = self.programs.settled(chosen, family.full)
        seconds = solver.seconds_of(graph, only) + step.length * self.job.hardware.device.overhead
        pairs = zip(graph.blocks, step.storages, strict=True)
        stored = sum(block.sizes[0] for block, storage in pairs if storage.is_permanent)
        return Candidate(self, family, chosen, seconds, solver.peak_of(graph, only)[0], stored)

    def _taken(self, choices: Choices, solution: solver.Solution) -> Chosen:
        rows = zip(self.programs.step.nodes, choices, solution.choices, strict=True)
        return {node: row[at] for node, row, at in rows}

    def _split_data(self, before: Chosen, axis: int) -> Chosen:
        """Data parallelism up to `axis`. It is the fallback, so it has no limits."""
        if axis not in self._data_parallel:
            programs = self.programs
            choices = programs.choices(before, axis, False)
            for node, row in zip(programs.step.nodes, choices, strict=True):
                if node.kind == "batch":
                    del row[:-1]
            solution = solver.solve(programs.graph(choices, ()), tolerance=_TOLERANCE)
            self._data_parallel[axis] = self._taken(choices, solution) if solution else before
        return self._data_parallel[axis]

    def lower(self, candidate: Candidate) -> Plan:
        family, job = candidate.family, self.job
        found = lower(self.programs, candidate.chosen, family.full, job)
        return found if family.splits_weights else Plan(job.pins, found.fully_shard, found.batch)
