"""Operations on types alone, from which an ``spmd_typecheck`` hook is composed."""

from regent._spmd.rules import (
    NdimWithSpmdType,
    all_gather,
    all_reduce,
    all_to_all,
    convert,
    einsum,
    ignore,
    output,
    reduce_scatter,
    reinterpret,
)

__all__ = [
    "NdimWithSpmdType",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "convert",
    "einsum",
    "ignore",
    "output",
    "reduce_scatter",
    "reinterpret",
]
