"""Run a schedule.

The controller issues all ranks' actions in the order in which a simulation starts them. Every
worker sees its part of that one order, so no two can wait for each other.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from regent._base.grid import Dims, as_names
from regent._base.torch_private import tree_map
from regent._rules.sharding.placements import axis_of
from regent._tensor.activation import Activation, active_place, in_global_view
from regent._tensor.mesh import Mesh
from regent._tensor.sharded.accumulation import Accumulation, accumulating
from regent._tensor.sharded.placing import place_of_mesh
from regent._tensor.tensor import RemoteTensor
from regent._train.pipeline.actions import Action, Kind
from regent._train.pipeline.batches import Microbatches, Weight
from regent._train.pipeline.coroutine import without_autocast
from regent._train.pipeline.hooks import hooks_at_the_end
from regent._train.pipeline.passage import Passage
from regent._train.pipeline.schedule import Schedule
from regent._train.pipeline.stages import Stages
from regent._train.pipeline.transfers import Loans, send
from regent._train.plan_reading import Plan

_FOR_WEIGHTS = (Kind.BACKWARD, Kind.WEIGHT_BACKWARD)


class Pipeline:
    """Split `module` into stages over one axis of `mesh`, in place, and run batches through it.

    The module's code stays as it is. Its parameters become global tensors on their stage's slice
    of the mesh, and tied weights stay one tensor.

    Args:
        splits: The names of the layers at which the second and later stages begin. Stage s is on
            rank ``s % mesh.size(axis)``.
        schedule: ``"gpipe"``, ``"1f1b"``, ``"interleaved"``, ``"zero_bubble"``, or a `Schedule`.
        microbatches: How many parts a batch is cut into, for a schedule given by name. By
            default one for each stage.
        plan, fully_shard: As for `regent.parallelize`, within each stage.
        data_parallel: Mesh axes over which to split the rows of a batch of plain tensors.
        axis: The mesh axis that the stages lie along.
    """

    def __init__(
        self,
        module: nn.Module,
        mesh: Mesh,
        splits: Sequence[str],
        schedule: str | Schedule = "1f1b",
        microbatches: int | None = None,
        *,
        plan: Plan | None = None,
        fully_shard: Dims | None = None,
        data_parallel: Dims | None = None,
        axis: str = "pp",
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"a Pipeline takes an nn.Module, got {type(module).__name__}")
        place_of_mesh(mesh).route.check()
        axis_of(axis, mesh.names)
        splits, ranks = [splits] if isinstance(splits, str) else list(splits), mesh.size(axis)
        #: Each stage's mesh.
        self.meshes = [mesh.slice(**{axis: stage % ranks}) for stage in range(len(splits) + 1)]
        self._schedule = _schedule_for(schedule, ranks, len(self.meshes), microbatches)
        self._training_order = _issue_order(self._schedule)
        self._forward_order = _issue_order(self._schedule.forward_only())
        self._data_axes = as_names(data_parallel)
        for name in self._data_axes:
            axis_of(name, self.meshes[0].names)
        self._stages = Stages(module, splits, list(map(place_of_mesh, self.meshes)))
        self._stages.place(plan, fully_shard)

    @property
    def schedule(self) -> Schedule:
        """The order in which `step` runs the stages and microbatches."""
        return self._schedule

    def step(
        self, loss: Callable[[Any], torch.Tensor], batch: Any, weight: Weight | None = None
    ) -> torch.Tensor:
        """Run forward and backward, and add the gradients to the parameters' ``.grad``.

        Args:
            loss: Given a microbatch, calls the module and returns the mean loss.
            batch: A tensor or a container of them, plain or remote, cut along dimension 0.
            weight: Given a microbatch, the number of terms in its mean, if that is not in
                proportion to its rows. A microbatch of weight 0 is skipped.

        Returns:
            The whole batch's mean loss, detached, on the last stage's mesh.
        """
        if not torch.is_grad_enabled():
            raise RuntimeError("step computes gradients, and they are disabled. Use evaluate.")
        if self._training_order == self._forward_order:
            raise ValueError("the schedule has no backward, so it can only evaluate")
        with hooks_at_the_end(self._stages.module.parameters()), self._run(batch, weight) as run:
            chosen = [index for index, share in enumerate(run.shares) if share]
            losses = run.issue(self._training_order, loss, chosen)
            with without_autocast():
                run.loans.backward()
                run.microbatches.stand_ins.backward()
            return functools.reduce(torch.add, losses)

    def evaluate(
        self, function: Callable[[Any], Any], batch: Any, weight: Weight | None = None
    ) -> Any:
        """Run only the forwards, without gradients, and join what `function` returns.

        That is a tensor or a container of them. Scalars are averaged as `step` averages the loss,
        and other tensors are concatenated along dimension 0.
        """
        with torch.no_grad(), self._run(batch, weight) as run:
            results = run.issue(self._forward_order, function, range(len(run.shares)))
            return tree_map(functools.partial(_joined, run.shares), *results)

    @contextlib.contextmanager
    def _run(self, batch: Any, weight: Weight | None) -> Iterator[_Run]:
        if self._stages.running is not None:
            raise RuntimeError("this pipeline is running already, and takes one batch at a time")
        global_view = None if active_place() is None else in_global_view()
        with Activation(None), accumulating(self._stages.places) as accumulation:
            loans, first = Loans(), self._stages.places[0]
            parts = Microbatches(batch, self._schedule.microbatches, first, self._data_axes)
            yield _Run(self._stages, loans, parts, parts.shares(weight), global_view, accumulation)


def _schedule_for(schedule: object, ranks: int, stages: int, microbatches: int | None) -> Schedule:
    if isinstance(schedule, str):
        if stages % ranks:
            raise ValueError(
                f"{stages - 1} splits make {stages} stages, which do not divide among {ranks} "
                "ranks. Name the first layer of each stage but the first."
            )
        return Schedule.named(
            schedule, ranks, stages if microbatches is None else microbatches, stages
        )
    if not isinstance(schedule, Schedule):
        raise TypeError(f"schedule is a name or a Schedule, got {type(schedule).__name__}")
    wanted = {"ranks": ranks, "stages": stages, "microbatches": microbatches}
    for what, count in wanted.items():
        if count is not None and getattr(schedule, what) != count:
            raise ValueError(
                f"the schedule has {getattr(schedule, what)} {what}, and the pipeline {count}"
            )
    return schedule


def _issue_order(schedule: Schedule) -> list[Action]:
    """One command is both ends of a transfer, so it is issued at the send."""
    receives = (Kind.RECEIVE_FORWARD, Kind.RECEIVE_BACKWARD)
    spans = schedule.with_transfers().simulate().spans
    return [span.action for span in spans if span.action.kind not in receives]


def _joined(shares: Sequence[float], *parts: Any) -> Any:
    if all(part is None for part in parts):
        return None
    if not all(isinstance(part, torch.Tensor) for part in parts):
        raise TypeError(
            f"evaluate can join only tensors, and the function returned a {type(parts[0]).__name__}"
        )
    if parts[0].dim():
        return torch.cat(parts)
    terms = [part * share for part, share in zip(parts, shares, strict=True) if share]
    return functools.reduce(torch.add, terms)


class _Run:
    """One batch on its way through the stages."""

    def __init__(
        self,
        stages: Stages,
        loans: Loans,
        microbatches: Microbatches,
        shares: Sequence[float],
        global_view: bool | None,
        accumulation: Accumulation,
    ) -> None:
        self.loans, self.microbatches, self.shares = loans, microbatches, shares
        self._stages, self._global_view = stages, global_view
        self._accumulation = accumulation
        self._is_training = torch.is_grad_enabled()

    def issue(
        self, order: Sequence[Action], function: Callable[[Any], Any], chosen: Sequence[int]
    ) -> list[Any]:
        """The results of the `chosen` microbatches. The others' actions are left out."""
        order = [action for action in order if action.microbatch in chosen]
        last = {action.microbatch: action for action in order}
        passages: dict[int, Passage] = {}
        closing = {action.stage: action for action in order if action.kind in _FOR_WEIGHTS}
        results = {}
        try:
            for action in order:
                index = action.microbatch
                self._accumulation.is_last = action is closing.get(action.stage)
                if index not in passages:
                    passages[index] = self._passage(function, index)
                self._stages.running = passages[index]
                self._do(action, passages[index])
                if action is last[index]:
                    results[index] = passages.pop(index).result
        except Exception as error:
            error.add_note(f"In stage {action.stage}, microbatch {index}, at action {action}.")
            raise
        finally:
            self._stages.running, self._accumulation.is_last = None, True
            while passages:
                passages.popitem()[1].coroutine.close()
        place = self._stages.places[-1]
        return [tree_map(lambda value: send(value, place), results[index]) for index in chosen]

    def _passage(self, function: Callable[[Any], Any], index: int) -> Passage:
        def forward() -> Any:
            result = function(inputs.pop())
            return _checked(result) * self.shares[index] if self._is_training else result

        inputs, name = [self.microbatches.take(index)], f"regent-microbatch-{index}"
        return Passage(forward, name, self._stages.places, self.loans, self._global_view)

    def _do(self, action: Action, passage: Passage) -> None:
        stage = action.stage
        if action.kind is Kind.FORWARD:
            self._send_to(stage, passage)
            self._forward(stage, passage)
        elif action.kind is Kind.SEND_FORWARD:
            self._send_to(stage + 1, passage)
        elif stage < len(passage.graphs):
            passage.stage = stage
            with without_autocast(), Activation(self._stages.places[stage]):
                _backward(action.kind, passage)

    def _send_to(self, stage: int, passage: Passage) -> None:
        if passage.stage < stage:
            passage.coroutine.resume()

    def _forward(self, stage: int, passage: Passage) -> None:
        if passage.coroutine.finished:
            return
        self._stages.forward(stage, passage.coroutine.resume)
        if not passage.coroutine.finished:
            return
        if unreached := self._stages.splits[stage:]:
            warnings.warn(f"the forward ended without reaching {unreached[0]!r}", stacklevel=6)
        if self._is_training:
            passage.graphs[stage].roots.append(passage.result)
            passage.result = passage.result.detach()


def _backward(kind: Kind, passage: Passage) -> None:
    graph = passage.graphs[passage.stage]
    if kind is Kind.WEIGHT_BACKWARD:
        return graph.weight_backward()
    for cut in graph.leaving if kind is Kind.SEND_BACKWARD else graph.arriving:
        cut.send_back()
    if kind is Kind.BACKWARD:
        graph.backward()
    elif kind is Kind.INPUT_BACKWARD:
        graph.input_backward()


def _checked(loss: object) -> torch.Tensor:
    if not isinstance(loss, RemoteTensor) or loss.numel() != 1:
        found = (
            f"shape {list(loss.shape)}" if isinstance(loss, RemoteTensor) else type(loss).__name__
        )
        raise TypeError(f"the loss must be a remote tensor of one element, got {found}")
    if not loss.requires_grad:
        raise RuntimeError("the loss depends on nothing that requires a gradient")
    return loss
