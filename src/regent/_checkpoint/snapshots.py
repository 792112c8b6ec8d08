"""Keep the training state in the workers' memory, so that recovery needs no disk.

The controller keeps the plain values, and a list of who has each piece. A copy is listed only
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
from regent._checkpoint.chunks import AtHand, CheckpointError, Readable, Saved
from regent._checkpoint.disk import in_background, on_the_controller
from regent._checkpoint.loading import Putting
from regent._checkpoint.members import Member, members_of, plain_errors, results
from regent._checkpoint.memory_store import Lot, Shelved
from regent._checkpoint.saving import LiveChunk, SavedShard, Taken
from regent._checkpoint.vetoes import skips_saving
from regent._checkpoint.weight_matching import some
from regent._common.future import Future
from regent._common.grid import as_integer
from regent._tensor.calls import Request

#: Roughly the most that one message between two workers carries.
_BATCH_BYTES = 32 << 20


class _KeptShard(NamedTuple):
    piece: SavedShard
    keepers: list[Member]


class _Snapshot(NamedTuple):
    step: int
    lot: Lot
    taken: Taken
    own: dict[int, Readable]
    kept: list[_KeptShard]

    def saved(self) -> Saved:
        where = dict(self.own)
        for piece, keepers in self.kept:
            addresses = [keeper.address for keeper in keepers]
            where |= {cut.number: Shelved(self.lot, cut.number, addresses) for cut in piece.cuts}
        taken, title = self.taken, f"the snapshot of step {self.step}"
        values = {key: functools.partial(copy.deepcopy, v) for key, v in taken.values.items()}
        tensors = taken.stored(where.__getitem__)
        return Saved(title, taken.trees, tensors, values, taken.plain, taken.random)


class _Chooser:
    """Picks keepers among `members`, and spreads the bytes evenly over them."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members
        self._load: Counter[Member] = Counter()

    def pick(self, candidates: Sequence[Member], piece: SavedShard) -> Member:
        chosen = min(candidates, key=self._load.__getitem__)
        self._load[chosen] += piece.nbytes
        return chosen

    def another(
        self, keepers: Sequence[Member], piece: SavedShard, holders: Sequence[Member] = ()
    ) -> Member | None:
        """Who else should keep it, if anyone: on another host first, and then one that has it."""
        hosts = {keeper.host for keeper in keepers}
        if len(hosts) > 1:
            return None
        for is_far in (True, False) if len(keepers) == 1 else (True,):
            for pool in (holders, self._members):
                others = (member for member in pool if member not in keepers)
                if candidates := [m for m in others if (m.host not in hosts) == is_far]:
                    return self.pick(candidates, piece)
        return None


