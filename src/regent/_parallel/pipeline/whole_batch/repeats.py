"""Skip the rules for a call on rows that the step has made before, as most layers' calls are."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from regent import _torch
from regent._parallel.pipeline.whole_batch.arguments import leaves
from regent._parallel.pipeline.whole_batch.dependence import Dependence, Order, Rows
from regent._parallel.pipeline.whole_batch.sizes import Size
from regent._parallel.pipeline.whole_batch.tracking import Tracker, storage_key
from regent._torch.dispatch import call_without

_LITERALS = {int, float, bool, str, type(None), type(...), torch.dtype, torch.device}


class _Unusual(Exception):
    """The call needs more than its results classified."""


def signature_of(tracker: Tracker, function: Any, args: Any, kwargs: Any) -> Hashable | None:
    """All that decides the dependence of the results. None if the call is not one to skip."""
    home = getattr(function, "__module__", None) or "torch"
    # A gradient depends on a graph, which its arguments' signature does not show.
    if not home.startswith("torch") or home.startswith("torch.autograd") or tracker.is_in_backward:
        return None
    try:
        named = tuple([(key, _token(tracker, item)) for key, item in kwargs.items()])
        return function, tracker.rows, tracker.per_microbatch, _token(tracker, args), named
    except _Unusual:
        return None


def _token(tracker: Tracker, item: Any) -> Any:
    kind = type(item)
    if kind in _LITERALS:
        return kind, item
    if isinstance(item, torch.Tensor):
        value = tracker.value(item)
        found, storage = tracker.now(value), value.storage
        if not _is_plain(found) or storage.is_zero or not storage.order.is_plain:
            raise _Unusual
        return item.shape, item.dtype, found, storage.is_replayable, storage.order
    if isinstance(item, tuple | list):
        return kind, *[_token(tracker, each) for each in item]
    if kind is slice:
        return slice, _token(tracker, (item.start, item.stop, item.step))
    if isinstance(item, Size):
        return Size, item, item.whole
    raise _Unusual


def _is_plain(found: Dependence) -> bool:
    return found is None or (type(found) is Rows and found.selection is None)


def remember(tracker: Tracker, signature: Hashable, result: Any) -> None:
    values = [tracker.value(tensor) for tensor in leaves([result])]
    found = [tracker.now(value) for value in values]
    is_ordered = all(value.storage.order == Order() for value in values)
    if found and is_ordered and all(map(_is_plain, found)) and not tracker.writes:
        tracker.batch.repeats[signature] = found


def repeat(
    tracker: Tracker, found: list[Dependence], function: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """`found` is what was remembered."""
    tracker.is_paused = True
    try:
        result = call_without(tracker, function, args, kwargs)
    finally:
        tracker.is_paused = False
    with _torch.no_overrides():
        operands = {storage_key(tensor): tensor for tensor in leaves(args)}
        for output, dependence in zip(leaves([result]), found, strict=True):
            if not tracker.knows(output):
                base = operands.get(storage_key(output))
                tracker.add(
                    output, dependence, None if base is None else tracker.value(base).storage
                )
    return result
