"""Tensors made in the image of another. They are split as it is, so that gradients and
optimizer state stay beside their parameter."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from regent._ir.layout import dense_strides
from regent._sharding.rank_context import Shard
from regent._sharding.rule import Call, Factors, Rule, labels, rule, table

table(dict.fromkeys(("empty_like", "zeros_like", "ones_like", "full_like"), Rule("... -> ...")))


@rule("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full")
def _new(call: Call) -> Factors | None:
    pattern = call["self"]
    if tuple(call["size"]) != pattern.shape:
        return None
    dims = labels(pattern)
    return Factors([dims], [dims], rewrite=partial(_local_layout, call.get("stride")))


def _local_layout(strides: Sequence[int] | None, shard: Shard) -> dict[str, object]:
    size = shard.shape()
    if strides is None:
        return {"size": size}
    return {"size": size, "stride": list(dense_strides(size, strides))}
