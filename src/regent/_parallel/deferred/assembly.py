"""Read part of a deferred tensor without computing the rest.

A loader stacks experts, fuses projections, transposes and casts. None of that changes which stored
element an element comes from, so the result is a list of boxes of stored tensors, and a worker
reads only those that overlap its shard. What any other operator makes is computed by whoever
reads it, and only if they do.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from regent._common.boxes import Box, box_shape, whole_box
from regent._ir.schemas import NamedArgs, instances
from regent._ir.specs import Spec
from regent._parallel.deferred.graph import (
    DeferredCall,
    DeferredOutput,
    Recipe,
    compute_on_cpu,
    nodes_for,
)
from regent._parallel.sources import ChunkReader, TensorSource


def _shifted(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)


@dataclass(frozen=True)
class _Piece:
    """A box of a source, and where it lies in the result."""

    source: TensorSource
    box: Box
    #: For each dimension of the result, that of the source. None for a new one, of size 1.
    dims: tuple[int | None, ...]
    start: tuple[int, ...]
    #: What it is rounded to, in turn.
    casts: tuple[torch.dtype, ...] = ()

    def narrowed(self, dim: int, start: int, stop: int) -> _Piece | None:
        own, span = self.dims[dim], self._in_result(self.box)[dim]
        if (low := max(start, span.start)) >= (high := min(stop, span.stop)):
            return None
        box = list(self.box)
        if own is not None:
            box[own] = _shifted(slice(low, high), box[own].start - span.start)
        return replace(self, box=tuple(box)).moved(dim, low - span.start - start)

    def moved(self, dim: int, by: int) -> _Piece:
        return replace(self, start=tuple(at + by * (d == dim) for d, at in enumerate(self.start)))

    def permuted(self, order: Sequence[int | None]) -> _Piece:
        dims = tuple(None if dim is None else self.dims[dim] for dim in order)
        start = tuple(0 if dim is None else self.start[dim] for dim in order)
        return replace(self, dims=dims, start=start)

    def _in_result(self, part: Box) -> Box:
        spans = []
        for own, at in zip(self.dims, self.start, strict=True):
            span = slice(0, 1) if own is None else _shifted(part[own], -self.box[own].start)
            spans.append(_shifted(span, at))
        return tuple(spans)

    def readers(self) -> Iterator[tuple[Box, ChunkReader]]:
        for chunk, read in self.source.readers():
            pairs = list(zip(chunk, self.box, strict=True))
            part = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
            if all(span.start < span.stop for span in part):
                corner = [span.start - outer.start for span, outer in zip(part, chunk, strict=True)]
                yield self._in_result(part), functools.partial(self._read, read, corner)

    def _read(
        self, read: ChunkReader, corner: Sequence[int], boxes: Sequence[Box]
    ) -> Iterator[torch.Tensor]:
        def in_chunk(box: Box) -> Box:
            spans = dict(zip(self.dims, box, strict=True))
            own = (spans.get(dim, slice(0, 1)) for dim in range(len(corner)))
            return tuple(map(_shifted, own, corner))

        order = [dim for dim in self.dims if dim is not None]
        order += [dim for dim in range(len(corner)) if dim not in order]
        for box, values in zip(boxes, read([*map(in_chunk, boxes)]), strict=True):
            for dtype in self.casts:
                values = values.to(dtype)
            yield values.permute(order).reshape(box_shape(box))


@dataclass(frozen=True)
class _Assembly:
    """A `TensorSource` that is made of pieces of others."""

    key: str
    shape: tuple[int, ...]
    pieces: list[_Piece]

    def readers(self) -> Iterator[tuple[Box, ChunkReader]]:
        return itertools.chain.from_iterable(piece.readers() for piece in self.pieces)


@dataclass(frozen=True)
class _Computed:
    """A `TensorSource` that its reader computes whole, once."""

    key: str
    shape: tuple[int, ...]
    recipe: Recipe

    @functools.cached_property
    def _value(self) -> torch.Tensor:
        return compute_on_cpu([self.recipe])[0]

    def readers(self) -> Iterator[tuple[Box, ChunkReader]]:
        yield whole_box(self.shape), lambda boxes: (self._value[box] for box in boxes)


def is_stored(recipe: Recipe) -> bool:
    """Whether it follows from sources alone, so that any process can work it out."""
    nodes = nodes_for([recipe])
    return any(node.source for node in nodes) and not any(
        node.seed is not None or any(instances(torch.Tensor, _named(node))) for node in nodes
    )


def check_sources(recipes: Iterable[Recipe]) -> None:
    """Raise here, before anything is changed, if what they were made from has changed."""
    for node in nodes_for(recipes):
        if node.source:
            next(node.source.readers(), None)


def as_source(key: str, recipe: Recipe) -> TensorSource:
    shape = _spec(recipe.value).shape
    if any(node.schema.may_write for node in nodes_for([recipe])):
        return _Computed(key, shape, recipe)
    return _Assembly(key, shape, _pieces(recipe.value))


def _named(node: DeferredCall) -> NamedArgs:
    return node.schema.with_defaults(node.schema.named(node.args, node.kwargs))


def _spec(value: DeferredOutput) -> Spec:
    spec = value.node.outputs[value.position]
    assert spec is not None
    return spec


def _pieces(value: DeferredOutput) -> list[_Piece]:
    node, spec = value.node, _spec(value)
    if not spec.numel:
        return []
    named, move = _named(node), _MOVES.get(node.schema.name)
    if move and not any(instances(torch.Tensor, named)) and (pieces := move(value, named)):
        return pieces
    source = node.source or _Computed(str(node.schema), spec.shape, Recipe(value, None))
    rank = len(spec.shape)
    return [_Piece(source, whole_box(spec.shape), tuple(range(rank)), (0,) * rank)]


# Each of these takes an operator's result and its arguments, and may decline with None.


def _copy(value: DeferredOutput, named: NamedArgs) -> list[_Piece]:
    return _cast(named["self"], _spec(value).dtype)


def _cast(value: DeferredOutput, dtype: torch.dtype) -> list[_Piece]:
    casts = () if dtype == _spec(value).dtype else (dtype,)
    return [replace(piece, casts=piece.casts + casts) for piece in _pieces(value)]


def _permute(value: DeferredOutput, named: NamedArgs) -> list[_Piece]:
    order = list(range(len(_spec(value).shape)))
    if "dims" in named:
        order = [order[dim] for dim in named["dims"]]
    elif len(order) > 1:
        first, second = named.get("dim0", 0), named.get("dim1", 1)
        order[first], order[second] = order[second], order[first]
    return [piece.permuted(order) for piece in _pieces(named["self"])]


def _reshape(value: DeferredOutput, named: NamedArgs) -> list[_Piece] | None:
    """Only dimensions of size 1 may come or go."""
    before, after = _spec(named["self"]), _spec(value)
    kept = [dim for dim, size in enumerate(before.shape) if size != 1]
    is_same = [before.shape[dim] for dim in kept] == [size for size in after.shape if size != 1]
    if not is_same or before.dtype != after.dtype:
        return None
    order = [None if size == 1 else kept.pop(0) for size in after.shape]
    return [piece.permuted(order) for piece in _pieces(named["self"])]


def _narrow(value: DeferredOutput, named: NamedArgs) -> list[_Piece] | None:
    before, after, name = _spec(named["self"]).shape, _spec(value).shape, value.node.schema.name
    dim = named["dim"] % len(before)
    order = [d for d in range(len(before)) if d != dim or len(after) == len(before)]
    if name == "slice":
        start, _, step = slice(named["start"], named["end"], named["step"]).indices(before[dim])
        if step != 1:
            return None
    elif name in ("select", "unbind"):
        start = named.get("index", value.position) % before[dim]
    else:
        start = sum(spec.shape[dim] for spec in value.node.outputs[: value.position] if spec)
    stop = start + (after[dim] if dim in order else 1)
    narrowed = (piece.narrowed(dim, start, stop) for piece in _pieces(named["self"]))
    return [piece.permuted(order) for piece in narrowed if piece]


def _join(value: DeferredOutput, named: NamedArgs) -> list[_Piece]:
    result, is_stack = _spec(value), value.node.schema.name == "stack"
    dim, joined, at = named["dim"] % len(result.shape), [], 0
    order: list[int | None] = list(range(len(result.shape) - is_stack))
    if is_stack:
        order.insert(dim, None)
    for part in (part for part in named["tensors"] if _spec(part).numel):
        joined += [piece.permuted(order).moved(dim, at) for piece in _cast(part, result.dtype)]
        at += 1 if is_stack else _spec(part).shape[dim]
    return joined


_MOVES: dict[str, Callable[[DeferredOutput, NamedArgs], list[_Piece] | None]] = {
    **dict.fromkeys(("alias", "detach", "clone", "_to_copy"), _copy),
    **dict.fromkeys(("t", "transpose", "permute"), _permute),
    **dict.fromkeys(("squeeze", "unsqueeze", "view", "_unsafe_view"), _reshape),
    **dict.fromkeys(("slice", "select", "unbind", "split", "split_with_sizes"), _narrow),
    **dict.fromkeys(("cat", "stack"), _join),
}
