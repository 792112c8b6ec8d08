"""Draw which rank holds what, from metadata alone.

Rows follow one dimension and columns another, with a table for each shard of any further split
dimension. Only the shards that are shown are worked out, so no size makes this slow.
"""

from __future__ import annotations

import dis
import html
import itertools
import math
import sys
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import NamedTuple

import torch

from regent._common.grid import Grid
from regent._ir import layout
from regent._ir.axis_types import P, V, View
from regent._ir.layout import DimSharding, MeshShape, Sharding
from regent._sharding import placements
from regent._tensor.tensor import WrapperTensor, place_of, sharding_of, state_of

#: The most rows, columns and tables to draw, and ranks to list.
_ROWS, _COLUMNS, _TABLES, _LISTED = 8, 4, 4, 4
_GAP = "..."


class _IndexRun(NamedTuple):
    """Adjacent indices of one dimension, and where on the axes that split it they are held."""

    start: int
    stop: int
    coords: Mapping[int, int]


class _TableCell(NamedTuple):
    text: str
    #: Equal for cells that the same ranks hold. None for a label or a gap.
    holder: int | None = None


class _OwnershipTable(NamedTuple):
    title: str
    rows: list[list[_TableCell]]


class Drawing:
    """Text in a terminal, and coloured tables in a notebook."""

    def __init__(self, title: str, tables: Sequence[_OwnershipTable], notes: Sequence[str]) -> None:
        self._title, self._tables, self._notes = title, tables, notes

    def __repr__(self) -> str:
        return "\n".join([self._title, *map(_as_text, self._tables), *self._notes])

    def _repr_html_(self) -> str:
        title, *notes = (f"<div>{html.escape(line)}</div>" for line in (self._title, *self._notes))
        body = "".join([title, *map(_as_html, self._tables), *notes])
        return f'<div style="font-family:monospace;overflow-x:auto">{body}</div>'


def visualize(tensor: torch.Tensor) -> Drawing:
    """Draw which rank holds which part of `tensor`. No data is fetched.

    The drawing is shown at once if the caller discards it. Otherwise it is left for ``print``,
    or for the notebook whose cell it ends.
    """
    if not isinstance(tensor, WrapperTensor):
        raise TypeError(
            f"visualize draws a tensor that is on a mesh, and this is a {type(tensor).__name__} "
            "in this process. Place it with regent.distribute."
        )
    grid, sharding = place_of(tensor).grid, sharding_of(tensor)
    state = state_of(tensor)
    varying = state.positions(V, P)
    kind = str(tensor.dtype).removeprefix("torch.") + placements.show(sharding, grid.names)
    title = f"{'per-rank ' * (state.view is View.PER_RANK)}{kind} on {place_of(tensor)}"
    tables = _tables(sharding, grid) if tensor.numel() else []
    drawing = Drawing(title, tables, _notes(sharding, grid, varying))
    if (caller := sys._getframe().f_back) and _discards_result(caller):
        _show(drawing)
    return drawing


def _discards_result(caller: FrameType) -> bool:
    later = (step for step in dis.get_instructions(caller.f_code) if step.offset > caller.f_lasti)
    return any(step.opname == "POP_TOP" for step in itertools.islice(later, 1))


def _show(drawing: Drawing) -> None:
    ipython = sys.modules.get("IPython")
    if ipython is not None and ipython.get_ipython() is not None:
        ipython.display.display(drawing)
    else:
        print(drawing)


# What to draw


