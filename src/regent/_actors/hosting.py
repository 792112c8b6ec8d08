"""An actor's life in its own process: construction, endpoints, failure and cleanup."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

from regent._actors import declarations, encoding, handoff, waits
from regent._actors.call_queues import Callee
from regent._actors.node import Address, CallOutcome, CallTarget, IncomingCall, here
from regent._actors.ports import Port, ResponsePort
from regent._actors.runner import Runner, failure, log
from regent._actors.surrounding import surrounded
from regent._actors.values import Point
from regent._common import roles
from regent._common.grid import Grid
from regent._rpc.buffers import Cargo
from regent._rpc.local_connections import Wire

SPAWNER, HOST = "spawner", "host"


class CallOptions(NamedTuple):
    """What is unusual about a call."""

    #: Under which its remote tensors have been deposited.
    shards: bytes | None = None
    #: Under which to deposit the result, instead of sending it.
    keep: bytes | None = None
    #: Where to send the result instead.
    port: Port[Any] | None = None
    #: Nobody waits for it, so a failure is the owner's business.
    is_silent: bool = False


class Identity(NamedTuple):
    """Which actor of which mesh."""

    target: str
    name: str
    #: Of slots, which number a session's processes and pass to their replacements.
    grid: Grid
    slot: int
    #: Of the script whose processes these are.
    controller: Address
    path: tuple[str, ...]
    #: Under which the constructor's remote tensors have been deposited.
    shards: bytes | None

    @property
    def callee(self) -> Callee:
        return Callee(self.name, tuple(self.grid.coords(self.slot).items()))


_ORDINARY = CallOptions()


class ActorRunner(Runner):
    def __init__(self, life: IncomingCall, predecessor: Runner | None) -> None:
        """`life` is the owner's call of the constructor, which is answered when the actor ends."""
        super().__init__(None)
        self.identity: Identity = life.options
        self.label = self.identity.callee.label()
        #: Gives a context for each endpoint, or each step of an async one, to run in.
        self.surround: Callable[[], Any] = contextlib.nullcontext
        #: Told of a call that raised, once its caller has been.
        self.after_failure: Callable[[str, BaseException], None] | None = None
        self._life, self._predecessor = life, predecessor
        #: The owner's other open call, which a failed broadcast answers.
        self._watch: IncomingCall | None = None
        self._endpoints: dict[str, Any] = {}
        self._constructor: Callable[[], Any] = type(None)
        #: What ended it, and in which method.
        self._fatality: tuple[str, BaseException] | None = None

    def deliver(self, letter: IncomingCall) -> None:
        if letter.method == "__stop__":
            self._unfinished.add((letter.wire, letter.id))
            self.stop(drain=letter.options)._listen(letter.reply)
        elif letter.method == "__watch__":
            self._watch = letter
            self.ended._listen(self._tell_owner)
        elif letter.method == "__unsent__":
            self._tell_owner(failure(*encoding.loads(letter.parts)[0]), CallOutcome.RAISED)
            letter.reply()
        else:
            super().deliver(letter)

    def pass_probe(self, trail: waits.Trail) -> None:
        if trail and (predecessor := self._predecessor) is not None:
            predecessor.pass_probe(trail)
        super().pass_probe(trail)

    def hung_up(self, wire: Wire) -> None:
        if self._life.wire is wire:
            self.stop(drain=False)

    def fail(self, method: str, error: BaseException) -> None:
        self._fatality = self._fatality or (method, error)
        self.stop(drain=False)

    def _tell_owner(self, *reply: Any) -> bool:
        watch, self._watch = self._watch, None
        if watch is not None:
            watch.reply(*reply)
        return watch is not None

    def _arguments(self, letter: IncomingCall, ticket: bytes | None) -> Any:
        parts, letter.parts = letter.parts, ()
        shards = () if ticket is None else handoff.take((ticket, self.identity.slot))
        return encoding.loads(parts, shards)

    def _load(self) -> None:
        if self._predecessor is not None:
            self._predecessor.stop(drain=False).result()
            self._predecessor = None
        _draw_apart(self)
        try:
            sys.path.extend(entry for entry in self.identity.path if entry not in sys.path)
            (cls, *args), kwargs = self._arguments(self._life, self.identity.shards)
            self._endpoints = declarations.endpoints_of(cls)
            self._is_async = declarations.is_async(cls)
            self._constructor = functools.partial(cls, *args, **kwargs)
        except BaseException as error:
            self.fail("__init__", error)

    def _construct(self) -> None:
        try:
            self.instance = self._constructor()
        except BaseException as error:
            self.fail("__init__", error)
        self._constructor = type(None)
        here.leave_if_forked()

    def _invoke(self, letter: IncomingCall) -> Any:
        args, kwargs = self._arguments(letter, letter.options and letter.options.shards)
        method = self._endpoints[letter.method]
        if method._regent_endpoint.explicit_response_port:
            args = (self._open_port(letter), *args)
        if self.surround is contextlib.nullcontext:
            return method(self.instance, *args, **kwargs)
        with self.surround():
            result = method(self.instance, *args, **kwargs)
        return surrounded(result, self.surround) if type(result) is types.CoroutineType else result

    def _open_port(self, letter: IncomingCall) -> Port[Any]:
        """Whichever comes first answers the call: a value, an exception or the actor's end."""

        def settle(result: Any, error: BaseException | None) -> None:
            if self.belongings.pop(letter, None):
                port.close()
                self._answer(letter, result, error)

        def turn_away() -> None:
            port.close()
            self._turn_away(letter)

        port = letter.port = ResponsePort(settle)
        self.belongings[letter] = turn_away
        return port

    def _respond(self, letter: IncomingCall, result: Any, error: BaseException | None) -> None:
        if letter.port is None:
            self._answer(letter, result, error)
        elif error is not None and letter in self.belongings:
            letter.port.exception(error)
        elif error is not None:
            log.error("%s failed after it had replied", self.label, exc_info=error)
        if error is not None and self.after_failure is not None:
            self.after_failure(letter.method, error)

    def _answer(self, letter: IncomingCall, result: Any, error: BaseException | None) -> None:
        here.before_reply()
        super()._respond(letter, result, error)

    def _wrap(self, letter: IncomingCall, result: Any) -> Cargo:
        options = letter.options or _ORDINARY
        if options.keep is not None:
            handoff.put((options.keep, self.identity.slot), _snapshot(result))
        elif options.port is not None:
            options.port.send(result)
        elif not options.is_silent:
            return encoding.dumps(result)
        return encoding.NOTHING

    def _complain(self, letter: IncomingCall, error: BaseException) -> None:
        options = letter.options or _ORDINARY
        if options.port is not None:
            options.port._fail(error, self.identity.callee, letter.method)
            return letter.reply()
        if options.is_silent and not self._tell_owner(
            failure(letter.method, error), CallOutcome.RAISED
        ):
            log.error("another broadcast to %s failed", self.label, exc_info=error)
        super()._complain(letter, error)

    def _turn_away(self, letter: IncomingCall) -> None:
        if letter.options and letter.options.shards:
            handoff.discard((letter.options.shards, self.identity.slot))
        if self._fatality is None:
            return super()._turn_away(letter)
        letter.reply(failure(*self._fatality), CallOutcome.ENDED)

    def _clean_up(self) -> Any:
        cleanup = getattr(self.instance, "__cleanup__", None)
        return cleanup and cleanup(self._fatality and self._fatality[1])

    def _finish(self) -> None:
        self.instance = None
        roles.actors.discard(self)
        here.before_reply()
        if self._fatality is None:
            self._life.reply()
            here.soon(self._unregister)
        else:  # It stays, to tell later callers why.
            self._life.reply(failure(*self._fatality), CallOutcome.ENDED)
        super()._finish()

    def _unregister(self) -> None:
        if here.targets.get(self.identity.target) is self:
            del here.targets[self.identity.target]


