"""What a launcher is, and the simplest one."""

from __future__ import annotations

import abc
import os
from collections import Counter
from collections.abc import Mapping, Sequence

from regent._common.grid import as_integer
from regent._launch import handshake, host_lists, keys


class Launcher(abc.ABC):
    """Places one agent on each of several hosts. Regent does all the rest.

    Pass one as ``proc_mesh(launcher=...)``. Meshes that share a launcher share its hosts, and can
    exchange tensors. It is started for the first of them, closed shortly after the last, and may
    then be started again.

    Attributes:
        hosts: How many to use. None for all that `start` returns.
        key: The job's secret, by default a new one. Agents have to get it by way of their standard
            input or a private file, and never in a command line.
    """

    __module__ = "regent.launchers"

    #: Once it has started: the addresses of each mesh, if it is a job.
    _named_hosts: Mapping[str, Sequence[str]] = {}

    def __init__(self, hosts: int | None = None) -> None:
        if hosts is not None:
            as_integer(hosts, "hosts", least=1)
        self.hosts = hosts
        self.key = keys.new_key()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(hosts={self.hosts})"

    @abc.abstractmethod
    def start(self) -> Sequence[str]:
        """Start the agents, and return their ``host:port``. Any beyond `hosts` are spares."""

    def replace(self, address: str) -> str | None:
        """Start an agent in place of one that is lost. With None, Regent waits for that one."""
        return None

    def add(self, count: int) -> Sequence[str]:
        """Start agents on `count` more hosts, for a mesh that grows. By default there are none."""
        return ()

    def close(self) -> None:  # noqa: B027
        """End all the agents that it started. It is also called if `start` raised."""


def check_mesh_name(job: Launcher, name: str | None, known: Sequence[str]) -> None:
    """None will do where there is no choice."""
    if name in known or (name is None and len(known) < 2):
        return
    problem = "several meshes" if name is None else f"no mesh {name!r}"
    raise ValueError(
        f"{job!r} has {problem}. Choose one of {', '.join(map(repr, known))}, "
        "as in launcher='job:JOB/MESH'."
    )


def read_addresses(addresses: str | Sequence[str]) -> list[str]:
    """Each as ``host:port``."""
    entries = [addresses] if isinstance(addresses, str) else list(addresses)
    if not all(isinstance(entry, str) for entry in entries):
        raise TypeError(f"addresses must be strings, got {addresses!r}")
    pairs = map(handshake.split_address, host_lists.expand("\n".join(entries)))
    if not (found := [f"{host}:{port}" for host, port in pairs]):
        raise ValueError("the list of agents' addresses is empty")
    if repeated := [a for a, count in Counter(found).items() if count > 1]:
        raise ValueError(f"the address {repeated[0]} is listed twice")
    return found


class Addresses(Launcher):
    """Agents that are already running, as ``regent agent`` starts them.

    Args:
        addresses: Each is ``host`` or ``host:port``. A string may have several, with commas, spaces
            or line breaks between, and ranges as in ``node[1-4]``.
        hosts: How many of them to use. The rest stand by, to replace any that are lost.
        key_file: By default the one that ``REGENT_KEY_FILE`` names, or else ``~/.regent/key``.
    """

    __module__ = "regent.launchers"

    def __init__(
        self,
        addresses: str | Sequence[str],
        hosts: int | None = None,
        key_file: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(hosts)
        self.addresses = read_addresses(addresses)
        self.key = keys.read_key(key_file)

    def __repr__(self) -> str:
        return f"Addresses({self.addresses})"

    def start(self) -> Sequence[str]:
        return self.addresses
