"""The ways to call an endpoint."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import itertools
import os
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, Literal, Protocol, TypeVar

from regent._actors import encoding
from regent._actors.call_queues import Callee, PendingCall, RpcClient, SupervisorClient, service
from regent._actors.declarations import Propagate, check_arguments
from regent._actors.encoding import Shards
from regent._actors.hosting import HOST, CallOptions
from regent._actors.node import Address, CallOutcome, here
from regent._actors.ports import Port
from regent._actors.runner import background_runner, log
from regent._actors.values import ValueMesh
from regent._actors.waits import Gathered, Pending, ProbePath, all_of
from regent._common.errors import ActorError, WrongMeshError
from regent._common.future import Future
from regent._common.grid import Grid

T = TypeVar("T")

_SILENT = CallOptions(is_silent=True)
_groups: weakref.WeakValueDictionary[str, ActorGroup] = weakref.WeakValueDictionary()


class TensorServices(Protocol):
    """What actors need of the tensor engine, on the controller of their processes."""

    def is_beside(self, tensor: Any, slots: Sequence[int]) -> bool:
        """Whether each slot's process has a shard of `tensor`."""

    def hand_over(self, shards: Shards, slots: Sequence[int]) -> Future[Any]:
        """Deposit each slot's shards, in stream order, once they are known to be clean."""

    def collect(
        self, name: str, grid: Grid, rule: Propagate, args: object, send: Callable[[bytes], None]
    ) -> object:
        """Remote tensors for what the actors deposit under the ticket that `send` is given."""


@dataclasses.dataclass(eq=False, repr=False)
class ActorGroup:
    """What all references to the actors of one `spawn` share, within a process."""

    target: str
    name: str
    grid: Grid
    addresses: dict[int, Address]
    supervisor: tuple[Address, str]
    signatures: Mapping[str, inspect.Signature]

    def __post_init__(self) -> None:
        #: These two are set only in the owner's process.
        self.factory: Any = None
        self.rules: Mapping[str, Propagate] = {}
        #: In the owner's process, which alone can restart them: the slots that it has stopped.
        self.stopped: set[int] = set()
        #: The ``(endpoint, number of arguments, *keywords)`` that are known to fit.
        self.accepted: set[tuple[object, ...]] = set()
        self.turns = itertools.count(int.from_bytes(os.urandom(2)))
        self._clients: dict[int, RpcClient] = {}
        _groups[self.target] = self

    def __reduce__(self) -> tuple[object, ...]:
        return _find_group, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    def target_of(self, slot: int) -> str:
        return f"{self.target}-{slot}"

    def instance_id(self, slot: int, restarts: int) -> str:
        coords = ",".join(f"{dim}={at}" for dim, at in self.grid.coords(slot).items())
        return f"{self.name}[{coords}]-{self.target[-12:]}.{restarts}"

    def client(self, slot: int) -> RpcClient:
        if slot not in self._clients:
            coords = tuple(self.grid.coords(slot).items())
            callee = Callee(self.name, coords, SupervisorClient(*self.supervisor, slot))
            self._clients[slot] = RpcClient.to(self.addresses[slot], self.target_of(slot), callee)
        return self._clients[slot]

    def engine(self) -> TensorServices:
        supervisor: Any = here.targets.get(self.supervisor[1])
        if supervisor is None:
            raise WrongMeshError(
                f"{self.name} is not on an open mesh of this script, so it cannot "
                "take or return remote tensors. Pass a RemoteBuffer instead."
            )
        return supervisor.instance.engine()

    def is_beside(self, slots: Sequence[int], tensor: object) -> bool:
        return self.supervisor[1] in here.targets and self.engine().is_beside(tensor, slots)

    @contextlib.contextmanager
    def handing_over(
        self, shards: Shards, slots: Sequence[int], calls: Sequence[PendingCall]
    ) -> Iterator[Future[Any]]:
        """Gives what the calls have to wait for. The block adds them to `calls`, slot by slot.

        A callee frees the shards of a call that it refuses, and this those of one that never left.
        """
        deposits = [self.engine().hand_over(shards, slots)] if shards.tensors else []
        ready, ticket = all_of([*deposits, *shards.copies]), shards.ticket

        def discard_unless_sent(slot: int, call: PendingCall | None) -> None:
            if call is None or call.connection is None:
                host = service(self.client(slot).address, HOST)
                ready._listen(lambda: here.soon(lambda: host.ask("__discard__", slot, ticket)))

        try:
            yield ready
        finally:
            for slot, call in itertools.zip_longest(slots, calls) if deposits else ():
                (call or ready)._listen(functools.partial(discard_unless_sent, slot, call))


def _find_group(target: str, *fields: Any) -> ActorGroup:
    return _groups.get(target) or ActorGroup(target, *fields)