def _send(lot: Lot, moves: Sequence[tuple[_KeptShard, Member]], members: Sequence[Member]) -> None:
    """Have each member copy a piece from its first keeper, and then list it as a keeper."""
    batches: dict[tuple[Member, Member, int], list[int]] = {}
    sent: Counter[tuple[Member, Member]] = Counter()
    for (piece, keepers), target in moves:
        for cut in piece.cuts:
            pair = keepers[0], target
            batches.setdefault((*pair, sent[pair] // _BATCH_BYTES), []).append(cut.number)
            sent[pair] += piece.nbytes // len(piece.cuts)
    calls = [
        memory_store.ask(target.address, memory_store.PORTER, "copy", lot, source.address, numbers)
        for (source, target, _), numbers in batches.items()
    ]
    results(calls, members)
    for kept, target in moves:
        kept.keepers.append(target)


def _free(members: set[Member], owner: bytes) -> None:
    """A finalizer may run anywhere, so it leaves the calls to the node's thread."""
    if members and not here.is_forked:
        here.soon(lambda: memory_store.discard(members, owner, math.inf))


class Snapshots:
    """The latest training state, with each piece in the memory of two workers.

    They are on different hosts where the state's meshes span several. The memory is freed when
    this object is.

    Attributes:
        values: After `restore`, what `load` would have returned.
    """

    __module__ = "regent.checkpoint"

    def __init__(self, every: int = 1) -> None:
        self._every = as_integer(every, "every")
        if self._every < 1:
            raise ValueError(f"every must be at least 1, got {every}")
        self.values: dict[str, Any] = {}
        self._owner, self._count = os.urandom(12), 0
        self._complete: _Snapshot | None = None
        self._pending: Future[None] | None = None
        #: All that may have something of ours.
        self._members: set[Member] = set()
        weakref.finalize(self, _free, self._members, self._owner).atexit = False  # type: ignore[misc, unused-ignore]

    def save(self, step: int, /, **state: Any) -> None:
        """If `step` is a multiple of ``every``, start a snapshot of `state` and the random state.

        It waits only for the snapshot before, and raises that one's failure, if any.
        """
        if as_integer(step, "step") % self._every or skips_saving(state):
            return
        with on_the_controller():
            self.wait()
            taken = Taken(state)
            taken.values = copy.deepcopy(taken.values)
            own: dict[int, Readable] = {n: AtHand(chunk) for n, chunk in taken.own_chunks()}
            self._count += 1
            snapshot = _Snapshot(step, (self._owner, self._count), taken, own, [])
            chooser, moves = _Chooser(taken.members), []
            shares: dict[Member, list[LiveChunk]] = {}
            for piece in (piece for piece in taken.pieces if piece.holders):
                snapshot.kept.append(
                    kept := _KeptShard(piece, [chooser.pick(piece.holders, piece)])
                )
                second = chooser.another(kept.keepers, piece, piece.holders)
                if second is not None and second in piece.holders:
                    kept.keepers.append(second)
                elif second is not None:
                    moves.append((kept, second))
                for keeper in kept.keepers:
                    shares.setdefault(keeper, []).extend(piece.cuts)
            self._members.update(taken.members)
            copies = taken.hand_over(shares, functools.partial(memory_store.stock, snapshot.lot))
        taken.release()

        def finish() -> None:
            try:
                results(copies, taken.members)
                _send(snapshot.lot, moves, taken.members)
                self._complete = snapshot
            finally:
                spared = self._complete.lot[1] if self._complete else -1
                memory_store.discard(list(self._members), self._owner, snapshot.lot[1] + 1, spared)

        self._pending = in_background(finish, delays_exit=False)

    def wait(self) -> None:
        """Wait until the latest snapshot is complete, or raise why it never will be."""
        if (pending := self._pending) is not None:
            pending.exception()
            self._pending = None
            pending.result()

    def restore(self, /, **state: Any) -> int | None:
        """Fill `state`, on any mesh, from the last complete snapshot, and return its step.

        With no snapshot it changes nothing and returns None. Pieces that have lost a copy get
        another first. Raises `CheckpointError` if one has lost both.
        """
        with on_the_controller() as was_active:
            if self._pending is not None:
                self._pending.exception()  # One that failed leaves the one before it.
                self._pending = None
            if (snapshot := self._complete) is None:
                return None
            _forget_the_lost(snapshot)
            keepers = {keeper for kept in snapshot.kept for keeper in kept.keepers}
            with plain_errors(keepers):
                putting = Putting(snapshot.saved(), state, was_active)
            members = [*{member: None for place in putting.places for member in members_of(place)}]
            involved = [*keepers.union(members)]
            self._members.update(members)
            for place in putting.places:  # A new process has no services until it imports them.
                start = Request(
                    "restoring", memory_store.stock, (snapshot.lot, ()), {}, place, False
                )
                results([start.fetch_from_each(place.grid.workers)], involved)
            chooser = _Chooser(members)
            wanted = [(kept, chooser.another(kept.keepers, kept.piece)) for kept in snapshot.kept]
            _send(snapshot.lot, [(kept, to) for kept, to in wanted if to is not None], involved)
            with plain_errors(involved):
                putting.carry_out(verify=False)
        self.values = putting.returned
        return snapshot.step


def _forget_the_lost(snapshot: _Snapshot) -> None:
    gone: dict[Member, None] = {}
    for _, keepers in snapshot.kept:
        if alive := [keeper for keeper in keepers if keeper.is_alive]:
            keepers[:] = alive
        else:
            gone |= dict.fromkeys(keepers)
    if gone:
        labels = [
            worker_group.label(worker)
            for worker_group, worker in sorted(gone, key=lambda m: m.worker)
        ]
        raise CheckpointError(
            f"every copy of a part of the snapshot of step {snapshot.step} was lost, with "
            f"{some(labels, 16)}. Load a checkpoint instead."
        )
