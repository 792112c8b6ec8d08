"""The block in which new tensors are deferred."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from regent import _torch
from regent._ir.writes import schema_of
from regent._parallel.deferred.tensor import (
    EMPTY,
    DeferredTensor,
    computed,
    guard_assignments,
    record,
)
from regent._torch import Op, patches

#: Factories that are recorded as ``empty`` and a fill, which a mesh can do shard by shard.
#: Each gives the position of the size, and a function of the tensor and the other arguments.
_FILLS: dict[str, tuple[int, Callable[..., torch.Tensor]]] = {
    "zeros": (0, torch.Tensor.zero_),
    "ones": (0, lambda tensor: tensor.fill_(1)),
    "full": (0, torch.Tensor.fill_),
    "rand": (0, torch.Tensor.uniform_),
    "randn": (0, torch.Tensor.normal_),
    "normal": (2, torch.Tensor.normal_),
    "randint": (-1, torch.Tensor.random_),
}


class _Factories(_torch.DispatchMode):
    def __torch_dispatch__(
        self, op: Op, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        schema, kwargs = schema_of(op), kwargs or {}
        if "device" not in schema.runtime_names or any(schema.operands(args, kwargs)):
            return op(*args, **kwargs)
        if "names" in kwargs or kwargs.get("layout", torch.strided) != torch.strided:
            return op(*args, **kwargs)
        if schema.name == "empty" and 0 in args[0]:  # Loaders go on to give it a storage.
            return op(*args, **kwargs)
        tensor = record(schema, args, kwargs)
        if schema.name not in _FILLS or not isinstance(tensor, DeferredTensor):
            return tensor
        (position, fill), others = _FILLS[schema.name], list(args)
        like = {"dtype": tensor.dtype, "device": tensor.device}
        tensor = record(EMPTY, (others.pop(position),), like)
        return fill(tensor, *others, **{k: v for k, v in kwargs.items() if k == "generator"})


class _DataAssignments(torch.overrides.TorchFunctionMode):
    """``plain.data = deferred`` never reaches the dispatcher."""

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if func == _SET_DATA and isinstance(args[1], DeferredTensor):
            args = args if isinstance(args[0], DeferredTensor) else (args[0], computed(args[1]))
        return func(*args, **(kwargs or {}))


_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined, unused-ignore]


def _trunc_normal(
    tensor: torch.Tensor,
    mean: float,
    std: float,
    a: float,
    b: float,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    """By the inverse of the distribution function. PyTorch's rejection loop reads the values."""
    low, high = (math.erf((bound - mean) / std / math.sqrt(2)) for bound in (a, b))
    inside = 1 - torch.finfo(torch.float64).eps
    with torch.no_grad():
        values = torch.empty_like(tensor, dtype=torch.float64)
        values.uniform_(low, high, generator=generator).clamp_(-inside, inside).erfinv_()
        return tensor.copy_(values.mul_(std * math.sqrt(2)).add_(mean).clamp_(a, b))


@functools.cache
def _install() -> None:
    patches.replace_trunc_normal(DeferredTensor, _trunc_normal)
    guard_assignments()


@contextlib.contextmanager
def deferred_init() -> Iterator[None]:
    """Build a model in this block without allocating it, and record what its constructor does.

    `parallelize` or `Pipeline` then replays that on the mesh, each rank computing its own shards.
    The values depend on the seed at construction, and not on the mesh or the plan. Changes that
    the script makes to the model before placing it are recorded too.
    """
    _install()
    with _DataAssignments(), _Factories():
        yield
