"""Ports: queues that any process can send to."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from regent._actors import encoding
from regent._actors.call_queues import PORT, Callee, RpcClient, error_from
from regent._actors.node import Address, CallTarget, IncomingCall, here
from regent._actors.runner import background_runner
from regent._common.future import Future
from regent._common.tracebacks import Raised
from regent._rpc.message import Parts

T = TypeVar("T")


def _decode(method: str, parts: Parts | OSError) -> object:
    content = encoding.loads(parts)
    if method == "exception":
        raise content
    if method == "failure":
        raise error_from(*content)
    return content


class _RecvFuture(Future[object]):
    """If its only wait is given up, it leaves the queue until it is asked about again.

    Or a loop that calls ``recv`` with a timeout would lose a value for each time that ran out.
    """

    def __init__(self, queue: _PortQueue, port: object) -> None:
        super().__init__()
        #: It keeps the port open until its value has been seen.
        self._port: object = port
        self._queue, self._claims, self._has_left = queue, 0, False

    def _rejoin(self) -> None:
        with self._queue.lock:
            if self._has_left:
                self._has_left = False
                self._queue.receivers.appendleft(self)
                self._queue.match()

    def _listen(self, listener: Callable[[], object]) -> None:
        with self._queue.lock:
            self._claims += 1
            self._rejoin()
        super()._listen(listener)

    def _leave(self) -> None:
        with self._queue.lock, self._lock:
            self._claims -= 1
            if self._claims or self._has_left or (self._done and self._produce is None):
                return
            if self._produce is None:
                self._queue.receivers.remove(self)
            else:
                self._queue.values.appendleft((None, self._produce))
            self._has_left, self._done, self._produce = True, 0, None
        self._queue.match()

    def _wait(self, timeout: float | None) -> None:
        try:
            super()._wait(timeout)
        except (TimeoutError, KeyboardInterrupt):
            self._leave()
            raise
        self._port = None

    def __await__(self) -> Generator[object, None, object]:
        import asyncio

        try:
            return (yield from super().__await__())
        except asyncio.CancelledError:
            self._leave()
            raise

    def done(self) -> bool:
        self._rejoin()
        return super().done()


class _PortQueue(CallTarget):
    """A sender is answered when its value is taken, so a full port holds it up."""

    def __init__(self) -> None:
        #: A value that was given back has no call left to answer.
        self.values: deque[tuple[IncomingCall | None, Callable[[], object]]] = deque()
        self.receivers: deque[_RecvFuture] = deque()
        self.lock = threading.RLock()

    def deliver(self, call: IncomingCall) -> None:
        self.values.append((call, functools.partial(_decode, call.method, call.parts)))
        self.match()

    def take(self, port: object) -> Future[Any]:
        self.receivers.append(future := _RecvFuture(self, port))
        self.match()
        return future

    def match(self) -> None:
        with self.lock:
            while self.values and self.receivers:
                call, produce = self.values.popleft()
                if call is not None:
                    call.reply()
                self.receivers.popleft()._complete(produce)

    def close(self, target: str) -> None:
        with self.lock:
            del here.targets[target]
            while self.values:
                if call := self.values.popleft()[0]:
                    call.refuse("was closed")


class Port(Generic[T]):
    """A queue in the process that made it. Pass it to any endpoint, which can then `send` to it.

    Values from one sender stay in order. Those sent after its maker has let go of it are dropped.
    """

    __module__ = "regent"
    _queue: _PortQueue | None = None

    def __init__(self) -> None:
        queue, target = _PortQueue(), f"port-{os.urandom(12).hex()}"
        self._client = RpcClient.to(here.address, target, PORT)
        here.targets[target] = self._queue = queue
        release = weakref.finalize(self, here.open().loop.call_soon, lambda: queue.close(target))
        release.atexit = False  # type: ignore[misc, unused-ignore]

    def __reduce__(self) -> tuple[object, ...]:
        return _port_at, (self._client.address, self._client.target)

    def send(self, value: T) -> None:
        """Queue a copy of `value` for `recv`. Blocks while the port is full."""
        self._client.send("value", encoding.dumps(value))

    def exception(self, error: BaseException) -> None:
        """Have the receiver's next future raise `error`."""
        if not isinstance(error, BaseException):
            raise TypeError(f"expected an exception, got {error!r}")
        self._client.send("exception", encoding.dumps(error))

    def _fail(self, error: BaseException, callee: Callee, method: str) -> None:
        self._client.send("failure", encoding.dumps((Raised.of(error), callee, method)))

    def recv(self) -> Future[T]:
        """A future for the next value."""
        if self._queue is None:
            raise RuntimeError("this is a copy of a port, and only the original can receive")
        return self._queue.take(self)


class ResponsePort(Port[object], CallTarget):
    """The original settles its call on the spot, so the actor's next step cannot overtake that."""

    def __init__(self, settle: Callable[[object, BaseException | None], None]) -> None:
        self._settle = settle
        self._client = RpcClient.to(here.address, f"port-{os.urandom(12).hex()}", PORT)
        here.targets[self._client.target] = self

    def send(self, value: object) -> None:
        here.open()  # It raises in a forked child.
        self._settle(value, None)

    def exception(self, error: BaseException) -> None:
        if not isinstance(error, BaseException):
            raise TypeError(f"expected an exception, got {error!r}")
        here.open()
        self._settle(None, error)

    def deliver(self, call: IncomingCall) -> None:
        def forward() -> None:
            try:
                value = _decode(call.method, call.parts)
            except BaseException as error:
                self._settle(None, error)
            else:
                self._settle(value, None)

        call.reply()
        background_runner.submit(forward)

    def close(self) -> None:
        here.targets.pop(self._client.target, None)
        self._settle = lambda *_: None


def _port_at(address: Address, target: str) -> Port[object]:
    port = object.__new__(Port)
    port._client = RpcClient.to(address, target, PORT)
    return port
