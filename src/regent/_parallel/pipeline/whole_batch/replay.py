"""Compute for the whole batch what a microbatch has computed from its data alone.

The first backward needs the number of labels in the whole batch, before the other microbatches have
run. So the calls that involve no parameter are kept, and those that lead to a count are run again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from regent._parallel.pipeline.transfers import send
from regent._parallel.pipeline.whole_batch.arguments import leaves, mapped
from regent._parallel.pipeline.whole_batch.sizes import Size
from regent._parallel.pipeline.whole_batch.tracking import TrackedStorage, TrackedTensor
from regent._tensor.places import Place


class Pattern(NamedTuple):
    """A tensor that lends only its shape and dtype, as to ``expand_as``."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class _TapedCall(NamedTuple):
    function: Callable[..., Any]
    #: Positional and keyword, with a `TrackedTensor` or a `Pattern` for each tensor.
    arguments: Any
    results: list[TrackedTensor]
    written: set[TrackedStorage]


class _NotReplayable(Exception):
    """The whole batch's value cannot be computed."""


class Tape:
    def __init__(self) -> None:
        #: For each tensor of the microbatch, what gives the whole batch's on a mesh.
        self.inputs: dict[TrackedTensor, Callable[[Place], torch.Tensor]] = {}
        self._calls: list[_TapedCall] = []

    def add(
        self,
        function: Callable[..., Any],
        arguments: Any,
        results: list[TrackedTensor],
        written: Iterable[TrackedStorage],
    ) -> None:
        self._calls.append(call := _TapedCall(function, arguments, results, set(written)))
        for storage in call.written.union(value.storage for value in results):
            storage.is_replayable = True

    def clear(self) -> None:
        self.inputs.clear()
        self._calls.clear()

    def whole(self, value: TrackedTensor, place: Place) -> torch.Tensor | None:
        """None if it depends on a parameter, on chance, or on a size that was not followed."""
        if not value.storage.is_replayable:
            return None
        needed: set[TrackedTensor | TrackedStorage] = {value, value.storage}
        calls = []
        for call in reversed(self._calls):
            if not needed.isdisjoint((*call.results, *call.written)):
                operands = leaves(call.arguments, TrackedTensor)
                needed.update(operands, (each.storage for each in operands))
                calls.append(call)
        known: dict[TrackedTensor, torch.Tensor] = {}
        fill = functools.partial(self._filled, known, place)
        try:
            for call in reversed(calls):
                args, kwargs = mapped(fill, call.arguments)
                results = leaves([call.function(*args, **kwargs)])
                known.update(zip(call.results, results, strict=True))
            return fill(value)
        except (_NotReplayable, RuntimeError, IndexError, ValueError):
            return None

    def _filled(self, known: dict[TrackedTensor, torch.Tensor], place: Place, item: Any) -> Any:
        if isinstance(item, Size):
            if item.whole is None:
                raise _NotReplayable
            return item.whole
        if isinstance(item, Pattern):
            if None in item.shape:
                raise _NotReplayable
            return torch.empty((), dtype=item.dtype, device=item.device).expand(item.shape)
        if not isinstance(item, TrackedTensor):
            return item
        if item not in known:
            if item in self.inputs:
                whole = self.inputs[item](place)
                known[item] = whole.clone() if item.storage.time else whole
            elif item.tensor is not None and item.storage.is_replayable:
                known[item] = send(item.tensor, place)
            else:
                raise _NotReplayable
        return known[item]
