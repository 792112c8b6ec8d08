"""Run a training step on a stand-in for the model, on a simulated twin of the mesh."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from regent._autoplan.plan import Plan
from regent._parallel.parallelize import parallelize
from regent._parallel.pipeline.pipeline import Pipeline
from regent._sharding.placements import Placements, S
from regent._simulator.hardware import Hardware
from regent._simulator.report import Report
from regent._simulator.simulator import Simulator
from regent._tensor.containers import map_tensors
from regent._tensor.mesh import Mesh
from regent._tensor.sharded.distribute import distribute


@dataclass
class PlanningJob:
    """What is to be planned."""

    model: nn.Module
    step: Callable[[Any, Any], torch.Tensor]
    batch: Any
    optimizer: Callable[[Any], torch.optim.Optimizer]
    sizes: dict[str, int]
    hardware: Hardware
    pins: Mapping[str, Placements] = field(default_factory=dict)

    def simulate(self, plan: Plan) -> Report:
        """Of two steps, since the first makes the optimizer's state and prefetches nothing."""
        simulator = Simulator(hardware=self.hardware)
        with self.trial(simulator, plan) as trial:
            for _ in range(2):
                trial.differentiate()
                trial.update()
            return simulator.report()

    @contextlib.contextmanager
    def trial(self, simulator: Simulator, plan: Plan) -> Iterator[SimulatedStep]:
        with simulator._start(self.sizes) as mesh, torch.enable_grad():
            yield SimulatedStep(self, mesh, plan)


class SimulatedStep:
    def __init__(self, job: PlanningJob, mesh: Mesh, plan: Plan) -> None:
        self._step, self.model = job.step, _on_meta(job.model)
        self._pipeline: Pipeline | None = None
        if plan.pipeline:
            # Whether rows may be mixed is for the script to say, when it runs the plan.
            options: dict[str, Any] = plan.pipeline | {"per_microbatch": True}
            self._pipeline = Pipeline(self.model, mesh, plan=plan, **options)
        else:
            parallelize(self.model, mesh, plan)
        self.optimizer = job.optimizer(self.model.parameters())
        if not isinstance(self.optimizer, torch.optim.Optimizer):
            raise TypeError(f"optimizer must make an Optimizer, and gave {self.optimizer!r}")
        if self._pipeline:
            rows = dict.fromkeys(plan.pipeline.get("data_parallel", ()), S(0))
            first = self._pipeline.meshes[0]
            self.batch = map_tensors(
                lambda t: distribute(t, first, **rows) if t.requires_grad else t, job.batch
            )
        else:
            self.batch = distribute(job.batch, mesh, **plan.batch)

    def differentiate(self) -> None:
        if self._pipeline:
            self._pipeline.step(functools.partial(self._step, self.model), self.batch)
        else:
            self.forward().backward()

    def forward(self) -> torch.Tensor:
        loss = self._step(self.model, self.batch)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.requires_grad:
            is_tensor = isinstance(loss, torch.Tensor)
            got = f"a tensor of shape {list(loss.shape)}" if is_tensor else type(loss).__name__
            if is_tensor and not loss.requires_grad:
                got += " that needs none"
            raise TypeError(
                "step(model, batch) must return the loss, one number that needs a gradient, "
                f"and gave {got}"
            )
        return loss

    def update(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()


def _on_meta(model: nn.Module) -> nn.Module:
    """A copy whose parameters and buffers have no data."""
    memo: dict[int, object] = {}
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        blank = torch.empty_like(tensor, device="meta")
        is_parameter = isinstance(tensor, nn.Parameter)
        memo[id(tensor)] = nn.Parameter(blank, tensor.requires_grad) if is_parameter else blank
    return copy.deepcopy(model, memo)
