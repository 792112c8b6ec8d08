"""Hand out sizes from shapes, and see where the rows are in shapes that are made of sizes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from regent._train.pipeline.whole_batch.arguments import leaves
from regent._train.pipeline.whole_batch.contributions import Contributions
from regent._train.pipeline.whole_batch.dependence import Dependence, Rows, Selection, mixed
from regent._train.pipeline.whole_batch.reads import caller
from regent._train.pipeline.whole_batch.sizes import Size, plain, whole_of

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
    if not isinstance(contributions.tracker.of(tensor), Rows) or not (frame := caller(False)):
        return result
    shape = shape_of(contributions, tensor)
    if name == "__len__":
        contributions.reads.add(result, whole_of(shape[0]))
        return result
    contributions.reads.sized.add(frame.f_code)
    if name in ("numel", "nelement"):
        return functools.reduce(operator.mul, shape, 1)
    return shape if dim is None else shape[dim]


def of_reshaped_row(
    name: str, output: torch.Tensor, found: Dependence, source: Dependence, args: Any, kwargs: Any
) -> Dependence:
    """Shapes do not show where a single row goes, but the arguments do."""
    if not (isinstance(found, Rows) and isinstance(source, Rows) and found.dims and source.dims):
        return found
    if name == "flatten":
        given = dict(zip(("start_dim", "end_dim"), args[1:], strict=False)) | kwargs
        ndim, at = args[0].dim(), source.dims[0][0] + args[0].dim()
        first, last = given.get("start_dim", 0) % ndim, given.get("end_dim", -1) % ndim
        dims = [at if at < first else max(first, at - (last - first))]
    else:
        shape = leaves(args[1:], int)
        dims = [at for at, size in enumerate(shape) if isinstance(size, Size)]
        dims = dims or [at for at, size in enumerate(shape) if size == -1]
    start = math.prod(output.shape[: found.dims[0][0]]) * found.dims[0][1]
    for dim in dims[:1]:
        repeats, rest = divmod(start, math.prod(output.shape[:dim]) or 1)
        if not rest and repeats and not output.shape[dim] % repeats:
            return Rows(((dim - output.dim(), repeats),), found.selection)
    return found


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
        return Rows(tuple(dims), None if is_known else Selection())
    if name in ("randperm", "eye"):
        return mixed(f"{name} relates the rows to each other")
    if name in _FILLING:
        return mixed("a number that depends on the microbatch is used", lacks_count=True)
    return None
