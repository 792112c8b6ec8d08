"""Meshes of actors, and of the processes that they are spawned on."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from regent._actors import declarations, encoding, supervision
from regent._actors.call_queues import SupervisorClient
from regent._actors.endpoints import ActorGroup, Endpoint
from regent._actors.hosting import SPAWNER, Identity
from regent._actors.node import Address
from regent._actors.waits import Gathered
from regent._common.future import Future
from regent._common.grid import Grid
from regent._common.shaped import Shaped
from regent._rpc.buffers import Cargo


class Processes(Shaped):
    """What a `Mesh` becomes in an endpoint's arguments. It can be reshaped, and spawned on."""

    def __init__(
        self, grid: Grid, addresses: Mapping[int, Address], supervisor: tuple[Address, str]
    ) -> None:
        self._slots = grid
        self._addresses = {slot: addresses[slot] for slot in grid.workers}
        self._supervisor = supervisor

    @property
    def _grid(self) -> Grid:
        return self._slots

    def _with(self, grid: Grid) -> Self:
        return type(self)(grid, self._addresses, self._supervisor)

    def __reduce__(self) -> tuple[Any, ...]:
        return Processes, (self._slots, self._addresses, self._supervisor)

    def __repr__(self) -> str:
        return f"Mesh({self._slots})"

    def spawn(self, name: str, cls: type, /, *args: Any, **kwargs: Any) -> ActorMesh:
        """As `Mesh.spawn`. The calling actor becomes the owner."""
        if not isinstance(name, str) or not name:
            raise TypeError(f"spawn takes a name and then a class, got the name {name!r}")
        if not (isinstance(cls, type) and issubclass(cls, declarations.Actor)):
            raise TypeError(f"spawn takes a subclass of regent.Actor, got {cls!r}")
        target, outlines = f"actor-{os.urandom(12).hex()}", declarations.outlines(cls)
        team = ActorGroup(target, name, self._slots, self._addresses, self._supervisor, outlines)
        nursery = _Nursery(team, cls)
        nursery.start(self._slots.workers, (args, kwargs), revive=False)
        return ActorMesh._of(team, self._slots)


class _Birth(NamedTuple):
    cargo: Cargo
    #: Remote tensors were among the arguments, and have been used up.
    is_spent: bool


class _Nursery:
    """The owner's means of starting a team's actors. It lasts while any of them may need it."""

    def __init__(self, team: ActorGroup, cls: type) -> None:
        self._team, self._cls = team, cls
        self._births: dict[int, _Birth] = {}
        self.guardian = supervision.Guardian(team.name, self._slice_at)
        team.nursery = self
        team.rules = {
            name: method._regent_endpoint.propagate
            for name, method in declarations.endpoints_of(cls).items()
        }

    def _slice_at(self, slot: int) -> ActorMesh:
        return ActorMesh._of(self._team, Grid((), (), (slot,)))

    def start(self, slots: Sequence[int], arguments: Any, revive: bool) -> None:
        team, shards, ready = self._team, None, None
        if arguments is not None:
            args, kwargs = arguments
            _check_constructor(self._cls, args, kwargs)
            cargo, shards = encoding.dump_arguments(team.name, (self._cls, *args), kwargs)
        elif any(self._births[slot].is_spent for slot in slots):
            raise TypeError(f"{team.name} was given remote tensors, so restart needs new arguments")
        if revive:
            self.guardian.stop(slots, drain=False)
            self.guardian.dismiss(slots)
            revivals = {
                slot: SupervisorClient(*team.supervisor, slot).ask("revive") for slot in slots
            }
            for slot, revival in revivals.items():
                team.move(slot, revival.result())
        if arguments is not None:
            ready = team.hand_over(shards, slots) if shards else None
            self._births.update(dict.fromkeys(slots, _Birth(cargo, shards is not None)))
        path = tuple(os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))
        ticket = shards.ticket if shards else None
        for slot in slots:
            line = team.line(slot)
            identity = Identity(
                team.target_of(slot), team.name, team.grid, slot, team.supervisor[0], path, ticket
            )
            life = line.send("__init__", self._births[slot].cargo, identity, ready, via=SPAWNER)
            line.is_down, line.born = False, life.id - 1
            self.guardian.watch(slot, line, life)


