"""Embedding lookups, split by indices, by features or by vocabulary."""

from __future__ import annotations

import torch

from regent._ir.schemas import NamedArgs
from regent._sharding.rank_context import Shard
from regent._sharding.rule import Call, Dims, Factors, labels, rule


def _look_up(shard: Shard, args: NamedArgs) -> torch.Tensor:
    """Rows that another rank owns come out as zeros, so the ranks' results add up."""
    if not shard.is_split("vocabulary"):
        return shard.kernel(args)
    indices, size = args["indices"], shard.inputs[0].shape[0]
    local, here = shard.locate("vocabulary", indices)
    # What is out of range for the table is out of range for a shard of it, and the kernel raises.
    local = torch.where((indices >= 0) & (indices < size), local, indices)
    rows = shard.kernel(args | {"indices": local, "padding_idx": -1})
    return rows.masked_fill_(~here.unsqueeze(-1), 0)


@rule("embedding")
def _embedding(call: Call) -> Factors:
    tokens = labels(call["indices"])
    inputs: list[Dims] = [["vocabulary", "feature"], tokens]
    output = [*tokens, "feature"]
    return Factors(inputs, [output], [["weight"]], local=_look_up, assisted=["vocabulary"])


def _accumulate(shard: Shard, args: NamedArgs) -> torch.Tensor:
    """Padding, and rows that another rank owns, all go to one spare row, which is skipped."""
    if not shard.is_split("vocabulary"):
        return shard.kernel(args)
    indices, spare = args["indices"], shard.size("vocabulary")
    local, here = shard.locate("vocabulary", indices)
    local = local.masked_fill_(~here | (indices == args["padding_idx"]), spare)
    gradient = torch.ops.aten.embedding_dense_backward(
        args["grad_output"], local, spare + 1, spare, args["scale_grad_by_freq"]
    )
    return gradient[:spare]


@rule("embedding_dense_backward")
def _embedding_backward(call: Call) -> Factors | None:
    indices = call["indices"]
    if call["grad_output"].shape[:-1] != indices.shape:
        return None
    # A word's frequency is counted over all the indices.
    tokens = [None] * len(indices.shape) if call["scale_grad_by_freq"] else labels(indices)
    inputs = [[*tokens, "feature"], tokens]
    output = ["vocabulary", "feature"]
    return Factors(inputs, [output], [["grad_output"]], local=_accumulate, assisted=output[:1])
