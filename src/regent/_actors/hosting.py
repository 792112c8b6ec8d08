"""An actor's lifecycle in its own process: construction, endpoints, failure and cleanup."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
import time
import types
from collections.abc import Callable, Coroutine, Generator, Mapping
from typing import Any, NamedTuple

from regent._actors import declarations, encoding, handoff, waits
from regent._actors.call_queues import Callee, throw
from regent._actors.node import Address, CallOutcome, CallTarget, IncomingCall, here
from regent._actors.ports import Port, ResponsePort
from regent._actors.runner import Runner, failure, log
from regent._actors.values import Point
from regent._common import roles
from regent._common.grid import Grid
from regent._rpc.connections import Connection
from regent._rpc.message import Message

HOST = "host"
_Context = Callable[[], contextlib.AbstractContextManager[object]]
_Coroutine = Coroutine[object, object, object]


class CallOptions(NamedTuple):
    """What is unusual about a call."""

    #: Under which its remote tensors have been deposited.
    shards: handoff.Key | None = None
    #: Under which to deposit the result, instead of sending it.
    keep: bytes | None = None
    #: Where to send the result instead.
    port: Port[Any] | None = None
    #: Nobody waits for it, so a failure is the owner's business.
    is_silent: bool = False


class ActorIdentity(NamedTuple):
    """Which actor of which mesh."""

    target: str
    name: str
    #: Of this instance, which a restart does not keep.
    id: str
    #: Of slots, which number a session's processes and pass to their replacements.
    grid: Grid
    slot: int
    #: Of the script whose processes these are.
    controller: Address
    path: tuple[str, ...]
    #: Under which the constructor's remote tensors have been deposited.
    shards: handoff.Key | None

    @property
    def callee(self) -> Callee:
        return Callee(self.name, tuple(self.grid.coords(self.slot).items()))


_ORDINARY = CallOptions()


class ActorRunner(Runner):
    def __init__(self, init: IncomingCall, predecessor: ActorRunner | None) -> None:
        """`init` is the owner's call of the constructor. The actor's end answers it."""
        super().__init__(None)
        self.identity: ActorIdentity = init.options
        self.label = self.identity.callee.label()
        #: Gives a context for each endpoint, or each step of an async one, to run in.
        self.surround: _Context = contextlib.nullcontext
        #: Told when a call began, once that has returned. It may wait, and may fail the call.
        self.settle: Callable[[float], None] | None = None
        #: Told of a call that raised, once its caller has been.
        self.after_failure: Callable[[str, BaseException], None] | None = None
        self._init, self._predecessor = init, predecessor
        #: The owner's other open call, which a failed broadcast answers.
        self._watch: IncomingCall | None = None
        self._endpoints: dict[str, Any] = {}
        self._constructor: Callable[[], object] = type(None)
        #: What ended it, and in which method.
        self._fatal_error: tuple[str, BaseException] | None = None

    def deliver(self, call: IncomingCall) -> None:
        if call.method == "__stop__":
            self._unfinished[call.connection, call.id] = call
            self.stop(drain=call.options)._listen(call.reply)
        elif call.method == "__cancel__":
            self.cancel(call.connection, call.options)
            call.reply()
        elif call.method == "__id__" and not self._is_closed:
            call.reply(encoding.dumps(self.identity.id))
        elif call.method == "__hurry__":
            self._hurry_predecessor(gives_up=call.options)
            call.reply()
        elif call.method == "__watch__":
            self._watch = call
            self.ended._listen(self._notify_owner)
        elif call.method == "__unsent__":
            self._notify_owner(failure(*encoding.loads(call.parts)[0]))
            call.reply()
        else:
            super().deliver(call)

    def cancel(self, connection: Connection, id_: int) -> None:
        super().cancel(connection, id_)
        for call in list(self.cleanups):  # Those whose response ports are open.
            if type(call) is IncomingCall and (call.connection, call.id) == (connection, id_):
                self.cleanups.pop(call, bool)()

    def _hurry_predecessor(self, gives_up: bool) -> None:
        """End its waits for other actors. If it `gives_up`, leave its thread behind."""
        if (predecessor := self._predecessor) is None:
            return
        predecessor._hurry_predecessor(gives_up)
        predecessor.is_overdue = True
        if gives_up:
            for call in list(predecessor._unfinished.values()):
                call.reply(encoding.dumps("was restarted while it was stuck"), CallOutcome.REFUSED)
            predecessor.ended._complete(type(None))

    def probe(self, connection: Connection, call: int, path: waits.ProbePath) -> None:
        if (predecessor := self._predecessor) is not None:
            predecessor.probe(connection, call, path)
        super().probe(connection, call, path)

    def pass_probe(self, path: waits.ProbePath) -> None:
        if path and (predecessor := self._predecessor) is not None:
            predecessor.pass_probe(path)
        super().pass_probe(path)

    def on_disconnect(self, connection: Connection) -> None:
        if self._init.connection is connection:
            self.stop(drain=False)

    def fail(self, method: str, error: BaseException) -> None:
        self._fatal_error = self._fatal_error or (method, error)
        self.stop(drain=False)

    def _notify_owner(self, failed: Message | None = None) -> bool:
        watch, self._watch = self._watch, None
        if watch is not None:
            watch.reply(failed or encoding.NOTHING, CallOutcome.RAISED if failed else 0)
        return watch is not None

    def _arguments(self, call: IncomingCall, key: handoff.Key | None) -> Any:
        parts, call.parts = call.parts, ()
        shards = () if key is None else handoff.take(key)
        return encoding.loads(parts, shards)

    def _load(self) -> None:
        if self._predecessor is not None:
            self._predecessor.stop(drain=False).result()
            self._predecessor = None
        _reseed(self)
        try:
            sys.path.extend(entry for entry in self.identity.path if entry not in sys.path)
            (cls, *args), kwargs = self._arguments(self._init, self.identity.shards)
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

    def _invoke(self, call: IncomingCall) -> object:
        args, kwargs = self._arguments(call, call.options and call.options.shards)
        method = self._endpoints[call.method]
        if method._regent_endpoint.explicit_response_port:
            args = (self._open_port(call), *args)
        began = time.monotonic()
        if self.surround is contextlib.nullcontext:
            result = method(self.instance, *args, **kwargs)
        else:
            with self.surround():
                result = method(self.instance, *args, **kwargs)
            if type(result) is types.CoroutineType:
                return self._surrounded(result, self.surround, began)
        if self.settle is not None:
            self.settle(began)
        return result

    async def _surrounded(self, coroutine: _Coroutine, context: _Context, began: float) -> object:
        """Each step gets a context of its own, because other tasks use the thread in between."""
        result = await _steps(coroutine, context)
        if self.settle is not None:
            self.settle(began)
        return result

    def _open_port(self, call: IncomingCall) -> Port[object]:
        """Whichever comes first answers the call: a value, an exception or the actor's end."""

        def settle(result: object, error: BaseException | None) -> None:
            if self.cleanups.pop(call, None):
                port.close()
                self._answer(call, result, error)

        def reject() -> None:
            port.close()
            self._reject(call)

        port = call.port = ResponsePort(settle)
        self.cleanups[call] = reject
        return port

    def _respond(self, call: IncomingCall, result: object, error: BaseException | None) -> None:
        if call.port is None:
            self._answer(call, result, error)
        elif error is not None and call in self.cleanups:
            call.port.exception(error)
        elif error is not None and not call.is_cancelled:
            log.error("%s failed after it had replied", self.label, exc_info=error)
        if error is not None and self.after_failure is not None:
            self.after_failure(call.method, error)

    def _answer(self, call: IncomingCall, result: object, error: BaseException | None) -> None:
        here.before_reply()
        super()._respond(call, result, error)

    def _encode_result(self, call: IncomingCall, result: object) -> Message:
        options = call.options or _ORDINARY
        if options.keep is not None:
            handoff.put((options.keep, self.identity.slot), _snapshot(result))
        elif options.port is not None:
            options.port.send(result)
        elif not options.is_silent:
            return encoding.dumps(result)
        return encoding.NOTHING

    def _reply_with_error(self, call: IncomingCall, error: BaseException) -> None:
        options = call.options or _ORDINARY
        if options.port is not None:
            options.port._fail(error, self.identity.callee, call.method)
            return call.reply()
        if options.is_silent and not self._notify_owner(failure(call.method, error)):
            log.error("another broadcast to %s failed", self.label, exc_info=error)
        super()._reply_with_error(call, error)

    def _reject(self, call: IncomingCall) -> None:
        call.discard()
        if self._fatal_error is None:
            return super()._reject(call)
        call.reply(failure(*self._fatal_error), CallOutcome.ENDED)

    def _clean_up(self) -> object:
        cleanup = getattr(self.instance, "__cleanup__", None)
        return cleanup and cleanup(self._fatal_error and self._fatal_error[1])

    def _finish(self) -> None:
        self.instance = None
        roles.actors.discard(self)
        here.before_reply()
        if self._fatal_error is None:
            self._init.reply()
            here.soon(self._unregister)
        else:  # It stays, to tell later callers why.
            self._init.reply(failure(*self._fatal_error), CallOutcome.ENDED)
        super()._finish()

    def _unregister(self) -> None:
        if here.targets.get(self.identity.target) is self:
            del here.targets[self.identity.target]


