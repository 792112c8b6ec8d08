"""``regent status``"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from regent._actors.call_queues import service
from regent._actors.node import CONTROLLER, Address, here, this_host
from regent._cli.scripts import Subparsers, positive
from regent._common.errors import RegentError
from regent._common.tables import format_table
from regent._session.status import STATUS, RankStatus, Task

_PATIENCE_SECONDS = 10
_MOST_NAMES = 4


def add_to(commands: Subparsers) -> None:
    parser = commands.add_parser("status", help="show what each rank of a running script is doing")
    parser.add_argument(
        "pid", nargs="?", type=positive, help="the script's process, if you are running several"
    )
    parser.set_defaults(handler=_status)


def _controllers() -> dict[int, tuple[str, str]]:
    """The socket and command line of each of this user's controllers. It connects to none."""
    sockets, found = Path("/proc/net/unix").read_text(errors="replace"), {}
    for name, pid in re.findall(rf" @({CONTROLLER}(\d+)-[0-9a-f]+)$", sockets, re.M):
        with contextlib.suppress(OSError):
            if (process := Path("/proc", pid)).stat().st_uid == os.geteuid():
                command = (process / "cmdline").read_text(errors="replace").replace("\0", " ")
                found[int(pid)] = (name, " ".join(command.split())[:100])
    return found


def _status(arguments: argparse.Namespace) -> None:
    controllers, pid = _controllers(), arguments.pid
    if pid is None and not controllers:
        return print("You are running no script with a mesh on this machine.")
    if pid is None and len(controllers) > 1:
        rows = [[str(each), command] for each, (_, command) in sorted(controllers.items())]
        print(format_table([["pid", "command"], *rows]))
        return print("Choose one with: regent status PID")
    pid = pid or next(iter(controllers))
    if pid not in controllers:
        raise ValueError(
            f"process {pid} is not a script of yours that has started a mesh. "
            "`regent status` lists those."
        )
    name, command = controllers[pid]
    here.open(f"regent-status-{os.urandom(12).hex()}")
    try:
        meshes = service(Address(this_host(), name), STATUS).ask("meshes").result(_PATIENCE_SECONDS)
    except TimeoutError:
        raise TimeoutError(
            f"process {pid} did not answer within {_PATIENCE_SECONDS} s. It is suspended, or in a "
            "call that holds Python's lock."
        ) from None
    except RegentError:
        raise ConnectionError(f"process {pid} has ended, or has no mesh") from None
    print(f"Controller {pid}: {command}")
    for title, ranks in meshes:
        print(f"\n{title}\n{_table(ranks)}")
    if not meshes:
        print("It has no open mesh.")


def _size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if nbytes < 1024:
            return f"{nbytes:.0f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} GiB"


def _some(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMES
    return "; ".join(names[:_MOST_NAMES]) + f" and {more} more" * (more > 0)


def _table(ranks: Sequence[RankStatus]) -> str:
    kinds = list(dict.fromkeys(kind for rank in ranks for kind in rank.memory))
    rows = [["rank", "pid", "state", "backlog", *kinds, "waits for", "running"]]
    for rank in ranks:
        sizes = [_size(rank.memory[kind]) if kind in rank.memory else "-" for kind in kinds]
        cells = [rank.coords, str(rank.pid or "-"), rank.state, str(rank.backlog), *sizes]
        for name, line, waits_for in rank.tasks or [Task("-", "", [])]:
            where = f" at {line.removeprefix(os.getcwd() + os.sep)}" if line else ""
            rows.append([*cells, _some(waits_for) or "-", name + where])
            cells = [""] * len(cells)
    return format_table(rows)
