"""A remote tensor, and the two records behind it.

    RemoteTensor     what PyTorch sees: metadata and autograd history, with no data
      TensorRef      its handle: one tensor on each worker, freed when the last wrapper goes
        StorageMeta  its cell: the storage, shared with its views

A handle never changes. Operators such as ``t_()`` give the wrapper a new one, so wrappers
can share a handle, and ``detach`` needs no command.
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
from regent._ir.types import EQUAL, Kinds, View, widest
from regent._session import captures
from regent._session.captures import open_captures
from regent._session.routes import FREE
from regent._spmd.settings import Origins
from regent._tensor.places import State, new_id
from regent._torch import make_wrapper
from regent._typecheck.operands import Partition


class StorageMeta:
    """One storage under one set of types. The ledger knows storages by these objects.

    A cast shares its operand's memory under a new cell. The cells of one storage are kin.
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
    kin: weakref.WeakSet[StorageMeta] | None = None
    #: The first of its kin, which stands for all of them in the ledger.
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
        self.handles = 0

    @property
    def kinds(self) -> Kinds:
        return self.state.kinds


class TensorRef:
    #: Which axes shard each dimension, where a declaration or global mode has said.
    partition: Partition = None
    #: How often a wrapper has been given another handle in place of this one.
    moves = 0

    def __init__(self, id_: int, spec: Spec, cell: StorageMeta, offset: int) -> None:
        self.id = id_
        self.spec = spec
        self.cell = cell
        #: In bytes.
        self.offset = offset
        cell.handles += 1
        if open_captures and (capture := captures.current()):
            capture.make(self)

    def __del__(self) -> None:
        # The free takes its place in program order, so it cannot overtake a use, and the
        # workers' memory rises and falls as one process's would.
        cell = self.cell
        cell.handles -= 1
        if cell.link is not None and not cell.handles:
            cell.link = None  # Or the log, which keeps the cell, would keep its base alive.
        state = cell.state
        if state.dropped_at is None:
            route = state.place.route
            if open_captures:
                route.release((route, self.id, FREE, (), None))
            else:
                route.queue.append((route, self.id, FREE, (), None))

    @property
    def covers_storage(self) -> bool:
        return self.spec.dense and self.spec.nbytes == self.cell.nbytes

    @property
    def extent(self) -> range:
        return range(self.offset, self.offset + self.spec.nbytes)

    @property
    def covers_cell(self) -> bool:
        """Whether it is all of the memory that its types describe."""
        extent = self.cell.extent
        return self.covers_storage if extent is None else self.spec.dense and extent == self.extent

    def rivals(self) -> list[StorageMeta]:
        """The other live cells over its memory."""
        others = [cell for cell in self.cell.kin or () if cell is not self.cell and cell.handles]
        return [cell for cell in others if overlap(cell.extent, self.extent)]

    def known_value(self) -> torch.Tensor:
        """A plain view of the value that the controller knows."""
        value = self.cell.value
        storage: torch.Tensor = value if isinstance(value, torch.Tensor) else value()
        start = self.offset // self.spec.itemsize
        return storage.as_strided(self.spec.shape, self.spec.strides, start)


class RemoteTensor(torch.Tensor):
    """A tensor whose data is on a mesh, while its shape and autograd history are in the script."""

    # Its methods are in `methods`.

    __module__ = "regent"
    __torch_function__ = _torch.no_torch_function

    _handle: TensorRef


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


def wrap(handle: TensorRef, base: torch.Tensor | None = None) -> RemoteTensor:
    """A new wrapper for `handle`, which PyTorch sees as a view of `base` if that is given."""
    spec = handle.spec
    if base is not None and torch.is_inference_mode_enabled() != base.is_inference():
        with torch.inference_mode(base.is_inference()), _torch.no_dispatch():
            return wrap(handle, base)
    tensor: RemoteTensor = make_wrapper(*wrapper_arguments(spec, handle.offset))
    tensor._handle = handle
    if spec.conj or spec.neg:
        spec.flag(tensor)
    if base is not None:
        _torch.share_storage(tensor, base)
    return tensor


def rebind(tensor: RemoteTensor, source: RemoteTensor, is_temporary: bool = False) -> RemoteTensor:
    """Make `tensor` denote what `source` does, keeping its identity and autograd state."""
    _torch.copy_metadata(tensor, source)
    tensor._handle.moves += not is_temporary
    tensor._handle = source._handle
    return tensor