class _Arrival(Pending[T]):
    def __init__(self, unanswered: set[PendingCall]) -> None:
        super().__init__()
        self._unanswered = unanswered

    def _probe(self, path: ProbePath) -> None:
        for call in self._unanswered.copy():
            call._probe(path)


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

    def __init__(self, group: ActorGroup, grid: Grid, name: str) -> None:
        self._group, self._grid, self._name = group, grid, name

    def __repr__(self) -> str:
        return f"<endpoint {self._group.name}.{self._name}>"

    def __call__(self, *args: object, **kwargs: object) -> None:
        raise TypeError(
            f"{self._name} is an endpoint. Say which actors to call, as in "
            f"{self._name}.call(...), or with call_one, choose, broadcast or stream."
        )

    def _send(
        self,
        slots: Sequence[int],
        args: tuple[object, ...],
        kwargs: dict[str, object],
        options: CallOptions | None = None,
    ) -> list[PendingCall]:
        group, name, ready = self._group, self._name, None
        if (form := (name, len(args), *kwargs)) not in group.accepted:
            check_arguments(f"{group.name}.{name}", group.signatures[name], args, kwargs)
            if len(group.accepted) < 1000:
                group.accepted.add(form)
        is_beside = functools.partial(group.is_beside, self._grid.workers)
        message, shards = encoding.dump_arguments(name, args, kwargs, is_beside)
        if shards is None:
            calls = [group.client(slot).send(name, message, options) for slot in slots]
        else:
            with group.handing_over(shards, slots, calls := []) as ready:
                for slot in slots:
                    own = (options or CallOptions())._replace(shards=shards.key(slot))
                    calls.append(group.client(slot).send(name, message, own, ready))
        for call in calls if options and options.is_silent else ():
            call._listen(functools.partial(_report_if_lost, call, ready))
        return calls

    def _least_loaded(self) -> int:
        slots = self._grid.workers
        turn = next(self._group.turns) % len(slots)
        return min(slots[turn:] + slots[:turn], key=lambda slot: self._group.client(slot).load())

    def call(self, /, *args: object, **kwargs: object) -> Future[ValueMesh[Any]]:
        """Call every actor. The future fails as soon as any of them does."""
        grid, slots = self._grid, self._grid.workers
        calls = self._send(slots, args, kwargs)
        return Gathered(calls, lambda all_: ValueMesh(grid, dict(zip(slots, all_, strict=True))))

    def call_one(self, /, *args: object, **kwargs: object) -> Future[Any]:
        """Call the only actor."""
        if len(slots := self._grid.workers) != 1:
            raise ValueError(
                f"call_one needs exactly one actor, and {self._group.name} has {len(slots)} here. "
                "Slice the mesh first, or use call or choose."
            )
        return self._send(slots, args, kwargs)[0]

    def choose(self, /, *args: object, **kwargs: object) -> Future[Any]:
        """Call the actor with the fewest unfinished calls, sparing those known to have failed."""
        return self._send([self._least_loaded()], args, kwargs)[0]

    def broadcast(self, /, *args: object, **kwargs: object) -> None:
        """Call every actor, and want no reply. A failure goes to their owner's supervisor."""
        if not self._group.stopped.isdisjoint(self._grid.workers):
            name = self._group.name
            raise ActorError(f"{name} was stopped, so a broadcast would be lost. Restart it first.")
        self._send(self._grid.workers, args, kwargs, _SILENT)

    def stream(self, /, *args: object, **kwargs: object) -> Replies[Any]:
        """Call every actor, and yield their replies as they arrive."""
        return Replies(self._send(self._grid.workers, args, kwargs))

    def rref(self, /, *args: object, **kwargs: object) -> Any:
        """Call every actor, and return its tensors as remote ones. The data stays where it is."""
        group, slots, engine = self._group, self._grid.workers, self._group.engine()
        name = f"{group.name}.{self._name}"
        if (rule := group.rules.get(self._name)) is None:
            raise TypeError(
                f"rref has to know what {name} returns. Declare it with "
                "@endpoint(propagate=function) or @endpoint(propagate='wait')."
            )

        def send(ticket: bytes) -> None:
            calls = self._send(slots, args, kwargs, CallOptions(keep=ticket))
            for slot, call in zip(slots, calls, strict=True):
                _on_failure(call, functools.partial(_poison, call.client, slot, ticket))

        check_arguments(name, group.signatures[self._name], args, kwargs)
        return engine.collect(name, self._grid, rule, (args, kwargs), send)


def _report_if_lost(call: PendingCall, ready: object) -> None:
    """A broadcast that its actor never saw has no other way to be heard of."""
    client = call.client
    if ready is not None and call.connection is None:
        background_runner.submit(lambda: client.ask("__unsent__", call.method, call.exception()))
    elif call.outcome == CallOutcome.REFUSED and not client.has_dropped:
        client.has_dropped = True
        label = client.callee.label(call.method)
        log.warning("a broadcast to %s was dropped: it was stopped", label)


def _on_failure(call: PendingCall, handler: Callable[[Any], object]) -> None:
    """Give `handler` the call's error, if there is one, on a thread that may block."""
    call._listen(
        lambda: call.has_failed and background_runner.submit(lambda: handler(call.exception()))
    )


def _poison(client: RpcClient, slot: int, ticket: bytes, error: BaseException) -> None:
    """Or the stream would wait for ever."""
    service(client.address, HOST).ask("poison", slot, ticket, error)


def send(
    endpoint: Endpoint,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    port: Port[T] | None = None,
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
            _on_failure(call, port.exception)


class Accumulator(Generic[T]):
    """Folds an endpoint's replies with ``combine(total, reply)``, row-major, from `identity`."""

    __module__ = "regent"

    def __init__(self, endpoint: Endpoint, identity: T, combine: Callable[[T, Any], T]) -> None:
        if not isinstance(endpoint, Endpoint) or not callable(combine):
            raise TypeError("Accumulator takes an endpoint, a starting value and a function")
        self._endpoint, self._identity, self._combine = endpoint, identity, combine

    def accumulate(self, /, *args: object, **kwargs: object) -> Future[T]:
        """Call every actor, and return a future of the folded replies."""
        calls = self._endpoint._send(self._endpoint._grid.workers, args, kwargs)
        return Gathered(calls, lambda all_: functools.reduce(self._combine, all_, self._identity))
