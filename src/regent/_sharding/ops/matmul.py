"""Products. Batch and free dimensions shard through, and a contracted one gives partial sums."""

from __future__ import annotations

from functools import partial

import torch
from torch.nn.functional import pad

from regent._ir.kernels.sparse import sparse_mm
from regent._ir.schemas import NamedArgs
from regent._sharding.rank_context import Shard
from regent._sharding.rule import RULES, SEPARATELY, Call, Dims, Factors, Rule, key_of, rule, table
from regent._sharding.scaling import is_moderate


def _with_bias(left: Dims, right: Dims, out: Dims, call: Call, linear: bool = True) -> Factors:
    """``bias + left @ right``, where the bias broadcasts to the output."""
    bias = out[len(out) - len(call["self"].shape) :]
    if not (is_moderate(call["alpha"]) and is_moderate(call["beta"])):  # Not term by term.
        left, right = ([dim if dim in out else None for dim in dims] for dims in (left, right))
    sets = [(1,), (2,)] if linear else ()
    return Factors([bias, left, right], [out], linear=sets, once=[0], work=2)


table(
    {
        "mm": Rule("m k, k n -> m n", linear=SEPARATELY, work=2),
        "bmm": Rule("b m k, b k n -> b m n", linear=SEPARATELY, work=2),
        "mv": Rule("m k, k -> m", linear=SEPARATELY, work=2),
        "dot": Rule("k, k ->", linear=SEPARATELY, work=2),
        "vdot": Rule("k, k ->", linear=SEPARATELY, work=2),
        "addmm": partial(_with_bias, "mk", "kn", "mn"),
        "addmv": partial(_with_bias, "mk", "k", "m"),
        "addr": partial(_with_bias, "m", "n", "mn"),
        "addbmm": partial(_with_bias, "bmk", "bkn", "mn"),
        "baddbmm": partial(_with_bias, "bmk", "bkn", "bmn"),
        "_addmm_activation": partial(_with_bias, ("m", None), (None, "n"), "mn", linear=False),
    }
)


def _padded_int_mm(shard: Shard, args: NamedArgs) -> torch.Tensor:
    """CUDA's kernel wants over 16 rows and other sizes in multiples of 8, unlike a shard."""
    left, right = args["self"], args["mat2"]
    (m, k), n = left.shape, right.shape[1]
    if m > 16 and k % 8 == n % 8 == 0:
        return shard.kernel(args)
    left, right = pad(left, (0, -k % 8, 0, max(17 - m, 0))), pad(right, (0, -n % 8, 0, -k % 8))
    return torch.ops.aten._int_mm(left, right)[:m, :n]


rule("_int_mm")(Rule("m k, k n -> m n", local=_padded_int_mm, work=2))


#: By the operands' ranks. The dimension that ``offs`` cuts into groups stays whole.
_GROUPED: dict[tuple[int, int], tuple[Dims, Dims, Dims]] = {
    (2, 3): ((None, "k"), "gkn", (None, "n")),
    (2, 2): (("m", None), (None, "n"), (None, "m", "n")),
    (3, 2): ((None, "m", "k"), ("k", None), ("m", None)),
    (3, 3): ("bmk", "bkn", "bmn"),
}


@rule("_grouped_mm")
def _grouped(call: Call) -> Factors | None:
    if call["bias"] is not None:
        return None
    left, right, out = _GROUPED[len(call["self"].shape), len(call["mat2"].shape)]
    return Factors([left, right], [out], linear=[(0,), (1,)], local=_own_groups, assisted=["g"])


def _aligned(x: torch.Tensor) -> torch.Tensor:
    """Matrices padded with zeros until rows and columns are multiples of 16 bytes."""
    rows, columns = (-size % (16 // x.itemsize) for size in x.shape[-2:])
    if not (rows or columns):
        return x
    if x.stride(-2) == 1:
        return pad(x.mT, (0, rows, 0, columns)).mT
    return pad(x, (0, columns, 0, rows))


def _own_groups(shard: Shard, args: NamedArgs) -> torch.Tensor:
    left, ends, shape = args["self"], args["offs"], shard.shape()

    def product(left: torch.Tensor, ends: torch.Tensor | None) -> torch.Tensor:
        operands = _aligned(left), _aligned(args["mat2"])
        padded = torch.ops.aten._grouped_mm(*operands, ends, None, args["out_dtype"])
        return padded[..., : shape[-2], : shape[-1]]

    if not shard.is_split("g"):
        return product(left, ends)
    # Bring the rows of this rank's groups to the front. It adds zero to the other rows.
    rows = torch.arange(len(left), dtype=ends.dtype, device=ends.device)
    _, here = shard.locate("g", torch.searchsorted(ends, rows, right=True))
    order = here.argsort(descending=True, stable=True)
    counts = ends.diff(prepend=ends.new_zeros(1))[shard.indices("g", ends.device)]
    found = product(left[order], counts.cumsum(0, dtype=ends.dtype))
    return found.new_empty(shape).index_copy_(0, order, found).masked_fill_(~here[:, None], 0)


def _own_columns(shard: Shard, args: NamedArgs) -> object:
    """Only the sparse entries that meet this rank's rows. One out of range stays, and raises."""
    if not shard.is_split("k"):
        return shard.kernel(args)
    rows, columns = args["indices"]
    local, here = shard.locate("k", columns)
    valid = (columns >= 0) & (columns < shard.inputs[2].shape[0])
    (kept,) = (here | ~valid).nonzero(as_tuple=True)
    indices = torch.stack([rows, torch.where(valid, local, columns)])
    return shard.kernel(args | {"indices": indices[:, kept], "values": args["values"][kept]})


RULES[key_of(sparse_mm)] = Rule(
    "_ entry, entry, k n -> _ n", linear=[["values"], ["dense"]], local=_own_columns, assisted=["k"]
)
