"""The part of a `Mesh` that needs torch."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from regent._common.locking import exclusive
from regent._ir.calls import LocalMesh, Signature
from regent._ir.outputs import fresh
from regent._ir.specs import CPU, Spec
from regent._rpc import payload
from regent._spmd import functions, gradients
from regent._tensor import (
    activation,
    backward,
    calls,
    collectives,
    dispatch,
    flags,
    handover,
    methods,
    operators,
    typed,
)
from regent._tensor.places import Place

__all__ = ["activation", "calls", "dispatch", "handover", "methods", "typed"]

_INDEX = Signature((fresh(Spec((), (), torch.int64, CPU), 0),), (), paths=("",))
_ONE_TENSOR = payload.split_tensors(torch.empty(0))[0]


@exclusive
@functools.cache
def install() -> None:
    """Make the changes to PyTorch that remote tensors need."""
    for part in flags, operators, methods, functions, gradients, backward:
        part.install()


def coordinate(place: Place, axes: tuple[int, ...]) -> torch.Tensor:
    return collectives.coordinate(place, axes, CPU)


def process_number(mesh: Any, place: Place) -> torch.Tensor:
    numbers = [worker - place.first_worker for worker in place.grid.workers]
    request = calls.Request("rank", _own_number, (mesh, numbers), {}, place, random=False)
    return request.send(_INDEX, _ONE_TENSOR, place.joined([], range(len(place.grid.names))))


def _own_number(mesh: LocalMesh, numbers: Sequence[int]) -> torch.Tensor:
    return torch.tensor(numbers[mesh.rank()])
