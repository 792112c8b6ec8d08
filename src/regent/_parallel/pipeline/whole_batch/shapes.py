"""Hand out sizes from shapes, and see where the rows are in shapes that are made of sizes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from regent._parallel.pipeline.whole_batch.contributions import Contributions
from regent._parallel.pipeline.whole_batch.dependence import (
    Dependence,
    MaskedElements,
    Mixed,
    Rows,
    mixed,
)
from regent._parallel.pipeline.whole_batch.reads import caller
from regent._parallel.pipeline.whole_batch.sizes import Size, plain, whole_of

#: The functions that take a shape.
SHAPING = {
    *("zeros", "ones", "empty", "full", "rand", "randn", "randint", "arange", "expand", "repeat"),
    *("new_zeros", "new_ones", "new_empty", "new_full", "broadcast_to", "view", "reshape"),
}
_FILLING = {"tensor", "as_tensor", "new_tensor", "full", "new_full"}


def shape_of(contributions: Contributions, tensor: torch.Tensor) -> torch.Size:
    """With a `Size` for the dimension that has the rows."""
    tracker = contributions.tracker
    rows, sizes = tracker.of(tensor), list(tensor.shape)
    if not isinstance(rows, Rows) or not rows.dims:
        return tensor.shape
    dim, whole = rows.dims[0][0], None
    if rows.selection is None and not sizes[dim] % tracker.rows:
        whole = sizes[dim] // tracker.rows * tracker.batch.rows
    sizes[dim] = contributions.reads.size(sizes[dim], whole)
    return torch.Size(sizes)


def measure(
    contributions: Contributions, name: str, tensor: torch.Tensor, result: Any, dim: int | None
) -> Any:
    """What ``shape``, ``size``, ``numel`` or ``len`` is to give in place of `result`."""
    found = contributions.tracker.of(tensor)
    if isinstance(found, Mixed) and name in ("numel", "__len__"):  # As of ``x.unique()``.
        contributions.reads.add_number(result, None)
    if not isinstance(found, Rows) or not (frame := caller(through_regent=False)):
        return result
    shape = shape_of(contributions, tensor)
    if name == "__len__":
        contributions.reads.add_number(result, whole_of(shape[0]))
        return result
    if name in ("numel", "nelement"):
        result = functools.reduce(operator.mul, shape, 1)
    else:
        result = shape if dim is None else shape[dim]
    contributions.reads.add_shape(frame, result)
    return result


def of_sized(name: str, output: torch.Tensor, args: Any, sizes: Sequence[Size]) -> Dependence:
    """The dependence of a tensor that is made of `sizes`, and of no rows."""
    shape = next((a for a in args if isinstance(a, tuple | list)), None)
    shape = [a for a in args if isinstance(a, int)] if shape is None else shape
    dims = [(at, 1) for at, size in enumerate(shape, -len(shape)) if isinstance(size, Size)]
    if name == "arange" and len(output) in map(plain, sizes):
        dims = [(-1, 1)]
    elif name not in SHAPING or len(shape) != output.dim():
        dims = []
    if len(dims) == 1:
        is_known = all(size.whole is not None for size in sizes)
        return Rows(tuple(dims), None if is_known else MaskedElements())
    if name in ("randperm", "eye", "linspace", "logspace", "getitem"):
        return mixed(f"{name} gives each row a value by its position")
    if name in _FILLING:
        return mixed("a number that depends on the microbatch is used", lacks_count=True)
    return None
