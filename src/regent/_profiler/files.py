"""Name the profiler's output. The controller writes it all, so hosts need share no disk."""

from __future__ import annotations

import itertools
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path

from regent._common.grid import format_coords
from regent._session.worker_groups import WorkerGroup


def directory(path: object, argument: str) -> Path:
    """It is made now, so that a bad path fails before the work that was to be measured."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{argument} must be the path of a directory, got {path!r}")
    (made := Path(path).absolute()).mkdir(parents=True, exist_ok=True)
    return made


def new_folder(parent: Path, kind: str) -> Path:
    """One that no other cycle, run or process has, because making it is atomic."""
    stem, numbers = f"{kind}-{time.strftime('%Y%m%d-%H%M%S')}", itertools.count()
    while True:
        try:
            (folder := parent / f"{stem}-{next(numbers):03}").mkdir(parents=True)
        except FileExistsError:
            continue
        return folder


def rank_names(ranks: Iterable[tuple[WorkerGroup, int]]) -> dict[tuple[WorkerGroup, int], str]:
    """Such as ``rank dp=0 tp=1``, with the mesh or process if that would be ambiguous."""
    ranks = list(ranks)
    meshes, names = {group: at for at, group in enumerate(dict(ranks))}, {}
    for group, worker in ranks:
        mesh = f"mesh {meshes[group]} " * (len(meshes) > 1)
        successor = f" process {worker}" * (group.slots[worker] != worker)
        names[group, worker] = f"{mesh}rank {format_coords(group.coords(worker))}{successor}"
    return names


def file_stem(name: str) -> str:
    return re.sub(r"[^\w=]+", "-", name)
