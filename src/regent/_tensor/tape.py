"""A log of the calls that autograd has recorded since the last backward pass.

What a node of autograd's graph has saved, Python cannot read cheaply or completely. But it all came
from the arguments and results of a call. So two passes issue the same commands if their graphs have
the same shape and their tapes agree: see `_replay.backward_traces`.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from regent._common.call_sites import Site, call_site
from regent._common.limits import MAX_TAPED_CALLS
from regent._torch import next_node_number, saved_tensor_hooks, script_hook_count

if TYPE_CHECKING:
    from regent._session.worker_groups import WorkerGroup

#: A mesh's traces are kept among its plans under this key, so that they go when those do.
TRACES = object()


class Tape:
    """It is a few flat lists, which the collector need not visit and C can compare."""

    __slots__ = ("calls", "first_node", "hooks", "ids", "lines", "obstacle", "scalars", "storages")

    def __init__(self) -> None:
        #: For each call: its plan, or whatever else says what it did with its operands.
        self.calls: list[Hashable] = []
        #: For each call, the outermost frame of its site.
        self.lines: list[object] = []
        #: Of every call's operands and then its results. None of them is kept alive.
        self.ids: list[int] = []
        self.storages: list[object] = []
        self.scalars: list[object] = []
        #: Nodes with lower numbers were made before the first call.
        self.first_node = next_node_number() - 1
        #: Nobody can see whether a node has hooks, but anybody can count all that there are.
        self.hooks = script_hook_count()
        #: Why no pass over these calls can be replayed, and the line that caused that.
        self.obstacle: tuple[str, Site] | None = None

    def add(
        self,
        call: Hashable,
        ids: Sequence[int],
        storages: Sequence[object],
        scalars: Sequence[object],
        site: Site,
    ) -> None:
        if self.obstacle:
            return
        if saved_tensor_hooks():
            self.obstruct("saved tensors have hooks, as under checkpointing", site)
        elif len(self.calls) >= MAX_TAPED_CALLS:
            self.obstruct(f"forward has over {MAX_TAPED_CALLS:,} operators", site)
        else:
            self.calls.append(call)
            self.lines += site[:2] if site else (None, None)
            self.ids += ids
            self.storages += storages
            self.scalars += scalars

    def obstruct(self, reason: str, site: Site) -> None:
        self.obstacle = self.obstacle or (reason, site)
        self.calls, self.lines, self.ids, self.storages, self.scalars = [], [], [], [], []

    def site(self, position: int) -> Site:
        line = tuple(self.lines[2 * position : 2 * position + 2])
        return line if line and line[0] else None


class Tapes:
    """One mesh's tapes. Each thread numbers its nodes apart, so each has a tape of its own."""

    def __init__(self, worker_group: WorkerGroup) -> None:
        self._worker_group = worker_group
        self._by_thread: dict[int, Tape] = {}

    def own(self) -> Tape:
        if (tape := self._by_thread.get(thread := threading.get_ident())) is None:
            alive = {each.ident for each in threading.enumerate()}
            for ended in self._by_thread.keys() - alive:
                self._by_thread.pop(ended, None)
            tape = self._by_thread[thread] = Tape()
            if not self._worker_group.replays:
                tape.obstruct("replay was off during forward", None)
        return tape

    def take(self) -> Tape | None:
        """This thread's tape. Its next call begins another."""
        return self._by_thread.pop(threading.get_ident(), None)

    def obstruct(self, storage: object, reason: str) -> None:
        """Something has happened to `storage` that no tape shows, and backward may depend on it."""
        for tape in list(self._by_thread.values()):
            if storage in tape.storages:
                tape.obstruct(reason, call_site())
