"""The private folder that says where a reserved job is. Its nodes have to see it too."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

FORMAT = 2


def root() -> Path:
    return Path("~/.regent/jobs").expanduser()


def checked_name(name: str, of: str = "job") -> str:
    if not isinstance(name, str):
        raise TypeError(f"a {of}'s name must be a string, got {name!r}")
    if name in ("", ".", "..") or set(name) & set("/:\0") or len(os.fsencode(name)) > 200:
        raise ValueError(
            f"a {of}'s name must suit a folder, with no '/' or ':' and 200 bytes at most: {name!r}"
        )
    return name


def folder_of(name: str) -> Path:
    return root() / checked_name(name)


def slurm_name(job: str, mesh: str) -> str:
    return f"regent-{job}" if mesh == job else f"regent-{job}/{mesh}"


def log_of(job: str, mesh: str) -> Path:
    return folder_of(job) / ("log" if mesh == job else f"log-{mesh}")


def names() -> list[str]:
    return sorted(folder.name for folder in root().glob("*") if folder.is_dir())


def _write(file: Path, text: str) -> None:
    """A reader sees all of it or none."""
    draft = file.with_name(f"{file.name}.new")
    draft.write_text(text)
    draft.replace(file)


def publish(folder: Path, index: int, address: str) -> None:
    _write(folder / f"agent-{index}", f"{address}\n")


class MeshRecord(NamedTuple):
    """The hosts that a job keeps under one name. They are one job of Slurm's."""

    name: str
    slurm_id: str
    hosts: int
    partition: str | None


@dataclass
class JobRecord:
    name: str
    #: Their nodes are numbered through, in this order.
    meshes: list[MeshRecord]
    program: tuple[str, ...] = ()

    @property
    def folder(self) -> Path:
        return folder_of(self.name)

    def save(self) -> None:
        fields = {"format": FORMAT, **vars(self), "meshes": [m._asdict() for m in self.meshes]}
        _write(self.folder / "job.json", json.dumps(fields) + "\n")

    def addresses(self, mesh: MeshRecord) -> list[str]:
        """Of its agents that have started, in the order of their nodes."""
        first = sum(earlier.hosts for earlier in self.meshes[: self.meshes.index(mesh)])
        present = set(os.listdir(self.folder))  # Over NFS, a failed lookup would be remembered.
        files = (f"agent-{index}" for index in range(first, first + mesh.hosts))
        return [(self.folder / name).read_text().strip() for name in files if name in present]


def _from_format_1(name: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Such a job is one mesh, of its own name. Its other files are as they are now."""
    return {"meshes": [fields | {"name": name}], "program": []}


def _decode(name: str, fields: dict[str, Any]) -> JobRecord:
    meshes = [
        MeshRecord(
            checked_name(m["name"]), str(int(m["slurm_id"])), int(m["hosts"]), m["partition"]
        )
        for m in fields["meshes"]
    ]
    if not meshes:
        raise ValueError("no meshes")
    return JobRecord(name, meshes, tuple(map(str, fields["program"])))


def load(name: str) -> JobRecord:
    file = folder_of(name) / "job.json"
    if not file.parent.is_dir():
        others = f" The jobs are {', '.join(map(repr, known))}." if (known := names()) else ""
        raise FileNotFoundError(
            f"there is no job {name!r}.{others} Make one with `regent job create NAME:HOSTS`."
        )
    try:
        fields = json.loads(file.read_bytes())
        if (version := fields["format"]) in (1, FORMAT):
            return _decode(name, _from_format_1(name, fields) if version == 1 else fields)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise ValueError(
            f"the record {file} is missing or damaged. Unless the job is being created now, "
            "look for it with `squeue --me`, cancel it, and delete that folder."
        ) from None
    raise ValueError(
        f"the record {file} has format {version!r}, and this Regent reads 1 to {FORMAT}. "
        "Use the version that created the job."
    )
