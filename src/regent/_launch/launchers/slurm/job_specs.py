"""What a reserved job is asked to have: named meshes, each written as ``name:hosts:type``."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from regent._launch import programs
from regent._launch.launchers.slurm import records
from regent._launch.launchers.slurm.commands import Resources


class MeshSpec(NamedTuple):
    name: str
    hosts: int
    request: Resources


class JobSpec(NamedTuple):
    name: str
    meshes: Sequence[MeshSpec]
    program: tuple[str, ...]


def parse(
    name: str, meshes: Sequence[str], request: Resources, program: programs.Program | None
) -> JobSpec:
    """With no `meshes`, `name` describes the only one. `request` has the default partition."""
    if not isinstance(meshes, list | tuple):
        raise TypeError(f"meshes must be a list, as in ['trainer:2:gpu']; got {meshes!r}")
    if not meshes:
        only = _parse_mesh(name, request, "job")
        return JobSpec(only.name, [only], programs.words_of(program))
    if isinstance(name, str) and ":" in name:
        raise ValueError(f"a job that lists its meshes has only a name of its own; got {name!r}")
    parsed = [_parse_mesh(each, request, "mesh") for each in meshes]
    for at, mesh in enumerate(parsed):
        if any(mesh.name == earlier.name for earlier in parsed[:at]):
            raise ValueError(f"the mesh {mesh.name!r} is listed twice")
    return JobSpec(records.checked_name(name), parsed, programs.words_of(program))


def _parse_mesh(spec: str, request: Resources, of: str) -> MeshSpec:
    problem = f"a {of} is NAME:HOSTS or NAME:HOSTS:TYPE, as in train:2:gpu; got {spec!r}"
    if not isinstance(spec, str):
        raise TypeError(problem)
    name, hosts, partition = [*spec.split(":", 2), "", ""][:3]
    if not hosts.isdecimal() or int(hosts) < 1 or ":" in partition:
        raise ValueError(problem)
    request = dataclasses.replace(request, partition=partition or request.partition)
    return MeshSpec(records.checked_name(name, of), int(hosts), request)
