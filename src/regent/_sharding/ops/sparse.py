"""A sparse matrix times a dense one, split by entries, by the dense rows or by its columns."""

from __future__ import annotations

import torch

from regent._ir.kernels.sparse import sparse_mm
from regent._ir.schemas import NamedArgs
from regent._sharding.rule import RULES, Call, Dims, Factors, key_of
from regent._sharding.shard import Shard


def _own_columns(shard: Shard, args: NamedArgs) -> object:
    """Only the entries that meet this rank's rows. One out of range stays, and raises."""
    if not shard.is_split("k"):
        return shard.kernel(args)
    rows, columns = args["indices"]
    local, here = shard.locate("k", columns)
    valid = (columns >= 0) & (columns < shard.inputs[2].shape[0])
    (kept,) = (here | ~valid).nonzero(as_tuple=True)
    indices = torch.stack([rows, torch.where(valid, local, columns)])
    return shard.kernel(args | {"indices": indices[:, kept], "values": args["values"][kept]})


def _product(call: Call) -> Factors:
    inputs: list[Dims] = [[None, "entry"], ["entry"], ["k", "n"]]
    linear = [["values"], ["dense"]]
    return Factors(inputs, [[None, "n"]], linear, local=_own_columns, assisted=["k"])


RULES[key_of(sparse_mm)] = _product
