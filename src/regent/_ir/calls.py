"""What the controller and a worker must agree on about a remote function's call."""

from __future__ import annotations

import math
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from regent._common.grid import Dims, Grid, as_names
from regent._ir.outputs import Output
from regent._ir.templates import Seeding


class Signature(NamedTuple):
    """What a call returns and writes: predicted by the controller, or seen by a worker."""

    outputs: tuple[Output, ...]
    writes: tuple[int, ...]
    #: The pickled result less its tensors, if it has to match exactly.
    skeleton: bytes | None = None
    #: Failing that, where in the result its tensors are. If neither, the result is ignored.
    paths: tuple[str, ...] | None = None
    #: The positions of the outputs that were DTensors, and so are global.
    global_outputs: tuple[int, ...] = ()


class Settings(NamedTuple):
    """The controller's ambient state at the call, which the function runs under."""

    seed: int
    seeding: Seeding
    #: None for the engine's own functions.
    default_dtype: torch.dtype | None
    #: The dtype of each device type that has autocast on.
    autocast: tuple[tuple[str, torch.dtype], ...]
    path: tuple[str, ...]
    #: The id of the worker whose process number is 0.
    first_worker: int


class Dim(NamedTuple):
    """One mesh dimension as a rank sees it. `members` are process numbers."""

    name: str
    rank: int
    size: int
    members: tuple[int, ...]


@dataclass(frozen=True)
class LocalMesh:
    """What a mesh argument becomes inside a remote function."""

    dims: dict[str, Dim]

    @staticmethod
    def of(grid: Grid, worker: int, first_worker: int) -> LocalMesh:
        dims = {}
        for axis, (name, rank) in enumerate(grid.coords(worker).items()):
            members = tuple(peer - first_worker for peer in grid.group(worker, (axis,)))
            dims[name] = Dim(name, rank, len(members), members)
        return LocalMesh(dims)

    @property
    def sizes(self) -> dict[str, int]:
        return {name: dim.size for name, dim in self.dims.items()}

    @property
    def ranks(self) -> dict[str, int]:
        return {name: dim.rank for name, dim in self.dims.items()}

    def rank(self, dims: Dims | None = None, *more: str) -> int:
        """This rank's coordinate. Several names, by default all, combine row-major."""
        index = 0
        for name in as_names(dims, *more) or self.dims:
            index = index * self.dims[name].size + self.dims[name].rank
        return index

    def size(self, dims: Dims | None = None, *more: str) -> int:
        return math.prod(self.dims[name].size for name in as_names(dims, *more) or self.dims)


def resolve_function(function: Any) -> Callable[..., Any]:
    return pkgutil.resolve_name(function) if isinstance(function, str) else function
