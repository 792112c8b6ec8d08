"""Lend a tensor's memory to another stream.

The permissions are part of the storage's state, and so of every plan's key: a use that a borrow
forbids finds no plan, and is refused on the miss path.
"""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, Self

import torch

from regent._base.source import Site, call_site, full_site, user_frame, user_line
from regent._protocol.ledger import Effects, Entry
from regent._protocol.messages import Collect, Drop, Post
from regent._rules.types import View
from regent._spmd.settings import Trusted, setting_of
from regent._tensor import captures, streams
from regent._tensor.checks import check_call
from regent._tensor.places import Access, Place, State, new_id
from regent._tensor.routes import Route
from regent._tensor.tensor import (
    Cell,
    Handle,
    RemoteTensor,
    after_write,
    defer,
    needs_grad,
    outdate,
    ready,
    settle,
    wrap,
)

_POST, _RETURN = Effects("borrow"), Effects("the end of a borrow")
#: Live autograd nodes whose two sides are on different meshes or streams.
crossings: weakref.WeakSet[Any] = weakref.WeakSet()


class Stream(streams.Queue):
    """An ordered queue of work on every worker: a thread on a CPU, and a CUDA stream on a GPU.

    A tensor belongs to the stream that was active when it was made. Other streams borrow it.
    """

    __module__ = "regent"

    def borrow(self, tensor: torch.Tensor, mutable: bool = False) -> tuple[torch.Tensor, Borrow]:
        """An alias of `tensor` for this stream, without a copy, and the `Borrow` that ends it.

        Until then nobody writes the memory. With `mutable` this stream alone reads and writes it.
        The alias's first use waits for the work that its owner was given before this call.
        """
        if not isinstance(tensor, RemoteTensor):
            raise TypeError(f"only a remote tensor can be borrowed, got {type(tensor).__name__}")
        if mutable and needs_grad(tensor):
            raise TypeError(
                "REQUIRES_GRAD: autograd could not follow a write through a mutable borrow. "
                "Detach the tensor, or borrow it under torch.no_grad()."
            )
        borrow = Borrow(tensor, self, bool(mutable))
        return _differentiably(tensor, wrap(borrow._alias)), borrow


streams.MAIN.__class__ = Stream


def get_active_stream() -> Stream:
    """The stream that operators run on. At first it is the one named ``main``."""
    return streams.active.get()  # type: ignore[return-value]


def _follower(handle: Handle, place: Place, access: Access | None) -> Handle:
    """A handle to the same memory on `place`. Its stream collects it at its first use."""
    owner, slot, site = handle.cell, new_id(), call_site()
    cell = Cell(place.state(owner.state.view, owner.kinds.but(blank=False)), owner.nbytes)
    cell.state = cell.state.but(access=access, read_only=owner.state.read_only)
    cell.root, cell.origins, cell.extent = owner.root or owner, owner.origins, owner.extent
    alias = Handle(new_id(), handle.spec, cell, handle.offset)
    alias.partition = handle.partition
    owner.state.place.route.send(Post(slot, handle.id), _POST, (), site)
    cell.arrival = (place.route, Collect(slot, alias.id, True), _ARRIVAL, (), site)
    cell.capture = captures.current()
    defer(cell, _collect)
    return alias


_ARRIVAL = Effects("borrow", creates=1)


def _collect(tensor: RemoteTensor) -> None:
    cell = tensor._handle.cell
    route, *rest = cell.arrival
    if cell.capture is captures.current():
        route.send(*rest)
    else:  # It was posted once, however often the block that uses it runs.
        with captures.uncaptured():
            route.send(*rest)
    cell.arrival = cell.capture = None
    ready(cell)


def handed_over(tensor: RemoteTensor, stream: streams.Queue) -> RemoteTensor:
    """A temporary, moved to `stream` for good."""
    place = tensor._handle.cell.state.place
    if place.stream is stream:
        return tensor
    settle(tensor)
    moved = wrap(_follower(tensor._handle, place.on_stream(stream), None))
    settle(moved)
    return moved


def _copied_to(tensor: Any, stream: streams.Queue) -> RemoteTensor:
    with torch.no_grad():
        return handed_over(tensor.clone(), stream)


class _Lent(Trusted):
    """`alias` is `tensor` on another stream. The gradient goes back to the owner's."""

    @staticmethod
    def forward(ctx: Any, tensor: RemoteTensor, alias: list[RemoteTensor]) -> Any:
        ctx.stream = tensor._handle.cell.state.place.stream
        ctx.set_materialize_grads(False)
        return alias[0]

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return None if grad is None else _copied_to(grad, ctx.stream), None


def _differentiably(tensor: RemoteTensor, alias: RemoteTensor) -> RemoteTensor:
    if needs_grad(tensor):
        alias = _Lent.apply(tensor, [alias])
        crossings.add(alias.grad_fn)
    return alias


@contextlib.contextmanager
def on_stream(tensor: RemoteTensor, stream: Stream | None) -> Iterator[RemoteTensor]:
    """Activate `stream`, and give it a copy of `tensor`, so that its owner need not wait."""
    if stream is None or stream is tensor._handle.cell.state.place.stream:
        yield tensor
        return
    if not isinstance(stream, Stream):
        raise TypeError(f"stream must be a regent.Stream, got {type(stream).__name__}")
    _settle_types(tensor)
    copy = _copied_to(tensor, stream)
    copy._handle.partition = tensor._handle.partition
    with stream.activate():
        yield _differentiably(tensor, copy)


def _settle_types(tensor: RemoteTensor) -> None:
    """Crossing to another stream is a differentiable use."""
    cell = tensor._handle.cell
    if needs_grad(tensor) and cell.state.view is not View.GLOBAL and cell.state.dropped_at is None:
        setting_of(tensor).use(tensor, cell.kinds.used())


