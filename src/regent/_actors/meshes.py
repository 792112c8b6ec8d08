"""Meshes of actors, and of the processes that they are spawned on."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Self, TypeAlias

from regent._actors import declarations, encoding, supervision
from regent._actors.call_queues import PendingCall, SupervisorClient
from regent._actors.encoding import NOTHING, Shards
from regent._actors.endpoints import ActorGroup, Endpoint
from regent._actors.handoff import Key
from regent._actors.hosting import HOST, ActorIdentity
from regent._actors.node import Address
from regent._actors.restarts import Succession, oversee
from regent._actors.values import ValueMesh
from regent._actors.waits import Gathered
from regent._common.errors import WorkerLostError
from regent._common.future import Future
from regent._common.grid import Grid
from regent._common.shaped import Shaped
from regent._rpc.message import Message

_Arguments: TypeAlias = tuple[Sequence[object], Mapping[str, object]]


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

    def __reduce__(self) -> tuple[object, ...]:
        return Processes, (self._slots, self._addresses, self._supervisor)

    def __repr__(self) -> str:
        return f"Mesh({self._slots})"

    def spawn(self, name: str, cls: type, /, *args: object, **kwargs: object) -> ActorMesh:
        """As `Mesh.spawn`. The calling actor becomes the owner."""
        if not isinstance(name, str) or not name:
            raise TypeError(f"spawn takes a name and then a class, got the name {name!r}")
        if not (isinstance(cls, type) and issubclass(cls, declarations.Actor)):
            raise TypeError(f"spawn takes a subclass of regent.Actor, got {cls!r}")
        target, signatures = f"actor-{os.urandom(12).hex()}", declarations.signatures(cls)
        addresses = dict(self._addresses)
        group = ActorGroup(target, name, self._slots, addresses, self._supervisor, signatures)
        _ActorFactory(group, cls).start(self._slots.workers, (args, kwargs))
        return ActorMesh._of(group, self._slots)


class _ActorFactory:
    """Starts and restarts a group's actors for their owner, as long as any may need it."""

    def __init__(self, group: ActorGroup, cls: type) -> None:
        self._group, self._cls = group, cls
        #: Each constructor's arguments. None if they had remote tensors, which are used up.
        self._messages: dict[int, Message | None] = {}
        self._starts: Counter[int] = Counter()
        self._supervisor = supervision.ActorSupervisor(group.name, self._slice_at)
        group.factory = self
        methods = declarations.endpoints_of(cls).items()
        group.rules = {name: method._regent_endpoint.propagate for name, method in methods}

    def _slice_at(self, slot: int) -> ActorMesh:
        return ActorMesh._of(self._group, Grid((), (), (slot,)))

    def start(self, slots: Sequence[int], arguments: _Arguments) -> None:
        self._construct(slots, *self._encode(slots, arguments))

    def restart(self, slots: Sequence[int], arguments: _Arguments | None) -> Future[None]:
        group = self._group
        if arguments is None and any(self._messages[slot] is None for slot in slots):
            raise TypeError(
                f"{group.name} was given remote tensors, so restart needs new arguments"
            )
        encoded = self._encode(slots, arguments) if arguments else (None, None)
        stops = {slot: group.client(slot).send("__stop__", NOTHING, False) for slot in slots}
        self._supervisor.dismiss(slots)
        revived = [SupervisorClient(*group.supervisor, s).ask("replace_process") for s in slots]
        for slot, address in zip(slots, revived, strict=True):
            if address.result() != group.addresses[slot]:  # Its old host may never answer.
                del stops[slot]
            group.addresses[slot] = group.client(slot).address = address.result()
        inits = self._construct(slots, *encoded)
        successions = [
            Succession(stops[slot], functools.partial(self._replace_process, slot, init))
            for slot, init in zip(slots, inits, strict=True)
            if slot in stops
        ]
        oversee(successions)
        pings = [group.client(slot).send("__ping__", NOTHING) for slot in slots]
        return Gathered([*successions, *pings], lambda _: None)

    def _encode(self, slots: Sequence[int], arguments: _Arguments) -> tuple[Message, Shards | None]:
        (args, kwargs), group = arguments, self._group
        _check_constructor(self._cls, args, kwargs)
        is_beside = functools.partial(group.is_beside, slots)
        return encoding.dump_arguments(group.name, (self._cls, *args), kwargs, is_beside)

    def _construct(
        self, slots: Sequence[int], message: Message | None, shards: Shards | None
    ) -> list[PendingCall]:
        """With no `message`, each gets the arguments that it had."""
        group, inits = self._group, list[PendingCall]()
        with group.handing_over(shards, slots, inits) if shards else nullcontext() as ready:
            for slot in slots:
                self._starts[slot] += 1
                key = shards.key(slot) if shards else None
                if message is not None:
                    self._messages[slot] = None if key else message
                send = functools.partial(group.client(slot).send, after=ready)
                inits.append(self._initialise(slot, message or self._messages[slot], key, send))
        return inits

    def _initialise(
        self, slot: int, message: Message | None, key: Key | None, send: Callable[..., PendingCall]
    ) -> PendingCall:
        group, client = self._group, self._group.client(slot)
        path = tuple(os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))
        target, controller = group.target_of(slot), group.supervisor[0]
        id_ = group.instance_id(slot, self._starts[slot] - 1)
        identity = ActorIdentity(target, group.name, id_, group.grid, slot, controller, path, key)
        init = send("__init__", message, identity, via=HOST)
        client.is_down, client.restarted_after = False, init.id - 1
        self._supervisor.watch(slot, id_, init, send("__watch__", NOTHING))
        return init

    def _replace_process(self, slot: int, init: PendingCall, reason: str) -> Address:
        """Kill the slot's process, where `init` waits its turn, and construct in the next."""
        group, client, init_calls = (
            self._group,
            self._group.client(slot),
            self._supervisor.init_calls,
        )
        if is_latest := init_calls.get(slot) is init:  # Or another restart is queued behind this.
            self._supervisor.dismiss([slot])
        address = SupervisorClient(*group.supervisor, slot).ask("replace_process", reason).result()
        group.addresses[slot] = client.address = address
        if is_latest and slot not in init_calls:
            if self._messages[slot] is None:
                raise WorkerLostError(
                    f"{client.callee.label()} was stuck, and its new arguments' shards were lost "
                    "with its process. Make them on mesh.repair(), and restart it again.",
                    dict(client.callee.coords),
                )
            self._initialise(slot, self._messages[slot], None, client.send_ahead)
        return address


