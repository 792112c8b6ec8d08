"""All that a mesh does with torch, and all in which a simulated mesh differs from a real one.

A session is given its engine, and loads it at first use, so a script of actors never imports torch.
"""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from regent._common import machine
from regent._common.future import Future
from regent._common.locking import exclusive
from regent._ir.calls import LocalMesh, Signature
from regent._ir.outputs import fresh
from regent._ir.specs import CPU, Spec
from regent._remote.pipes.producers import Producers
from regent._replay import torch_compile
from regent._replay.backward import cache as backward_replay
from regent._sharding.costs import Costs
from regent._spmd import autograd_functions, gradient_types
from regent._spmd.checker import selections
from regent._tensor import backward, collectives, flags, gpu_functions, operators, remote_tensor
from regent._tensor.activation import Activation, active_place
from regent._tensor.actor_tensors import ActorTensors
from regent._tensor.function_calls import ONE_TENSOR, ProcessGroup, Request
from regent._tensor.layers import attention, flex
from regent._tensor.mesh import Mesh
from regent._tensor.optimizers import hooks as optimizers
from regent._tensor.places import Place, State, WorkerLease
from regent._tensor.tape import Tapes
from regent._tensor.tensor import WrapperTensor
from regent._torch import device, raw_launches

T = TypeVar("T")

_INDEX = Signature((fresh(Spec((), (), torch.int64, CPU), 0),), (), paths=("",))


@exclusive
@functools.cache
def _install() -> None:
    """Make the changes to PyTorch that remote tensors need."""
    # Of those that wrap backward, the first is innermost.
    wrappers = backward_replay, autograd_functions, gradient_types, backward
    for part in flags, operators, remote_tensor, optimizers, selections, *wrappers:
        part.install()
    torch_compile.install()
    attention.install()
    gpu_functions.install()
    flex.install()
    raw_launches.install()


class Engine:
    tensor_class = remote_tensor.RemoteTensor
    tapes_class = Tapes
    mode_class = operators.FactoryMode
    activate = Activation
    process_group = ProcessGroup
    actor_tensors = ActorTensors

    def __init__(self) -> None:
        _install()

    def coordinate(self, place: Place, axes: tuple[int, ...]) -> torch.Tensor:
        active = active_place()
        is_sibling = active is not None and active.session is place.session
        if active and is_sibling and set(active.grid.workers) < set(place.grid.workers):
            return collectives.coordinate(active, axes, CPU, within=place.grid)
        return collectives.coordinate(place, axes, CPU)

    def process_number(self, mesh: Mesh, place: Place) -> torch.Tensor:
        numbers = [worker - place.first_worker for worker in place.grid.workers]
        request = Request("rank", _own_number, (mesh, numbers), {}, place, random=False)
        return request.send(_INDEX, ONE_TENSOR, place.joined([], range(len(place.grid.names))))

    # A simulator overrides the rest, since it has no workers and no values.

    #: What to choose layouts by, if not the tensors' own device.
    costs: Costs | None = None
    #: Starts the producers of a pipe.
    producers: Callable[..., Any] = Producers

    def observe(
        self, request: Request, state: State, writes: Sequence[int]
    ) -> tuple[Any, Signature]:
        """Run a call whose result cannot be predicted, and wait for that."""
        return request.observe_on_workers(state, writes)

    def fetch(
        self, request: Request, workers: Sequence[int], pick: Callable[[list[Any]], T]
    ) -> Future[T]:
        """Run a call on `workers`, and `pick` from their results."""
        return request.fetch_from_workers(workers, pick)

    def free_memory(self, place: Place) -> int:
        """The bytes that every rank could still allocate."""
        request = Request("free_memory", _free_memory, (place.has_gpus,), {}, place, random=False)
        answers = self.fetch(request, place.grid.workers, list).result()
        sharers = collections.Counter(host for host, _ in answers)
        return min(free // (1 if place.has_gpus else sharers[host]) for host, free in answers)

    def gpu_properties(self, lease: weakref.ref[WorkerLease]) -> dict[str, object]:
        """Of the first worker's GPU, as ``get_device_properties`` names them."""
        if (alive := lease()) is None:
            raise RuntimeError("this process has no GPU, and the last mesh that had one is gone")
        place = Place.of(alive.worker_group.grid, (alive,))
        request = Request("gpu_properties", _gpu_properties, (), {}, place, random=False)
        return self.fetch(request, place.grid.workers[:1], lambda each: each[0]).result()

    def made_object(self, ticket: WrapperTensor, request: Request) -> None:
        """`request` has been queued, and makes the object that `ticket` stands for."""

    def fill(self, action: Callable[[], T]) -> T | None:
        """Do `action`, which serves only to give tensors their values."""
        return action()

    def require_values(self, name: str) -> None:
        """Raise unless the tensor `name` has values to save."""

    def adapt_generate(self, module: nn.Module) -> None:
        """`module`, which has a ``generate`` method, is being placed."""


def engine_of(place: Place) -> Engine:
    return place.session.engine


def _own_number(mesh: LocalMesh, numbers: Sequence[int]) -> torch.Tensor:
    return torch.tensor(numbers[mesh.rank()])


def _free_memory(on_gpu: bool) -> tuple[str, int]:
    return machine.this_host(), device.free_memory() if on_gpu else machine.available_memory()


def _gpu_properties() -> dict[str, object]:
    properties = device.device_module.get_device_properties()
    named = {name: getattr(properties, name) for name in dir(properties) if name[0] != "_"}
    return {name: value for name, value in named.items() if isinstance(value, int | str)}
