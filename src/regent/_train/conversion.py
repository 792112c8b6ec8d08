"""Turn plain tensors into global ones in place, so that every reference to them stays good."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from regent._base import torch_private
from regent._rules.sharding.layout import Sharding
from regent._rules.specs import CPU, CUDA, Spec
from regent._tensor.places import Place
from regent._tensor.sharded.placing import (
    is_global,
    placed_copy,
    require_global,
    sharding_for,
    track_leaf,
)
from regent._tensor.sharded.redistribution import allocate, copy_spec
from regent._tensor.tensor import RemoteTensor
from regent._train.deferred.tensor import DeferredTensor


def convert(tensors: Mapping[str, Any], shardings: Mapping[int, Sharding], place: Place) -> None:
    """Convert all of `tensors` or, on an error, none. `shardings` is keyed by their ids."""
    check_convertible(tensors.items())
    copies = [_copy(tensor, place, shardings[id(tensor)]) for tensor in tensors.values()]
    for tensor, copy in zip(tensors.values(), copies, strict=True):
        _become(tensor, copy)


def check_convertible(tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    owners: dict[int, str] = {}
    for name, tensor in tensors:
        if is_global(tensor):
            raise ValueError(f"{name} is on a mesh already. Call parallelize once, on the root.")
        if isinstance(tensor, RemoteTensor):
            require_global(tensor, "parallelize")
        elif (address := tensor.data_ptr()) and owners.setdefault(address, name) != name:
            raise ValueError(
                f"{owners[address]} and {name} share memory without being one tensor, and would "
                "come apart. Tie them by assigning the same Parameter."
            )
        Spec.of(tensor)
        try:  # Only swapping tells whether anything else holds on to it.
            stand_in = torch.empty(0, device="meta")
            torch.utils.swap_tensors(tensor, stand_in)
            torch.utils.swap_tensors(tensor, stand_in)
        except RuntimeError as error:
            raise RuntimeError(
                f"{name} cannot be converted in place while a view of it, or an autograd graph, is "
                f"alive. Delete earlier outputs of the module first. ({error})"
            ) from None


def _copy(tensor: torch.Tensor, place: Place, sharding: Sharding) -> torch.Tensor:
    if tensor.is_meta or isinstance(tensor, DeferredTensor):
        spec = Spec(tensor.shape, tensor.stride(), tensor.dtype, CUDA if place.has_gpus else CPU)
        copy = allocate(place, copy_spec(spec, sharding))
    else:
        copy = placed_copy(tensor, place, sharding)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(copy, tensor.requires_grad)
    return copy.requires_grad_(tensor.requires_grad)


def _become(tensor: Any, copy: Any) -> None:
    grad = tensor.grad if tensor.is_leaf else None
    vars(copy).update({k: v for k, v in vars(tensor).items() if k not in vars(copy)})
    torch.utils.swap_tensors(tensor, copy)
    torch_private.rebind_hooks(tensor)
    if isinstance(tensor, nn.Parameter) and tensor.is_floating_point() and not tensor.requires_grad:
        tensor.requires_grad_(True).requires_grad_(False)  # Hooked now, for when it is thawed.
    track_leaf(tensor)
    if grad is not None and not grad.is_meta:
        place = tensor._handle.cell.state.place
        sharding = tensor._handle.spec.sharding or sharding_for(place, tensor.shape, {})
        tensor.grad = placed_copy(grad, place, sharding)
