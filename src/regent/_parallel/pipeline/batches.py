"""Cut a batch into microbatches on the first stage's mesh."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from regent._common.errors import PlainTensorError
from regent._ir.axis_types import R
from regent._parallel.pipeline.builtin_schedules import even_ranges
from regent._parallel.pipeline.transfers import ProxyLeaves, send, shard_placements
from regent._parallel.pipeline.whole_batch.tracker import MicrobatchTracker
from regent._sharding.placements import S
from regent._tensor.containers import map_tensors, tensors_in
from regent._tensor.places import Place
from regent._tensor.sharded.global_tensors import scatter, sharding_for
from regent._tensor.tensor import WrapperTensor, is_global, needs_grad

Weight = Callable[[Any], Any]


class SplitBatch:
    """Rows are divided as evenly as they go. Fewer rows than `count` make fewer parts."""

    def __init__(self, batch: object, count: int, place: Place, data_axes: Sequence[str]) -> None:
        self._place, self._rows_over = place, dict.fromkeys(data_axes, S(0))
        self.ranges = [rows for rows in even_ranges(rows_in(batch), count) if rows]
        self._splits: dict[int, dict[str, S]] = {}
        self._wholes: dict[tuple[int, Place], torch.Tensor] = {}
        self._batch = map_tensors(self._whole_rows, batch)
        #: For a batch that needs a gradient.
        self.proxies = ProxyLeaves()

    def _whole_rows(self, tensor: Any) -> torch.Tensor:
        """One transfer and one gather, after which each rank can take its rows of any part."""
        if not isinstance(tensor, WrapperTensor):
            if needs_grad(tensor):
                raise PlainTensorError(
                    "the batch has a controller's tensor that needs a gradient. "
                    "Use regent.distribute, or detach it."
                )
            return tensor
        tensor = send(tensor, self._place)
        if is_global(tensor):
            rows = [a for a, how in shard_placements(tensor, self._place).items() if how.dim == 0]
            tensor = tensor.redistribute(**dict.fromkeys(rows, R))
            self._splits[id(tensor)] = dict.fromkeys(rows, S(0))
        return tensor

    def weights(self, weight: Weight | None) -> Sequence[float | None]:
        """Each part's fraction of the terms, if `weight` is given. By rows if it is always 0."""
        if weight is None:
            return [None] * len(self.ranges)
        parts = (map_tensors(functools.partial(_rows, r), self._batch) for r in self.ranges)
        given = [float(value) for value in list(map(weight, parts))]
        if not all(0 <= value < math.inf for value in given):
            raise ValueError(f"weights must be finite and not negative, got {given}")
        given = given if any(given) else [float(len(rows)) for rows in self.ranges]
        return [value / sum(given) for value in given]

    def take(self, index: int, tracker: MicrobatchTracker) -> object:
        """One part. `tracker` learns its tensors, and how to put the whole batch's on a mesh."""

        def part(tensor: torch.Tensor) -> torch.Tensor:
            placed = self._placed(self.ranges[index], tensor)
            tracker.add_input(placed, functools.partial(self._whole, tensor))
            return placed

        return map_tensors(part, self._batch)

    def _whole(self, tensor: torch.Tensor, place: Place) -> torch.Tensor:
        key = id(tensor), place
        if key not in self._wholes:
            if isinstance(tensor, WrapperTensor):
                self._wholes[key] = send(tensor, place)
            else:
                self._wholes[key] = scatter(tensor, place, sharding_for(place, tensor.shape, {}))
        return self._wholes[key]

    def _placed(self, rows: range, tensor: torch.Tensor) -> torch.Tensor:
        part = _rows(rows, tensor)
        if not isinstance(tensor, WrapperTensor):
            splits = self._rows_over if part.dim() else {}
            return scatter(part, self._place, sharding_for(self._place, part.shape, splits))
        if splits := self._splits.get(id(tensor), {}):
            part = part.redistribute(**splits)
        return self.proxies.proxy_for(part if splits else part.clone())


def _rows(rows: range, tensor: torch.Tensor) -> Any:
    return tensor[rows.start : rows.stop] if tensor.dim() else tensor


def rows_in(batch: object) -> int:
    shapes = [list(tensor.shape) for tensor in tensors_in(batch)]
    lengths = {shape[0] for shape in shapes if shape}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(
            "a batch is cut along the first dimension of its tensors, so they need the same "
            f"number of rows, at least one; got shapes {shapes}. Let the function close over any "
            "tensor that every microbatch needs whole."
        )
    return lengths.pop()
