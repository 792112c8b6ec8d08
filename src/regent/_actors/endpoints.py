"""The ways to call an endpoint."""

from __future__ import annotations

import functools
import inspect
import itertools
import os
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, Literal, Protocol, TypeVar

from regent._actors import declarations, encoding
from regent._actors.call_queues import Callee, Line, PendingCall, SupervisorClient, service
from regent._actors.encoding import Shards
from regent._actors.hosting import HOST, CallOptions
from regent._actors.node import Address, CallOutcome, here
from regent._actors.ports import Port
from regent._actors.runner import courier, log
from regent._actors.values import ValueMesh
from regent._actors.waits import Gathered, Pending, Trail
from regent._common.errors import ActorError, WrongMeshError
from regent._common.future import Future
from regent._common.grid import Grid

T = TypeVar("T")

_SILENT = CallOptions(is_silent=True)


class TensorServices(Protocol):
    """What actors need of the tensor engine, on the controller of their processes."""

    def hand_over(self, shards: Shards, slots: Sequence[int]) -> Future[Any]:
        """Deposit each slot's shards, in stream order, once they are known to be clean."""

    def collect(
        self, name: str, grid: Grid, rule: Any, arguments: Any, send: Callable[[bytes], None]
    ) -> Any:
        """Remote tensors for what the actors deposit under the ticket that `send` is given."""


class ActorGroup:
    """What all references to the actors of one `spawn` share, within a process."""

    _teams: weakref.WeakValueDictionary[str, ActorGroup] = weakref.WeakValueDictionary()
    #: Only in the owner's process.
    nursery: Any = None
    rules: Mapping[str, Any] = {}

    def __init__(
        self,
        target: str,
        name: str,
        grid: Grid,
        addresses: Mapping[int, Address],
        supervisor: tuple[Address, str],
        outlines: Mapping[str, inspect.Signature],
    ) -> None:
        self.target, self.name, self.grid, self.supervisor = target, name, grid, supervisor
        self.addresses, self.outlines = dict(addresses), outlines
        #: In the owner's process, which alone can restart them: the slots that it has stopped.
        self.stopped: set[int] = set()
        #: The ``(endpoint, number of arguments, *keywords)`` that are known to fit.
        self.accepted: set[tuple[Any, ...]] = set()
        self.turns = itertools.count(int.from_bytes(os.urandom(2)))
        self._lines: dict[int, Line] = {}
        self._teams[target] = self

    def __reduce__(self) -> tuple[Any, ...]:
        fields = (self.target, self.name, self.grid, self.addresses, self.supervisor, self.outlines)
        return _team, fields

    def target_of(self, slot: int) -> str:
        return f"{self.target}-{slot}"

    def line(self, slot: int) -> Line:
        if slot not in self._lines:
            coords = tuple(self.grid.coords(slot).items())
            callee = Callee(self.name, coords, SupervisorClient(*self.supervisor, slot))
            self._lines[slot] = Line.to(self.addresses[slot], self.target_of(slot), callee)
        return self._lines[slot]

    def move(self, slot: int, address: Address) -> None:
        self.addresses[slot] = self.line(slot).address = address

    def engine(self) -> TensorServices:
        supervisor: Any = here.targets.get(self.supervisor[1])
        if supervisor is None:
            raise WrongMeshError(
                f"{self.name} is not on an open mesh of this script, so it cannot "
                "take or return remote tensors. Pass a RemoteBuffer instead."
            )
        return supervisor.instance.engine()

    def hand_over(self, shards: Shards, slots: Sequence[int]) -> Future[Any]:
        return self.engine().hand_over(shards, slots)


def _team(target: str, *fields: Any) -> ActorGroup:
    return ActorGroup._teams.get(target) or ActorGroup(target, *fields)


class _Arrival(Pending[T]):
    def __init__(self, unanswered: set[PendingCall]) -> None:
        super().__init__()
        self._unanswered = unanswered

    def _probe(self, trail: Trail) -> None:
        for call in self._unanswered.copy():
            call._probe(trail)


class Replies(Generic[T]):
    """What `Endpoint.stream` returns. Iterate over it, with or without ``async``."""

    def __init__(self, calls: Sequence[PendingCall]) -> None:
        unanswered = set(calls)
        self._arrivals = [_Arrival[T](unanswered) for _ in calls]
        waiting = iter(self._arrivals)

        def arrive(call: PendingCall) -> None:
            unanswered.discard(call)
            next(waiting)._complete(call.result)

        for call in calls:
            call._listen(functools.partial(arrive, call))

    def __iter__(self) -> Iterator[T]:
        return (arrival.result() for arrival in self._arrivals)

    async def __aiter__(self) -> AsyncIterator[T]:
        for arrival in self._arrivals:
            yield await arrival


