"""Turn what a script or the command line says into a launcher."""

from __future__ import annotations

import os
import re
from collections.abc import Hashable, Sequence

from regent._launch import handshake
from regent._launch.launchers.base import Addresses, Launcher

_CHOICES = "'local', 'ray', 'slurm', 'torchrun', 'job:NAME[/MESH]', addresses, or a Launcher"


def normalise(choice: Launcher | str | Sequence[str] | None) -> Hashable:
    """Equal for the choices that share a session. None is this machine."""
    if choice is None:
        choice = os.environ.get("REGENT_LAUNCHER") or "local"
    if isinstance(choice, list | tuple) and all(isinstance(address, str) for address in choice):
        return tuple(choice)
    if not isinstance(choice, str | Launcher):
        raise TypeError(f"launcher must be {_CHOICES}; got {choice!r}")
    return None if choice == "local" else choice


def split_mesh(choice: Hashable) -> tuple[Hashable, str | None]:
    """A job's meshes share a session. So this gives the job, and the mesh's name if it has one."""
    if isinstance(choice, str) and choice.startswith("job:") and "/" in choice:
        job, mesh = choice.split("/", 1)
        return job, mesh
    return choice, None


def program_asked() -> str | None:
    return os.environ.get("REGENT_PROGRAM") or None


def before_script() -> None:
    """What ``regent run`` does first. A launcher may run the script somewhere else, and exit."""
    if normalise(None) == "torchrun":
        from regent._launch.launchers import on_torchrun

        on_torchrun.before_script()


def hosts_asked() -> int | None:
    asked = os.environ.get("REGENT_HOSTS")
    if asked and not asked.isdecimal():
        raise ValueError(
            f"REGENT_HOSTS must be a number, got {asked!r}. Their names go in REGENT_LAUNCHER."
        )
    return int(asked) if asked else None


def make(choice: Hashable, needed: int | None) -> Launcher | None:
    """`needed` is how many hosts the first mesh has, if it says. Those that reserve go by that."""
    if choice is None or isinstance(choice, Launcher):
        return choice
    # One host does without these, and starts sooner.
    from regent._launch.launchers import on_ray, on_torchrun
    from regent._launch.launchers.slurm.commands import allocated_hosts
    from regent._launch.launchers.slurm.jobs import Job
    from regent._launch.launchers.slurm.launcher import Slurm

    asked = hosts_asked()
    if isinstance(choice, tuple):
        return Addresses(choice, asked)
    assert isinstance(choice, str)
    if choice == "ray":
        return on_ray.Ray(asked or needed, program=program_asked())
    if choice == "torchrun":
        return on_torchrun.Torchrun(asked)
    if choice == "slurm":  # The first mesh sizes a new allocation only.
        return Slurm(asked or (None if allocated_hosts() else needed), program=program_asked())
    if choice.startswith("job:"):
        return Job(choice.removeprefix("job:"), asked)
    if re.fullmatch(r"[\w-]+", choice):  # A host's name, unless it is a launcher's misspelt.
        try:
            handshake.resolve(choice)
        except ConnectionError:
            raise ValueError(
                f"unknown launcher {choice!r}, and no host has that name. It must be {_CHOICES}"
            ) from None
    return Addresses(choice, asked)
