"""Where tensors live, and what the controller knows about the data in each storage."""

from __future__ import annotations

import enum
import functools
import itertools
import threading
import weakref
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self, TypeAlias

from regent._common.call_sites import Site
from regent._common.grid import Grid, mask_of
from regent._ir.axis_types import Axis, AxisType, AxisTypes, R, V, View, widest
from regent._session.routes import HOUSEKEEPING, Route
from regent._session.session import Session
from regent._session.worker_groups import WorkerGroup
from regent._tensor.streams import MAIN, Stream

if TYPE_CHECKING:
    from regent._tensor.tape import Tapes

#: Ids of tensors, templates, groups and calls. None is ever used twice.
new_id = itertools.count(1).__next__
#: A mesh's traces are kept among its plans under this key, so that they go when those do.
TRACES = object()


class WorkerLease:
    """Keeps a worker group alive. When the last mesh and tensor go, so do the workers."""

    def __init__(self, session: Session, group: WorkerGroup) -> None:
        self.session = session
        self.worker_group = group
        #: Once the mesh has grown, the leases of its whole family, which live as long as any does.
        self.relatives: Sequence[WorkerLease] = ()

    def extend(self, group: WorkerGroup) -> None:
        """Keep alive a group that the mesh has grown by."""
        leases = [*(self.relatives or [self]), WorkerLease(self.session, group)]
        for lease in leases:
            lease.relatives = leases

    def __del__(self) -> None:
        if not self.worker_group.closing:
            self.worker_group.unattended = True
            self.worker_group.closing = True


class Resident:
    """Something other than a tensor that workers keep for as long as this object lives."""

    def __init__(self, route: Route) -> None:
        self.id = new_id()
        self._route: Route | None = route

    def release(self) -> None:
        route, self._route = self._route, None
        if route is not None:
            route.release((route, self.id, HOUSEKEEPING, (), None))

    __del__ = release


class Access(enum.Enum):
    """What a borrow leaves of the right to use a storage."""

    SHARED = "may be read, and not written"
    LENT = "may be neither read nor written"


#: True if a storage holds one element, whose value the controller keeps up to date. "lazily" if
#: the controller may be able to work its value out: see `known_values`.
Known: TypeAlias = bool | Literal["lazily"]


_IN_KEY = ("view", "types", "known", "pending", "read_only", "access", "storage_axes")


@dataclass(eq=False, frozen=True, slots=True)
class State:
    """The part of a plan's key that a tensor shares with its views. Interned by `Place`."""

    place: Place
    view: View
    types: AxisTypes
    known: Known = False
    #: Its data is not there yet, or out of date. No plan has such a state in its key.
    pending: bool = False
    #: Why it must not be written, if so.
    read_only: str | None = None
    access: Access | None = None
    #: The mesh axes that split it for storage only: see `sharded.storage_axes`.
    storage_axes: tuple[int, ...] = ()
    dropped_at: Site = None
    _variants: dict[Hashable, State] = field(default_factory=dict, repr=False)

    def but(self, **changes: Any) -> State:
        if (found := self._variants.get(key := tuple(changes.items()))) is None:
            fields = {name: getattr(self, name) for name in _IN_KEY} | changes
            found = self._variants[key] = self.place.state(**fields)
        return found

    def dropped(self, site: Site) -> State:
        return State(self.place, self.view, self.types, dropped_at=site)

    @property
    def by_dim(self) -> tuple[AxisType, ...]:
        """One for each dimension of the mesh. An axis of size 1 is R."""
        return tuple(self.types.by_axis.get(name, R) for name in self.place.grid.names)

    def positions(self, *types: AxisType) -> tuple[int, ...]:
        """The axes on which it has one of these types. None for a constant, which is equal."""
        listed = () if self.view is View.CONSTANT else enumerate(self.by_dim)
        return tuple(axis for axis, kind in listed if kind in types)