def _run_at(cut: DimSharding, mesh: MeshShape, index: int) -> _IndexRun:
    coords, width = {}, math.prod(factor.size for factor in cut)
    run = _IndexRun(0, width, {})
    for factor in cut:
        origin = index - index % width
        width //= factor.size
        digit, start, length = (index - origin) // width, 0, factor.size
        for axis in factor.axes:
            chunk = -(-length // mesh[axis])
            coords[axis] = at = (digit - start) // chunk
            start, length = start + at * chunk, min(chunk, length - at * chunk)
            run = _IndexRun(origin + start * width, origin + (start + length) * width, coords)
    return run


def _runs(sharding: Sharding, dim: int, limit: int) -> list[_IndexRun | None]:
    """At most `limit` runs. If there are more, None stands for those before the last."""
    cut, mesh, size = sharding.cuts[dim], sharding.mesh, sharding.shape[dim]
    runs = [_run_at(cut, mesh, 0)]
    while runs[-1].stop < size and len(runs) < limit:
        runs.append(_run_at(cut, mesh, runs[-1].stop))
    return [*runs] if runs[-1].stop == size else [*runs[:-1], None, _run_at(cut, mesh, size - 1)]


def _tables(sharding: Sharding, grid: Grid) -> list[_OwnershipTable]:
    dims = range(len(sharding.cuts))
    split = [dim for dim in dims if layout.axes_of(sharding.cuts[dim])]
    drawn = sorted([*split[::-1], *(dim for dim in dims if dim not in split)][:2])
    further = [dim for dim in split if dim not in drawn]
    sides = [_runs(sharding, d, n) for d, n in zip(drawn, (_ROWS, _COLUMNS), strict=False)]
    sides += [[_IndexRun(0, 0, {})]] * (2 - len(sides))  # A scalar or a vector is one column.
    rows, columns = sides

    def label(run: _IndexRun | None) -> _TableCell:
        return _TableCell(_GAP if run is None else f"{run.start}:{run.stop}" if run.stop else "")

    def cell(*runs: _IndexRun | None) -> _TableCell:
        coords: dict[int, int] = {}
        for run in runs:
            if run is None:
                return _TableCell(_GAP)
            coords |= run.coords
        holder = sum(k * math.prod(grid.shape[axis + 1 :]) for axis, k in coords.items())
        return _TableCell(_ranks(grid, coords) or "all ranks", holder)

    corner = _TableCell(" \\ ".join(f"dim {dim}" for dim in drawn))
    layers = itertools.product(*([r for r in _runs(sharding, d, _TABLES) if r] for d in further))
    return [
        _OwnershipTable(
            ", ".join(f"dim {d} {label(run).text}" for d, run in zip(further, layer, strict=True)),
            [
                [corner, *map(label, columns)],
                *([label(row), *(cell(*layer, row, column) for column in columns)] for row in rows),
            ],
        )
        for layer in itertools.islice(layers, _TABLES)
    ]


def _ranks(grid: Grid, coords: Mapping[int, int]) -> str:
    return " ".join(f"{grid.names[axis]}={coords[axis]}" for axis in sorted(coords))


def _notes(sharding: Sharding, grid: Grid, varying: Sequence[int]) -> list[str]:
    if 0 in sharding.shape:
        return ["It has no elements."]
    used = {*sharding.split_axes, *sharding.partial_axes, *varying}
    copied = [axis for axis, size in enumerate(grid.shape) if size > 1 and axis not in used]
    notes = [
        sentence.format(", ".join(grid.names[axis] for axis in axes))
        for axes, sentence in (
            (copied, "Replicated over {}: the ranks hold copies."),
            (sharding.partial_axes, "Partial over {}: the ranks hold terms of a sum."),
            (varying, "Varies over {}: each rank holds values of its own."),
        )
        if axes
    ]
    idle = []
    for cut in sharding.cuts:
        axes = layout.axes_of(cut)
        for values in itertools.product(*(range(grid.shape[axis]) for axis in axes)):
            coords = dict(zip(axes, values, strict=True))
            point = tuple(coords.get(axis, 0) for axis in range(len(grid.shape)))
            if not layout.local_size(cut, grid.shape, point):
                idle.append(_ranks(grid, coords))
    if idle:
        more = f" and {len(idle) - _LISTED} more" if idle[_LISTED:] else ""
        notes.append(f"Empty on {', '.join(idle[:_LISTED])}{more}.")
    further = [dim for dim, cut in enumerate(sharding.cuts) if layout.axes_of(cut)][:-2]
    if math.prod(len(_runs(sharding, dim, _TABLES)) for dim in further) > _TABLES:
        notes.append(f"Only {_TABLES} of the tables are drawn.")
    return notes


# How to draw it


def _as_text(table: _OwnershipTable) -> str:
    widths = [max(len(cell.text) for cell in column) for column in zip(*table.rows, strict=True)]
    rule = f"{' ' * widths[0]} +{'+'.join('-' * (width + 2) for width in widths[1:])}+"
    lines = [table.title] if table.title else []
    for at, (label, *cells) in enumerate(table.rows):
        bar = "|" if at else " "
        body = "".join(f" {c.text:^{w}} {bar}" for c, w in zip(cells, widths[1:], strict=True))
        lines += [f"{label.text:>{widths[0]}} {bar}{body}".rstrip(), rule]
    return "\n".join(line for line in lines if line)


def _as_html(table: _OwnershipTable) -> str:
    def cell(text: str, holder: int | None) -> str:
        style = "padding:0.5em 0.9em;text-align:center;white-space:nowrap"
        if holder is not None:  # The golden angle keeps the hues of neighbours apart.
            hue = (210 + holder * 137) % 360
            style += f";background:hsl({hue},65%,85%);color:#111;border:1px solid #666"
        return f'<td style="{style}">{html.escape(text)}</td>'

    caption = f"<caption>{html.escape(table.title)}</caption>" if table.title else ""
    rows = "".join(
        f'<tr style="background:none">{"".join(itertools.starmap(cell, row))}</tr>'
        for row in table.rows
    )
    return f'<table style="border-collapse:collapse;margin:0.5em 0">{caption}{rows}</table>'
