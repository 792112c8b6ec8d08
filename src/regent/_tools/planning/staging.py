"""Choose a pipeline's stages, around the placements that one microbatch is solved for.

The model is a row of parts. Each has a time and some memory, and a stage is a run of them. The
schedule is 1F1B, where a stage holds the activations of as many microbatches as stages are left.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from regent._base.grid import Grid
from regent._rules.sharding.placements import Placements
from regent._tensor.sharded.placing import map_tensors
from regent._tools.planning import solver
from regent._tools.planning.candidates import Candidate, Effort, Family, Space
from regent._tools.planning.capture import capture
from regent._tools.planning.plan import Plan
from regent._tools.planning.program import Choice, Chosen, Programs
from regent._tools.planning.step import Storage
from regent._tools.planning.trial import Job
from regent._train.pipeline.batches import rows_in

#: The numbers of microbatches that are tried, for each stage.
_DEPTHS = (1, 2, 4, 8)


@dataclass
class Part:
    """For one microbatch, in seconds and bytes."""

    seconds: float = 0.0
    #: Parameters, gradients and optimizer state.
    kept: float = 0.0
    #: What forward saves for backward.
    saved: float = 0.0
    #: The most of anything else.
    passing: float = 0.0


def _totals(parts: Sequence[Part], in_flight: int) -> tuple[float, float]:
    """The seconds and the bytes of a stage."""
    held = sum(part.kept + in_flight * part.saved for part in parts)
    return sum(part.seconds for part in parts), held + max(part.passing for part in parts)


def balance(parts: Sequence[Part], in_flight: Sequence[int], budget: float) -> list[int]:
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


def staged_spaces(
    job: Job, axis: str, pins: Mapping[str, Placements], effort: Effort
) -> Iterator[Space]:
    """One for each number of microbatches, from the fewest, so their floors rise."""
    stages, rows = job.sizes[axis], rows_in(job.batch)
    grid = Grid.counting_from(0, job.sizes).slice({axis: slice(1)})
    for count in sorted({min(depth * stages, rows) for depth in _DEPTHS}):
        batch = map_tensors(functools.partial(_first_rows, math.ceil(rows / count)), job.batch)
        step = capture(replace(job, batch=batch, sizes=grid.sizes), pins)
        if len(step.splits) < stages - 1:
            raise ValueError(
                f"{axis!r} has {stages} ranks, and the model can be cut into at most "
                f"{len(step.splits) + 1} stages. A stage begins at a layer that has parameters, "
                "and that the step calls once, in the order of named_modules()."
            )
        yield _Staged(job, Programs(step, grid, job.hardware), pins, effort, axis, count)


def _first_rows(count: int, tensor: torch.Tensor) -> torch.Tensor:
    return tensor[:count] if tensor.dim() else tensor


class _Staged(Space):
    """The ways to run a step as `microbatches` that pass through stages along `axis`."""

    patience = 2  # Simulating one takes as long as a step for each microbatch.

    def __init__(
        self,
        job: Job,
        programs: Programs,
        pins: Mapping[str, Placements],
        effort: Effort,
        axis: str,
        microbatches: int,
    ) -> None:
        super().__init__(job, programs, pins, effort)
        self._axis, self._microbatches = axis, microbatches
        self._in_flight = [min(left, microbatches) for left in range(job.sizes[axis], 0, -1)]
        repeated = sum(node.count for node in programs.step.nodes if node.kind == "op")
        issued = programs.step.length + (microbatches - 1) * repeated
        self.floor = issued * job.hardware.controller.op

    def can_shrink(self, family: Family) -> bool:
        return True

    def _is_saved(self, storage: Storage) -> bool:
        turn = self.programs.step.turn
        return storage.start < turn and (storage.end is None or storage.end > turn)

    def _graph(self, choices: Sequence[Sequence[Choice]], full: tuple[int, ...]) -> solver.Graph:
        """As the first stage would see it, if it had its even share of every layer."""
        graph, step, stages = super()._graph(choices, full), self.programs.step, self._in_flight

        def share(block: solver.Block, storage: Storage) -> solver.Block:
            if storage.is_permanent or storage.is_gradient:
                block, copies = block._replace(start=0, end=step.length + 1), 1
            else:
                copies = stages[0] if self._is_saved(storage) else len(stages)
            return block._replace(sizes=tuple(n * copies / len(stages) for n in block.sizes))

        blocks = list(map(share, graph.blocks, step.storages))
        return self._per_microbatch(graph)._replace(blocks=blocks)

    def _per_microbatch(self, graph: solver.Graph) -> solver.Graph:
        """A parameter's time is the optimizer's, which steps once for all the microbatches."""
        seconds = [
            [each / self._microbatches for each in row] if node.kind == "parameter" else row
            for node, row in zip(self.programs.step.nodes, graph.seconds, strict=True)
        ]
        return graph._replace(seconds=seconds)

    def _parts(self, chosen: Chosen, full: tuple[int, ...]) -> list[Part]:
        step, only = self.programs.step, [0] * len(chosen)
        graph = self._per_microbatch(self.programs.settled(chosen, full))
        parts = [Part() for _ in range(len(step.splits) + 1)]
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
        passing: list[list[solver.Block]] = [[] for _ in parts]
        for block, storage in zip(graph.blocks, step.storages, strict=True):
            is_kept = storage.is_permanent or storage.is_gradient
            at = step.part_of[(storage.like.storage or storage).home if is_kept else storage.home]
            if is_kept:
                parts[at].kept += block.sizes[0]
            elif self._is_saved(storage):
                parts[at].saved += block.sizes[0]
            else:
                passing[at].append(block)
        for part, blocks in zip(parts, passing, strict=True):
            part.passing = solver.peak_of(graph._replace(blocks=blocks), only)[0]
        return parts

    def _candidate(self, family: Family, chosen: Chosen, budget: float) -> Candidate:
        step, rows = self.programs.step, rows_in(self.job.batch)
        parts = self._parts(chosen, family.full)
        starts = balance(parts, self._in_flight, budget)
        stages = [parts[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)]
        times, peaks = zip(*map(_totals, stages, self._in_flight), strict=True)
        # A stage waits for the first microbatch to reach it, and for the last to get back.
        loads = rows / math.ceil(rows / self._microbatches)  # The captured one is the largest.
        seconds = max(self.floor, *(sum(times[:at]) + loads * own for at, own in enumerate(times)))
        stored = max(sum(part.kept for part in stage) for stage in stages)
        splits = tuple(step.splits[start - 1] for start in starts[1:])
        return Candidate(self, family, chosen, seconds, max(peaks), stored, splits)

    def lower(self, candidate: Candidate) -> Plan:
        found = super().lower(candidate)
        pipeline = {
            "axis": self._axis,
            "splits": list(candidate.splits),
            "microbatches": self._microbatches,
            "data_parallel": list(found.batch),
        }
        return Plan(found, found.fully_shard, pipeline=pipeline)
