"""The public mesh."""

from __future__ import annotations

import warnings
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

import torch

from regent._base.grid import Dims, Grid, as_names
from regent._base.tables import format_table
from regent._rules.calls import LocalMesh, Signature
from regent._rules.outputs import fresh
from regent._rules.specs import CPU, Spec
from regent._tensor import streams
from regent._tensor.activation import Activation, activations, active_place
from regent._tensor.calls import Placed, ProcessGroup, Request
from regent._tensor.collectives import coordinate
from regent._tensor.places import Place
from regent._transport import payload

_COUNTERS = (
    "ops",
    "messages",
    "bytes_via_controller",
    "live_tensors",
    "plan_misses",
    "round_trips",
)
_INDEX = Signature((fresh(Spec((), (), torch.int64, CPU), 0),), (), paths=("",))
_ONE_TENSOR = payload.split_tensors(torch.empty(0))[0]


class Mesh(Placed):
    """Worker processes arranged along named dimensions.

    Get one from `proc_mesh`, and others from it by slicing and reshaping. Meshes compare by
    value: the same workers at the same coordinates are the same mesh.
    """

    __module__ = "regent"
    _meshes: weakref.WeakValueDictionary[Place, Mesh] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        raise TypeError("a Mesh comes from regent.proc_mesh(...) or from another mesh")

    @classmethod
    def _of(cls, place: Place) -> Mesh:
        mesh = object.__new__(cls)
        mesh._place = place.on_stream(streams.MAIN)
        return cls._meshes.setdefault(mesh._place, mesh)

    @property
    def _active_place(self) -> Place:
        return self._place.on_stream(streams.active.get())

    def _with(self, grid: Grid) -> Mesh:
        return Mesh._of(self._place.derive(grid))

    def __repr__(self) -> str:
        return repr(self._place)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and other._place is self._place

    def __hash__(self) -> int:
        return hash(self._place)

    # Shape

    @property
    def names(self) -> tuple[str, ...]:
        """The dimensions, outermost first."""
        return self._place.grid.names

    @property
    def sizes(self) -> dict[str, int]:
        return self._place.grid.sizes

    def size(self, dims: Dims | None = None, *more: str) -> int:
        """The number of ranks: in all, or along the named dimensions."""
        return self._place.grid.size(self._axes(dims, more))

    def _axes(self, dims: Dims | None, more: Sequence[str]) -> tuple[int, ...]:
        return self._place.grid.axes(as_names(dims, *more))

    def slice(self, **coords: Any) -> Mesh:
        """``slice(dp=0)`` removes a dimension, and ``slice(dp=slice(0, 2))`` narrows it."""
        return self._with(self._place.grid.slice(coords))

    def split(self, **factors: Sequence[str] | int) -> Mesh:
        """``split(gpus=("dp", "tp"), tp=2)`` factors a dimension, outermost first."""
        return self._with(self._place.grid.split(factors))

    def rename(self, **names: str) -> Mesh:
        """``rename(old="new")`` keeps the layout."""
        return self._with(self._place.grid.rename(names))

    def flatten(self, name: str, dims: Dims = ()) -> Mesh:
        """Merge `dims`, by default all, into one row-major dimension."""
        return self._with(self._place.grid.flatten(name, dims))

    def rotate(self, **shifts: int) -> Mesh:
        """``rotate(dp=1)`` puts at each coordinate k the worker that was at k + 1.

        So ``t.to_mesh(mesh.rotate(dp=1))`` sends each rank's value to the next, in a ring.
        """
        return self._with(self._place.grid.rotate(shifts))

    def stack(self, name: str, *others: Mesh) -> Mesh:
        """Join this mesh and `others`, of its shape and disjoint, along a new outer dimension."""
        if not all(isinstance(other, Mesh) for other in others):
            raise TypeError("stack takes a name and then meshes, as in a.stack('pp', b, c)")
        places = [mesh._place for mesh in (self, *others)]
        if any(place.session is not self._place.session for place in places):
            raise ValueError("a local mesh and a process mesh cannot be stacked")
        grid = Grid.stack([place.grid for place in places], name)
        return Mesh._of(Place.of(grid, [crew for place in places for crew in place.crews]))

    # Per-rank values

    def rank(self, dims: Dims | None = None, *more: str) -> torch.Tensor:
        """Each rank's coordinate, as a remote int64 scalar. Several names combine row-major."""
        return coordinate(self._active_place, self._axes(dims, more), CPU)

    @property
    def ranks(self) -> dict[str, torch.Tensor]:
        return {name: self.rank(name) for name in self.names}

    rank_tensor = rank
    rank_tensors = ranks

    def process_idx(self) -> torch.Tensor:
        """Each rank's position among all the workers that were started with it."""
        place = self._active_place
        numbers = [worker - place.first_worker for worker in place.grid.workers]
        request = Request("rank", _own_number, (self, numbers), {}, place, random=False)
        return request.send(_INDEX, _ONE_TENSOR, place.joined([], range(len(self.names))))

    def process_group(self, dims: Dims) -> ProcessGroup:
        """A handle that, passed to a remote function, becomes the `torch.distributed` group of
        the ranks that differ only along `dims`, numbered row-major in the order given.
        """
        return ProcessGroup(self._place, self._place.grid.axes(dims))

    # Activation

    def activate(self, global_view: bool = False) -> Activation:
        """Make factories allocate on this mesh, from now on or for a ``with`` block.

        They make constants, which suit both views, or with `global_view` replicated global tensors.
        """
        self._place.route.check()
        return Activation(self._place, bool(global_view))

    def deactivate(self) -> None:
        """Undo this thread's or task's latest `activate` of this mesh."""
        _deactivate(self._place, repr(self))

    # Workers

    @property
    def device(self) -> torch.device:
        """``cuda`` if each worker has a GPU, else ``cpu``."""
        return torch.device("cuda" if self._place.has_gpus else "cpu")

    @property
    def pids(self) -> list[int]:
        """The workers' process ids, row-major."""
        fleet_of = self._place.session.fleet_of
        return [fleet_of[worker].pids[worker] for worker in self._place.grid.workers]

    @property
    def healthy(self) -> bool:
        """Whether the mesh is open and all its workers are alive."""
        return self._place.route.usable

    def to_table(self) -> str:
        """A table of each rank's coordinates, process and health."""
        place = self._place
        rows = [[*self.names, "process", "pid", "status"]]
        for worker, pid in zip(place.grid.workers, self.pids, strict=True):
            status = place.session.fleet_of[worker].losses.get(worker, "running").splitlines()[0]
            cells = (*place.grid.point(worker), worker - place.first_worker, pid, status)
            rows.append([str(cell) for cell in cells])
        return format_table(rows)

    def stats(self) -> dict[str, Any]:
        """Counters for these workers and all that were started with them.

        ``ops`` and ``messages`` count commands and batches sent; ``collectives`` maps each kind
        to its count; ``bytes_via_controller`` is commands plus fetched data; ``live_tensors``
        and ``cached_plans`` are current; ``plan_misses`` counts plans made, and
        ``round_trips`` the requests for an answer from the workers.
        """
        place = self._place
        place.session.flush()
        fleets = place.route.fleets
        stats: dict[str, Any] = {n: sum(f.counters[n] for f in fleets) for n in _COUNTERS}
        stats["collectives"] = dict(sum((fleet.collectives for fleet in fleets), Counter()))
        stats["cached_plans"] = sum(len(other.plans) for other in Place.on(place.route))
        return stats

    def close(self) -> None:
        """Finish the queued work and stop the workers. Closing twice is harmless.

        Raises the earliest `RemoteError` that no fetch has raised, once the workers are gone.
        """
        self._close(drain=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """An exception abandons the queued work, so that Ctrl-C is prompt."""
        self._close(drain=error is None)

    def _close(self, drain: bool) -> None:
        route, session = self._place.route, self._place.session
        if any(fleet.mask & ~route.mask for fleet in route.fleets):
            raise ValueError(f"{self} is part of a larger mesh. Close the one from proc_mesh.")
        fleets = [fleet for fleet in route.fleets if not (fleet.disowned or fleet.stopped.done())]
        stopping = [session.stop(fleet, drain) for fleet in fleets]
        for activation in activations():
            if activation.place is not None and set(activation.place.route.fleets) & set(fleets):
                activation.end()
        try:
            errors = [error for stopped in stopping for error in stopped.result()]
        except KeyboardInterrupt:
            for fleet in fleets:
                session.stop(fleet, drain=False)
            raise
        for fleet in fleets:
            if drain and fleet.unseen_loss is not None:
                warnings.warn(str(fleet.loss(fleet.unseen_loss)), RuntimeWarning, stacklevel=3)
        if errors and drain:
            errors[0].add_note("No fetch reported this error, so closing the mesh does.")
            raise errors[0]


def _own_number(mesh: LocalMesh, numbers: Sequence[int]) -> torch.Tensor:
    return torch.tensor(numbers[mesh.rank()])


def _deactivate(place: Place | None, name: str) -> None:
    for activation in reversed(activations()):
        if activation.place is place:
            return activation.leave()
    raise RuntimeError(f"{name} is not active in this thread or task")


class _NoMesh:
    """``no_mesh.activate()`` makes factories allocate on the controller again."""

    def __repr__(self) -> str:
        return "no_mesh"

    def activate(self) -> Activation:
        return Activation(None)

    def deactivate(self) -> None:
        _deactivate(None, "no_mesh")


no_mesh = _NoMesh()


def get_active_mesh() -> Mesh:
    """The mesh that factories allocate on. Raises `ValueError` if there is none."""
    place = active_place()
    if place is None:
        raise ValueError("no mesh is active. Call mesh.activate() first.")
    return Mesh._of(place)
