"""See what a torch function would do with two rows, where a microbatch has one.

A dimension of size 1 broadcasts, and a reshape could put it anywhere, so its operators do not show
which way a single row went. The function is tried once for each signature, on meta tensors.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from regent._parallel.pipeline.whole_batch.arguments import UnsupportedArgument, mapped, tensors_of
from regent._parallel.pipeline.whole_batch.dependence import Dependence, Mixed, Rows, Term, mixed
from regent._parallel.pipeline.whole_batch.dispatch_mode import DependenceMode, WholeBatch
from regent._parallel.pipeline.whole_batch.sizes import TrackedSize, plain
from regent._tensor.activation import Activation

_MAX_KEPT = 4096
_results: dict[object, list[Dependence]] = {}


class _Doubled(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    rows: Rows | None
    is_zero: bool


def with_two_rows(
    tracker: DependenceMode, function: Callable[..., object], arguments: object, writes: bool
) -> list[Dependence]:
    """The dependence of each result, with None where this shows nothing."""
    try:
        doubled = mapped(functools.partial(_doubled, tracker), arguments)
    except UnsupportedArgument:
        return []
    key = function, repr(doubled), tracker.batch.rows
    if key not in _results:
        if len(_results) > _MAX_KEPT:
            _results.clear()
        with tracker.paused():
            _results[key] = _tried(function, doubled, writes, tracker.batch.rows)
    return [mixed(of.why, of.lacks_count) if isinstance(of, Mixed) else of for of in _results[key]]


def _doubled(tracker: DependenceMode, item: object) -> object:
    if isinstance(item, TrackedSize):
        if item.whole is None or (item.whole - plain(item)) % (tracker.batch.rows - 1):
            raise UnsupportedArgument
        return plain(item) + (item.whole - plain(item)) // (tracker.batch.rows - 1)
    if not isinstance(item, Tensor):
        return 1.0 if type(item) is float else item
    rows, storage, shape = tracker.dependence(item), tracker.record(item).storage, list(item.shape)
    if rows is not None:
        is_plain = storage.order.is_plain
        if not (isinstance(rows, Rows) and len(rows.dims) == 1 and is_plain) or rows.selection:
            raise UnsupportedArgument
        shape[rows.dims[0][0]] *= 2
    return _Doubled(tuple(shape), item.dtype, rows, storage.is_zero)


def _tried(
    function: Callable[..., object], arguments: object, writes: bool, rows: int
) -> list[Dependence]:
    tracker = DependenceMode(WholeBatch(2 * rows, per_microbatch=False), 0, 2, None)

    def made(item: object) -> object:
        if not isinstance(item, _Doubled):
            return torch.device("meta") if isinstance(item, torch.device) else item
        tensor = torch.empty(item.shape, dtype=item.dtype, device="meta")
        tracker.add(tensor, item.rows).storage.is_zero = item.is_zero
        return tensor

    # It may need data, or have a size that was not followed.
    with contextlib.suppress(Exception), Activation(None), warnings.catch_warnings(action="ignore"):
        args, kwargs = mapped(made, arguments)
        with tracker:
            result = function(*args, **kwargs)
        found = [tracker.dependence(tensor) for tensor in tensors_of(args[0] if writes else result)]
        return [of if isinstance(of, Rows | Term | Mixed) else None for of in found]
    return []
