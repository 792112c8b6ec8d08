"""What a session needs of whatever connects it to its workers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from regent._common.gpus import HostGpus
from regent._protocol import messages


class Capacity(NamedTuple):
    hosts: int
    #: Of each that is connected.
    gpus: Sequence[HostGpus]
    #: Of the poorest of them.
    cores: int


class WorkerLink(Protocol):
    """A way to reach workers. Only `send`, `receive` and `close` are called on the pump."""

    #: How long to keep it once it has no workers.
    linger: float
    #: Whether they are threads of this process.
    is_local: bool = False

    def require_processes(self, mesh: str) -> None:
        """Raise unless the workers can host actors."""
        return

    def job_mesh(self, name: str | None) -> str | None:
        """What `Launch.job_mesh` is to be, for a script that asks for this mesh of a job."""
        return None

    def capacity(self, job_mesh: str | None) -> Capacity: ...

    def prepare(self, launch: messages.Launch) -> messages.Launch:
        """Get hosts ready for these workers, however long that takes. Returns what to send."""

    # For a mesh that grows. The last two take the addresses that they use out of the list.

    def read_addresses(self, hosts: str | Sequence[str]) -> list[str]:
        if hosts:
            raise ValueError(f"a mesh that has no launcher cannot grow onto the hosts {hosts!r}")
        return []

    def regain_hosts(self, launch: messages.Launch, addresses: list[str]) -> None:
        """Find others for the lost hosts of these workers, which a shrink had left out."""
        return

    def add_hosts(
        self, launch: messages.Launch, ranks: int, addresses: list[str]
    ) -> messages.Launch:
        """Find hosts for `ranks` new workers. Returns `launch` with how many are to share one."""
        return launch._replace(per_host=ranks)

    def send(self, message: object) -> None: ...

    def receive(self, seconds: float) -> list[Any]:
        """Wait for messages or a `wake`."""

    def wake(self) -> None: ...

    def close(self) -> None: ...

    def disown(self) -> None:
        """In a forked child: let go of what would keep the parent's workers alive."""
