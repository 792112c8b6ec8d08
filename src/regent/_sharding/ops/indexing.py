"""Reading and writing at positions that tensors give, and searching for positions.

Dimensions that are not indexed shard through. One that is indexed can be split too: every rank
then sees all the indices, and reads or writes only the positions that it owns. The indices can
be split instead by a read, and by a write that accumulates, which leaves partial sums.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch

from regent._ir.schemas import NamedArgs
from regent._ir.specs import Spec
from regent._sharding.rank_context import Shard
from regent._sharding.rule import Call, Dim, Factors, labels, rule

_MASKS = (torch.bool, torch.uint8)
#: For calls on scalars, whose dimensions do not line up and which have nothing to split.
_WHOLE = Factors([], [None])


class _IndexedDim(NamedTuple):
    """A dimension of ``self`` that an integer tensor indexes. It is that dimension's label."""

    dim: int
    #: The tensor's position in ``indices``, or None if it is the argument ``index``.
    slot: int | None
    #: Whether negative positions count from the end.
    wraps: bool


def _localize(
    targets: Sequence[_IndexedDim], shard: Shard, args: NamedArgs, *, spare: bool
) -> tuple[NamedArgs, torch.Tensor]:
    """The arguments with local positions in them, and which positions are this rank's.

    The others become some valid position, or with `spare` the one after the last. What is out
    of range stays so, and the kernel raises.
    """
    args, owned = dict(args), []
    for target in targets:
        index = (args["index"] if target.slot is None else args["indices"][target.slot]).long()
        size, held = shard.inputs[0].shape[target.dim], shard.size(target)
        position = torch.where(index < 0, index + size, index) if target.wraps else index
        local, here = shard.locate(target, position)
        if spare:
            local = local.masked_fill_(~here, held)
            index = torch.where(index < 0, index.clamp(max=-held - 2), index.clamp(min=held + 1))
        local = torch.where((position >= 0) & (position < size), local, index)
        if target.slot is None:
            args["index"] = local
        else:
            args["indices"] = [*args["indices"]]
            args["indices"][target.slot] = local
        owned.append(here.to(args["self"].device))
    return args, reduce(torch.logical_and, owned)


def _read_owned(
    targets: Sequence[_IndexedDim], trailing: int, shard: Shard, args: NamedArgs
) -> torch.Tensor:
    """Zeros stand for what other ranks own. `trailing` dimensions follow those of the indices."""
    if not (split := list(filter(shard.is_split, targets))):
        return shard.kernel(args)
    args, here = _localize(split, shard, args, spare=False)
    return shard.kernel(args).masked_fill_(~here.reshape(here.shape + (1,) * trailing), 0)


def _write_owned(targets: Sequence[_IndexedDim], shard: Shard, args: NamedArgs) -> torch.Tensor:
    """What other ranks own is written to a spare position. Filtering it out would need a sync."""
    if not (split := list(filter(shard.is_split, targets))):
        return shard.kernel(args)
    args, _ = _localize(split, shard, args, spare=True)
    local, dims = args["self"], {target.dim for target in split}
    inner = tuple(slice(size) for size in local.shape)
    args["self"] = local.new_zeros([size + (dim in dims) for dim, size in enumerate(local.shape)])
    args["self"][inner].copy_(local)
    if "out" in args:
        args["out"] = torch.empty_like(args["self"])
    return shard.kernel(args)[inner]


def _along(call: Call) -> tuple[_IndexedDim, list[Dim]]:
    """The one indexed dimension, and labels for ``self``."""
    dims = labels(call["self"])
    target = _IndexedDim(call["dim"] % len(dims), None, wraps=call.name == "index_fill")
    dims[target.dim] = target
    return target, dims


def _replaced(dims: Sequence[Dim], target: _IndexedDim, label: Dim) -> list[Dim]:
    return [label if dim == target else dim for dim in dims]


@rule("index_select")
def _index_select(call: Call) -> Factors:
    if not call["self"].shape:
        return _WHOLE
    target, dims = _along(call)
    index = ["i"] * len(call["index"].shape)
    output = _replaced(dims, target, "i" if index else None)
    local = partial(_read_owned, [target], len(dims) - 1 - target.dim)
    return Factors([dims, index], [output], [["self"]], local=local, assisted=[target])


@rule("index_add", "index_copy", "index_reduce", "index_fill")
def _index_write(call: Call) -> Factors:
    base, source = call["self"], call.get("source")
    if not base.shape or (source and len(source.shape) != len(base.shape)):
        return _WHOLE
    target, dims = _along(call)
    accumulates = call.name == "index_add"
    updates = "i" if accumulates and call["index"].shape else None
    inputs: dict[str, list[Dim]] = {
        "self": dims,
        "index": [updates] * len(call["index"].shape),
        "source": _replaced(dims, target, updates),
    }
    term = "value" if call.name == "index_fill" else "source"
    return Factors(
        inputs,
        [dims],
        [["self", term]] if call.name != "index_reduce" and term in call.operand_names else (),
        once=["self"] if accumulates else (),
        local=partial(_write_owned, [target]),
        assisted=[target],
    )


def _aligned(call: Call) -> tuple[_IndexedDim, list[Dim]] | None:
    """As `_along`, for gathers and scatters, whose indices may cover only a corner of the rest."""
    shapes = [spec.shape for spec in call.operands]
    if not shapes[0] or len(set(map(len, shapes))) > 1:
        return None
    target, dims = _along(call)
    extents = zip(dims, zip(*shapes, strict=True), strict=True)
    return target, [dim if dim == target or len(set(s)) == 1 else None for dim, s in extents]


