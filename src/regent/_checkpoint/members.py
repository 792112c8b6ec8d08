"""The workers that keep state, and waits for them that end when one is lost."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from regent._actors.node import Address
from regent._checkpoint.chunks import CheckpointError
from regent._common.errors import ActorError, RemoteError, WorkerLostError
from regent._common.future import Future
from regent._common.grid import format_coords
from regent._session.worker_groups import WorkerGroup
from regent._tensor.places import Place

_POLL_SECONDS = 0.05
#: How long after a process has hung up its agent may take to report the loss.
_REPORT_SECONDS = 2.0
#: How a call to a service fails when its process has gone, or has been replaced.
UNREACHABLE = (WorkerLostError, ActorError, ConnectionError)


class Member(NamedTuple):
    """One process. Its replacement is another member, with none of its memory."""

    worker_group: WorkerGroup
    worker: int

    @property
    def address(self) -> Address:
        return self.worker_group.address(self.worker_group.slots[self.worker])

    @property
    def host(self) -> str:
        return self.address.host

    @property
    def is_alive(self) -> bool:
        return not (self.worker in self.worker_group.losses or self.worker_group.closing)


def members_of(place: Place) -> list[Member]:
    return [Member(place.session.group_of[worker], worker) for worker in place.grid.workers]


def _raise_loss(members: Collection[Member]) -> None:
    for worker_group, worker in members:
        if worker in worker_group.losses:
            raise worker_group.loss(worker)


@contextlib.contextmanager
def plain_errors(members: Collection[Member]) -> Iterator[None]:
    """Raise what a worker found as itself, and a loss only once `Mesh.repair` knows of it."""
    try:
        yield
    except (RemoteError, *UNREACHABLE) as error:
        cause = error.original if isinstance(error, RemoteError) else error
        if isinstance(error, RemoteError) and isinstance(cause, CheckpointError):
            raise CheckpointError(f"{cause} (on rank {format_coords(error.coords)})") from None
        if not isinstance(cause, UNREACHABLE):
            raise
        deadline = time.monotonic() + _REPORT_SECONDS
        while members and time.monotonic() < deadline:
            _raise_loss(members)
            worker_group, worker = next(iter(members))
            worker_group.lost[worker]._settles(_POLL_SECONDS)
        raise WorkerLostError(f"a worker that keeps state cannot be reached: {cause}") from error


def results(futures: Sequence[Future[Any]], members: Collection[Member]) -> list[Any]:
    """Unless a member is lost, all have ended before the first failure is raised."""
    for future in futures:
        while not future._settles(_POLL_SECONDS):
            _raise_loss(members)
        future.exception()
    with plain_errors(members):
        return [future.result() for future in futures]