class Endpoint:
    """One endpoint of a mesh of actors. Calls from one process reach each actor in order."""

    def __init__(self, team: ActorGroup, grid: Grid, name: str) -> None:
        self._team, self._grid, self._name = team, grid, name

    def __repr__(self) -> str:
        return f"<endpoint {self._team.name}.{self._name}>"

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(
            f"{self._name} is an endpoint. Say which actors to call, as in "
            f"{self._name}.call(...), or with call_one, choose, broadcast or stream."
        )

    def _send(
        self,
        slots: Sequence[int],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        options: CallOptions | None = None,
    ) -> list[PendingCall]:
        team, name, ready = self._team, self._name, None
        if (form := (name, len(args), *kwargs)) not in team.accepted:
            declarations.check_arguments(f"{team.name}.{name}", team.outlines[name], args, kwargs)
            if len(team.accepted) < 1000:
                team.accepted.add(form)
        cargo, shards = encoding.dump_arguments(name, args, kwargs)
        if shards is not None:
            ready = team.hand_over(shards, slots)
            options = (options or CallOptions())._replace(shards=shards.ticket)
        calls = [team.line(slot).send(name, cargo, options, ready) for slot in slots]
        for call in calls if options and options.is_silent else ():
            call._listen(functools.partial(_mention_if_lost, call, ready))
        return calls

    def _least_loaded(self) -> int:
        slots = self._grid.workers
        turn = next(self._team.turns) % len(slots)
        return min(slots[turn:] + slots[:turn], key=lambda slot: self._team.line(slot).load())

    def call(self, /, *args: Any, **kwargs: Any) -> Future[ValueMesh[Any]]:
        """Call every actor. The future fails as soon as any of them does."""
        grid = self._grid

        def arrange(results: list[Any]) -> ValueMesh[Any]:
            return ValueMesh(grid, dict(zip(grid.workers, results, strict=True)))

        return Gathered(self._send(grid.workers, args, kwargs), arrange)

    def call_one(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Call the only actor."""
        if len(slots := self._grid.workers) != 1:
            raise ValueError(
                f"call_one needs exactly one actor, and {self._team.name} has {len(slots)} here. "
                "Slice the mesh first, or use call or choose."
            )
        return self._send(slots, args, kwargs)[0]

    def choose(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Call the actor with the fewest unfinished calls, sparing those known to have failed."""
        return self._send([self._least_loaded()], args, kwargs)[0]

    def broadcast(self, /, *args: Any, **kwargs: Any) -> None:
        """Call every actor, and want no reply. A failure goes to their owner's supervisor."""
        if not self._team.stopped.isdisjoint(self._grid.workers):
            name = self._team.name
            raise ActorError(f"{name} was stopped, so a broadcast would be lost. Restart it first.")
        self._send(self._grid.workers, args, kwargs, _SILENT)

    def stream(self, /, *args: Any, **kwargs: Any) -> Replies[Any]:
        """Call every actor, and yield their replies as they arrive."""
        return Replies(self._send(self._grid.workers, args, kwargs))

    def rref(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call every actor, and return its tensors as remote ones. The data stays where it is."""
        team, slots, engine = self._team, self._grid.workers, self._team.engine()
        name = f"{team.name}.{self._name}"
        if (rule := team.rules.get(self._name)) is None:
            raise TypeError(
                f"rref has to know what {name} returns. Declare it with "
                "@endpoint(propagate=function) or @endpoint(propagate='wait')."
            )

        def send(ticket: bytes) -> None:
            calls = self._send(slots, args, kwargs, CallOptions(keep=ticket))
            for slot, call in zip(slots, calls, strict=True):
                call._listen(functools.partial(_spoil_if_failed, call, slot, ticket))

        declarations.check_arguments(name, team.outlines[self._name], args, kwargs)
        return engine.collect(name, self._grid, rule, (args, kwargs), send)


def _mention_if_lost(call: PendingCall, ready: Future[Any] | None) -> None:
    """A broadcast that its actor never saw has no other way to be heard of."""
    line = call.line
    if ready is not None and call.wire is None:
        courier.submit(lambda: line.ask("__unsent__", call.method, call.exception()))
    elif call.outcome == CallOutcome.REFUSED and not line.has_dropped:
        line.has_dropped = True
        log.warning("a broadcast to %s was dropped: it was stopped", line.callee.label(call.method))


def _spoil_if_failed(call: PendingCall, slot: int, ticket: bytes) -> None:
    """Or the stream would wait for ever."""
    if call.has_failed:
        host = service(call.line.address, HOST)
        courier.submit(lambda: host.ask("spoil", slot, ticket, call.exception()))


def send(
    endpoint: Endpoint,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    port: Port[Any] | None = None,
    selection: Literal["all", "choose"] = "all",
) -> None:
    """Call `endpoint`, and have each actor send its reply, or its error, straight to `port`.

    With no port, it is a broadcast. ``selection="choose"`` calls just one actor.
    """
    if not isinstance(endpoint, Endpoint):
        raise TypeError(f"send takes an endpoint, such as actors.step; got {endpoint!r}")
    if not isinstance(port, Port | None):
        raise TypeError(f"port must be a regent.Port, got {port!r}")
    if selection not in ("all", "choose"):
        raise ValueError(f"selection must be 'all' or 'choose', got {selection!r}")
    slots = endpoint._grid.workers if selection == "all" else [endpoint._least_loaded()]
    options = _SILENT if port is None else CallOptions(port=port)
    for call in endpoint._send(slots, tuple(args), dict(kwargs or {}), options):
        if port is not None:
            call._listen(functools.partial(_forward_if_failed, call, port))


def _forward_if_failed(call: PendingCall, port: Port[Any]) -> None:
    if call.has_failed:
        courier.submit(lambda: port.exception(call.exception()))  # type: ignore[arg-type]


class Accumulator(Generic[T]):
    """Folds an endpoint's replies with ``combine(total, reply)``, row-major, from `identity`."""

    __module__ = "regent"

    def __init__(self, endpoint: Endpoint, identity: T, combine: Callable[[T, Any], T]) -> None:
        if not isinstance(endpoint, Endpoint) or not callable(combine):
            raise TypeError("Accumulator takes an endpoint, a starting value and a function")
        self._endpoint, self._identity, self._combine = endpoint, identity, combine

    def accumulate(self, /, *args: Any, **kwargs: Any) -> Future[T]:
        """Call every actor, and return a future of the folded replies."""
        calls = self._endpoint._send(self._endpoint._grid.workers, args, kwargs)
        return Gathered(calls, lambda all_: functools.reduce(self._combine, all_, self._identity))
