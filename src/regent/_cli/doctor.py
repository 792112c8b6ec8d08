"""``regent doctor``"""

from __future__ import annotations

import argparse
import importlib.util
import os
import shutil
import socket
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import zmq

from regent._cli import submitting
from regent._cli.scripts import Subparsers, export_launcher, positive
from regent._common.gpus import ACCELERATOR, host_gpus, torch_is_built_for
from regent._common.limits import NEWEST_TORCH, OLDEST_TORCH, torch_release
from regent._common.machine import raise_file_limit, usable_cores
from regent._launch import handshake, keys
from regent._launch.hosts import files_needed
from regent._launch.launchers import choosing
from regent._launch.launchers.base import Launcher, check_mesh_name
from regent._launch.launchers.slurm.launcher import Slurm
from regent._rpc.zeromq import Key, private_directory

_FEWEST_FILES = 1024
_LEAST_SPACE = 64 << 20


def add_to(commands: Subparsers) -> None:
    parser = commands.add_parser("doctor", help="check this set-up, and say what to fix")
    parser.add_argument("--launcher", help="also run a small mesh with it, as `regent run` would")
    parser.add_argument("--hosts", type=positive, help="how many hosts to use")
    submitting.add_slurm_arguments(parser)
    parser.set_defaults(handler=_doctor)


def _doctor(arguments: argparse.Namespace) -> int:
    export_launcher(arguments)
    choice = choosing.normalise(None)
    if submitting.is_for_slurm(arguments):
        request = vars(submitting.resources_of(arguments))
        choice = Slurm(choosing.hosts_asked(), program=choosing.program_asked(), **request)
    choosing.before_script()
    passed = {subject: _report(subject, check) for subject, check in _LOCAL_CHECKS.items()}
    if os.environ.get("REGENT_LAUNCHER") or host_gpus().installed:
        passed["launcher"] = _check_launcher(choice, can_run=passed["torch"])
    return 0 if all(passed.values()) else 1


def _report(subject: str, check: Callable[[], str]) -> bool:
    """A check returns what it found, or raises an error that says what to fix."""
    try:
        verdict, finding = "ok", check()
    except Exception as error:
        verdict, finding = "FAIL", str(error) or repr(error)
    print(f"{verdict:<5}{subject}: {finding}".replace("\n", "\n       "), flush=True)
    return verdict == "ok"


def _versions() -> str:
    versions = handshake.versions()
    torch = versions["torch"]
    if torch == "none" or torch_release(torch) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise RuntimeError(f"torch is {torch}. Run: pip install 'torch>={oldest}'")
    if not zmq.has("curve"):
        raise RuntimeError("this ZeroMQ cannot encrypt. Install pyzmq from its wheel.")
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _torch() -> str:
    import torch

    importlib.import_module("regent._torch")  # It examines a release that is newer than ours.
    if not torch.distributed.is_available():
        raise RuntimeError("it was built without torch.distributed. Install one from its wheel.")
    found = f"{torch.__version__}, {'with' if torch_is_built_for(ACCELERATOR.type) else 'without'}"
    found += f" {ACCELERATOR.type.upper()}"
    if torch_release(torch.__version__) > NEWEST_TORCH:
        found += ". It is newer than those tested, and has the interfaces that Regent uses."
    return found


def _devices() -> str:
    """Workers' hosts need the GPUs, so the mesh is what fails for lack of one."""
    return f"{usable_cores()} cores, and {host_gpus()}"


def _key_file() -> str:
    if not (file := keys.key_path()).exists() and not os.environ.get("REGENT_KEY_FILE"):
        return "none. Only agents that you start by hand need one, which `regent key` makes."
    keys.read_key()
    return str(file)


def _limits() -> str:
    if (files := raise_file_limit()) < _FEWEST_FILES:
        raise OSError(f"only {files} files can be open. Raise `ulimit -Hn` to {_FEWEST_FILES}.")
    hosts = choosing.hosts_asked() or 1
    return f"{files:,} open files, enough for {max(files - files_needed(0, hosts), 0):,} workers"


def _temporary_folder() -> str:
    folder = private_directory()
    parent = os.path.dirname(folder)
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.bind(os.path.join(folder, "probe"))
    except OSError as error:
        raise OSError(f"{parent} holds no sockets: {error}. Set TMPDIR to a local disk.") from None
    finally:
        shutil.rmtree(folder)
    if (free := shutil.disk_usage(parent).free) < _LEAST_SPACE:
        raise OSError(f"{parent} has only {free >> 20} MiB free. Make room, or set TMPDIR.")
    return f"{parent}, {free >> 20:,} MiB free"


def _launchers() -> str:
    present = {
        "ray": importlib.util.find_spec("ray"),
        "slurm": all(map(shutil.which, ("srun", "sbatch", "squeue", "scancel", "scontrol"))),
        "torchrun": importlib.util.find_spec("torch"),
    }
    found = ", ".join(["local", "addresses", *(name for name in present if present[name])])
    missing = ", ".join(name for name in present if not present[name])
    return f"{found}; not installed: {missing}" if missing else found


_LOCAL_CHECKS = {
    "versions": _versions,
    "torch": _torch,
    "devices": _devices,
    "key file": _key_file,
    "limits": _limits,
    "temporary folder": _temporary_folder,
    "launchers": _launchers,
}


class _SharedAgents(Launcher):
    """Keeps one set of agents for every check, so that none waits in a queue again."""

    def __init__(self) -> None:
        super().__init__()
        self.real: Launcher | None = None
        self.addresses: Sequence[str] = ()

    def open(self, choice: Hashable) -> str:
        choice, mesh = choosing.split_mesh(choice)
        self.real = choosing.make(choice, None)
        if self.real is None:
            return "this host"
        self.addresses = self.real.start()
        if mesh is not None:
            check_mesh_name(self.real, mesh, list(self.real._named_hosts))
            self.addresses = self.real._named_hosts[mesh]
        self.hosts, self.key = self.real.hosts, self.real.key
        return f"{self.real!r} has {len(self.addresses)} agents"

    def start(self) -> Sequence[str]:
        return self.addresses


def _check_launcher(choice: Hashable, can_run: bool) -> bool:
    held = _SharedAgents()
    try:
        if not _report("launcher", partial(held.open, choice)):
            return False
        with ThreadPoolExecutor(64) as pool:
            asked = {each: pool.submit(_agent, each, Key(held.key)) for each in held.addresses}
            reached = [_report(f"agent {each}", found.result) for each, found in asked.items()]
        return all(reached) and can_run and _check_mesh(held if held.real else "local")
    finally:
        if held.real is not None:
            held.real.close()


def _agent(address: str, key: Key) -> str:
    try:
        answer = handshake.ask(address, key, "describe")
    except ConnectionError as error:
        raise ConnectionError(
            f"{error}. Check that it runs, with this key, and that no firewall is in the way."
        ) from None
    if differences := handshake.mismatches(answer["versions"]):
        raise RuntimeError(f"{'; '.join(differences)}. Install the same versions on every host.")
    return f"the same versions, {answer['cores']} cores, and {handshake.gpus_in(answer)}"


def _check_mesh(launcher: Launcher | str) -> bool:
    from regent._cli.health_check import MeshCheck

    checks = MeshCheck()
    try:
        if not _report("mesh", partial(checks.start, launcher)):
            return False
        passed = [
            _report("workers' GPUs", checks.devices),
            _report("actor call", checks.actor_call),
        ]
        # Without the controller a collective would only wait.
        is_reached = _report("controller", checks.controller)
        return is_reached and _report("collective", checks.collective) and all(passed)
    finally:
        checks.close()
