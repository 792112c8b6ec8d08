"""Sums across ranks for the layers' rules: in the kernels' precision, each term once."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import torch

from regent._ir.specs import CPU, Spec
from regent._sharding.rule import Call
from regent._sharding.shard import Shard

Args: TypeAlias = dict[str, Any]
Results: TypeAlias = Sequence[torch.Tensor | None]


def cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def wide(tensor: torch.Tensor) -> torch.Tensor:
    return cast(tensor, torch.promote_types(tensor.dtype, torch.float32))


def finished(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, through a nonlinear operator.

    That completes a pending sum once, here, instead of at each of its uses.
    """
    return tensor.clamp(max=math.inf)


def total(tensor: torch.Tensor, dims: Sequence[int]) -> torch.Tensor:
    """A finished sum that keeps its dimensions."""
    return finished(tensor.sum(list(dims), keepdim=True))


def holds_first(shard: Shard, label: Hashable) -> bool:
    """True on one of the ranks that split `label`, which may then add a term that all have."""
    return not shard.is_split(label) or int(shard.indices(label, CPU)[0]) == 0


def as_kernel(function: Callable[[Args], Results], call: Call) -> Callable[[Args], Any]:
    """Pieces that give `function`'s results the shapes and dtypes of `call`'s outputs."""
    return functools.partial(_conformed, function, call.outputs)


def _conformed(
    function: Callable[[Args], Results], outputs: Sequence[Spec | None], args: Args
) -> Any:
    results: list[torch.Tensor | None] = []
    for result, spec in zip(function(args), outputs, strict=True):
        if result is None or spec is None:
            results.append(None)
        else:
            shaped = result if result.shape == spec.shape else result.reshape(spec.shape)
            results.append(cast(shaped, spec.dtype))
    return results[0] if len(results) == 1 else tuple(results)
