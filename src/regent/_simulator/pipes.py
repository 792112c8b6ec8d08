"""A simulated pipe. The first rank's source runs in this process, to tell the messages' shapes.

It has a thread, because a source may call ``pipe.send``, but runs only while the script waits.
"""

from __future__ import annotations

import pickle
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from regent._ir.calls import LocalMesh, Signature, resolve_function
from regent._ir.specs import CPU, Spec
from regent._remote.functions import NO_RESULT
from regent._rpc import payload, pipe_messages
from regent._rpc.pipe_messages import Outline, ProducerJob, ProducerStatus
from regent._tensor import streams
from regent._tensor.calls import Request
from regent._tensor.places import Place


class _SimulatedSource:
    """What the producer is given as its pipe."""

    def __init__(self, job: ProducerJob, mesh: LocalMesh) -> None:
        self.ranks, self.sizes, self.rank, self.size = mesh.ranks, mesh.sizes, mesh.rank, mesh.size
        self.inbox: deque[Outline] = deque()
        self._job = job
        self._turns: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._news: queue.SimpleQueue[Outline | Exception | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="regent-source", daemon=True)
        self._failure: Exception | None = None
        self._skipped = job.resume.messages if job.resume else 0

    def next(self) -> Outline | None:
        """None at the end of each pass."""
        if self._failure is not None:
            raise self._failure
        if self._thread.ident is None:
            self._thread.start()
        else:
            self._turns.put(True)
        if isinstance(news := self._news.get(), Exception):
            raise news
        return news

    def stop(self) -> None:
        self._turns.put(False)

    def _tell(self, news: Outline | Exception | None) -> None:
        self._news.put(news)
        if not self._turns.get():
            raise GeneratorExit

    def send(self, value: Any) -> None:
        if self._skipped:
            self._skipped -= 1
        else:
            self._tell(Outline.of(*pipe_messages.take_apart(value)))

    def recv(self) -> Any:
        while not self.inbox:
            self._tell(RuntimeError("the producer waits for a value. Send it before recv()."))
        outline = self.inbox.popleft()
        zeros = [*map(payload.plain_zeros, outline.shapes, outline.dtypes)]
        return payload.loads(outline.skeleton, zeros.__getitem__)

    def _run(self) -> None:
        try:
            source, args, kwargs = pickle.loads(self._job.source)
            while True:
                is_whole = self._job.is_whole
                values = source if is_whole else resolve_function(source)(self, *args, **kwargs)
                for value in () if values is None else values:
                    self.send(value)
                self._tell(None)
        except GeneratorExit:
            pass
        except BaseException as error:
            exited = RuntimeError(f"the pipe's producer raised {error!r}")
            self._failure = error if isinstance(error, Exception) else exited
            self._news.put(self._failure)


class _Lazy(NamedTuple):
    """As a future that is never done, so that nothing is read ahead."""

    result: Callable[[], list[Any]]
    done: Callable[[], bool] = bool


class SimulatedProducers:
    """Takes the place of `Producers`."""

    device, seeds = CPU, (0,)

    def __init__(self, place: Place, job: ProducerJob, capacity: int) -> None:
        self.place = place.on_stream(streams.MAIN)
        mesh = LocalMesh.of(place.grid, place.grid.workers[0], place.first_worker)
        self._source = _SimulatedSource(job, mesh)
        weakref.finalize(self, self._source.stop).atexit = False  # type: ignore[misc, unused-ignore]

    def ask(self, function: str, *args: Any) -> _Lazy:
        """Only ``peek`` is waited for. The source starts its next pass by itself."""
        return _Lazy(self._peek)

    def _peek(self) -> list[Any]:
        outline = self._source.next()
        answer = ([], ProducerStatus.ENDED) if outline is None else ([outline], ProducerStatus.MORE)
        return [answer] * len(self.place.grid.workers)

    def _request(self, name: str, *args: Any) -> Request:
        place = self.place.on_stream(streams.active.get())
        return Request(f"pipe.{name}", int, args, {}, place, random=False)

    def take(
        self, number: int, outline: Outline, specs: Sequence[Spec], spread: bool, check: bool
    ) -> Any:
        place = (request := self._request("recv")).place
        return request.send_for(
            specs, outline.skeleton, place.global_state if spread else place.varying
        )

    def put(self, number: int, value: Any) -> None:
        request = self._request("send", value)
        request.send(Signature((), ()), NO_RESULT, request.place.varying)
        self._source.inbox.append(Outline.of(*pipe_messages.take_apart(value)))

    def stop(self, drain: bool) -> None:
        self._source.stop()
