"""Follow shards through composite calls, whose operators lose track of them in global mode.

Operators see only local sizes. So they cannot tell which dimension a reshape means to be the
sharded one where a rank's shard has length 1, nor that a loss divides by the rank's own count.
`CORRECTIONS` repairs the types of those results afterwards.

A product flattens its batch dimensions on the way to a kernel, and a length of 1 leaves no trace in
the flattened shape. So a call in `FLATTENING` is typed by tracing it on longer meta tensors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from regent._common.errors import SpmdTypeError
from regent._common.limits import MAX_PLANS
from regent._ir.axis_types import P, V
from regent._ir.schemas import Args, Kwargs, substitute
from regent._spmd import plain_types, type_errors
from regent._spmd.adapters import PLAIN, adapter_of, is_typed, operand_of, tensors_in, typed_of
from regent._spmd.context import CurrentMesh, checker, override, unchecked
from regent._torch import tree_leaves
from regent._typecheck import partitions
from regent._typecheck.operands import Setup, Typed, Violation, partition_of


def _settles(result: Tensor) -> bool:
    """False if a sharded dimension is buried in it, which no correction may hide."""
    metadata = adapter_of(result).metadata(result)
    try:
        metadata.partition = partitions.settled(metadata.partition)
    except Violation:
        return False
    return True


def _inferring(result: Tensor, source: Tensor, sizes: object, first: int = 0) -> None:
    """`sizes` are those of the result from dimension `first` on."""
    if isinstance(sizes, Sequence) and -1 in sizes and _settles(result):
        before = (source.shape, typed_of(source).entries(source.dim()))
        after = (result.shape, typed_of(result).entries(result.dim()))
        if (entries := partitions.inferred(*before, *after, first + sizes.index(-1))) != after[1]:
            adapter_of(result).metadata(result).partition = partition_of(entries)


def _reshape(result: Tensor, input: Tensor, *sizes: object, **named: object) -> None:
    sizes = (*sizes, *named.values())
    _inferring(result, input, sizes[0] if isinstance(sizes[0], Sequence) else sizes)


def _reshape_as(result: Tensor, input: Tensor, other: Tensor) -> None:
    """Of the specs that give each rank the same elements, that of `other` is meant."""

    def starts(tensor: Tensor) -> list[tuple[object, int]]:
        shape, shards = [size or 2 for size in tensor.shape], typed_of(tensor).shards()
        return [(axis, math.prod(shape[:dim])) for axis, dim in shards.items()]

    if is_typed(other) and _settles(result) and starts(result) == starts(other):
        adapter_of(result).metadata(result).partition = partition_of(
            typed_of(other).entries(other.dim())
        )


def _unflatten(result: Tensor, input: Tensor, dim: int, sizes: Sequence[int]) -> None:
    _inferring(result, input, sizes, dim % input.dim())


def _flatten(result: Tensor, input: Tensor, start_dim: int = 0, end_dim: int = -1) -> None:
    if result.dim() < input.dim():
        span = slice(start_dim % input.dim(), end_dim % input.dim() + 1)
        setup = adapter_of(input).setup(input)
        before = typed_of(input).entries(input.dim())
        given = [tuple(filter(setup.checks_shards, entry)) for entry in before]
        entries = partitions.flattened([size or 2 for size in input.shape], given, span)
        adapter_of(result).metadata(result).partition = partition_of(entries)


def _averaged(result: Tensor, input: Tensor, dims: Sequence[int]) -> None:
    """The operators summed over `dims`, and then divided by a local length."""
    types = typed_of(result).types
    axes = [a for a, dim in typed_of(input).shards().items() if dim in dims and types.on(a) is P]
    if axes:
        types = types.declare(dict.fromkeys(axes, V)).but(means=types.means.union(axes))
        adapter_of(result).assign(result, Typed(types), "takes each rank's own mean")


def _cross_entropy(result: Tensor, input: Tensor, target: Tensor, **options: object) -> None:
    legacy = (options["size_average"], options["reduce"])
    if options["reduction"] == "mean" if legacy == (None, None) else False not in legacy:
        _averaged(result, input, range(input.dim()))


def _kl_div(result: Tensor, input: Tensor, target: Tensor, **options: object) -> None:
    if options["reduction"] == "batchmean":
        _averaged(result, input, [0])


#: Each takes the result of a call, and then the call's own arguments.
CORRECTIONS: dict[object, Any] = {
    **dict.fromkeys((Tensor.view, Tensor.reshape, torch.reshape), _reshape),
    **dict.fromkeys((Tensor.view_as, Tensor.reshape_as), _reshape_as),
    **dict.fromkeys((Tensor.unflatten, torch.unflatten), _unflatten),
    **dict.fromkeys((Tensor.flatten, torch.flatten), _flatten),
    F.cross_entropy: _cross_entropy,
    F.kl_div: _kl_div,
}
#: These divide a dimension, so they can make a shard of length 1 of a longer one.
_SHUFFLES = (F.pixel_shuffle, F.pixel_unshuffle)
#: Composites that flatten, and take no sizes.
FLATTENING = {
    *_SHUFFLES,
    *(torch.matmul, torch.linalg.matmul, Tensor.matmul, Tensor.__matmul__, Tensor.__rmatmul__),
    *(torch.einsum, torch.tensordot, torch.inner, Tensor.inner),
    *(F.linear, F.scaled_dot_product_attention, torch.repeat_interleave, Tensor.repeat_interleave),
    *(torch.kron, Tensor.kron, torch.meshgrid, torch.cartesian_prod, F.bilinear, F.instance_norm),
    *(
        F.prelu,
        Tensor.prelu,
        torch.quantile,
        Tensor.quantile,
        torch.nanquantile,
        Tensor.nanquantile,
    ),
}
_ONLY_SHORT = "Gather or reshard them first. To work on the shards as they are, use local_map."
_traced: dict[object, list[Typed] | str | None] = {}


def call_flattening(func: Callable[..., Any], /, *args: object, **kwargs: object) -> object:
    leaves = tree_leaves((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    short = next(filter(is_typed if func in _SHUFFLES else _has_short_shard, tensors), None)
    if func is F.pixel_unshuffle and not tensors[0].numel():
        short = None  # The kernel returns the wrong shape, which only the real call shows.
    if short is None or kwargs.get("out") is not None or not all(map(is_typed, tensors)):
        return func(*args, **kwargs)
    key = (func, checker.token, *kwargs, *map(_described, leaves))
    if key not in _traced:
        if len(_traced) >= MAX_PLANS:
            _traced.clear()
        _traced[key] = _trace(func, args, kwargs, adapter_of(short).setup(short))
    if not isinstance(traced := _traced[key], list):
        result = func(*args, **kwargs)  # If it is refused too, the error has the real shapes.
        if traced:
            raise type_errors.error_at_caller(traced, _ONLY_SHORT)
        return result
    with override(is_global=False):
        result = func(*args, **kwargs)
    for output, typed in zip(tree_leaves(result), traced, strict=True):
        adapter = adapter_of(output)
        types = adapter.typed(output).types.declare(dict.fromkeys(typed.types.axes(P), P))
        adapter.assign(
            output, typed._replace(types=types), "sums over a sharded dimension", tensors
        )
    return result


def _has_short_shard(tensor: Tensor) -> bool:
    is_short = (1 in tensor.shape or 0 in tensor.shape) and is_typed(tensor)
    return is_short and any(tensor.shape[dim] < 2 for dim in typed_of(tensor).shards().values())


def _described(leaf: object) -> object:
    return (leaf.shape, leaf.dtype, typed_of(leaf)) if isinstance(leaf, Tensor) else leaf


def _trace(
    func: Callable[..., Any], args: Args, kwargs: Kwargs, setup: Setup
) -> list[Typed] | str | None:
    """The types of the results, or why the call is refused. None if only the real one can say."""
    for typed in (operand_of(tensor).typed for tensor in tensors_in((args, kwargs))):
        if any(map(setup.checks_shards, set(typed.types.axes(V)) - set(typed.shards()))):
            return None
    args, kwargs = substitute(Tensor, _doubled, args, kwargs)
    mesh = CurrentMesh(setup.axes, setup.local_axes)
    try:
        with override(mesh=mesh, strict=False, debug=False, tracing=False), torch.no_grad():
            results = list(map(PLAIN.typed, tree_leaves(func(*args, **kwargs))))
        return [typed._replace(partition=partitions.settled(typed.partition)) for typed in results]
    except (SpmdTypeError, Violation):
        return (
            f"{func.__name__} would need communication for operands that are sharded as these are."
        )
    except RuntimeError:
        return None


def _doubled(tensor: Tensor) -> Tensor:
    typed = operand_of(tensor).typed
    entries = typed.entries(tensor.dim())
    shape = [max(n, 1) * 2 if axes else n for n, axes in zip(tensor.shape, entries, strict=True)]
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype  # Autocast mixes them.
    with unchecked():
        stand_in = torch.empty(shape, dtype=dtype, device="meta")
    plain_types.attach_new(stand_in, typed.types, {}, typed.partition)
    return stand_in