class Borrow:
    """A loan in progress. End it with `drop`, or by leaving ``with borrow:``."""

    __module__ = "regent"
    _is_open = False

    def __init__(self, tensor: RemoteTensor, stream: Stream, mutable: bool) -> None:
        handle, state = tensor._handle, tensor._handle.cell.state
        if capture := captures.current():
            capture.see([tensor])
        if state.access is Access.LENT or (mutable and state.access):
            raise RuntimeError(
                f"this tensor cannot be borrowed{' mutably' * mutable}, because of the borrow at\n"
                f"  {user_line(handle.cell.borrows[-1])}\nDrop that one first."
            )
        with state.place.stream.activate():
            check_call("borrow", [("tensor", tensor)], state.place, written=[0] * mutable)
        _settle_types(tensor)
        self._owner: Any = tensor.detach()
        self._mutable, self._site = mutable, full_site()
        self._capture, self._cells = capture, _sharing(handle.cell)
        self._alias = _follower(
            handle, state.place.on_stream(stream), None if mutable else Access.SHARED
        )
        self._alias.cell.borrows = [] if mutable else [self._site]
        #: What the alias has been lent on as.
        self._inner: weakref.WeakSet[Borrow] = weakref.WeakSet()
        if outer := _loans.get(handle.cell):
            outer._inner.add(self)
        _loans[self._alias.cell] = self
        if mutable:
            outdate(handle.cell)
        for cell in self._cells:
            cell.borrows = [*cell.borrows, self._site]
            _restrict(cell, Access.LENT if mutable else Access.SHARED)
        self._is_open = True
        if capture:
            capture.borrows.append(weakref.ref(self))

    def __repr__(self) -> str:
        return f"Borrow({'open' if self._is_open else 'ended'}, from {user_line(self._site)})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.drop()

    def drop(self) -> None:
        """Make the owner wait for what the borrower has been given so far, and drop the alias.

        Loans that were made from the alias end with it. Dropping twice is harmless.
        """
        if self._is_open:
            capture = captures.current()
            if capture is not None and capture is not self._capture:
                capture.refuse("ends a borrow that began outside", "End it after the block.")
            self._end(full_site())
            if self._mutable and self._alias.cell.state.place.route.usable:
                torch.autograd.graph.increment_version(self._owner)
                with self._owner._handle.cell.state.place.stream.activate():
                    after_write(self._owner)
            self._forget()

    def __del__(self) -> None:
        if self._is_open:
            if self._capture is not None and self._capture is captures.current():
                self._collected()
            else:
                captures.later(self._collected)

    def _collected(self) -> None:
        """It may be in the middle of anything, so this only changes states and queues commands."""
        usable = self._alias.cell.state.place.route.usable
        self._end(self._site)
        if usable:
            frame = user_frame(self._site)
            message = (
                f"a borrow was garbage-collected, and so dropped: {user_line(self._site)}. "
                "Keep it, and call drop() or use it in a with block."
            )
            warnings.warn_explicit(message, RuntimeWarning, frame.filename, frame.lineno or 0)

    def _end(self, site: Site, is_abandoned: bool = False) -> None:
        for inner in list(self._inner):
            if inner._is_open:
                inner._end(site, is_abandoned)
        self._is_open = False
        alias, owner = self._alias.cell, self._owner._handle
        theirs, ours, slot = alias.state.place.route, owner.cell.state.place.route, new_id()
        kin = list(alias.kin or [alias])
        handles = sum(cell.handles for cell in kin if cell.state.dropped_at is None)
        entries: list[Entry] = [alias.arrival] if alias.arrival else []
        entries += [
            (theirs, Post(slot, self._alias.id), _POST, (), site),
            (theirs, Drop(self._alias.id), Effects("drop", creates=-handles), (), None),
            (ours, Collect(slot, owner.id, False), _RETURN, (), site),
        ]
        for entry in entries if not is_abandoned else ():
            _enqueue(entry[0], entry, self._capture)
        for cell in self._cells:
            cell.borrows = [other for other in cell.borrows if other is not self._site]
            _restrict(cell, Access.SHARED if cell.borrows else None)
        if self._mutable and owner.cell.state.dropped_at is None:
            owner.cell.state = owner.cell.state.but(view=alias.state.view, kinds=alias.kinds)
            owner.cell.origins = alias.origins
        for cell in kin:
            outdate(cell)
            cell.state = State(cell.state.place, cell.state.view, cell.kinds, dropped_at=site)
            cell.arrival = cell.prepare = None

    def _forget(self) -> None:
        """An ended borrow keeps no memory alive."""
        del self._owner
        self._cells = []


#: By the cell of the alias.
_loans: weakref.WeakValueDictionary[Cell, Borrow] = weakref.WeakValueDictionary()


def is_borrowed(cell: Cell) -> bool:
    """Whether it is the alias of a borrow in progress."""
    return any(each in _loans and _loans[each]._is_open for each in cell.kin or [cell])


def _enqueue(route: Route, entry: Entry, capture: captures.Capture | None) -> None:
    if capture is not None and capture.is_open:
        capture.entries.append(entry)
    else:
        route.queue.append(entry)


def _sharing(cell: Cell) -> list[Cell]:
    """The cells that a use of this one's memory can go through: casts, and what it stands for."""
    cells = list(cell.kin or [cell])
    base = getattr(cell.link, "base", None)
    return cells + _sharing(base._handle.cell) if base is not None else cells


def _restrict(cell: Cell, access: Access | None) -> None:
    if cell.state.dropped_at is None:
        kinds = cell.kinds.but(blank=False)
        cell.state = cell.state.but(access=access, known=False, kinds=kinds)
