"""See what a torch function would do with two rows, where a microbatch has one.

A dimension of size 1 broadcasts, and a reshape could put it anywhere, so its operators do not show
which way a single row went. The function is tried once for each signature, on meta tensors.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from regent._parallel.pipeline.whole_batch.arguments import leaves, mapped
from regent._parallel.pipeline.whole_batch.dependence import Dependence, Mixed, Rows, Term, mixed
from regent._parallel.pipeline.whole_batch.sizes import Size, plain
from regent._parallel.pipeline.whole_batch.tracking import TrackedStorage, Tracker, WholeBatch
from regent._tensor.activation import Activation

_MAX_KEPT = 4096
_results: dict[Any, list[Dependence]] = {}


class _Doubled(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    rows: Rows | None
    is_zero: bool


class _CannotDouble(Exception):
    """What the call would be for two rows is not known."""


def with_two_rows(
    tracker: Tracker, function: Callable[..., Any], arguments: Any, writes: bool
) -> list[Dependence]:
    """The dependence of each result, with None where this shows nothing."""
    try:
        doubled = mapped(functools.partial(_doubled, tracker), arguments)
    except _CannotDouble:
        return []
    key = function, repr(doubled), tracker.batch.rows
    if key not in _results:
        if len(_results) > _MAX_KEPT:
            _results.clear()
        with tracker.paused():
            _results[key] = _tried(function, doubled, writes, tracker.batch.rows)
    return [mixed(of.why, of.lacks_count) if isinstance(of, Mixed) else of for of in _results[key]]


def _doubled(tracker: Tracker, item: Any) -> Any:
    if isinstance(item, Size):
        if item.whole is None:
            raise _CannotDouble
        more, rest = divmod(item.whole - plain(item), tracker.batch.rows - 1)
        if rest:
            raise _CannotDouble
        return plain(item) + more
    if not isinstance(item, torch.Tensor):
        return 1.0 if type(item) is float else item
    rows, shape = tracker.of(item), list(item.shape)
    if rows is not None:
        if not isinstance(rows, Rows) or len(rows.dims) != 1 or rows.selection:
            raise _CannotDouble
        if not tracker.value(item).storage.order.is_plain:
            raise _CannotDouble
        shape[rows.dims[0][0]] *= 2
    return _Doubled(tuple(shape), item.dtype, rows, tracker.value(item).storage.is_zero)


def _tried(function: Any, arguments: Any, writes: bool, rows: int) -> list[Dependence]:
    tracker = Tracker(WholeBatch(2 * rows, per_microbatch=False), 0, 2, None)

    def made(item: Any) -> Any:
        if not isinstance(item, _Doubled):
            return torch.device("meta") if isinstance(item, torch.device) else item
        tensor = torch.empty(item.shape, dtype=item.dtype, device="meta")
        tracker.add(tensor, item.rows, TrackedStorage(is_zero=item.is_zero))
        return tensor

    # It may need data, or have a size that was not followed.
    with contextlib.suppress(Exception), Activation(None), warnings.catch_warnings(action="ignore"):
        args, kwargs = mapped(made, arguments)
        with tracker:
            result = function(*args, **kwargs)
        found = [tracker.of(tensor) for tensor in leaves([args[0] if writes else result])]
        return [of if isinstance(of, Rows | Term | Mixed) else None for of in found]
    return []
