"""Carry a tensor to a mesh from wherever it is, and have optimizers' state follow parameters."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from regent._common.errors import RegentError
from regent._ir.layout import Sharding
from regent._tensor import reads
from regent._tensor.constants import upload
from regent._tensor.layers.sparse import Entries, RemoteSparseTensor, is_sparse
from regent._tensor.places import Place
from regent._tensor.sharded.placing import placed_copy, sharding_for
from regent._tensor.tensor import WrapperTensor, is_global, place_of, sharding_of, state_of
from regent._torch import tree_map_only


def require_open(name: str, tensor: torch.Tensor) -> None:
    data = tensor.entries.values if isinstance(tensor, RemoteSparseTensor) else tensor
    if isinstance(data, WrapperTensor) and not place_of(data).route.usable:
        raise RegentError(
            f"{name} is on {place_of(data)}, which is closed or lost, and its values are gone with "
            "it. Build the model again or load a checkpoint. To keep a model, place it on the new "
            "mesh before you close the old one."
        )


def carried(tensor: Any, place: Place, sharding: Sharding | None = None) -> Any:
    """A global copy of `tensor`, replicated if it is sparse or has no `sharding`."""
    if is_sparse(tensor):
        entries = Entries.of(tensor).map(functools.partial(carried, place=place))
        return RemoteSparseTensor(tensor.shape, entries)
    if isinstance(tensor, WrapperTensor) and place_of(tensor).session is not place.session:
        tensor = reads.agreed_value(tensor)  # No link joins these workers.
    return placed_copy(tensor, place, sharding or sharding_for(place, tensor.shape, {}))


class _Moves:
    """Optimizers do not announce themselves. Those that have stepped are known, and follow at
    once, so that the old mesh may close. The others catch up at their first step.
    """

    known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
    happened = False


def move_optimizer_state(parameters: Iterable[torch.Tensor]) -> None:
    if moved := {id(parameter) for parameter in parameters}:
        _Moves.happened = True
        for optimizer in list(_Moves.known):
            _follow(optimizer, moved)


def meet_optimizer(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if optimizer not in _Moves.known:
        if _Moves.happened:
            _follow(optimizer, ())
        _Moves.known.add(optimizer)


def _follow(optimizer: Optimizer, resharded: Collection[int]) -> None:
    for parameter, state in optimizer.state.items():
        if is_global(parameter):
            beside = functools.partial(_beside, parameter, id(parameter) in resharded)
            state.update(tree_map_only(torch.Tensor, beside, dict(state)))


def _beside(parameter: Any, is_resharded: bool, value: Any) -> Any:
    data = value.entries.values if isinstance(value, RemoteSparseTensor) else value
    place, is_like = place_of(parameter), value.shape == parameter.shape
    if not isinstance(data, WrapperTensor) or (
        place_of(data) is place and not (is_resharded and is_like and is_global(value))
    ):
        return value
    require_open("an optimizer's state", value)
    if state_of(data).known:  # A step count, which the controller reads without waiting.
        return upload(reads.agreed_value(data), place)
    return carried(value, place, sharding_of(parameter) if is_like else None)
