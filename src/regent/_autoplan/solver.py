"""An integer program over a plain graph. Nothing here knows of tensors or meshes.

Each node takes one choice, which fixes the state of each value that it makes and the state in which
it needs each value that it uses. Uses that need the same conversion share it.
"""

from __future__ import annotations

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

#: The solver stops once it is provably this near to the best.
_TOLERANCE = 1e-6
#: What the costs are scaled to, so that HiGHS's absolute tolerances suit them.
_SCALE = 1e4


class Use(NamedTuple):
    node: int
    #: For each of the node's choices.
    states: Sequence[Hashable]
    #: Whether the value must arrive so, with no conversion.
    is_rigid: bool = False


class Edge(NamedTuple):
    node: int
    states: Sequence[Hashable]
    uses: Sequence[Use]
    #: By pair of states: seconds that block, and seconds that compute can hide. Pairs of unequal
    #: states that are left out are forbidden.
    conversions: Mapping[tuple[Hashable, Hashable], tuple[float, float]]


class Allocation(NamedTuple):
    """Memory that is held from `start` up to `end`, with a size for each of a node's choices."""

    start: int
    end: int
    node: int
    sizes: Sequence[float]


class ChoiceGraph(NamedTuple):
    #: The compute time of each choice of each node.
    seconds: Sequence[Sequence[float]]
    values: Sequence[Edge]
    blocks: Sequence[Allocation]


class Solution(NamedTuple):
    choices: list[int]
    seconds: float
    peak: float
    #: The fraction of `seconds` that a better solution might save.
    gap: float


def seconds_of(graph: ChoiceGraph, choices: Sequence[int]) -> float:
    """The objective. It is infinite if the choices need a forbidden conversion."""
    compute = sum(row[choice] for row, choice in zip(graph.seconds, choices, strict=True))
    prices = [converting(value, choices) for value in graph.values]
    return sum(blocks for blocks, _ in prices) + max(compute, sum(hides for _, hides in prices))


def converting(value: Edge, choices: Sequence[int]) -> tuple[float, float]:
    """The seconds of a value's conversions: those that block, and those that compute can hide."""
    made = value.states[choices[value.node]]
    needs = [(use.states[choices[use.node]], use.is_rigid) for use in value.uses]
    if any(is_rigid and need != made for need, is_rigid in needs):
        return math.inf, 0.0
    others = {need for need, _ in needs} - {made}
    prices = [value.conversions.get((made, need), (math.inf, 0.0)) for need in others]
    return sum(blocks for blocks, _ in prices), sum(hides for _, hides in prices)


def peak_of(graph: ChoiceGraph, choices: Sequence[int]) -> tuple[float, int]:
    """The most memory that is held, and when."""
    changes = [0.0] * (max((block.end for block in graph.blocks), default=0) + 1)
    for start, end, node, sizes in graph.blocks:
        changes[start] += sizes[choices[node]]
        changes[end] -= sizes[choices[node]]
    held = list(itertools.accumulate(changes))
    return max(held), held.index(max(held))


def _undominated(graph: ChoiceGraph) -> list[list[int]]:
    """Drop a choice if another has the same states, and takes no more time or memory."""
    states: list[list[Sequence[Hashable]]] = [[] for _ in graph.seconds]
    amounts: list[set[tuple[float, ...]]] = [{tuple(row)} for row in graph.seconds]
    for value in graph.values:
        states[value.node].append(value.states)
        for use in value.uses:
            states[use.node].append(use.states)
    for block in graph.blocks:
        amounts[block.node].add(tuple(block.sizes))
    kept: list[list[int]] = [[] for _ in graph.seconds]
    for node, row in enumerate(graph.seconds):
        for choice in sorted(range(len(row)), key=row.__getitem__):
            if not any(
                all(each[other] == each[choice] for each in states[node])
                and all(each[other] <= each[choice] for each in amounts[node])
                for other in kept[node]
            ):
                kept[node].append(choice)
    return kept