class Place:
    """One stream of a mesh, as the engine sees it. Equal ones are the same `Place`."""

    _interned: weakref.WeakValueDictionary[object, Place] = weakref.WeakValueDictionary()
    _lock = threading.RLock()

    def __init__(self, grid: Grid, leases: Sequence[WorkerLease], stream: Stream) -> None:
        self.grid = grid
        self.stream = stream
        self.session = leases[0].session
        self.route = self.session.route(mask_of(grid.workers), stream._number)
        leases = [each for lease in leases for each in lease.relatives or [lease]]
        self.leases = tuple({c: None for c in leases if c.worker_group in self.route.worker_groups})
        self.has_gpus = all(group.has_gpus for group in self.route.worker_groups)
        #: Process numbers count from here.
        self.first_worker = min(group.grid.workers[0] for group in self.route.founders)
        self.plans: dict[Hashable, Any] = {}
        #: The process group of each axis, once a call has needed a `DeviceMesh`.
        self.axis_groups: list[Any] = []
        #: The calls that its slices have made with its process groups, and that have yet to leave.
        self.joint_call: Any = None
        self._states: dict[tuple[object, ...], State] = {}
        #: The axes that types are told on.
        self.axes = self.names_of(range(len(grid.shape)))
        self.constant = self.state(View.CONSTANT, AxisTypes(dict.fromkeys(self.axes, R), self.axes))
        #: Of a global tensor, whose placement is in its spec.
        self.global_state = self.state(View.GLOBAL, self.constant.types)
        #: Of data that nothing is known about.
        self.varying = self.state(View.PER_RANK, AxisTypes(dict.fromkeys(self.axes, V), self.axes))

    @classmethod
    def of(cls, grid: Grid, leases: Sequence[WorkerLease], stream: Stream = MAIN) -> Place:
        with cls._lock:
            key = (leases[0].session, grid, stream._number)
            place = cls._interned.get(key)
            if place is None:
                place = cls._interned[key] = cls(grid, leases, stream)
                if stream is not MAIN:
                    stream._keep(place, place.route)
            return place

    @classmethod
    def on(cls, route: Route) -> list[Place]:
        """Every live place that shares a family of workers with `route`."""
        with cls._lock:
            return [
                p for p in cls._interned.values() if set(p.route.founders) & set(route.founders)
            ]

    def __repr__(self) -> str:
        first, *others = self.route.founders
        wholes = () if others else (first.grid.workers, first.family.latest.workers)
        whole = self.grid.workers in wholes
        numbers = [worker - self.first_worker for worker in self.grid.workers]
        listed = ", ".join(map(str, numbers[:8])) + (", ..." if len(numbers) > 8 else "")
        return f"Mesh({self.grid})" if whole else f"Mesh({self.grid}) on processes [{listed}]"

    def names_of(self, axes: Iterable[int]) -> tuple[Axis, ...]:
        return tuple(self.grid.names[axis] for axis in axes if self.grid.shape[axis] > 1)

    def derive(self, grid: Grid) -> Place:
        return Place.of(grid, self.leases, self.stream)

    def on_stream(self, stream: Stream) -> Place:
        return self if stream is self.stream else Place.of(self.grid, self.leases, stream)

    @classmethod
    def forget_plans(cls) -> None:
        with cls._lock:
            for place in cls._interned.values():
                place.plans.clear()

    def state(
        self,
        view: View,
        types: AxisTypes,
        known: Known = False,
        pending: bool = False,
        read_only: str | None = None,
        access: Access | None = None,
        storage_axes: tuple[int, ...] = (),
    ) -> State:
        key = (view, types, known, pending, read_only, access, storage_axes)
        return self._states.get(key) or self._states.setdefault(key, State(self, *key))

    def joined(self, states: Sequence[State], varying: Sequence[int] = ()) -> State:
        """The state of what is computed, unchecked, from `states`, and varies along `varying`."""
        if any(state.view is View.GLOBAL for state in states):
            return self.global_state
        own = self.constant.types.declare(dict.fromkeys(self.names_of(varying), V))
        types = widest([own, *(state.types for state in states)])
        constant = not varying and all(state.view is View.CONSTANT for state in states)
        return self.state(View.CONSTANT if constant else View.PER_RANK, types)

    @functools.cached_property
    def tensor_class(self) -> type:
        return self.session.engine.tensor_class

    @functools.cached_property
    def tapes(self) -> Tapes:
        tapes = self.session.engine.tapes_class(self.route.worker_groups[0])
        return vars(self).setdefault("tapes", tapes)  # Two threads may get here at once.

    @functools.cached_property
    def known(self) -> State:
        return self.constant.but(known=True)


class Unpicklable:
    """Stands for something on the workers, so a copy of it is the handle itself."""

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self} has meaning only in this process, so it cannot be pickled")


class Placed(Unpicklable):
    """Base of the objects that stand for a mesh, which workers see as a `LocalMesh`."""

    _place: Place
