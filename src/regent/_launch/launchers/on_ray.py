"""Place agents on the nodes of a running Ray cluster.

The placement group and its actors belong to the script's Ray job, so Ray itself releases them
however the script ends.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from regent._common.limits import STOP_SECONDS
from regent._launch import programs
from regent._launch.launchers import ray_host
from regent._launch.launchers.base import Launcher

Resources = Mapping[str, float]


class Ray(Launcher):
    """Reserves nodes of a running Ray cluster, as a placement group. It never starts a cluster.

    Args:
        hosts: How many nodes. By default, all that have the resources.
        address: The cluster's, as ``ray.init`` takes it. By default ``RAY_ADDRESS``, or else the
            cluster that this machine belongs to. A script that has called ``ray.init`` keeps its
            connection.
        resources: What to reserve on each node, as in ``{"GPU": 4}``. Unless it says otherwise,
            that includes one CPU and the node's GPUs.
        timeout: How many seconds to wait for the nodes, and again for their agents.
        program: The command that starts Python on a node, as in ``"apptainer exec a.sif python"``.
    """

    __module__ = "regent.launchers"

    def __init__(
        self,
        hosts: int | None = None,
        address: str | None = None,
        resources: Mapping[str, float] | None = None,
        timeout: float = 120.0,
        *,
        program: programs.Program | None = None,
    ) -> None:
        super().__init__(hosts)
        if not isinstance(address, str | None):
            raise TypeError(f"address must be a string, as in 'head:6379'; got {address!r}")
        if not isinstance(resources, Mapping | None):
            raise TypeError(f"resources must be a mapping, as in {{'GPU': 4}}; got {resources!r}")
        for name, amount in (resources or {}).items():
            if not (isinstance(name, str) and isinstance(amount, int | float) and amount >= 0):
                raise ValueError(f"resources must map names to amounts, got {name!r}: {amount!r}")
        if not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
            raise ValueError(f"timeout must be a positive number of seconds, got {timeout!r}")
        self.address, self.resources, self.timeout = address, dict(resources or {}), timeout
        self._program = programs.words_of(program)
        self._groups: list[Any] = []
        #: Each bundle's placement group, and its position in that.
        self._bundles: list[tuple[Any, int]] = []
        self._bundle: dict[str, float] = {}
        #: The actor in each bundle, and the bundle of each agent that there has been.
        self._actors: dict[int, Any] = {}
        self._bundle_of: dict[str, int] = {}

    def start(self) -> Sequence[str]:
        ray = self._ray = _connect(self.address)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        count, self._bundle = reservation(nodes, self.hosts, self.resources)
        return self._reserve(count)

    def add(self, count: int) -> Sequence[str]:
        """They are another placement group, on other nodes. An autoscaler may start those."""
        tables = map(self._ray.util.placement_group_table, self._groups)
        taken = ",".join(node for table in tables for node in table["bundles_to_node_id"].values())
        elsewhere = [{"ray.io/node-id": f"!in({taken})"}] * count
        return self._reserve(count, bundle_label_selector=elsewhere)

    def _reserve(self, count: int, **options: object) -> list[str]:
        ray, bundles, first = self._ray, [self._bundle] * count, len(self._bundles)
        self._groups.append(group := ray.util.placement_group(bundles, "STRICT_SPREAD", **options))
        if not group.wait(self.timeout):
            ray.util.remove_placement_group(self._groups.pop())
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            raise TimeoutError(
                f"Ray did not reserve {self._bundle} on each of {count}{' more' * bool(first)} "
                f"nodes within {self.timeout:g} s. Of its {len(nodes)} nodes, "
                f"{sum(_fits(node, self._bundle) for node in nodes)} are large enough. "
                "`ray status` shows what is in use."
            )
        self._bundles += [(group, position) for position in range(count)]
        return self._place(range(first, first + count))

    def replace(self, address: str) -> str:
        """If its node is dead, Ray moves the bundle to another."""
        self._stop_actors([index := self._bundle_of[address]], seconds=2)
        try:
            return self._place([index])[0]
        except ConnectionError:  # Until Ray finds a node dead, it still sends actors there.
            self._stop_actors([index], seconds=2)
            return self._place([index])[0]

    def _place(self, indices: Sequence[int]) -> list[str]:
        ray, gpus = self._ray, self._bundle.get("GPU", 0)
        resources = {"num_cpus": self._bundle.get("CPU", 0), "num_gpus": gpus}
        for index in indices:
            strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(
                *self._bundles[index]
            )
            host = ray.remote(ray_host.RayHost).options(scheduling_strategy=strategy, **resources)
            self._actors[index] = host.remote()
        actors = [self._actors[index] for index in indices]
        deadline = time.monotonic() + self.timeout
        try:
            sockets = ray.get([a.open_key_socket.remote() for a in actors], timeout=self.timeout)
            with contextlib.ExitStack() as senders:
                for endpoint in sockets:
                    senders.enter_context(ray_host.sending(self.key, *endpoint))
                left = max(deadline - time.monotonic(), 1)
                digest = ray_host.digest(self.key)
                starts = [
                    a.start_agent.remote(digest, gpus > 0, left, self._program) for a in actors
                ]
                addresses = ray.get(starts, timeout=left + 5)
        except ray.exceptions.GetTimeoutError:
            raise TimeoutError(
                f"Ray found no node to run an agent on within {self.timeout:g} s"
            ) from None
        except ray.exceptions.RayError as error:
            raise ConnectionError(
                f"Ray could not start an agent. Is Regent installed on every node?\n{error}"
            ) from None
        self._bundle_of.update(zip(addresses, indices, strict=True))
        return addresses

    def _stop_actors(self, indices: Sequence[int], seconds: float) -> None:
        """Ray would kill an agent before that had cleared up."""
        if actors := [self._actors.pop(index) for index in indices if index in self._actors]:
            stops = [actor.stop_agent.remote() for actor in actors]
            self._ray.wait(stops, num_returns=len(stops), timeout=seconds)
            for actor in actors:
                self._ray.kill(actor)

    def close(self) -> None:
        groups, self._groups, self._bundles = self._groups, [], []
        try:
            # Once it is shut down Ray has released everything, and a call would start a cluster.
            if groups and self._ray.is_initialized():
                self._stop_actors(list(self._actors), STOP_SECONDS if self._bundle_of else 0)
                for group in groups:
                    self._ray.util.remove_placement_group(group)
        finally:
            self._actors, self._bundle_of = {}, {}


def reservation(
    nodes: Sequence[Resources], hosts: int | None, asked: Resources
) -> tuple[int, dict[str, float]]:
    """How many bundles to reserve among `nodes`, and what each holds."""
    bundle = {"CPU": 1, **asked}
    if "GPU" not in bundle:
        gpus = sorted((n.get("GPU", 0) for n in nodes if _fits(n, bundle)), reverse=True)
        bundle["GPU"] = min(filter(None, gpus[:hosts]), default=0)
    if not (bundle := {name: amount for name, amount in bundle.items() if amount}):
        raise ValueError(f"resources={dict(asked)} leaves nothing to reserve")
    return hosts or max(sum(_fits(node, bundle) for node in nodes), 1), bundle


def _fits(node: Resources, bundle: Resources) -> bool:
    return all(node.get(name, 0) >= amount for name, amount in bundle.items())


def _connect(address: str | None) -> ModuleType:
    """The module ``ray``, connected to a cluster."""
    if address in (None, "", "auto"):
        address = os.environ.get("RAY_ADDRESS") or "auto"
    try:
        import ray
        import ray.util.scheduling_strategies
    except ImportError as error:
        raise ImportError(
            f"the Ray launcher needs Ray ({error}). Run: pip install 'torchregent[ray]'"
        ) from None
    if ray.is_initialized():
        return ray
    if address == "local":
        raise ValueError("the Ray address 'local' would start a cluster. Give a running one's.")
    handler = signal.getsignal(signal.SIGTERM)
    try:
        host, _, port = str(address).rpartition("://")[2].rpartition(":")
        if port.isdecimal():  # Ray would go on trying for many minutes.
            socket.create_connection((host.strip("[]"), int(port)), timeout=30).close()
        ray.init(address=address, logging_level="warning")
    except OSError as error:
        raise ConnectionError(
            f"found no running Ray cluster at {address!r}: {error}\n"
            "Start one with `ray start`, or set RAY_ADDRESS."
        ) from None
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray replaces the script's.
    return ray
