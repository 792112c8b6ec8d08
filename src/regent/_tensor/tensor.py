"""A remote tensor, and the two records behind it.

    RemoteTensor     what PyTorch sees: metadata and autograd history, with no data
      TensorRef      its ref: one tensor on each worker, freed when the last wrapper goes
        StorageMeta  its storage: the storage, shared with its views

A ref never changes. Operators such as ``t_()`` give the wrapper a new one, so wrappers
can share a ref, and ``detach`` needs no command.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from regent import _torch
from regent._common.call_sites import Site
from regent._common.locking import exclusive
from regent._ir.outputs import Output
from regent._ir.specs import Spec, overlap
from regent._ir.types import EQUAL, AxisTypes, View, widest
from regent._session import captures
from regent._session.captures import open_captures
from regent._session.routes import FREE
from regent._spmd.settings import Origins
from regent._tensor.places import State, new_id
from regent._torch import make_wrapper
from regent._typecheck.operands import Partition


class StorageMeta:
    """One storage under one set of types. The ledger knows storages by these objects.

    A cast shares its operand's memory under a new storage. The storages of one storage are aliases.
    """

    #: While `state.known`: the storage as a plain tensor, or a function that gives that.
    value: Any
    #: Brings the data up to date, while `state.pending`. It is given the tensor that needs it.
    prepare: Callable[[RemoteTensor], None] | None = None
    #: Told of writes to this storage.
    link: StorageLink | None = None
    #: Storages that a write to this one outdates.
    followers: weakref.WeakSet[StorageMeta] | None = None
    origins: Origins = {}
    aliases: weakref.WeakSet[StorageMeta] | None = None
    #: The first of its aliases, which stands for all of them in the ledger.
    root: StorageMeta | None = None
    #: The bytes that its types describe. None for all.
    extent: range | None = None
    #: Where each borrow that restricts it began.
    borrows: Sequence[Site] = ()
    #: Of a borrowed alias until its first use: the command that makes it, and the block it is in.
    arrival: Any = None
    capture: Any = None

    def __init__(self, state: State, nbytes: int) -> None:
        self.state = state
        self.nbytes = nbytes
        self.ref_count = 0

    @property
    def types(self) -> AxisTypes:
        return self.state.types


class TensorRef:
    #: Which axes shard each dimension, where a declaration or global mode has said.
    partition: Partition = None
    #: How often a wrapper has been given another ref in place of this one.
    moves = 0

    def __init__(self, id_: int, spec: Spec, storage: StorageMeta, offset: int) -> None:
        self.id = id_
        self.spec = spec
        self.storage = storage
        #: In bytes.
        self.offset = offset
        storage.ref_count += 1
        if open_captures and (capture := captures.current()):
            capture.make(self)

    def __del__(self) -> None:
        # The free takes its place in program order, so it cannot overtake a use, and the
        # workers' memory rises and falls as one process's would.
        storage = self.storage
        storage.ref_count -= 1
        if storage.link is not None and not storage.ref_count:
            storage.link = None  # Or the log, which keeps the storage, would keep its base alive.
        state = storage.state
        if state.dropped_at is None:
            route = state.place.route
            if open_captures:
                route.release((route, self.id, FREE, (), None))
            else:
                route.queue.append((route, self.id, FREE, (), None))

    @property
    def covers_storage(self) -> bool:
        return self.spec.dense and self.spec.nbytes == self.storage.nbytes

    @property
    def extent(self) -> range:
        return range(self.offset, self.offset + self.spec.nbytes)

    @property
    def covers_extent(self) -> bool:
        """Whether it is all of the memory that its types describe."""
        extent = self.storage.extent
        return self.covers_storage if extent is None else self.spec.dense and extent == self.extent

    def overlapping(self) -> list[StorageMeta]:
        """The other live storages over its memory."""
        others = [
            storage
            for storage in self.storage.aliases or ()
            if storage is not self.storage and storage.ref_count
        ]
        return [storage for storage in others if overlap(storage.extent, self.extent)]

    def known_value(self) -> torch.Tensor:
        """A plain view of the value that the controller knows."""
        value = self.storage.value
        storage: torch.Tensor = value if isinstance(value, torch.Tensor) else value()
        start = self.offset // self.spec.itemsize
        return storage.as_strided(self.spec.shape, self.spec.strides, start)


class RemoteTensor(torch.Tensor):
    """A tensor whose data is on a mesh, while its shape and autograd history are in the script."""

    # Its methods are in `methods`.

    __module__ = "regent"
    __torch_function__ = _torch.no_torch_function

    _ref: TensorRef


def wrapper_arguments(spec: Spec, offset: int = 0) -> tuple[Any, ...]:
    start = offset // spec.itemsize
    return (
        RemoteTensor,
        spec.shape,
        spec.strides,
        start,
        None,
        spec.dtype,
        torch.strided,
        spec.device,
    )


def wrap(ref: TensorRef, base: torch.Tensor | None = None) -> RemoteTensor:
    """A new wrapper for `ref`, which PyTorch sees as a view of `base` if that is given."""
    spec = ref.spec
    if base is not None and torch.is_inference_mode_enabled() != base.is_inference():
        with torch.inference_mode(base.is_inference()), _torch.no_dispatch():
            return wrap(ref, base)
    tensor: RemoteTensor = make_wrapper(*wrapper_arguments(spec, ref.offset))
    tensor._ref = ref
    if spec.conj or spec.neg:
        spec.flag(tensor)
    if base is not None:
        _torch.share_storage(tensor, base)
    return tensor


def rebind(tensor: RemoteTensor, source: RemoteTensor, is_temporary: bool = False) -> RemoteTensor:
    """Make `tensor` denote what `source` does, keeping its identity and autograd state."""
    _torch.copy_metadata(tensor, source)
    tensor._ref.moves += not is_temporary
    tensor._ref = source._ref
    return tensor


def rehome(ref: TensorRef, state: State) -> StorageMeta:
    """Move a new ref, which no wrapper shares yet, to a storage of its own."""
    old = ref.storage
    storage = StorageMeta(state.but(access=old.state.access) if old.borrows else state, old.nbytes)
    storage.origins, storage.extent, storage.borrows = old.origins, ref.extent, old.borrows
    if old.link is None:
        storage.root, storage.aliases = old.root or old, old.aliases or weakref.WeakSet([old])
        old.aliases = storage.aliases
        storage.aliases.add(storage)
    old.ref_count, storage.ref_count, ref.storage = old.ref_count - 1, 1, storage
    if capture := captures.current():
        capture.make(ref)
    return storage


#: Each is told of new tensors, what they are made of, and which remote or compiled function did it.
observers: list[Callable[[Sequence[TensorRef], Sequence[TensorRef], str | None], None]] = []


def announce(
    results: Sequence[TensorRef], operands: Sequence[TensorRef], function: str | None = None
) -> None:
    for observer in observers:
        observer(results, operands, function)


def create(
    outputs: Sequence[Output],
    operands: Sequence[RemoteTensor],
    storages: list[StorageMeta],
    states: Sequence[State],
) -> list[RemoteTensor]:
    """Wrappers for a command's outputs. Appends the new storages to the operands' `storages`.

    They take `states` in turn.
    """
    results: list[RemoteTensor] = []
    bases = list(operands)
    for spec, storage, offset, nbytes in outputs:
        if storage == len(storages):
            storages.append(StorageMeta(states[len(results) % len(states)], nbytes))
            results.append(wrap(TensorRef(new_id(), spec, storages[storage], offset)))
            bases.append(results[-1])
        else:
            offset += operands[storage]._ref.offset if storage < len(operands) else 0
            results.append(
                wrap(TensorRef(new_id(), spec, storages[storage], offset), bases[storage])
            )
    if observers:
        announce([t._ref for t in results], [t._ref for t in operands])
    return results


def new_storages(outputs: Sequence[Output], operand_count: int) -> list[int]:
    return sorted({output.storage for output in outputs if output.storage >= operand_count})


def needs_grad(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


# Storages that stand for others


class StorageLink:
    """Makes `storage` follow `base`: a write to that leaves this pending until it is refreshed."""

    def __init__(
        self, storage: StorageMeta, base: RemoteTensor | None = None, read_only: str | None = None
    ) -> None:
        storage.link, storage.state = self, storage.state.but(read_only=read_only)
        if base is not None:
            self.base = wrap(base._ref)
            leader = base._ref.storage
            leader.followers = leader.followers or weakref.WeakSet()
            leader.followers.add(storage)
            if leader.borrows:
                storage.state = storage.state.but(access=leader.state.access)
                storage.borrows = leader.borrows

    def refresh(self, view: RemoteTensor) -> None:
        """Bring the storage that `view` is in up to date with the base."""

    def written(self, view: RemoteTensor) -> None:
        """`view` has been written."""


def defer(storage: StorageMeta, prepare: Callable[[RemoteTensor], None]) -> None:
    if storage.state.dropped_at is None:
        storage.state, storage.prepare = storage.state.but(pending=True), prepare


def ready(storage: StorageMeta) -> None:
    if storage.state.pending:
        storage.state, storage.prepare = storage.state.but(pending=False), None


def settle(tensor: RemoteTensor) -> None:
    """Issue whatever has to come before a use of `tensor`."""
    storage = tensor._ref.storage
    if open_captures and (capture := captures.current()):
        capture.see([tensor])
    if storage.state.pending:
        _prepare(tensor)


@exclusive
def _prepare(tensor: RemoteTensor) -> None:
    storage = tensor._ref.storage
    if storage.state.pending and storage.prepare is not None:
        storage.prepare(tensor)


def _refresh(view: RemoteTensor) -> None:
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
def after_write(tensor: RemoteTensor) -> None:
    note_write(tensor._ref)
    if (link := tensor._ref.storage.link) is not None:
        link.written(tensor)


def note_write(ref: TensorRef) -> None:
    """Tell all that stand for the same memory."""
    storage = ref.storage
    outdate(storage)
    for rival in ref.overlapping():
        # A checked write that would falsify its types has been refused. Any other widens them.
        types = rival.types.but(blank=False)
        if rival.state.place is storage.state.place:
            broken = [a for a in types.axes(*EQUAL) if storage.types.on(a) not in EQUAL]
            types = widest([types, storage.types]) if broken else types
        view = View.PER_RANK if storage.state.view is not View.CONSTANT else rival.state.view
        rival.state = rival.state.but(view=view, types=types, known=False)
