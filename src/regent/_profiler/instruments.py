"""The controller's handle on an instrument that some workers keep."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Iterator
from typing import Any

from regent._common.call_sites import full_site
from regent._common.future import Future
from regent._common.grid import mask_of
from regent._protocol.effects import Cause, Effects
from regent._protocol.messages import Command, Measure
from regent._session import reports
from regent._session.routes import Route
from regent._session.session import Session, open_sessions
from regent._session.worker_groups import WorkerGroup
from regent._tensor.places import Resident

#: The name of every instrument's commands, which traces leave out.
MEASURING = "the profiler"


class Instrument(Resident):
    def __init__(self, kind: str, session: Session, route: Route) -> None:
        super().__init__(route)
        self.route, self._kind, self._session = route, kind, session

    def tell(self, method: str, *args: object) -> None:
        """In a recording, it happens at each replay."""
        command = Measure(self.id, self._kind, method, args)
        self.route.send(command, Effects(MEASURING, keeps=self), (), full_site())

    def ask(self, method: str, *args: object, route: Route | None = None) -> Future[dict[int, Any]]:
        """The answer of each worker, or of those on `route`."""
        return ask(self._session, route or self.route, Measure(self.id, self._kind, method, args))


def ask(session: Session, route: Route, command: Command) -> Future[dict[int, Any]]:
    future: Future[dict[int, object]] = Future()

    def produce(cause: Cause | None, replies: dict[int, bytes]) -> dict[int, object]:
        if cause is not None:
            raise reports.error_for(cause, session.group_of)
        return {worker: pickle.loads(reply) for worker, reply in sorted(replies.items())}

    def answer(cause: Cause | None, replies: dict[int, bytes]) -> None:
        future._complete(functools.partial(produce, cause, replies))

    route.send(command, Effects(MEASURING, answer=answer), (), full_site())
    session.post()
    return future


def sessions(what: str) -> list[Session]:
    if not (found := open_sessions()):
        raise RuntimeError(f"{what} needs workers. Call it while a mesh from proc_mesh is open.")
    return found


def living(session: Session) -> Iterator[tuple[WorkerGroup, Route]]:
    """Each open mesh, with the main stream of the workers that it has left."""
    for group in session.worker_groups():
        workers = [w for w in list(group.current.values()) if w not in group.losses]
        if workers and not group.closing:
            yield group, session.route(mask_of(workers))
