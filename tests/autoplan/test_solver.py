"""The integer program finds what trying everything finds."""

import itertools
import math
import random

import pytest
import torch
from torch import nn

from regent._autoplan import solver
from regent._autoplan.capture import capture
from regent._autoplan.program import Programs
from regent._autoplan.solver import Allocation, ChoiceGraph, Edge, Use
from regent._autoplan.trial import PlanningJob
from regent._common.grid import Grid
from regent._simulator import hardware


def random_graph(rng):
    counts = [rng.randint(1, 3) for _ in range(rng.randint(2, 7))]
    values, blocks = [], []
    for node, count in enumerate(counts):
        users = rng.choices(range(len(counts)), k=rng.randint(0, 3))
        uses = [Use(user, rng.choices("abc", k=counts[user]), rng.random() < 0.1) for user in users]
        pairs = [pair for pair in itertools.permutations("abc", 2) if rng.random() < 0.9]
        conversions = {pair: (rng.random(), rng.choice([0, 4 * rng.random()])) for pair in pairs}
        values.append(Edge(node, rng.choices("abc", k=count), uses, conversions))
        sizes = [rng.randint(1, 9) for _ in range(count)]
        blocks.append(Allocation(node, node + rng.randint(1, 4), node, sizes))
    return ChoiceGraph([[rng.random() for _ in range(count)] for count in counts], values, blocks)


def everything(graph):
    """The time and peak of each way to choose that is allowed."""
    ways = itertools.product(*(range(len(row)) for row in graph.seconds))
    timed = ((solver.seconds_of(graph, way), way) for way in ways)
    return [
        (seconds, solver.peak_of(graph, way)[0]) for seconds, way in timed if seconds < math.inf
    ]


def check(graph):
    outcomes = everything(graph)
    peaks = sorted({peak for _, peak in outcomes}) or [1]
    for limit in {math.inf, peaks[len(peaks) // 2], peaks[0], peaks[0] - 0.5}:
        best = min((seconds for seconds, peak in outcomes if peak <= limit), default=math.inf)
        solution = solver.solve(graph, limit)
        assert (solution.seconds if solution else math.inf) == pytest.approx(best, rel=1e-5)
        assert solution is None or (solution.peak <= limit and solution.gap < 1e-5)


def test_it_equals_exhaustive_search_on_random_graphs():
    for seed in range(150):
        check(random_graph(random.Random(seed)))


@pytest.mark.parametrize("seed", range(4))
def test_it_equals_exhaustive_search_on_captured_steps(seed):
    rng = random.Random(seed)
    rows, inner, outer = (rng.choice([8, 512, 8192]) for _ in range(3))
    model = nn.ParameterList([torch.empty(inner, outer, device="meta")])

    def step(model, x):
        return (x @ model[0]).sum()

    sizes, profile = {"k": 4}, hardware.load("a100")
    job = PlanningJob(model, step, torch.empty(rows, inner), torch.optim.Adam, sizes, profile)
    programs = Programs(capture(job), Grid.counting_from(0, sizes), profile)
    graph = programs.graph(programs.choices(programs.replicated(), 0, True), ())
    assert math.prod(map(len, graph.seconds)) > 1000
    check(graph)


def test_uses_share_a_conversion_and_compute_hides_only_its_own_length():
    value = Edge(0, "a", [Use(1, "b"), Use(2, "b")], {("a", "b"): (1.0, 10.0)})
    assert solver.solve(ChoiceGraph([[1.0], [1.0], [1.0]], [value], [])).seconds == 11
    assert solver.solve(ChoiceGraph([[10.0], [1.0], [1.0]], [value], [])).seconds == 13