def _check_constructor(cls: type, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
    constructor = cls.__init__  # type: ignore[misc]
    if inspect.isfunction(constructor):
        signature = declarations.signature_of(constructor, 1)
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
    _group: ActorGroup
    _slots: Grid

    def __init__(self) -> None:
        raise TypeError("an ActorMesh comes from mesh.spawn(name, Class, ...)")

    @classmethod
    def _of(cls, group: ActorGroup, grid: Grid) -> Self:
        mesh = object.__new__(cls)
        mesh._group, mesh._slots = group, grid
        vars(mesh).update({name: Endpoint(group, grid, name) for name in group.signatures})
        return mesh

    @property
    def _grid(self) -> Grid:
        return self._slots

    def _with(self, grid: Grid) -> Self:
        return self._of(self._group, grid)

    def _hidden_or(self, name: str) -> object:
        return vars(self).get(name) or getattr(self._slots, name)

    # A property would win over an endpoint of its name.
    names = property(lambda self: self._hidden_or("names"), doc=Shaped.names.__doc__)  # type: ignore[assignment, unused-ignore]
    sizes = property(lambda self: self._hidden_or("sizes"), doc=Shaped.sizes.__doc__)  # type: ignore[assignment, unused-ignore]

    def __getattr__(self, name: str) -> Endpoint:
        if name.startswith("_"):
            raise AttributeError(name)
        actor, known = self._group.name, ", ".join(self._group.signatures) or "none"
        raise AttributeError(f"{actor} has no endpoint {name!r}. Its endpoints: {known}.")

    def __repr__(self) -> str:
        return f"ActorMesh({self._group.name!r}, {self._slots})".replace(", )", ")")

    def __reduce__(self) -> tuple[object, ...]:
        return self._of, (self._group, self._slots)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActorMesh) and other._key == self._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def _key(self) -> tuple[str, Grid]:
        return self._group.target, self._slots

    def ids(self) -> Future[ValueMesh[str]]:
        """The `current_actor_id` of each actor that a call made now would reach.

        It does not wait for their endpoints. It fails, as a call would, if one has ended.
        """
        grid, slots = self._slots, self._slots.workers
        calls = [self._group.client(slot).send("__id__", NOTHING) for slot in slots]
        return Gathered(calls, lambda ids: ValueMesh(grid, dict(zip(slots, ids, strict=True))))

    def stop(self, drain: bool = True) -> Future[None]:
        """End these actors: their children first, then their ``__cleanup__``. The processes stay.

        Calls already made are finished first, unless `drain` is false. Async endpoints that are
        still suspended five seconds later are cancelled.
        """
        if self._group.factory is not None:
            self._group.stopped.update(self._slots.workers)
        return supervision.stop_clients(map(self._group.client, self._slots.workers), bool(drain))

    def restart(self, /, *args: object, **kwargs: object) -> Future[None]:
        """Construct these actors anew, with their first arguments unless others are given.

        A process that has died is replaced. So is that of an actor which has not stopped after ten
        seconds (see `set_timeouts`), and its tensors and other actors are lost. Every reference to
        the actors reaches the new ones. Only the owner's process can restart them. The future is
        done when they are constructed.
        """
        factory, slots = self._group.factory, self._slots.workers
        if factory is None:
            raise RuntimeError(f"only the process that spawned {self._group.name} can restart it")
        restarted = factory.restart(slots, (args, kwargs) if args or kwargs else None)
        self._group.stopped.difference_update(slots)
        return restarted