def rehome(handle: TensorRef, state: State) -> StorageMeta:
    """Move a new handle, which no wrapper shares yet, to a cell of its own."""
    old = handle.cell
    cell = StorageMeta(state.but(access=old.state.access) if old.borrows else state, old.nbytes)
    cell.origins, cell.extent, cell.borrows = old.origins, handle.extent, old.borrows
    if old.link is None:
        cell.root, cell.kin = old.root or old, old.kin or weakref.WeakSet([old])
        old.kin = cell.kin
        cell.kin.add(cell)
    old.handles, cell.handles, handle.cell = old.handles - 1, 1, cell
    if capture := captures.current():
        capture.make(handle)
    return cell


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
    cells: list[StorageMeta],
    states: Sequence[State],
) -> list[RemoteTensor]:
    """Wrappers for a command's outputs. Appends the new storages to the operands' `cells`.

    They take `states` in turn.
    """
    results: list[RemoteTensor] = []
    bases = list(operands)
    for spec, storage, offset, nbytes in outputs:
        if storage == len(cells):
            cells.append(StorageMeta(states[len(results) % len(states)], nbytes))
            results.append(wrap(TensorRef(new_id(), spec, cells[storage], offset)))
            bases.append(results[-1])
        else:
            offset += operands[storage]._handle.offset if storage < len(operands) else 0
            results.append(wrap(TensorRef(new_id(), spec, cells[storage], offset), bases[storage]))
    if observers:
        announce([t._handle for t in results], [t._handle for t in operands])
    return results


def new_storages(outputs: Sequence[Output], operand_count: int) -> list[int]:
    return sorted({output.storage for output in outputs if output.storage >= operand_count})


def needs_grad(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


# Storages that stand for others


class StorageLink:
    """Makes `cell` follow `base`: a write to that leaves this pending until it is refreshed."""

    def __init__(
        self, cell: StorageMeta, base: RemoteTensor | None = None, read_only: str | None = None
    ) -> None:
        cell.link, cell.state = self, cell.state.but(read_only=read_only)
        if base is not None:
            self.base = wrap(base._handle)
            leader = base._handle.cell
            leader.followers = leader.followers or weakref.WeakSet()
            leader.followers.add(cell)
            if leader.borrows:
                cell.state = cell.state.but(access=leader.state.access)
                cell.borrows = leader.borrows

    def refresh(self, view: RemoteTensor) -> None:
        """Bring the storage that `view` is in up to date with the base."""

    def written(self, view: RemoteTensor) -> None:
        """`view` has been written."""


def defer(cell: StorageMeta, prepare: Callable[[RemoteTensor], None]) -> None:
    if cell.state.dropped_at is None:
        cell.state, cell.prepare = cell.state.but(pending=True), prepare


def ready(cell: StorageMeta) -> None:
    if cell.state.pending:
        cell.state, cell.prepare = cell.state.but(pending=False), None


def settle(tensor: RemoteTensor) -> None:
    """Issue whatever has to come before a use of `tensor`."""
    cell = tensor._handle.cell
    if open_captures and (capture := captures.current()):
        capture.see([tensor])
    if cell.state.pending:
        _prepare(tensor)


@exclusive
def _prepare(tensor: RemoteTensor) -> None:
    cell = tensor._handle.cell
    if cell.state.pending and cell.prepare is not None:
        cell.prepare(tensor)


def _refresh(view: RemoteTensor) -> None:
    cell = view._handle.cell
    assert cell.link is not None
    settle(cell.link.base)
    access = cell.state.access
    if access is not None:  # Filling in what it stands for is no write that a borrow forbids.
        cell.state = cell.state.but(access=None)
    cell.prepare = None  # It stays pending, or another thread could read it too early.
    try:
        cell.link.refresh(view)
        ready(cell)
    except BaseException:
        defer(cell, _refresh)
        raise
    finally:
        if access is not None:
            cell.state = cell.state.but(access=access)


def outdate(cell: StorageMeta) -> None:
    """Leave all that follow `cell` pending."""
    for follower in list(cell.followers or ()):
        if follower.handles:
            expire(follower)


def expire(cell: StorageMeta) -> None:
    """Have a storage that follows another refreshed before its next use."""
    defer(cell, _refresh)
    outdate(cell)


class WriteWatch:
    """Tells whether any of some storages has been written since."""

    def __init__(self, cells: Sequence[StorageMeta]) -> None:
        self._follower = StorageMeta(cells[0].state.place.spread, 0)  # It holds no data.
        self._follower.handles = 1
        for cell in cells:
            cell.followers = cell.followers or weakref.WeakSet()
            cell.followers.add(self._follower)

    @property
    def saw_write(self) -> bool:
        return self._follower.state.pending


@exclusive
def after_write(tensor: RemoteTensor) -> None:
    note_write(tensor._handle)
    if (link := tensor._handle.cell.link) is not None:
        link.written(tensor)


def note_write(handle: TensorRef) -> None:
    """Tell all that stand for the same memory."""
    cell = handle.cell
    outdate(cell)
    for rival in handle.rivals():
        # A checked write that would falsify its types has been refused. Any other widens them.
        kinds = rival.kinds.but(blank=False)
        if rival.state.place is cell.state.place:
            broken = [a for a in kinds.axes(*EQUAL) if cell.kinds.on(a) not in EQUAL]
            kinds = widest([kinds, cell.kinds]) if broken else kinds
        view = View.PER_RANK if cell.state.view is not View.CONSTANT else rival.state.view
        rival.state = rival.state.but(view=view, kinds=kinds, known=False)
