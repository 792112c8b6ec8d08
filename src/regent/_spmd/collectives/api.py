"""The typed collectives and casts. ``src`` and ``dst`` choose the backward, checked or not."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from regent import _torch
from regent._common.errors import SpmdTypeError
from regent._ir.axis_types import I, P, R, V
from regent._sharding.placements import Placement, S
from regent._spmd import type_errors
from regent._spmd.axis_groups import AxisGroup
from regent._spmd.collectives import type_checking
from regent._spmd.collectives.execution import CollectiveStep, ShardLayout
from regent._typecheck import conversions
from regent._typecheck.conversions import EXCHANGE, GATHER, PICK, PLACE, SCATTER, Conversion

Options = Mapping[str, Any] | None
_BACKWARD_OPTIONS = ("op_dtype", "out_dtype", "async_op", "backward_options")


def all_reduce(
    x: Tensor,
    axis: object,
    *,
    src: Placement = P,
    dst: Placement,
    inplace: bool = False,
    op_dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
    async_op: bool = False,
    backward_options: Options = None,
) -> Tensor:
    """``P -> R | I``: every rank gets the sum. Backward is an all-reduce for R, and nothing for I.

    Args:
        axis: A mesh dimension's name, or a tuple of them. For a plain tensor those are of the
            current mesh, and a process group or a `MeshAxis` will do too.
        src: V says that the ranks' values are to be taken as the terms.
        inplace: Overwrite `x`, and retype its views with it.
        op_dtype: The dtype to communicate in, and by default that of the result.
        out_dtype: The dtype of the result.
        async_op: Return at once, with a tensor that waits for its data at its first use. A call
            in place always waits, and a remote one never does.
        backward_options: The same three options for backward. Where that sums a gradient of
            under 32 bits, its ``op_dtype`` is required.
    """
    if inplace and (op_dtype or out_dtype):
        raise ValueError("an in-place all_reduce cannot change the dtype")
    options = (op_dtype, out_dtype, async_op, backward_options)
    return _apply("all_reduce", x, axis, src, dst, options, in_place=inplace)


def all_gather(
    x: Tensor,
    axis: object,
    *,
    src: Placement = V,
    dst: Placement,
    gather_dim: int | None = None,
    split_sizes: Sequence[int] | None = None,
    op_dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
    async_op: bool = False,
    backward_options: Options = None,
) -> Tensor:
    """``V | S(i) -> R | I``: stack the ranks' values along `gather_dim`, or concatenate along i.

    Backward is a reduce-scatter for R, and keeps the rank's own shard for I. `split_sizes` gives
    every rank's length, if they differ. The other options are those of `all_reduce`.
    """
    options = (op_dtype, out_dtype, async_op, backward_options)
    return _apply("all_gather", x, axis, src, dst, options, join=(gather_dim, split_sizes))


def reduce_scatter(
    x: Tensor,
    axis: object,
    *,
    src: Placement = P,
    dst: Placement = V,
    scatter_dim: int | None = None,
    split_sizes: Sequence[int] | None = None,
    op_dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
    async_op: bool = False,
    backward_options: Options = None,
) -> Tensor:
    """``P -> V | S(i)``: each rank gets its entry of `scatter_dim` of the sum, or its shard of i.

    Backward is an all-gather. `split_sizes` gives every rank's length, if they differ. The other
    options are those of `all_reduce`.
    """
    options = (op_dtype, out_dtype, async_op, backward_options)
    return _apply("reduce_scatter", x, axis, src, dst, options, cut=(scatter_dim, split_sizes))


def all_to_all(
    x: Tensor,
    axis: object,
    *,
    src: Placement = V,
    dst: Placement = V,
    split_dim: int | None = None,
    concat_dim: int | None = None,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    op_dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
    async_op: bool = False,
    backward_options: Options = None,
) -> Tensor:
    """``S(i) -> S(j)``: split j, exchange, concatenate i. Backward is the reverse exchange.

    ``V -> V`` unbinds `split_dim` and stacks at `concat_dim` instead. The split sizes say how many
    rows go to each rank and come from each. The other options are those of `all_reduce`.
    """
    options = (op_dtype, out_dtype, async_op, backward_options)
    cut, join = (split_dim, input_split_sizes), (concat_dim, output_split_sizes)
    return _apply("all_to_all", x, axis, src, dst, options, cut=cut, join=join)


def convert(
    x: Tensor,
    axis: object,
    *,
    src: Placement,
    dst: Placement,
    expert_mode: bool = False,
    op_dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
    async_op: bool = False,
    backward_options: Options = None,
) -> Tensor:
    """``I -> R``, ``R | I -> V | S(i)``, ``R -> P``: the same meaning, without communication.

    Backward sums for ``I -> R`` and gathers for ``I -> V | S(i)``. ``R -> I``, ``I -> P`` and
    ``V | S(i) -> P`` need `expert_mode`. The other options are those of `all_reduce`.
    """
    options = (op_dtype, out_dtype, async_op, backward_options)
    return _apply("convert", x, axis, src, dst, options, expert_mode=expert_mode)


def reinterpret(
    x: Tensor,
    axis: object,
    *,
    src: Placement,
    dst: Placement,
    expert_mode: bool = False,
    op_dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
    async_op: bool = False,
    backward_options: Options = None,
) -> Tensor:
    """``V -> P``, ``I -> V``: the same bytes with another meaning. Backward from I sums.

    ``R -> V | P | I`` and ``I -> R | P`` need `expert_mode`. The other options are those of
    `all_reduce`.
    """
    options = (op_dtype, out_dtype, async_op, backward_options)
    return _apply("reinterpret", x, axis, src, dst, options, expert_mode=expert_mode)


def redistribute(
    x: Tensor,
    axis: object,
    *,
    src: Placement,
    dst: Placement,
    op_dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
    async_op: bool = False,
    backward_options: Options = None,
) -> Tensor:
    """``any -> any``: whichever collective or `convert` keeps the meaning of `x`."""
    _require_tensor(x)
    function = conversions.route(conversions.normal(src, x.dim()), conversions.normal(dst, x.dim()))
    return _apply(function, x, axis, src, dst, (op_dtype, out_dtype, async_op, backward_options))


def invariant_to_replicate(x: Tensor, axis: object, **options: Any) -> Tensor:
    """``I -> R``, by `convert`."""
    return convert(x, axis, src=I, dst=R, **options)


def shard(x: Tensor, axis: object, *, src: Placement, dst: Placement, **options: Any) -> Tensor:
    """``R | I -> S(i)``, by `convert`."""
    if not isinstance(dst, S):
        raise ValueError(f"shard needs dst=S(dim), got {dst!r}")
    return convert(x, axis, src=src, dst=dst, **options)


def unshard(x: Tensor, axis: object, *, src: Placement, dst: Placement, **options: Any) -> Tensor:
    """``S(i) -> R | I``, by `all_gather`."""
    if not isinstance(src, S):
        raise ValueError(f"unshard needs src=S(dim), got {src!r}")
    return all_gather(x, axis, src=src, dst=dst, **options)


#: A dimension and the ranks' lengths along it, as the script gave them.
Split = tuple[int | None, Sequence[int] | None]


def _apply(
    function: str,
    x: Tensor,
    axis: object,
    src: Placement,
    dst: Placement,
    options: tuple[torch.dtype | None, torch.dtype | None, bool, Options],
    *,
    cut: Split = (None, None),
    join: Split = (None, None),
    expert_mode: bool = True,
    in_place: bool = False,
) -> Tensor:
    _require_tensor(x)
    src, dst = conversions.normal(src, x.dim()), conversions.normal(dst, x.dim())
    row = conversions.find(function, src, dst, expert_mode)
    group = type_checking.axis_group_of(_unbatched(x), axis)
    cuts, joins = _layouts(row.forward, x, group, src, dst, cut, join)
    step = CollectiveStep(row.forward, row.backward, cuts, joins, *options)
    _check_options(step.op_dtype, step.out_dtype, step.backward_options)
    stacked, unbound = joins.dim if joins.stacked else None, cuts.dim if cuts.stacked else None
    conversion = Conversion(function, src, dst, row, stacked, unbound)
    try:
        return type_checking.apply(conversion, step, axis, group, in_place, x)
    except SpmdTypeError as failure:
        raise type_errors.without_frames(failure)  # noqa: B904


def _unbatched(x: Tensor) -> Tensor:
    return _torch.unwrapped(x) if _torch.is_transforming() else x


def _require_tensor(x: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"expected a tensor, got {type(x).__name__}")
    if not torch.compiler.is_compiling() and _torch.is_dtensor(x):
        raise SpmdTypeError("a DTensor has placements. Redistribute it, or pass its to_local().")


def _layouts(
    op: str, x: Tensor, group: AxisGroup, src: Placement, dst: Placement, cut: Split, join: Split
) -> tuple[ShardLayout, ShardLayout]:
    cuts = joins = ShardLayout()
    if op == EXCHANGE and (cut[1] is not None or join[1] is not None):
        return _uneven_exchange(x, group, src, dst, cut, join)
    stacks = not (isinstance(src, S) or isinstance(dst, S))
    if op in (SCATTER, PICK, EXCHANGE):
        cuts = _described(dst, cut, stacks, x.dim(), group)
        length = x.shape[cuts.dim]
        if op == PICK and not stacks and length % group.size:
            chunk = -(-length // group.size)
            sizes = [max(min(chunk, length - k * chunk), 0) for k in range(group.size)]
            cuts = ShardLayout(cuts.dim, False, tuple(sizes))
        if cuts.sizes is not None and sum(cuts.sizes) != length:
            raise ValueError(f"split_sizes {list(cuts.sizes)} do not add up to {length}")
        if cuts.sizes is None and (length != group.size if stacks else length % group.size):
            raise ValueError(
                f"dimension {cuts.dim} of a tensor of shape {list(x.shape)} has to be "
                f"{'' if stacks else 'a multiple of '}{group.size}, the size of the axis"
            )
    if op in (GATHER, PLACE, EXCHANGE):
        joins = _described(src, join, stacks, x.dim() + (stacks and op != EXCHANGE), group)
    return _even(cuts, x, group, False), _even(joins, x, group, True)


def _described(
    placement: Placement, given: Split, stacks: bool, ndim: int, group: AxisGroup
) -> ShardLayout:
    dim, sizes = given
    if isinstance(placement, S):
        if dim is not None and conversions.dimension(dim, ndim) != placement.dim:
            raise ValueError(f"dimension {dim} was given beside {placement}. Leave it out.")
        dim = placement.dim
    if sizes is not None and stacks:
        raise ValueError("split_sizes needs S(dim). Values that are stacked have one shape.")
    lengths = None if sizes is None else _sizes(sizes, group)
    return ShardLayout(conversions.dimension(dim or 0, ndim), stacks, lengths)


def _sizes(sizes: Sequence[int], group: AxisGroup) -> tuple[int, ...]:
    lengths = tuple([int(size) for size in sizes])
    if len(lengths) != group.size or min(lengths) < 0:
        raise ValueError(f"expected a length for each of {group.size} ranks, got {list(lengths)}")
    return lengths


def _even(layout: ShardLayout, x: Tensor, group: AxisGroup, is_own: bool) -> ShardLayout:
    """Without sizes if they are equal. With `is_own`, `x` is one of the shards."""
    if layout.sizes is None:
        return layout
    equal = min(layout.sizes) == max(layout.sizes)
    index = 0 if equal else _own_index(x, group, layout.sizes)
    if is_own and x.shape[layout.dim] != layout.sizes[index]:
        raise ValueError(
            f"split_sizes gives this rank {layout.sizes[index]}, and it has {x.shape[layout.dim]}"
        )
    return ShardLayout(layout.dim) if equal else layout


def _own_index(x: Tensor, group: AxisGroup, sizes: Sequence[int]) -> int:
    index = group.rank(_unbatched(x))
    if not isinstance(index, int):
        raise ValueError(
            "with remote tensors or simulated ranks, a collective takes one shape on all ranks, "
            f"and these shards are {list(sizes)}. Pad it, or make this call in each rank's own "
            "process, as a remote function does."
        )
    return index


def _uneven_exchange(
    x: Tensor, group: AxisGroup, src: Placement, dst: Placement, cut: Split, join: Split
) -> tuple[ShardLayout, ShardLayout]:
    for side, (dim, _) in ((dst, cut), (src, join)):
        if _described(side, (dim, None), False, x.dim(), group).dim:
            raise ValueError("all_to_all takes split sizes only along dimension 0")
    even = (len(x) // group.size,) * group.size
    sent, received = [even if sizes is None else _sizes(sizes, group) for _, sizes in (cut, join)]
    if sum(sent) != len(x):
        raise ValueError(f"input_split_sizes {list(sent)} do not add up to {len(x)}")
    if sent == received == even:
        return ShardLayout(), ShardLayout()
    _own_index(x, group, sent if sent != even else received)
    return ShardLayout(0, False, sent), ShardLayout(0, False, received)


def _check_options(op_dtype: object, out_dtype: object, backward: Options) -> None:
    for name, dtype in (("op_dtype", op_dtype), ("out_dtype", out_dtype)):
        if dtype is not None and not isinstance(dtype, torch.dtype):
            raise TypeError(f"{name} must be a torch.dtype, got {dtype!r}")
    if backward is not None:
        for key in backward:
            if key not in _BACKWARD_OPTIONS:
                raise ValueError(f"backward_options takes {_BACKWARD_OPTIONS}, and got {key!r}")
        deeper = backward.get("backward_options")
        _check_options(backward.get("op_dtype"), backward.get("out_dtype"), deeper)