def _snapshot(result: Any) -> Callable[[], Any]:
    """The actor may change what it returned before a stream has collected it."""
    from regent._comm import dtensors
    from regent._rpc import payload

    skeleton, tensors = payload.split_tensors(result)
    copies = dtensors.settled_copies(tensors)
    return lambda: payload.loads(skeleton, copies.__getitem__)


class _Spawner(CallTarget):
    """It runs on the reading thread, so the actor is there for the calls that follow."""

    def deliver(self, letter: IncomingCall) -> None:
        target = letter.options.target
        runner = ActorRunner(letter, here.targets.get(target))  # type: ignore[arg-type]
        here.targets[target] = runner
        runner.start()


class _HostService(CallTarget):
    def deliver(self, letter: IncomingCall) -> None:
        (slot, *rest), _ = encoding.loads(letter.parts)
        if letter.method == "stop_all":
            ends = [actor.stop(*rest) for actor in self._actors_in(slot)]
            return waits.Gathered(ends, list, outlasts_failures=True)._listen(letter.reply)
        if letter.method == "spoil":
            handoff.put((rest[0], slot), functools.partial(_raise, *rest[1:]))
        letter.reply()

    @staticmethod
    def _actors_in(slot: int) -> Iterator[ActorRunner]:
        for target in reversed(list(here.targets.values())):
            if isinstance(target, ActorRunner) and target.identity.slot == slot:
                yield target


def _draw_apart(actor: ActorRunner) -> None:
    """Forks inherit one random state, and remote functions leave one. Actors would sample alike."""
    is_first = not roles.actors
    roles.actors.add(actor)
    if is_first and roles.process_device() is not None:
        random.seed()
        if hasattr(torch := sys.modules.get("torch"), "seed"):
            torch.seed()  # type: ignore[union-attr, unused-ignore]
        if hasattr(numpy := sys.modules.get("numpy.random"), "seed"):
            numpy.seed()  # type: ignore[union-attr, unused-ignore]


def _raise(error: BaseException) -> NoReturn:
    raise error


here.targets.update({SPAWNER: _Spawner(), HOST: _HostService()})


def running(name: str) -> ActorRunner:
    runner = waits.current.get()
    if not isinstance(runner, ActorRunner):
        raise RuntimeError(f"{name} has meaning only inside an actor")
    return runner


def current_rank() -> Point:
    """The running actor's coordinates in the mesh that it was spawned on, with its ``rank``."""
    identity = running("current_rank").identity
    return Point.of(identity.grid, identity.slot)


def current_size() -> Mapping[str, int]:
    """The size of each dimension of the mesh that the running actor was spawned on."""
    return running("current_size").identity.grid.sizes


def current_actor_name() -> str:
    """The name that the running actor was spawned under."""
    return running("current_actor_name").identity.name