class _IntegerProgram:
    """Columns from 0 to 1, of which the first are the binary choices, and sparse rows."""

    def __init__(self, graph: ChoiceGraph) -> None:
        self._graph = graph
        self._costs: list[float] = []
        self._rows: list[tuple[float, float, Mapping[int, float]]] = []
        self._unit = (sum(max(row, default=0) for row in graph.seconds) or 1.0) / _SCALE
        #: Hidden traffic less compute. What is above zero is paid for.
        self._excess: dict[int, float] = {}
        self._picks = [
            {choice: self._column(row[choice], -row[choice]) for choice in kept}
            for row, kept in zip(graph.seconds, _undominated(graph), strict=True)
        ]
        self._binaries = len(self._costs)
        self._rows += [(1, 1, dict.fromkeys(picks.values(), 1)) for picks in self._picks]
        for value in graph.values:
            self._add_value(value)
        self._exposed = self._column(self._unit, -self._unit)
        self._rows.append((-math.inf, 0, self._excess))

    def _column(self, seconds: float = 0.0, excess: float = 0.0) -> int:
        if excess:
            self._excess[len(self._costs)] = excess / self._unit
        self._costs.append(seconds / self._unit)
        return len(self._costs) - 1

    def _by_state(self, end: Edge | Use) -> dict[Hashable, dict[int, float]]:
        found: dict[Hashable, dict[int, float]] = {}
        for choice, column in self._picks[end.node].items():
            found.setdefault(end.states[choice], {})[column] = -1
        return found

    def _add_value(self, value: Edge) -> None:
        shared: dict[tuple[Hashable, Hashable], int] = {}
        is_shared = sum(not use.is_rigid for use in value.uses) > 1
        for use in value.uses:
            made, needed = self._by_state(value), self._by_state(use)
            for pair in itertools.product(made, needed):
                if pair[0] == pair[1]:
                    edge = self._column()
                elif use.is_rigid or pair not in value.conversions:
                    continue
                elif is_shared:
                    if pair not in shared:
                        shared[pair] = self._column(*value.conversions[pair])
                    edge = self._column()
                    self._rows.append((-math.inf, 0, {edge: 1, shared[pair]: -1}))
                else:
                    edge = self._column(*value.conversions[pair])
                made[pair[0]][edge] = needed[pair[1]][edge] = 1
            self._rows += [(0, 0, row) for row in (*made.values(), *needed.values())]

    def bound_memory(self, point: int, limit: float) -> None:
        row: defaultdict[int, float] = defaultdict(float)
        for start, end, node, sizes in self._graph.blocks:
            if start <= point < end:
                for choice, column in self._picks[node].items():
                    row[column] += sizes[choice] / limit * _SCALE
        self._rows.append((-math.inf, _SCALE, row))

    def run(self, seconds: float, tolerance: float) -> tuple[list[int], float] | None:
        import highspy  # It takes a while to load, and only planning needs it.

        count, highs = len(self._costs), highspy.Highs()
        options = {"output_flag": False, "time_limit": seconds, "mip_rel_gap": tolerance}
        for name, setting in options.items():
            highs.setOptionValue(name, setting)
        upper = np.ones(count)
        upper[self._exposed] = math.inf
        highs.addVars(count, np.zeros(count), upper)
        columns = np.arange(count, dtype=np.int32)
        highs.changeColsCost(count, columns, np.array(self._costs))
        lows, tops, rows = zip(*self._rows, strict=True)
        starts = np.cumsum([0, *map(len, rows)], dtype=np.int32)
        indices = np.array([column for row in rows for column in row], np.int32)
        weights = np.array([weight for row in rows for weight in row.values()], float)
        bounds = np.array(lows, float), np.array(tops, float)
        highs.addRows(len(rows), *bounds, len(indices), starts[:-1], indices, weights)
        highs.run()  # The relaxation is much quicker to solve, and is usually whole already.
        if highs.getModelStatus() != highspy.HighsModelStatus.kOptimal:
            return None
        bound, binaries = highs.getInfo().objective_function_value, columns[: self._binaries]
        relaxed = np.array(highs.getSolution().col_value)[binaries]
        if np.all(np.minimum(relaxed, 1 - relaxed) < _TOLERANCE):
            return self._choices(relaxed), 0.0
        highs.changeColsIntegrality(len(binaries), binaries, np.ones(len(binaries), np.uint8))
        best, choices = math.inf, None
        # Rounding only what it left undecided is quick too. Failing that, everything is searched.
        for fixed in (relaxed > 1 - _TOLERANCE, np.zeros(len(binaries))):
            highs.changeColsBounds(len(binaries), binaries, fixed.astype(float), upper[binaries])
            highs.run()
            info = highs.getInfo()
            if info.primal_solution_status == highspy.kSolutionStatusFeasible:
                bound = bound if fixed.any() else max(bound, info.mip_dual_bound)
                if info.objective_function_value < best:
                    best = info.objective_function_value
                    choices = self._choices(highs.getSolution().col_value)
                if best - bound <= tolerance * best:
                    break
        return None if choices is None else (choices, max(best - bound, 0.0) / (best or 1.0))

    def _choices(self, taken: Any) -> list[int]:
        return [max(picks, key=lambda choice: taken[picks[choice]]) for picks in self._picks]


def solve(
    graph: ChoiceGraph,
    limit: float = math.inf,
    time_limit: float = math.inf,
    tolerance: float = _TOLERANCE,
) -> Solution | None:
    """The fastest choices whose memory stays within `limit`, or the best found in the time.

    Memory is bounded only at the points where a solution has been seen to exceed it.
    """
    deadline, program = time.monotonic() + time_limit, _IntegerProgram(graph)
    bounded: set[int] = set()
    # Each round leaves time for another, since its solution may turn out not to fit.
    while found := program.run(max(deadline - time.monotonic(), 0.0) / 2, tolerance):
        choices, gap = found
        peak, point = peak_of(graph, choices)
        if peak <= limit or point in bounded:  # The second is rounding.
            return Solution(choices, seconds_of(graph, choices), peak, gap)
        bounded.add(point)
        program.bound_memory(point, limit)
    return None
