"""Products. Batch and free dimensions shard through, and a contracted one gives partial sums."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.nn.functional import pad

from regent._rules.sharding.rule import SEPARATELY, Call, Dims, Factors, Rule, table
from regent._rules.sharding.shard import Shard


def _with_bias(left: Dims, right: Dims, out: Dims, call: Call, linear: bool = True) -> Factors:
    """``bias + left @ right``, where the bias broadcasts to the output."""
    bias = out[len(out) - len(call["self"].shape) :]
    return Factors([bias, left, right], [out], linear=[(1,), (2,)] if linear else (), once=[0])


table(
    {
        "mm": Rule("m k, k n -> m n", linear=SEPARATELY),
        "bmm": Rule("b m k, b k n -> b m n", linear=SEPARATELY),
        "mv": Rule("m k, k -> m", linear=SEPARATELY),
        "dot": Rule("k, k ->", linear=SEPARATELY),
        "vdot": Rule("k, k ->", linear=SEPARATELY),
        "addmm": partial(_with_bias, "mk", "kn", "mn"),
        "addmv": partial(_with_bias, "mk", "k", "m"),
        "addr": partial(_with_bias, "m", "n", "mn"),
        "addbmm": partial(_with_bias, "bmk", "bkn", "mn"),
        "baddbmm": partial(_with_bias, "bmk", "bkn", "bmn"),
        "_addmm_activation": partial(_with_bias, ("m", None), (None, "n"), "mn", linear=False),
    }
)


def _padded_int_mm(shard: Shard, args: dict[str, Any]) -> torch.Tensor:
    """CUDA's kernel wants over 16 rows and other sizes in multiples of 8, unlike a shard."""
    left, right = args["self"], args["mat2"]
    (m, k), n = left.shape, right.shape[1]
    if m > 16 and k % 8 == n % 8 == 0:
        return shard.kernel(args)
    left, right = pad(left, (0, -k % 8, 0, max(17 - m, 0))), pad(right, (0, -n % 8, 0, -k % 8))
    return torch.ops.aten._int_mm(left, right)[:m, :n]


table({"_int_mm": Rule("m k, k n -> m n", local=_padded_int_mm)})
