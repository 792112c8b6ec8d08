"""The private folder that says where a reserved job is. Its nodes have to see it too."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path

FORMAT = 1


def root() -> Path:
    return Path("~/.regent/jobs").expanduser()


def folder_of(name: str) -> Path:
    if not isinstance(name, str):
        raise TypeError(f"a job's name must be a string, got {name!r}")
    if name in ("", ".", "..") or set(name) & set("/:\0") or len(os.fsencode(name)) > 200:
        raise ValueError(
            f"a job's name must suit a folder, with no '/' or ':' and 200 bytes at most: {name!r}"
        )
    return root() / name


def names() -> list[str]:
    return sorted(folder.name for folder in root().glob("*") if folder.is_dir())


def _write(file: Path, text: str) -> None:
    """A reader sees all of it or none."""
    draft = file.with_name(f"{file.name}.new")
    draft.write_text(text)
    draft.replace(file)


def publish(folder: Path, index: int, address: str) -> None:
    _write(folder / f"agent-{index}", f"{address}\n")


@dataclass
class JobRecord:
    name: str
    slurm_id: str
    hosts: int
    partition: str | None

    @property
    def folder(self) -> Path:
        return folder_of(self.name)

    def save(self) -> None:
        _write(self.folder / "job.json", json.dumps({"format": FORMAT, **vars(self)}) + "\n")

    def addresses(self) -> list[str]:
        """Of the agents that have started, in the order of their nodes."""
        present = set(os.listdir(self.folder))  # Over NFS, a failed lookup would be remembered.
        files = [name for index in range(self.hosts) if (name := f"agent-{index}") in present]
        return [(self.folder / name).read_text().strip() for name in files]


def load(name: str) -> JobRecord:
    file = folder_of(name) / "job.json"
    if not file.parent.is_dir():
        others = f" The jobs are {', '.join(map(repr, known))}." if (known := names()) else ""
        raise FileNotFoundError(
            f"there is no job {name!r}.{others} Make one with `regent job create NAME:HOSTS`."
        )
    try:
        fields = json.loads(file.read_bytes())
        if (version := fields["format"]) == FORMAT:
            slurm_id = str(int(fields["slurm_id"]))
            return JobRecord(name, slurm_id, int(fields["hosts"]), fields["partition"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise ValueError(
            f"the record {file} is missing or damaged. Unless the job is being created now, "
            "look for it with `squeue --me`, cancel it, and delete that folder."
        ) from None
    raise ValueError(
        f"the record {file} has format {version!r}, and this Regent reads {FORMAT}. "
        "Use the version that created the job."
    )
