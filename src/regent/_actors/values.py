"""The replies of a mesh of actors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Generic, Self, TypeVar

from regent._common.grid import Grid
from regent._common.shaped import Shaped

T = TypeVar("T")


class Point(dict[str, int]):
    """Coordinates by name."""

    #: The coordinates combined row-major.
    rank: int

    @staticmethod
    def of(grid: Grid, worker: int) -> Point:
        point = Point(grid.coords(worker))
        point.rank = grid.index(worker, range(len(grid.shape)))
        return point


class ValueMesh(Shaped, Generic[T]):
    """One value for each rank. It slices as a mesh does, and iterates as ``(coords, value)``."""

    __module__ = "regent"

    def __init__(self, grid: Grid, by_slot: Mapping[int, T]) -> None:
        self._shape = grid
        self._by_slot = {slot: by_slot[slot] for slot in grid.workers}

    @property
    def _grid(self) -> Grid:
        return self._shape

    def _with(self, grid: Grid) -> Self:
        return type(self)(grid, self._by_slot)

    def __len__(self) -> int:
        return len(self._by_slot)

    def __iter__(self) -> Iterator[tuple[Point, T]]:
        return ((Point.of(self._shape, slot), value) for slot, value in self._by_slot.items())

    def __repr__(self) -> str:
        return f"ValueMesh({self._shape}: {self.values()})"

    def values(self) -> list[T]:
        """Row-major."""
        return list(self._by_slot.values())

    def item(self, **coords: int) -> T:
        """The value at `coords`, which must name every dimension."""
        if coords.keys() != set(self.names):
            raise KeyError(f"item takes a coordinate for each of {self.names}, got {tuple(coords)}")
        return self._by_slot[self._shape.worker_at(coords)]
