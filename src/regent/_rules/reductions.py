"""Which reductions exist, what they accept, and the shapes and types that they give."""

from __future__ import annotations

import torch

from regent._base.grid import Grid
from regent._rules.specs import Spec
from regent._rules.types import Types, varying_on

REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "stack")


def collective_kind(reduction: str, scatter: bool) -> str:
    if reduction == "stack":
        return "all_to_all" if scatter else "all_gather"
    return "reduce_scatter" if scatter else "all_reduce"


def reduced_shape(spec: Spec, size: int, reduction: str, scatter: bool) -> tuple[int, ...]:
    """The result's shape in a group of `size` ranks. Raises if the call is invalid."""
    if reduction not in REDUCTIONS:
        raise ValueError(f"unknown reduction {reduction!r}; choose one of {REDUCTIONS}")
    _check_dtype(spec.dtype, reduction)
    if scatter and spec.shape[:1] != (size,):
        raise TypeError(
            f"scatter=True hands one row to each of {size} ranks, so the tensor's first "
            f"dimension must be {size}, but it is {spec}. Reshape it to [{size}, ...]."
        )
    if reduction == "stack":
        return spec.shape if scatter else (size, *spec.shape)
    return spec.shape[1:] if scatter else spec.shape


def _check_dtype(dtype: torch.dtype, reduction: str) -> None:
    inexact = dtype.is_floating_point or dtype.is_complex
    if reduction == "avg" and not inexact:
        raise TypeError(f"cannot average {dtype}. Convert it to a floating dtype first.")
    if reduction in ("band", "bor", "bxor") and inexact:
        raise TypeError(f"{reduction!r} works on integers and booleans, not on {dtype}")
    wide_unsigned = dtype in (torch.uint16, torch.uint32, torch.uint64)
    storage_only = wide_unsigned or (inexact and dtype.itemsize == 1)
    if storage_only and reduction in ("sum", "avg", "product", "min", "max"):
        raise TypeError(f"PyTorch has little arithmetic for {dtype}. Convert it, or use 'stack'.")
    if reduction in ("min", "max") and dtype.is_complex:
        raise TypeError(f"{dtype} has no order, so it has no {reduction!r}")


def reduced_types(types: Types, grid: Grid, axes: tuple[int, ...], scatter: bool) -> Types:
    """R on the reduced axes, or V when each rank keeps a different piece."""
    reduced = varying_on(grid.shape, axes if scatter else ())
    return tuple(reduced[axis] if axis in axes else kind for axis, kind in enumerate(types))
