"""Choose a pipeline's stages, around the placements that one microbatch is solved for.

The model is a row of parts. Each has a time and some memory, and a stage is a run of them. The
schedule is 1F1B, where a stage holds the activations of as many microbatches as stages are left.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from regent._autoplan import solver
from regent._autoplan.candidates import Candidate, Effort, Family, Space
from regent._autoplan.capture import capture
from regent._autoplan.plan import Plan
from regent._autoplan.program import Choices, Chosen, Programs
from regent._autoplan.step import CapturedStep, StepStorage
from regent._autoplan.trial import PlanningJob
from regent._common.grid import Grid
from regent._parallel.pipeline.batches import rows_in
from regent._tensor.containers import map_tensors

#: More microbatches than this for each stage save little time, so they are tried only for memory.
_DEEP = 8
#: An estimate of memory is not expected to be too large by more than this factor.
_MARGIN = 1.5


@dataclass
class StageCost:
    """For one microbatch, in seconds and bytes."""

    seconds: float = 0.0
    #: Parameters, gradients and optimizer state.
    kept: float = 0.0
    #: What forward saves for backward.
    saved: float = 0.0
    #: The most of anything else.
    passing: float = 0.0


def _totals(parts: Sequence[StageCost], in_flight: int) -> tuple[float, float]:
    """The seconds and the bytes of a stage."""
    held = sum(part.kept + in_flight * part.saved for part in parts)
    return sum(part.seconds for part in parts), held + max(part.passing for part in parts)


def balance(parts: Sequence[StageCost], in_flight: Sequence[int], budget: float) -> list[int]:
    """Where each stage begins, so that the slowest is as fast as it can be within `budget`.

    If nothing is within it, the largest stage is as small as it can be.
    """

    @functools.cache
    def best(stage: int, first: int) -> tuple[float, float, tuple[int, ...]]:
        """Of this stage and the later ones: the most bytes too many, the most seconds, starts."""
        later = len(in_flight) - 1 - stage
        options, seconds, held, passing = [], 0.0, 0.0, 0.0
        for end, part in enumerate(parts[first : len(parts) - later], first + 1):
            seconds, passing = seconds + part.seconds, max(passing, part.passing)
            held += part.kept + in_flight[stage] * part.saved
            if later or end == len(parts):
                excess, slowest, starts = best(stage + 1, end) if later else (0.0, 0.0, ())
                excess = max(excess, held + passing - budget)
                options.append((excess, max(slowest, seconds), (first, *starts)))
        return min(options)

    for stage in reversed(range(len(in_flight))):  # So that the recursion stays shallow.
        for first in range(stage, len(parts) - len(in_flight) + stage + 1):
            best(stage, first)
    return list(best(0, 0)[2])


def staged_spaces(job: PlanningJob, axis: str, effort: Effort) -> Iterator[Space]:
    """From one microbatch a stage, doubling up to one a row, so their floors rise."""
    stages, rows = job.sizes[axis], rows_in(job.batch)
    grid = Grid.counting_from(0, job.sizes).slice({axis: slice(1)})

    @functools.cache
    def captured(size: int) -> CapturedStep:
        try:
            return capture(replace(_shortened(job, size), sizes=grid.sizes))
        except Exception as error:
            error.add_note(f"The step was given a microbatch of {size} of the {rows} rows.")
            raise

    for count in sorted({min(stages << twice, rows) for twice in range(rows.bit_length() + 1)}):
        try:
            step = captured(math.ceil(rows / count))
            captured(rows // count)
        except Exception:
            if count <= stages:
                raise
            continue  # It took larger ones. Batch normalisation, for one, refuses a single row.
        if len(step.splits) < stages - 1:
            raise ValueError(
                f"{axis!r} has {stages} ranks, and the model has too few layers at which a later "
                f"stage can begin: {step.splits}. Such a layer has parameters, and the step calls "
                "it once, in the order of named_modules()."
            )
        yield _Staged(job, Programs(step, grid, job.hardware), effort, axis, count)


def _shortened(job: PlanningJob, rows: int) -> PlanningJob:
    return replace(job, batch=map_tensors(lambda t: t[:rows] if t.dim() else t, job.batch))


class _Staged(Space):
    """The ways to run a step as `microbatches` that pass through stages along `axis`."""

    def __init__(
        self, job: PlanningJob, programs: Programs, effort: Effort, axis: str, microbatches: int
    ) -> None:
        super().__init__(job, programs, effort)
        self._axis, self._microbatches = axis, microbatches
        self._in_flight = [min(left, microbatches) for left in range(job.sizes[axis], 0, -1)]
        repeated = sum(node.count for node in programs.step.nodes if node.kind == "op")
        issued = programs.step.length + (microbatches - 1) * repeated
        self.floor = issued * job.hardware.controller.op
        self.is_deep = microbatches >= _DEEP * job.sizes[axis]

    def can_shrink(self, family: Family) -> bool:
        return True

    def _is_saved(self, storage: StepStorage) -> bool:
        turn = self.programs.step.turn
        return storage.start < turn and (storage.end is None or storage.end > turn)

    def _part_of(self, storage: StepStorage) -> int:
        owner = storage.like.storage if storage.is_kept else None
        return self.programs.step.part_of[(owner or storage).home]

    def _graph(self, choices: Choices, full: tuple[int, ...]) -> solver.ChoiceGraph:
        """As the first stage would see it, if it had its even share of every layer."""
        graph, step, stages = super()._graph(choices, full), self.programs.step, self._in_flight

        def share(block: solver.Allocation, storage: StepStorage) -> solver.Allocation:
            if storage.is_kept:
                block, copies = block._replace(start=0, end=step.length + 1), 1
            else:
                copies = stages[0] if self._is_saved(storage) else len(stages)
            return block._replace(sizes=tuple(n * copies / len(stages) for n in block.sizes))

        blocks = list(map(share, graph.blocks, step.storages))
        return self._per_microbatch(graph, full)._replace(blocks=blocks)

    def _per_microbatch(
        self, graph: solver.ChoiceGraph, full: tuple[int, ...]
    ) -> solver.ChoiceGraph:
        """The optimizer steps once for all of them. Gradients are summed once, unless `full`."""
        share = 1 / self._microbatches
        is_parameter = [node.kind == "parameter" for node in self.programs.step.nodes]

        def priced(value: solver.Edge) -> solver.Edge:
            if full or not any(is_parameter[use.node] for use in value.uses):
                return value
            prices = {pair: (a * share, b * share) for pair, (a, b) in value.conversions.items()}
            return value._replace(conversions=prices)

        rows = zip(graph.seconds, is_parameter, strict=True)
        seconds = [[each * share for each in row] if is_once else row for row, is_once in rows]
        return graph._replace(seconds=seconds, values=list(map(priced, graph.values)))

    def _parts(self, chosen: Chosen, full: tuple[int, ...]) -> list[StageCost]:
        step, only = self.programs.step, [0] * len(chosen)
        graph = self._per_microbatch(self.programs.settled(chosen, full), full)
        parts = [StageCost() for _ in range(len(step.splits) + 1)]
        # By node, and then by part: seconds of compute, that block, and that compute can hide.
        times = np.array([(row[0], 0.0, 0.0) for row in graph.seconds])
        for value in graph.values:
            times[value.node, 1:] += solver.converting(value, only)
        totals = np.zeros((len(parts), 3))
        for node, own in zip(step.nodes, times, strict=True):
            own[0] += self.job.hardware.device.overhead * node.count * (node.kind == "op")
            for home, count in node.homes.items():
                totals[step.part_of[home]] += own * count / node.count
        for part, (compute, blocking, hidden) in zip(parts, totals.tolist(), strict=True):
            part.seconds = blocking + max(compute, hidden)
        passing: list[list[solver.Allocation]] = [[] for _ in parts]
        for block, storage in zip(graph.blocks, step.storages, strict=True):
            at = self._part_of(storage)
            if storage.is_kept:
                parts[at].kept += block.sizes[0]
                for other in {step.part_of[home] for home in storage.users} - {at}:
                    parts[other].passing += 2 * block.sizes[0]  # A borrowed copy, and its gradient.
            elif self._is_saved(storage):
                parts[at].saved += block.sizes[0]
            else:
                passing[at].append(block)
        for part, blocks in zip(parts, passing, strict=True):
            part.passing += solver.peak_of(graph._replace(blocks=blocks), only)[0]
        return parts

    def _candidate(self, family: Family, chosen: Chosen, budget: float) -> Candidate:
        parts = self._parts(chosen, family.full)
        starts = balance(parts, self._in_flight, budget)
        return self._cut(family, chosen, parts, (*starts, len(parts)))

    def _cut(
        self, family: Family, chosen: Chosen, parts: Sequence[StageCost], bounds: tuple[int, ...]
    ) -> Candidate:
        rows = rows_in(self.job.batch)
        stages = [parts[a:b] for a, b in itertools.pairwise(bounds)]
        times, peaks = zip(*map(_totals, stages, self._in_flight), strict=True)
        # A stage waits for the first microbatch to reach it, and for the last to get back.
        loads = rows / math.ceil(rows / self._microbatches)  # The captured one is the largest.
        seconds = max(self.floor, *(sum(times[:at]) + loads * own for at, own in enumerate(times)))
        stored = max(sum(part.kept for part in stage) for stage in stages)
        least = max(stored, max(peaks) / _MARGIN)
        return Candidate(self, family, chosen, seconds, max(peaks), least, bounds)

    def with_fewer_operators(self, candidate: Candidate, budget: float) -> None:
        """Its number of microbatches is what decides the controller's time."""

    def neighbours(self, candidate: Candidate) -> Iterator[Candidate]:
        """With one cut moved by one part, unless the controller sets the pace."""
        family, chosen, bounds = candidate.family, candidate.chosen, candidate.bounds
        if candidate.seconds > self.floor:
            parts = self._parts(chosen, family.full)
            for at, move in itertools.product(range(1, len(bounds) - 1), (-1, 1)):
                if (moved := bounds[at] + move) not in bounds:
                    yield self._cut(family, chosen, parts, (*bounds[:at], moved, *bounds[at + 1 :]))

    def held(self, candidate: Candidate) -> list[tuple[solver.Allocation, StepStorage]]:
        parts = self._parts(candidate.chosen, candidate.family.full)
        stages = zip(itertools.pairwise(candidate.bounds), self._in_flight, strict=True)
        _, first, end = max((_totals(parts[a:b], count)[1], a, b) for (a, b), count in stages)
        return [pair for pair in super().held(candidate) if first <= self._part_of(pair[1]) < end]

    def peak_of(self, candidate: Candidate) -> int:
        """Once the pipeline is full, further microbatches take no more memory."""
        rows, found = rows_in(self.job.batch), self.lower(candidate)
        count = found.pipeline["microbatches"] = min(self._microbatches, 2 * len(self._in_flight))
        job = _shortened(self.job, count * math.ceil(rows / self._microbatches))
        return job.simulate(found).peak

    def lower(self, candidate: Candidate) -> Plan:
        found = super().lower(candidate)
        pipeline = {
            "axis": self._axis,
            "splits": [self.programs.step.splits[at - 1] for at in candidate.bounds[1:-1]],
            "microbatches": self._microbatches,
            "data_parallel": list(found.batch),
        }
        return Plan(found, found.fully_shard, pipeline=pipeline)
