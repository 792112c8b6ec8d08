"""Skip the rules for a call on rows that the step has made before, as most layers' calls are."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from regent import _torch
from regent._parallel.pipeline.whole_batch.arguments import UnsupportedArgument, tensors_of
from regent._parallel.pipeline.whole_batch.dependence import Dependence, RowOrder, Rows
from regent._parallel.pipeline.whole_batch.dispatch_mode import DependenceMode, storage_key
from regent._parallel.pipeline.whole_batch.sizes import TrackedSize
from regent._torch.dispatch import call_without

_LITERALS = {int, float, bool, str, type(None), type(...), torch.dtype, torch.device}


def cache_key(
    tracker: DependenceMode, function: object, args: object, kwargs: Mapping[str, object]
) -> Hashable | None:
    """All that decides the dependence of the results. None if the call is not one to skip."""
    home = getattr(function, "__module__", None) or "torch"
    # A gradient depends on a graph, which its arguments do not show.
    if not home.startswith("torch") or home.startswith("torch.autograd") or tracker.is_in_backward:
        return None
    try:
        named = tuple([(key, _token(tracker, item)) for key, item in kwargs.items()])
        return function, tracker.rows, tracker.per_microbatch, _token(tracker, args), named
    except UnsupportedArgument:
        return None


def _token(tracker: DependenceMode, item: object) -> Hashable:
    kind = type(item)
    if kind in _LITERALS:
        return kind, item
    if isinstance(item, Tensor):
        record = tracker.record(item)
        found, storage = tracker.current(record), record.storage
        if not _is_plain(found) or storage.is_zero or not storage.order.is_plain:
            raise UnsupportedArgument
        return item.shape, item.dtype, found, storage.is_replayable, storage.order
    if isinstance(item, tuple | list):
        return kind, *[_token(tracker, each) for each in item]
    if isinstance(item, slice):
        return slice, _token(tracker, (item.start, item.stop, item.step))
    if isinstance(item, TrackedSize):
        return TrackedSize, item, item.whole
    raise UnsupportedArgument


def _is_plain(found: Dependence) -> bool:
    return found is None or (type(found) is Rows and found.selection is None)


def store(tracker: DependenceMode, key: Hashable, result: object) -> None:
    records = [tracker.record(tensor) for tensor in tensors_of(result)]
    found = [tracker.current(record) for record in records]
    is_ordered = all(record.storage.order == RowOrder() for record in records)
    if found and is_ordered and all(map(_is_plain, found)) and not tracker.writes:
        tracker.batch.call_cache[key] = found


def run_cached(
    tracker: DependenceMode, found: list[Dependence], func: Any, args: Any, kwargs: Any
) -> object:
    """Make the call past the dispatch mode, and give its results the dependence that was stored."""
    tracker.is_paused = True
    try:
        result = call_without(tracker, func, args, kwargs)
    finally:
        tracker.is_paused = False
    with _torch.no_overrides():
        operands = {storage_key(tensor): tensor for tensor in tensors_of(args)}
        for output, dependence in zip(tensors_of(result), found, strict=True):
            if not tracker.knows(output):
                base = operands.get(storage_key(output))
                storage = None if base is None else tracker.record(base).storage
                tracker.add(output, dependence, storage)
    return result
