"""What meshes of processes, of actors and of values have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from regent._common.grid import Dims, Grid, as_names


class Shaped:
    @property
    def _grid(self) -> Grid:
        raise NotImplementedError

    def _with(self, grid: Grid) -> Self:
        raise NotImplementedError

    @property
    def names(self) -> tuple[str, ...]:
        """The dimensions, outermost first."""
        return self._grid.names

    @property
    def sizes(self) -> dict[str, int]:
        """The length of each dimension, by name."""
        return self._grid.sizes

    def size(self, dims: Dims | None = None, *more: str) -> int:
        """The number of ranks: in all, or along the named dimensions."""
        return self._grid.size(self._axes(dims, more))

    def _axes(self, dims: Dims | None, more: Sequence[str]) -> tuple[int, ...]:
        return self._grid.axes(as_names(dims, *more))

    def slice(self, **coords: object) -> Self:
        """``slice(dp=0)`` removes a dimension, and ``slice(dp=slice(0, 2))`` narrows it."""
        return self._with(self._grid.slice(coords))

    def split(self, **factors: Sequence[str] | int) -> Self:
        """``split(gpus=("dp", "tp"), tp=2)`` factors a dimension, outermost first."""
        return self._with(self._grid.split(factors))

    def rename(self, **names: str) -> Self:
        """``rename(old="new")`` keeps the layout."""
        return self._with(self._grid.rename(names))

    def flatten(self, name: str, dims: Dims = ()) -> Self:
        """Merge `dims`, by default all, into one row-major dimension."""
        return self._with(self._grid.flatten(name, dims))
