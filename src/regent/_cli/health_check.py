"""The small mesh that ``regent doctor`` tries. Each method says what it found, or raises."""

from __future__ import annotations

import importlib
import socket
from typing import Any

from regent._actors.declarations import Actor, endpoint
from regent._actors.meshes import ActorMesh
from regent._common.gpus import ACCELERATOR
from regent._common.limits import set_timeouts
from regent._launch.launchers.base import Launcher
from regent._start import proc_mesh

_PATIENCE_SECONDS = 60


class HealthProbe(Actor):
    @endpoint
    def host(self) -> str:
        return socket.gethostname()

    @endpoint
    def reach(self, other: ActorMesh) -> str:
        return f"{socket.gethostname()} reached {other.host.call_one().result(_PATIENCE_SECONDS)}"


class MeshCheck:
    _mesh: Any = None

    def start(self, launcher: Launcher | str) -> str:
        importlib.import_module("torch")  # So that the workers start with it.
        set_timeouts(stall_error=_PATIENCE_SECONDS)
        self._mesh = proc_mesh(launcher=launcher)
        if len(self._mesh.pids) == 1:  # One rank would have nobody to talk to.
            self._mesh.close()
            self._mesh = proc_mesh(launcher=launcher, hosts=1, gpus=2, device="cpu")
        return str(self._mesh)

    def actor_call(self) -> str:
        probes, sizes = self._mesh.spawn("probe", HealthProbe), self._mesh.sizes
        first = probes.slice(**dict.fromkeys(sizes, 0))
        last = probes.slice(**{name: size - 1 for name, size in sizes.items()})
        try:
            return first.reach.call_one(last).result(2 * _PATIENCE_SECONDS)
        except Exception as error:
            raise RuntimeError(f"{error}\nHosts must reach each other on any TCP port.") from None

    def collective(self) -> str:
        ranks = len(self._mesh.pids)
        try:
            total = self._mesh.rank().reduce(()).item()
        except Exception as error:
            raise RuntimeError(
                f"{error}\nCheck the firewall, and GLOO_SOCKET_IFNAME or "
                f"{ACCELERATOR.interface_variable}."
            ) from None
        if total != sum(range(ranks)):
            raise RuntimeError(f"the sum of {ranks} ranks' numbers came out as {total}")
        return f"an all-reduce over {ranks} ranks"

    def close(self) -> None:
        if self._mesh is not None:
            self._mesh.close()
