"""Search for a plan: solve for candidates, and let the simulator judge them."""

from __future__ import annotations

import heapq
import itertools
import math
import random
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from regent._base.grid import Grid
from regent._rules.sharding.costs import CPU_COSTS
from regent._rules.sharding.placements import Placements, axis_of
from regent._tensor.mesh import Mesh, no_mesh
from regent._tensor.sharded.placing import map_tensors, place_of_mesh
from regent._tensor.tensor import RemoteTensor
from regent._tools.planning import solver
from regent._tools.planning.candidates import Candidate, Effort, Space
from regent._tools.planning.capture import capture
from regent._tools.planning.plan import Plan, Predicted
from regent._tools.planning.program import Programs
from regent._tools.planning.staging import staged_spaces
from regent._tools.planning.trial import Job
from regent._tools.simulator import hardware as profiles
from regent._tools.simulator.hardware import Device, Hardware, HardwareLike, Network
from regent._train.plan_reading import resolve, shardings_of

#: How often a candidate that the simulator finds too large is solved again with less memory.
_RETRIES = 3
_LISTED = 5


def plan(
    model: nn.Module,
    step: Callable[[Any, Any], torch.Tensor],
    mesh: Mesh,
    memory_limit: float | None = None,
    *,
    batch: Any,
    optimizer: Callable[[Any], torch.optim.Optimizer] = torch.optim.AdamW,
    pins: Mapping[str, Placements] | None = None,
    pipeline: str | None = None,
    hardware: HardwareLike | None = None,
    time_limit: float = 60.0,
) -> Plan:
    """Find a fast way to train `model` on `mesh`, as a `Plan` for `parallelize`.

    It works on a copy of the model that has no data, and sends nothing to the mesh.

    Args:
        model: Not yet parallelized. It may be on the meta device.
        step: ``step(model, batch)`` returns the loss. Backward and the optimizer's step follow.
        memory_limit: Bytes of tensors for each rank. By default, the device's memory.
        batch: An example of a whole batch: a tensor, or a container of them.
        optimizer: Makes the optimizer from the parameters.
        pins: A partial plan, which the result includes.
        pipeline: A mesh axis to lay stages along. The plan is then for a `Pipeline`, and has its
            splits and its number of microbatches.
        hardware: As for `Simulator`. By default an H100, or rough figures for real CPU workers.
        time_limit: Seconds for the solver, after which it settles for the best so far.

    Raises:
        ValueError: If no plan that was found fits. It names the largest tensors.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"plan takes an nn.Module, got {type(model).__name__}")
    for name, function in ("step", step), ("optimizer", optimizer):
        if not callable(function):
            raise TypeError(f"{name} must be a function or a class, got {type(function).__name__}")
    profile = _hardware_of(mesh) if hardware is None else profiles.load(hardware)
    limit = profile.device.memory if memory_limit is None else memory_limit
    for name, amount in ("memory_limit", limit), ("time_limit", time_limit):
        if isinstance(amount, bool) or not isinstance(amount, int | float) or not amount > 0:
            raise ValueError(f"{name} must be a number above 0, got {amount!r}")
    tensors: dict[str, Any] = dict(model.named_parameters(remove_duplicate=False))
    if not any(parameter.requires_grad for parameter in tensors.values()):
        raise ValueError("the model has no parameter to train")
    tensors |= dict(model.named_buffers(remove_duplicate=False))
    for name, tensor in tensors.items():
        if isinstance(tensor, RemoteTensor):
            raise ValueError(f"{name} is on a mesh already. Call plan before parallelize.")
    place = place_of_mesh(mesh)
    sizes, effort, state = place.grid.sizes, Effort(time_limit), random.getstate()
    if pipeline is not None:
        axis_of(pipeline, mesh.names)
        place = place_of_mesh(mesh.slice(**{pipeline: 0}))
    shardings_of(tensors, resolve(pins, tensors, model, place)[0], (), place)
    try:
        with no_mesh.activate(), torch.random.fork_rng(devices=[]):
            job = Job(model, step, map_tensors(_blank, batch), optimizer, sizes, profile)
            return _Search(limit, effort).best(_spaces(job, pipeline, pins or {}, effort))
    finally:
        random.setstate(state)


def _blank(tensor: torch.Tensor) -> torch.Tensor:
    zeros = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    return zeros.requires_grad_(tensor.requires_grad)


def _hardware_of(mesh: Mesh) -> Hardware:
    place = place_of_mesh(mesh)
    if place.has_gpus or place.session.costs not in (None, CPU_COSTS):
        return profiles.load("h100")
    costs, count = CPU_COSTS, len(place.grid.workers)
    device = Device(count, 2.0**62, costs.memory, {"float32": costs.flops}, is_cpu=True)
    network = Network(costs.network, launch=costs.launch, hop=costs.hop)
    return Hardware("CPU", device, network, network)


def _spaces(
    job: Job, axis: str | None, pins: Mapping[str, Placements], effort: Effort
) -> Iterable[Space]:
    if axis is not None:
        return staged_spaces(job, axis, pins, effort)
    programs = Programs(capture(job, pins), Grid.counting_from(0, job.sizes), job.hardware)
    return [Space(job, programs, pins, effort)]


class _Search:
    """Simulates candidates in the order of their estimates, while one of them could win."""

    def __init__(self, limit: float, effort: Effort) -> None:
        self._limit, self._effort = limit, effort
        self._solved: list[Candidate] = []
        self._judged: dict[str, tuple[float, int, Plan]] = {}
        self._fastest = math.inf

    def best(self, spaces: Iterable[Space]) -> Plan:
        for space in spaces:
            if space.floor > self._fastest:
                break
            self._explore(space)
        if not (fitting := self._fitting()):
            leanest = min(self._solved, key=lambda candidate: candidate.peak)
            peaks = [peak for _, peak, _ in self._judged.values()]
            raise _no_fit(leanest, peaks, self._limit, self._effort)
        seconds, peak, found = min(fitting, key=lambda each: each[:2])
        return found._predict(Predicted(seconds, peak, round(self._effort.gap, 6)))

    def _fitting(self) -> list[tuple[float, int, Plan]]:
        return [each for each in self._judged.values() if each[1] <= self._limit]

    def _explore(self, space: Space) -> None:
        limit, order = self._limit, itertools.count()
        solved = [c for family in space.families() if (c := space.solve(family, limit))]
        self._solved += solved
        queue = sorted((c.seconds, next(order), c, _RETRIES) for c in solved)
        enough = len(self._fitting()) + space.patience
        while queue and queue[0][0] <= self._fastest and len(self._fitting()) < enough:
            _, _, candidate, retries = heapq.heappop(queue)
            if candidate.stored > limit:
                continue
            if (text := str(found := space.lower(candidate))) not in self._judged:
                report = space.job.simulate(found)
                self._judged[text] = report.step_seconds, report.peak, found
            seconds, peak, _ = self._judged[text]
            if peak <= limit:
                self._fastest = min(self._fastest, seconds)
            elif retries and space.can_shrink(candidate.family):
                budget = candidate.peak * limit / peak
                if again := space.solve(candidate.family, budget):
                    heapq.heappush(queue, (again.seconds, next(order), again, retries - 1))


def _no_fit(leanest: Candidate, peaks: list[int], limit: float, effort: Effort) -> ValueError:
    space = leanest.space
    graph = space.programs.settled(leanest.chosen, leanest.family.full)
    point = solver.peak_of(graph, [0] * len(leanest.chosen))[1]
    pairs = zip(graph.blocks, space.programs.step.storages, strict=True)
    live = [(block.sizes[0], each) for block, each in pairs if block.start <= point < block.end]
    rows = [
        f"  {int(size):>15,}  {storage.name}, {storage.like.spec}"
        for size, storage in heapq.nlargest(_LISTED, live, key=lambda pair: pair[0])
    ]
    least = min(peaks) if peaks else space.job.simulate(space.lower(leanest)).peak
    lines = [
        f"no plan that was found fits in {limit:,.0f} bytes a rank. The smallest that "
        f"was simulated needs {least:,}. The largest tensors at the peak, in bytes a rank:",
        *rows,
        "Use more ranks, a smaller batch, or activation checkpointing.",
    ]
    if effort.seconds <= 0:
        lines.append("The solver ran out of time, so a larger time_limit may help too.")
    return ValueError("\n".join(lines))
