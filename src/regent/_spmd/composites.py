"""Correct the global types of calls whose operators lose something that the script said.

Operators see only local sizes. So they cannot tell which dimension a reshape means to be the
sharded one where a rank's piece has length 1, nor that a loss divides by the rank's own count.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from regent._ir.types import P, V
from regent._spmd.settings import setting_of
from regent._typecheck import partitions
from regent._typecheck.operands import Typed, partition_of


def _typed(tensor: Tensor) -> Typed:
    return setting_of(tensor).typed(tensor)


def _inferring(result: Tensor, source: Tensor, sizes: Any, first: int = 0) -> None:
    """`sizes` are those of the result from dimension `first` on."""
    if isinstance(sizes, Sequence) and -1 in sizes:
        before = (source.shape, _typed(source).entries(source.dim()))
        after = (result.shape, _typed(result).entries(result.dim()))
        if (entries := partitions.inferred(*before, *after, first + sizes.index(-1))) != after[1]:
            setting_of(result).label(result).partition = partition_of(entries)


def _reshape(result: Tensor, input: Tensor, *sizes: Any, **named: Any) -> None:
    sizes = (*sizes, *named.values())
    _inferring(result, input, sizes[0] if isinstance(sizes[0], Sequence) else sizes)


def _unflatten(result: Tensor, input: Tensor, dim: int, sizes: Sequence[int]) -> None:
    _inferring(result, input, sizes, dim % input.dim())


def _flatten(result: Tensor, input: Tensor, start_dim: int = 0, end_dim: int = -1) -> None:
    if result.dim() < input.dim() and input.numel():
        span = slice(start_dim % input.dim(), end_dim % input.dim() + 1)
        setup = setting_of(input).setup(input)
        given = [tuple(filter(setup.checks_shards, e)) for e in _typed(input).entries(input.dim())]
        entries = partitions.flattened(input.shape, given, span)
        setting_of(result).label(result).partition = partition_of(entries)


def _averaged(result: Tensor, input: Tensor, dims: Sequence[int]) -> None:
    """The operators summed over `dims`, and then divided by a local length."""
    types = _typed(result).types
    axes = [a for a, dim in _typed(input).shards().items() if dim in dims and types.on(a) is P]
    if axes:
        types = types.declare(dict.fromkeys(axes, V)).but(means=types.means.union(axes))
        setting_of(result).assign(result, Typed(types), "takes each rank's own mean")


def _cross_entropy(result: Tensor, input: Tensor, target: Tensor, **options: Any) -> None:
    legacy = (options["size_average"], options["reduce"])
    if options["reduction"] == "mean" if legacy == (None, None) else False not in legacy:
        _averaged(result, input, range(input.dim()))


def _kl_div(result: Tensor, input: Tensor, target: Tensor, **options: Any) -> None:
    if options["reduction"] == "batchmean":
        _averaged(result, input, [0])


#: Each takes the result of a call, and then the call's own arguments.
CORRECTIONS: dict[Any, Any] = {
    **dict.fromkeys((Tensor.view, Tensor.reshape, torch.reshape), _reshape),
    **dict.fromkeys((Tensor.unflatten, torch.unflatten), _unflatten),
    **dict.fromkeys((Tensor.flatten, torch.flatten), _flatten),
    F.cross_entropy: _cross_entropy,
    F.kl_div: _kl_div,
}