@types.coroutine
def _steps(coroutine: _Coroutine, context: _Context) -> Generator[object, object, object]:
    resume: Callable[[Any], object] = coroutine.send
    value: object = None
    while True:
        with context():
            try:
                awaited = resume(value)
            except StopIteration as end:
                return end.value
        try:
            resume, value = coroutine.send, (yield awaited)
        except BaseException as error:
            resume, value = coroutine.throw, error


def _snapshot(result: object) -> Callable[[], object]:
    """The actor may change what it returned before a stream has collected it."""
    from regent._comm import dtensors
    from regent._rpc import payload

    skeleton, tensors = payload.split_tensors(result)
    copies = dtensors.settled_copies(tensors)
    return lambda: payload.loads(skeleton, copies.__getitem__)


class _HostService(CallTarget):
    """It runs on the reading thread, so a new actor is there for the calls that follow."""

    def deliver(self, call: IncomingCall) -> None:
        if call.method == "__init__":
            target = call.options.target
            runner = here.targets[target] = ActorRunner(call, here.targets.get(target))  # type: ignore[arg-type]
            return runner.start()
        (slot, *rest), _ = encoding.loads(call.parts)
        if call.method == "stop_all":
            ends = [actor.stop(*rest) for actor in actors()[::-1] if actor.identity.slot == slot]
            return waits.Gathered(ends, list, outlasts_failures=True)._listen(call.reply)
        if call.method == "__discard__":
            handoff.discard((rest[0], slot))
        if call.method == "poison":
            handoff.put((rest[0], slot), functools.partial(throw, *rest[1:]))
        call.reply()


def actors() -> list[ActorRunner]:
    """Those of this process, the oldest first."""
    return [target for target in list(here.targets.values()) if isinstance(target, ActorRunner)]


def _reseed(actor: ActorRunner) -> None:
    """Forks inherit one random state, and remote functions leave one. Actors would sample alike."""
    is_first = not roles.actors
    roles.actors.add(actor)
    if is_first and roles.process_device() is not None:
        random.seed()
        for module in ("torch", "numpy.random"):
            if seed := getattr(sys.modules.get(module), "seed", None):
                seed()


def serve() -> None:
    """Let this process host actors."""
    here.serve(HOST, _HostService())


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


def current_actor_id() -> str:
    """What tells the running actor from every other, as in ``"counter[dp=1]-5f0c9a3e71b2.0"``.

    It has the name, the coordinates, a random part for each `Mesh.spawn`, and a count of restarts.
    """
    return running("current_actor_id").identity.id