@rule("gather")
def _gather(call: Call) -> Factors:
    if (aligned := _aligned(call)) is None:
        return _WHOLE
    target, dims = aligned
    index = _replaced(dims, target, "i")
    local = partial(_read_owned, [target], 0)
    return Factors([dims, index], [index], [["self"]], local=local, assisted=[target])


@rule("scatter", "scatter_add", "scatter_reduce")
def _scatter(call: Call) -> Factors:
    if (aligned := _aligned(call)) is None:
        return _WHOLE
    target, dims = aligned
    how = "add" if call.name == "scatter_add" else call.get("reduce")
    adds = how in ("add", "sum")
    lengths = {spec.shape[target.dim] for spec in call.operands[1:]}
    accumulates = adds and call.get("include_self", True) and len(lengths) == 1
    index = _replaced(dims, target, "i" if accumulates else None)
    return Factors(
        {"self": dims, "index": index, "src": index},
        [dims],
        [["self", "src"]] if (adds or how is None) and not call.get("value") else (),
        once=["self"] if accumulates else (),
        local=partial(_write_owned, [target]),
        assisted=[target],
    )


class _IndexLabels(NamedTuple):
    """Labels for ``self[indices]``."""

    base: list[Dim]
    #: For each tensor among the indices.
    indices: list[list[Dim]]
    #: For what is selected, in which the broadcast indices take up the dimensions `landing`.
    selected: list[Dim]
    landing: range
    targets: list[_IndexedDim]
    #: The dimensions of ``self`` that are indexed, by masks too.
    indexed: list[int]


def _selection(call: Call, split_indices: bool) -> _IndexLabels | None:
    given: list[Spec | None] = call["indices"]
    tensors = [index for index in given if index]
    masks = [index for index in tensors if index.dtype in _MASKS]
    if not tensors or any(not mask.shape for mask in masks):
        return None
    base, dim = labels(call["self"]), 0
    targets: list[_IndexedDim] = []
    indexed: list[int] = []
    for slot, index in enumerate(given):
        width = len(index.shape) if index in masks else 1
        if index in masks:
            base[dim : dim + width] = [None] * width
        elif index:
            targets.append(_IndexedDim(dim, slot, wraps=True))
            base[dim] = targets[-1]
        indexed += range(dim, dim + width) if index else ()
        dim += width
    ndim = max(1 if index in masks else len(index.shape) for index in tensors)
    # A mask stands for its true positions, which line up with no dimension of it.
    labelled = split_indices and not masks

    def broadcast(count: int) -> list[Dim]:
        return [("i", dim) if labelled else None for dim in range(-count, 0)]

    start = indexed[0] if indexed[-1] - indexed[0] < len(indexed) else 0  # Unless adjacent, first.
    rest = [label for dim, label in enumerate(base) if dim not in indexed]
    selected = [*rest[:start], *broadcast(ndim), *rest[start:]]
    indices = [broadcast(len(index.shape)) for index in tensors]
    return _IndexLabels(base, indices, selected, range(start, start + ndim), targets, indexed)


@rule("index.Tensor", "_unsafe_index.Tensor")
def _index(call: Call) -> Factors | None:
    if (found := _selection(call, split_indices=True)) is None:
        return None
    local = partial(_read_owned, found.targets, len(call.output.shape) - found.landing.stop)
    inputs = [found.base, *found.indices]
    options: dict[str, Any] = {"assisted": found.targets, "successors": _successors(call, found)}
    return Factors(inputs, [found.selected], [["self"]], local=local, **options)


def _successors(call: Call, found: _IndexLabels) -> dict[Hashable, Hashable]:
    """A mask that is looked up at every row, as in ``mask[batch, key]``, stays split by rows.

    Booleans cannot stay pending, so it takes one collective either way. A whole result would make
    every rank hold the attention mask of the whole batch.
    """
    base = call["self"]
    if base.dtype != torch.bool or call.output.numel < base.numel:
        return {}
    successors: dict[Hashable, Hashable] = {}
    for target in found.targets:
        shape, size = call["indices"][target.slot].shape, base.shape[target.dim]
        if size in shape and math.prod(shape) == size:
            successors[target] = ("i", shape.index(size) - len(shape))
    return successors


@rule("index_put", "_index_put_impl", "_unsafe_index_put")
def _index_put(call: Call) -> Factors | None:
    accumulates, shape = call["accumulate"], call["values"].shape
    if (found := _selection(call, split_indices=accumulates)) is None:
        return None
    base, indices = found.base, found.indices
    values = [
        found.selected[d] if -d <= len(found.selected) else None for d in range(-len(shape), 0)
    ]
    if len(indices) == 1 and not found.targets:
        at = found.landing.start - len(found.selected)
        if -at > len(shape) or shape[at] == 1:  # One value for all of a mask: split both alike.
            base = labels(call["self"])
            indices = [[base[dim] for dim in found.indexed]]
    return Factors(
        [base, *indices, values],
        [base],
        [["self", "values"]],
        once=["self"] if accumulates else (),
        local=partial(_write_owned, found.targets) if found.targets else None,
        assisted=found.targets,
    )


@rule("searchsorted.Tensor")
def _searchsorted(call: Call) -> Factors:
    sequence, dims = call["sorted_sequence"], labels(call["self"])
    rows = labels(sequence, without=[-1])
    return Factors({"sorted_sequence": rows, "sorter": rows, "self": dims}, [dims])


@rule("take")
def _take(call: Call) -> Factors:
    dims = labels(call["index"])
    return Factors({"index": dims}, [dims], [["self"]])
