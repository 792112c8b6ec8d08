"""Record which line made each storage, and write what every rank holds."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from regent._common.grid import as_integer
from regent._profiler import files, instruments
from regent._profiler.instruments import Instrument
from regent._profiler.taps import Labels, Tap
from regent._session import captures
from regent._session.session import open_sessions


def record_memory_history(enabled: bool = True, *, max_entries: int = 100_000) -> None:
    """Have the open meshes note the line that makes each storage, and their peak, from now on.

    On GPUs the allocator also keeps its last `max_entries` events. Another call starts afresh,
    or with ``enabled=False`` stops. It waits for the workers' main streams to catch up.
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"enabled must be True or False, got {enabled!r}")
    max_entries = as_integer(max_entries, "max_entries", least=1)
    captures.forbid_waiting("the memory history")
    for session in instruments.sessions("record_memory_history()") if enabled else open_sessions():
        tap = Tap.of(session)
        old, tap.trackers = tap.trackers, {}
        for tracker in old.values():
            if tracker.route.usable:
                tracker.tell("stop")
        if enabled:
            # Under one id on all meshes, because a batch may go to several.
            meshes = instruments.living(session)
            new = {group: Instrument("memory_tracker", session, route) for group, route in meshes}
            for tracker in new.values():
                tracker.id = next(iter(new.values())).id
            for future in [tracker.ask("start", max_entries) for tracker in new.values()]:
                future.result()
            tap.trackers = new
        tap.leave_if_unused()


def dump_memory_snapshot(dir_snapshots: str | os.PathLike[str]) -> Path:
    """Write what each rank holds, once it has caught up, and return the new folder.

    A rank's ``.json`` lists its storages now and at the peak, by the line that made them. On a GPU
    its ``.pickle`` is the allocator's snapshot, for PyTorch's memory viewer.
    """
    parent = files.directory(dir_snapshots, "dir_snapshots")
    captures.forbid_waiting("a memory snapshot")
    asked = []
    for session in instruments.sessions("dump_memory_snapshot()"):
        tap = session.outbox.watcher if isinstance(session.outbox.watcher, Tap) else Tap(session)
        for worker_group, route in instruments.living(session):
            tracker = tap.trackers.get(worker_group) or Instrument("memory_tracker", session, route)
            asked.append((worker_group, tap, tracker.ask("snapshot", route=route)))
    found = {(g, w): (tap, got) for g, tap, future in asked for w, got in future.result().items()}
    folder = files.new_folder(parent, "memory")
    for rank, name in files.rank_names(found).items():
        (tap, (live, peak, allocator)), stem = found[rank], files.file_stem(name)
        report = {
            "rank": rank[0].coords(rank[1]),
            "live": _by_line(live, tap.labels),
            "peak": _by_line(peak, tap.labels) if rank[0] in tap.trackers else None,
        }
        (folder / f"{stem}.json").write_text(json.dumps(report, indent=1), encoding="utf-8")
        if allocator is not None:
            (folder / f"{stem}.pickle").write_bytes(allocator)
    return folder


def _by_line(storages: Sequence[Any], labels: Labels) -> dict[str, object]:
    lines: dict[str, dict[str, Any]] = {}
    for nbytes, origin, shape, dtype, device in sorted(storages, key=lambda each: -each[0]):
        if nbytes:
            op, line, code = labels.describe(*origin)
            group = lines.setdefault(line, {"line": line, "code": code, "bytes": 0, "storages": []})
            group["bytes"] += nbytes
            tensor = f"{dtype}{list(shape)}"
            group["storages"].append(
                {"bytes": nbytes, "op": op, "tensor": tensor, "device": device}
            )
    ranked = sorted(lines.values(), key=lambda group: -group["bytes"])
    return {"bytes": sum(group["bytes"] for group in ranked), "lines": ranked}
