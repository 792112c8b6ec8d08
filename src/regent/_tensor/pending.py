"""Storages whose data is not there yet, or is out of date, and what has to precede their next use.

A write leaves the copies that follow a storage pending. No plan has a pending state in its key, so
a use of one misses, and `settle` then brings it up to date.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from regent._common.locking import exclusive
from regent._ir.axis_types import EQUAL, View, widest
from regent._session import captures
from regent._session.captures import open_captures
from regent._tensor import known_values
from regent._tensor.tensor import Prepare, StorageMeta, TensorRef, WrapperTensor


def defer(storage: StorageMeta, prepare: Prepare) -> None:
    if storage.state.dropped_at is None:
        known_values.lose(storage)
        storage.state, storage.prepare = storage.state.but(pending=True, known=False), prepare


def ready(storage: StorageMeta) -> None:
    if storage.state.pending:
        storage.state, storage.prepare = storage.state.but(pending=False), None


def settle(tensor: WrapperTensor) -> None:
    """Issue whatever has to come before a use of `tensor`."""
    storage = tensor._ref.storage
    if open_captures and (capture := captures.current()):
        capture.see([tensor])
    if storage.state.pending:
        _prepare(tensor)


@exclusive
def _prepare(tensor: WrapperTensor) -> None:
    storage = tensor._ref.storage
    if storage.state.pending and storage.prepare is not None:
        storage.prepare(tensor)


def _refresh(view: WrapperTensor) -> None:
    storage = view._ref.storage
    assert storage.link is not None
    settle(storage.link.base)
    access = storage.state.access
    if access is not None:  # Filling in what it stands for is no write that a borrow forbids.
        storage.state = storage.state.but(access=None)
    storage.prepare = None  # It stays pending, or another thread could read it too early.
    try:
        storage.link.refresh(view)
        ready(storage)
    except BaseException:
        defer(storage, _refresh)
        raise
    finally:
        if access is not None:
            storage.state = storage.state.but(access=access)


def outdate(storage: StorageMeta) -> None:
    """Leave all that follow `storage` pending."""
    for follower in list(storage.followers or ()):
        if follower.ref_count:
            storage.state.place.tapes.obstruct(storage, "a tensor that has a copy is written")
            expire(follower)


def expire(storage: StorageMeta) -> None:
    """Have a storage that follows another refreshed before its next use."""
    defer(storage, _refresh)
    outdate(storage)


class WriteWatch:
    """Tells whether any of some storages has been written since."""

    def __init__(self, storages: Sequence[StorageMeta]) -> None:
        self._follower = StorageMeta(storages[0].state.place.global_state, 0)  # It holds no data.
        self._follower.ref_count = 1
        for storage in storages:
            storage.followers = storage.followers or weakref.WeakSet()
            storage.followers.add(self._follower)

    @property
    def saw_write(self) -> bool:
        return self._follower.state.pending


@exclusive
def after_write(tensor: WrapperTensor) -> None:
    note_write(tensor._ref)
    if (link := tensor._ref.storage.link) is not None:
        link.written(tensor)


def note_write(ref: TensorRef) -> None:
    """Tell all that stand for the same memory."""
    storage = ref.storage
    known_values.lose(storage)
    outdate(storage)
    for alias in ref.overlapping():
        # A checked write that would falsify its types has been refused. Any other widens them.
        types = alias.types.but(blank=False)
        if alias.state.place is storage.state.place:
            broken = [a for a in types.axes(*EQUAL) if storage.types.on(a) not in EQUAL]
            types = widest([types, storage.types]) if broken else types
        view = View.PER_RANK if storage.state.view is not View.CONSTANT else alias.state.view
        alias.state = alias.state.but(view=view, types=types, known=False)
