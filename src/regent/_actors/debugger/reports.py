"""What a stopped thread tells the controller.

It makes three calls to `SERVICE`:

    prompt(StopReport)    replies with a line for pdb, or None to run on and forget pdb's breaks
    resumed(key, output)  pdb has let the code go
    source(file)          replies with the controller's lines of that file
"""

from __future__ import annotations

from typing import NamedTuple

from regent._common.grid import format_coords

SERVICE = "debugger"


class RankInfo(NamedTuple):
    #: Names the `proc_mesh` call that started its worker.
    job: str
    #: Its row-major position in the mesh that it was started or spawned on, and that mesh's size.
    rank: int
    size: int
    coords: dict[str, int]
    #: Empty outside an actor.
    actor: str

    def __str__(self) -> str:
        details = " at ".join(filter(None, (self.actor, format_coords(self.coords))))
        return f"rank {self.rank} ({details})" if details else f"rank {self.rank}"


class StopReport(NamedTuple):
    #: Names the thread, among those of all processes.
    key: str
    who: RankInfo
    function: str
    #: As ``file:line``.
    location: str
    #: What pdb has written since its last report, apart from the prompt.
    output: str
    prompt: str
