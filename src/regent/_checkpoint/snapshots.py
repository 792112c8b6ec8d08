"""Keep the training state in the workers' memory, so that recovery needs no disk.

The controller keeps the plain values, and a list of who has each shard. A copy is listed only
once it has arrived, and a snapshot only once all its copies have, so what is listed can be used
whenever a failure comes.
"""

from __future__ import annotations

import copy
import functools
import math
import os
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from regent._actors.node import here
from regent._checkpoint import memory_store
from regent._checkpoint.chunks import CheckpointError, ControllerChunk, SavedState, abbreviate
from regent._checkpoint.disk import in_background, on_the_controller
from regent._checkpoint.loading import StateLoader
from regent._checkpoint.memory_store import REPLICATOR, MemoryChunk, SaveId, ask
from regent._checkpoint.saving import FlatState, SavedShard, least_loaded, skips_saving
from regent._checkpoint.workers import WorkerRef, unwrapped_errors, wait_all
from regent._common.future import Future
from regent._common.grid import as_integer
from regent._tensor.function_calls import Request

#: Roughly the most that one message between two workers carries.
_BATCH_BYTES = 32 << 20
_Moves = Sequence[tuple[SavedShard, WorkerRef]]


class _Snapshot(NamedTuple):
    step: int
    save_id: SaveId
    flat: FlatState
    on_controller: dict[int, ControllerChunk]

    @property
    def shards(self) -> list[SavedShard]:
        return [shard for shard in self.flat.shards if shard.holders]

    def saved(self) -> SavedState:
        locations: dict[int, ControllerChunk | MemoryChunk] = {**self.on_controller}
        for shard in self.shards:
            addresses = [replica.address for replica in shard.replicas]
            for chunk in shard.chunks:
                locations[chunk.number] = MemoryChunk(self.save_id, chunk.number, addresses)
        flat, title = self.flat, f"the snapshot of step {self.step}"
        values = {key: functools.partial(copy.deepcopy, v) for key, v in flat.values.items()}
        tensors = flat.stored(locations.__getitem__)
        return SavedState(title, flat.trees, tensors, values, flat.plain, flat.random)

    def replicate(self, moves: _Moves, workers: Sequence[WorkerRef]) -> None:
        """Have each worker copy a shard from its first replica, and then list it as a replica."""
        batches: dict[tuple[WorkerRef, WorkerRef, int], list[int]] = {}
        sent: Counter[tuple[WorkerRef, WorkerRef]] = Counter()
        for shard, target in moves:
            for chunk in shard.chunks:
                pair = shard.replicas[0], target
                batches.setdefault((*pair, sent[pair] // _BATCH_BYTES), []).append(chunk.number)
                sent[pair] += shard.nbytes // len(shard.chunks)
        calls = [
            ask(target.address, REPLICATOR, "copy", self.save_id, source.address, numbers)
            for (source, target, _), numbers in batches.items()
        ]
        wait_all(calls, workers)
        for shard, target in moves:
            shard.replicas.append(target)


def _next_replica(
    shard: SavedShard, pools: Sequence[Sequence[WorkerRef]], load: Counter[WorkerRef]
) -> WorkerRef | None:
    """Who else should store it, if anyone: on another host first, and then of an earlier pool."""
    hosts = {replica.host for replica in shard.replicas}
    if len(hosts) > 1:
        return None
    for is_far in (True, False) if len(shard.replicas) == 1 else (True,):
        for pool in pools:
            others = (worker for worker in pool if worker not in shard.replicas)
            if candidates := [w for w in others if (w.host not in hosts) == is_far]:
                return least_loaded(candidates, shard, load)
    return None


def _free(workers: set[WorkerRef], owner: bytes) -> None:
    """A finalizer may run anywhere, so it leaves the calls to the node's thread."""
    if workers and not here.is_forked:
        here.soon(lambda: memory_store.discard(workers, owner, math.inf))


class Snapshots:
    """The latest training state, with each shard in the memory of two workers.

    They are on different hosts where the state's meshes span several. The memory is freed when
    this object is.

    Attributes:
        values: After `restore`, what `load` would have returned.
    """

    __module__ = "regent.checkpoint"

    def __init__(self, every: int = 1) -> None:
        self._every = as_integer(every, "every", least=1)
        self.values: dict[str, Any] = {}
        self._owner, self._count = os.urandom(12), 0
        self._complete: _Snapshot | None = None
        self._pending: Future[None] | None = None
        #: The workers whose stores may have chunks of ours.
        self._workers: set[WorkerRef] = set()
        weakref.finalize(self, _free, self._workers, self._owner).atexit = False  # type: ignore[misc, unused-ignore]

    def save(self, step: int, /, **state: object) -> None:
        """If `step` is a multiple of ``every``, start a snapshot of `state` and the random state.

        It waits only for the snapshot before, and raises that one's failure, if any.
        """
        if as_integer(step, "step") % self._every or skips_saving(state):
            return
        with on_the_controller():
            self.wait()
            flat = FlatState(state)
            flat.values = copy.deepcopy(flat.values)
            own = {number: ControllerChunk(chunk) for number, chunk in flat.controller_chunks()}
            self._count += 1
            snapshot = _Snapshot(step, (self._owner, count := self._count), flat, own)
            load, moves = Counter[WorkerRef](), []
            for shard in snapshot.shards:
                shard.replicas.append(least_loaded(shard.holders, shard, load))
                second = _next_replica(shard, (shard.holders, flat.workers), load)
                if second is not None and second in shard.holders:
                    shard.replicas.append(second)
                elif second is not None:
                    moves.append((shard, second))
            self._workers.update(flat.workers)
            # A rank with no share may yet be sent copies, so its store has to serve too.
            put = functools.partial(memory_store.put, snapshot.save_id)
            copies = flat.stage(put, skip_idle=False)
        flat.release()

        def finish() -> None:
            try:
                wait_all(copies, flat.workers)
                snapshot.replicate(moves, flat.workers)
                self._complete = snapshot
            finally:
                spared = self._complete.save_id[1] if self._complete else -1
                memory_store.discard(list(self._workers), self._owner, count + 1, spared)

        self._pending = in_background(finish, delays_exit=False)

    def wait(self) -> None:
        """Wait until the latest snapshot is complete, or raise why it never will be."""
        if (pending := self._pending) is not None:
            pending.exception()
            self._pending = None
            pending.result()

    def restore(self, /, **state: object) -> int | None:
        """Fill `state`, on any mesh, from the last complete snapshot, and return its step.

        With no snapshot it changes nothing and returns None. Shards that have lost a copy get
        another first. Raises `CheckpointError` if one has lost both.
        """
        with on_the_controller() as was_active:
            if self._pending is not None:
                self._pending.exception()  # One that failed leaves the one before it.
                self._pending = None
            if (snapshot := self._complete) is None:
                return None
            _drop_lost_replicas(snapshot)
            replicas = {replica for shard in snapshot.shards for replica in shard.replicas}
            with unwrapped_errors(replicas):
                loader = StateLoader(snapshot.saved(), state, was_active)
            involved = [*replicas.union(loader.workers)]
            self._workers.update(loader.workers)
            for place in loader.places:  # A new process has yet to start its store.
                start = Request("restoring", memory_store.serve, (), {}, place, False)
                wait_all([start.fetch_from_each(place.grid.workers)], involved)
            load = Counter[WorkerRef]()
            wanted = [(s, _next_replica(s, [loader.workers], load)) for s in snapshot.shards]
            snapshot.replicate([(shard, to) for shard, to in wanted if to is not None], involved)
            with unwrapped_errors(involved):
                loader.load(verify=False)
        self.values = loader.returned
        return snapshot.step


def _drop_lost_replicas(snapshot: _Snapshot) -> None:
    gone: dict[WorkerRef, None] = {}
    for *_, replicas in snapshot.shards:
        if alive := [replica for replica in replicas if replica.is_alive]:
            replicas[:] = alive
        else:
            gone |= dict.fromkeys(replicas)
    if gone:
        labels = [group.label(worker) for group, worker in sorted(gone, key=lambda w: w.worker)]
        raise CheckpointError(
            f"every copy of a part of the snapshot of step {snapshot.step} was lost, with "
            f"{abbreviate(labels, 16)}. Load a checkpoint instead."
        )
