"""A log of the calls that autograd has recorded since the last backward pass.

What a node of autograd's graph has saved, Python cannot read cheaply or completely. But it all came
from the arguments and results of a call. So two passes issue the same commands if their graphs have
the same shape and their tapes agree: see `_replay.backward`.
"""

from __future__ import annotations

import bisect
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.utils.weak import TensorWeakRef

from regent._common import locking
from regent._common.call_sites import Site, call_site
from regent._common.limits import MAX_TAPED_CALLS
from regent._session.worker_groups import WorkerGroup
from regent._torch import next_node_number, saved_tensor_hooks, script_hook_count


class Tape:
    """It is a few flat lists, which the collector need not visit and C can compare.

    It sits beneath the tensors, so it knows them only by their attributes.
    """

    def __init__(self, tapes: Tapes, first_node: int) -> None:
        #: For each call: its plan, or whatever else says what it did with its operands.
        self.calls: list[Hashable] = []
        self.sites: list[Site] = []
        #: For each call: its thread's next node number, and where its ids and scalars begin.
        self._marks: list[int] = []
        #: Of every call's operands and then its results. None of them is kept alive.
        self.ids: list[int] = []
        self.storages: list[Any] = []
        self.scalars: list[object] = []
        #: Weak references to the operands that were plain, and the position of each one's call.
        self.plain: list[Callable[[], Any]] = []
        self._plain_calls: list[int] = []
        #: This thread's nodes with lower numbers were made before the tape began.
        self.first_node = first_node
        #: Nobody can see whether a node has hooks, but anybody can count all that there are.
        self.hooks = -1
        #: `Tapes.writes` at its first call.
        self.writes = 0
        #: Why no pass over these calls can be replayed, and the line that caused that.
        self.obstacle: tuple[str, Site] | None = None
        self._tapes, self._thread = tapes, threading.current_thread()

    def add(
        self,
        call: Hashable,
        operands: Sequence[Any],
        results: Sequence[Any],
        scalars: Sequence[object],
        site: Site,
        makes_node: bool = True,
    ) -> None:
        ids, storages, thread = self.ids, self.storages, self._thread
        for tensor in results:
            tensor._ref.taped_by = thread
        if self.obstacle:
            return
        if not self.calls:
            self.hooks, self.writes = script_hook_count(), self._tapes.writes
            if not self._tapes.worker_group.replays:
                return self.obstruct("replay was off during forward", None)
        if saved_tensor_hooks():
            return self.obstruct("saved tensors have hooks, as under checkpointing", site)
        if len(self.calls) >= MAX_TAPED_CALLS:
            return self.obstruct(f"forward has over {MAX_TAPED_CALLS:,} operators", site)
        self._marks += next_node_number() + (not makes_node), len(ids), len(self.scalars)
        for tensor in (*operands, *results):
            ref = tensor._ref
            if (maker := ref.taped_by) is not thread and maker and tensor.grad_fn:
                return self.obstruct("another thread made part of the graph", site)
            ids.append(ref.id)
            storages.append(ref.storage)
        self.calls.append(call)
        self.sites.append(site)
        self.scalars += scalars

    def add_plain(self, tensors: Sequence[torch.Tensor]) -> None:
        if not self.obstacle:
            self.plain += map(TensorWeakRef, tensors)
            self._plain_calls += [len(self.calls)] * len(tensors)

    def start_at(self, node: int) -> None:
        """Forget the calls before that node's, such as those which logged the last loss."""
        count = min(bisect.bisect_right(self._marks[::3], node), len(self.calls) - 1)
        _, ids, scalars = self._marks[3 * count : 3 * count + 3]
        del self.calls[:count], self.sites[:count], self.ids[:ids], self.storages[:ids]
        del self.scalars[:scalars], self.plain[: bisect.bisect_left(self._plain_calls, count)]

    def obstruct(self, reason: str, site: Site) -> None:
        self.obstacle = self.obstacle or (reason, site)
        self.calls, self.sites, self.ids, self.storages, self.scalars = [], [], [], [], []
        self.plain, self._plain_calls, self._marks = [], [], []


class Tapes:
    """One mesh's tapes. Each thread numbers its nodes apart, so each has a tape of its own."""

    def __init__(self, worker_group: WorkerGroup) -> None:
        self.worker_group = worker_group
        #: How many calls have written to a tensor, or reshaped one in place.
        self.writes = 0
        self._local = threading.local()
        self._all: weakref.WeakSet[Tape] = weakref.WeakSet()

    def own(self) -> Tape:
        return getattr(self._local, "tape", None) or self._begin(0)

    def restart(self) -> None:
        self._begin(next_node_number())

    def _begin(self, first_node: int) -> Tape:
        tape = self._local.tape = Tape(self, first_node)
        with locking.lock:
            self._all.add(tape)
        return tape

    def obstruct(self, storage: object, reason: str) -> None:
        """Something has happened to `storage` that no tape shows, and backward may depend on it."""
        with locking.lock:
            for tape in self._all:
                if storage in tape.storages:
                    tape.obstruct(reason, call_site())
