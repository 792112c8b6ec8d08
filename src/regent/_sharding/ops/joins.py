"""Operators that join tensors, cut them apart, reorder them or pad them.

The dimension that they work along stays whole, unless it is made of equal chunks. It is then
``(n h)`` and `h` can be split, so a fused QKV projection stays split by heads.
"""

from __future__ import annotations

from functools import partial

from regent._ir.specs import Spec
from regent._sharding.ops.views import LINEAR, labelled, view_rule
from regent._sharding.rank_context import Shard
from regent._sharding.rule import Call, Dim, DimFactor, Factors, labels, rule


def _joined(whole: Spec, dim: int, sizes: list[int]) -> tuple[list[Dim], list[Dim]]:
    """Labels for a tensor, and for its chunks of these sizes along `dim`."""
    joined, chunk = labels(whole, without=[dim]), labels(whole, without=[dim])
    if len(set(sizes)) == 1 and sizes[0]:
        joined[dim], chunk[dim] = [DimFactor(None, len(sizes)), DimFactor("h", sizes[0])], "h"
    return joined, chunk


@rule("cat")
def _cat(call: Call) -> Factors:
    output, dim = call.output, call["dim"]
    if not output.numel:
        return Factors([], [None])
    filled = {at: spec.shape[dim] for at, spec in enumerate(call.operands) if spec.numel}
    joined, chunk = _joined(output, dim, list(filled.values()))
    empty = labels(output, without=[dim])
    inputs = [
        chunk if spec.numel else [None] if spec.shape == (0,) else empty  # (0,) fits any shape.
        for spec in call.operands
    ]
    return Factors(inputs, [joined], [list(filled)])


def _chunk_sizes(name: str, dim: int, shard: Shard) -> dict[str, object]:
    sizes = [shard.shape(at)[dim] for at in range(len(shard.outputs))]
    return {name: sizes if name == "split_sizes" else sizes[0]}


@view_rule("split.Tensor", "split_with_sizes")
@rule("unsafe_split.Tensor", "unsafe_split_with_sizes")
def _split(call: Call) -> Factors:
    dim = call["dim"]
    joined, chunk = _joined(call["self"], dim, [spec.shape[dim] for spec in call.outputs if spec])
    name = "split_sizes" if "split_sizes" in call.args else "split_size"
    rewrite = partial(_chunk_sizes, name, dim) if "h" in chunk else None
    return Factors([joined], [chunk] * len(call.outputs), LINEAR, rewrite=rewrite)


@rule("stack")
def _stack(call: Call) -> Factors:
    stacked = labels(call.output, without=[call["dim"]])
    return Factors([labelled(stacked)] * len(call.operands), [stacked], [["tensors"]])


@view_rule("unbind.int")
def _unbind(call: Call) -> Factors:
    stacked = labels(call["self"], without=[call["dim"]])
    return Factors([stacked], [labelled(stacked)] * len(call.outputs), LINEAR)


@rule("flip", "roll")
def _reorder(call: Call) -> Factors:
    source = call["self"]
    flattens = call.name == "roll" and not call["dims"]
    dims = labels(source, without=range(len(source.shape)) if flattens else call["dims"])
    return Factors([dims], [dims], LINEAR)


@rule("repeat")
def _repeat(call: Call) -> Factors:
    shape, repeats = call["self"].shape, call["repeats"]
    dims = range(-len(shape), 0)
    tiled: list[Dim] = [[DimFactor(None, repeats[dim]), DimFactor(dim, shape[dim])] for dim in dims]
    return Factors([dims], [[None] * (len(repeats) - len(shape)) + tiled], LINEAR)


_EDGE_PADS = [f"{mode}_pad{n}d" for mode in ("reflection", "replication") for n in (1, 2, 3)]


@rule("constant_pad_nd", *_EDGE_PADS, *(f"{name}_backward" for name in _EDGE_PADS))
def _pad(call: Call) -> Factors:
    widths = call.get("pad", call.get("padding"))
    padded = [-1 - at // 2 for at, width in enumerate(widths) if width]
    dims = labels(call["self"], without=padded)
    return Factors([dims] * len(call.operands), [dims], () if call.get("value") else LINEAR)