def _check_constructor(cls: type, args: Any, kwargs: Any) -> None:
    constructor = cls.__init__  # type: ignore[misc]
    if inspect.isfunction(constructor):
        signature = declarations.outline(constructor, 1)
    elif constructor is object.__init__:
        signature = inspect.Signature()
    else:
        return
    declarations.check_arguments(cls.__name__, signature, args, kwargs)


class ActorMesh(Shaped):
    """One actor on each rank of a mesh. Each endpoint is an attribute: ``actors.step.call(x)``.

    It can be reshaped as a mesh can, and passed to any endpoint. An endpoint hides a method of the
    same name, which ``regent.ActorMesh.stop(actors)`` still reaches.
    """

    __module__ = "regent"
    _team: ActorGroup
    _slots: Grid

    def __init__(self) -> None:
        raise TypeError("an ActorMesh comes from mesh.spawn(name, Class, ...)")

    @classmethod
    def _of(cls, team: ActorGroup, grid: Grid) -> Self:
        mesh = object.__new__(cls)
        mesh._team, mesh._slots = team, grid
        vars(mesh).update({name: Endpoint(team, grid, name) for name in team.outlines})
        return mesh

    @property
    def _grid(self) -> Grid:
        return self._slots

    def _with(self, grid: Grid) -> Self:
        return self._of(self._team, grid)

    def _hidden_or(self, name: str) -> Any:
        return vars(self).get(name) or getattr(self._slots, name)

    # A property would win over an endpoint of its name.
    names = property(lambda self: self._hidden_or("names"), doc=Shaped.names.__doc__)  # type: ignore[assignment, unused-ignore]
    sizes = property(lambda self: self._hidden_or("sizes"), doc=Shaped.sizes.__doc__)  # type: ignore[assignment, unused-ignore]

    def __getattr__(self, name: str) -> Endpoint:
        if name.startswith("_"):
            raise AttributeError(name)
        known = ", ".join(self._team.outlines) or "none"
        raise AttributeError(f"{self._team.name} has no endpoint {name!r}. Its endpoints: {known}.")

    def __repr__(self) -> str:
        return f"ActorMesh({self._team.name!r}, {self._slots})".replace(", )", ")")

    def __reduce__(self) -> tuple[Any, ...]:
        return self._of, (self._team, self._slots)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActorMesh) and other._key == self._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def _key(self) -> tuple[str, Grid]:
        return self._team.target, self._slots

    def stop(self, drain: bool = True) -> Future[None]:
        """End these actors: their children first, then their ``__cleanup__``. The processes stay.

        Calls already made are finished first, unless `drain` is false. Async endpoints that are
        still suspended five seconds later are cancelled.
        """
        if self._team.nursery is not None:
            self._team.stopped.update(self._slots.workers)
        return supervision.stop_lines(map(self._team.line, self._slots.workers), bool(drain))

    def restart(self, /, *args: Any, **kwargs: Any) -> Future[None]:
        """Construct these actors anew, with their first arguments unless others are given.

        A process that has died is replaced. Every reference to the actors reaches the new ones.
        Only the owner's process can restart them. The future is done when they are constructed.
        """
        nursery, slots = self._team.nursery, self._slots.workers
        if nursery is None:
            raise RuntimeError(f"only the process that spawned {self._team.name} can restart it")
        nursery.start(slots, (args, kwargs) if args or kwargs else None, revive=True)
        self._team.stopped.difference_update(slots)
        pings = [self._team.line(slot).send("__ping__", encoding.NOTHING) for slot in slots]
        return Gathered(pings, lambda _: None)
