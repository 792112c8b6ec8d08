"""Lend a tensor's memory to another stream.

The permissions are part of the storage's state, and so of every plan's key: a use that a borrow
forbids finds no plan, and is refused on the miss path.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from regent._common.call_sites import Site, call_site, full_site, user_line, warn_at
from regent._common.errors import RequiresGradError
from regent._ir.axis_types import View
from regent._protocol.effects import Effects, Entry
from regent._protocol.messages import Collect, Drop, Post
from regent._session import captures
from regent._session.routes import FREE
from regent._spmd.adapters import SelfTypedFunction, adapter_of
from regent._tensor.checks import check_call
from regent._tensor.pending import after_write, defer, note_write, outdate, ready, settle
from regent._tensor.places import Access, Place, new_id
from regent._tensor.streams import Borrow, Stream
from regent._tensor.tensor import (
    StorageMeta,
    TensorRef,
    WrapperTensor,
    announce,
    needs_grad,
    place_of,
    state_of,
    wrap,
)

_POST = Effects("borrow", ends_batch=True)
#: A read-only alias is a storage of its own to the ledger, so that nothing flows back from it.
_POST_TO_READ = Effects("borrow", reads=(0,), writes=(1,), mutates=(), ends_batch=True)
_ARRIVAL = Effects("borrow", creates=1, collects=True)
_RETURN = Effects("the end of a borrow", collects=True)
#: Live autograd nodes whose two sides are on different meshes or streams.
crossings: weakref.WeakSet[Any] = weakref.WeakSet()


def lend(tensor: WrapperTensor, stream: Stream, mutable: bool) -> tuple[torch.Tensor, Borrow]:
    if mutable and needs_grad(tensor):
        raise RequiresGradError(
            "autograd could not follow a write through a mutable borrow. "
            "Detach the tensor, or borrow it under torch.no_grad()."
        )
    loan = Loan(tensor, stream, mutable)
    return _differentiably(tensor, wrap(loan._alias)), loan


class _Collection:
    """The command that makes an alias on its stream. It is sent at the alias's first use."""

    def __init__(self, entry: Entry) -> None:
        #: None once it has been sent.
        self.entry: Entry | None = entry
        self._capture = captures.current()

    def __call__(self, tensor: WrapperTensor) -> None:
        assert self.entry is not None
        route, command, effects, storages, site = self.entry
        # It was posted once, however often a later block that uses it runs.
        is_same_block = self._capture is captures.current()
        with contextlib.nullcontext() if is_same_block else captures.uncaptured():
            route.send(command, effects, storages, site)
        self.entry = self._capture = None
        ready(tensor._ref.storage)


def _alias_on(ref: TensorRef, place: Place, access: Access | None) -> tuple[TensorRef, _Collection]:
    """A ref to the same memory on `place`."""
    owner, slot, site = ref.storage, new_id(), call_site()
    storage = StorageMeta(place.state(owner.state.view, owner.types.but(blank=False)), owner.nbytes)
    storage.state = storage.state.but(access=access, read_only=owner.state.read_only)
    storage.origins, storage.extent = owner.origins, owner.extent
    storage.root = None if access is Access.SHARED else owner.root or owner
    alias = TensorRef(new_id(), ref.spec, storage, ref.offset)
    alias.partition = ref.partition
    effects = _POST if storage.root else _POST_TO_READ
    owner.state.place.route.send(Post(slot, ref.id), effects, (owner, storage), site)
    collection = _Collection((place.route, Collect(slot, alias.id, True), _ARRIVAL, (), site))
    defer(storage, collection)
    announce([alias], [ref])
    return alias, collection


def handed_over(tensor: WrapperTensor, stream: Stream) -> WrapperTensor:
    """A temporary, moved to `stream` for good."""
    place = place_of(tensor)
    if place.stream is stream:
        return tensor
    settle(tensor)
    moved = wrap(_alias_on(tensor._ref, place.on_stream(stream), None)[0])
    settle(moved)
    return moved


def _copied_to(tensor: Any, stream: Stream) -> WrapperTensor:
    with torch.no_grad():
        return handed_over(tensor.clone(), stream)


class _Lent(SelfTypedFunction):
    """`alias` is `tensor` on another stream. The gradient goes back to the owner's."""

    @staticmethod
    def forward(ctx: Any, tensor: WrapperTensor, alias: list[WrapperTensor]) -> WrapperTensor:
        ctx.stream = place_of(tensor).stream
        ctx.set_materialize_grads(False)
        return alias[0]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        return None if grad is None else _copied_to(grad, ctx.stream), None


def _differentiably(tensor: WrapperTensor, alias: WrapperTensor) -> WrapperTensor:
    if needs_grad(tensor):
        alias = _Lent.apply(tensor, [alias])
        crossings.add(alias.grad_fn)
    return alias


@contextlib.contextmanager
def on_stream(tensor: WrapperTensor, stream: Stream | None) -> Iterator[WrapperTensor]:
    """Activate `stream`, and give it a copy of `tensor`, so that its owner need not wait."""
    if stream is None or stream is place_of(tensor).stream:
        yield tensor
        return
    if not isinstance(stream, Stream):
        raise TypeError(f"stream must be a regent.Stream, got {type(stream).__name__}")
    check_call("to_mesh", [("tensor", tensor)], place_of(tensor))
    _settle_types(tensor)
    copy = _copied_to(tensor, stream)
    copy._ref.partition = tensor._ref.partition
    with stream.activate():
        yield _differentiably(tensor, copy)


def _settle_types(tensor: WrapperTensor) -> None:
    """Crossing to another stream is a differentiable use."""
    storage = tensor._ref.storage
    if (
        needs_grad(tensor)
        and storage.state.view is not View.GLOBAL
        and storage.state.dropped_at is None
    ):
        adapter_of(tensor).use(tensor, storage.types.used())


class Loan(Borrow):
    _is_open = False

    def __init__(self, tensor: WrapperTensor, stream: Stream, mutable: bool) -> None:
        ref, state = tensor._ref, state_of(tensor)
        if capture := captures.current():
            capture.see([tensor])
        if state.access is Access.LENT or (mutable and state.access):
            raise RuntimeError(
                f"this tensor cannot be borrowed{' mutably' * mutable}, because of the borrow at\n"
                f"  {user_line(ref.storage.borrows[-1])}\nDrop that one first."
            )
        with state.place.stream.activate():
            check_call("borrow", [("tensor", tensor)], state.place, written=[0] * mutable)
        _settle_types(tensor)
        self._owner: Any = tensor.detach()
        self._mutable, self._site, self._capture = mutable, full_site(), capture
        self._alias, self._collection = _alias_on(
            ref, state.place.on_stream(stream), None if mutable else Access.SHARED
        )
        self._alias.storage.borrows = [] if mutable else [self._site]
        #: What the alias has been lent on as. In order, because a recording has to repeat it.
        self._inner: weakref.WeakValueDictionary[int, Loan] = weakref.WeakValueDictionary()
        if outer := _loan_of(ref.storage):
            outer._inner[self._alias.id] = self
        _loans[self._alias.storage] = self
        for storage in _sharing(ref.storage):
            storage.borrows = [*storage.borrows, self._site]
            _restrict(storage, Access.LENT if mutable else Access.SHARED)
        self._is_open = True
        if capture:
            capture.borrows.append(weakref.ref(self))

    def __repr__(self) -> str:
        return f"Borrow({'open' if self._is_open else 'ended'}, from {user_line(self._site)})"

    def drop(self) -> None:
        if not self._is_open:
            return
        capture = captures.current()
        if capture is not None and capture is not self._capture:
            capture.refuse("ends a borrow that began outside", "End it after the block.")
        for inner in list(self._inner.values()):
            inner.drop()
        owner, is_usable = self._owner, self._alias.storage.state.place.route.usable
        if is_usable and self._collection.entry is None:
            settle(wrap(self._alias))  # A collective or a write-back may be about to write to it.
        self._end(full_site())
        if is_usable and self._mutable:
            settle(owner)

    def __del__(self) -> None:
        if self._is_open:
            if self._capture is not None and self._capture is captures.current():
                self._collected()
            else:
                captures.later(self._collected)

    def _collected(self) -> None:
        if not self._is_open:  # It ended meanwhile, with the loan that it was made from.
            return
        if self._mutable and self._owes_writes():
            self._drop_at_next_use()
        else:
            self._end(self._site)
        if self._alias.storage.state.place.route.usable:
            message = (
                f"a borrow was garbage-collected, and so dropped: {user_line(self._site)}. "
                "Keep it, and call drop() or use it in a with block."
            )
            warn_at(self._site, message, RuntimeWarning)

    def _owes_writes(self) -> bool:
        """Whether something has yet to be written to the alias, which takes more than `_end`."""
        alias = self._alias.storage
        return (alias.state.pending and self._collection.entry is None) or any(
            inner._is_open
            and inner._mutable
            and (inner._owner._ref.storage.link is not None or inner._owes_writes())
            for inner in list(self._inner.values())
        )

    def _drop_at_next_use(self) -> None:
        """A finalizer cannot run operators, so the owner's next use does."""

        def drop() -> None:
            with captures.uncaptured():
                self.drop()

        if not self._owner.is_inference():
            torch.autograd.graph.increment_version(self._owner)
        storages = _sharing(self._owner._ref.storage)
        for storage in storages:
            _restrict(storage, None)
        _before_next_use(storages, drop)

    def _end(self, site: Site, is_abandoned: bool = False) -> None:
        """This only changes states and queues commands, so a finalizer can call it."""
        for inner in list(self._inner.values()):
            if inner._is_open:
                inner._end(site, is_abandoned)
        owner, self._owner, self._is_open = self._owner, None, False
        alias, lender = self._alias.storage, owner._ref.storage
        for entry in () if is_abandoned else self._return(owner._ref, site):
            capture = self._capture if self._capture and self._capture.is_open else None
            if capture is not None:
                capture.add(entry)
            if capture is None or not capture.holds:
                route, *_ = entry
                route.queue.append(entry)
        self._capture = None
        for storage in _sharing(lender):
            storage.borrows = [other for other in storage.borrows if other is not self._site]
            _restrict(storage, Access.SHARED if storage.borrows else None)
        if self._mutable and not is_abandoned:
            lender.state = lender.state.but(view=alias.state.view, types=alias.types)
            lender.origins = alias.origins
            _note_written(owner)
        for storage in list(alias.aliases or [alias]):
            outdate(storage)
            storage.state = storage.state.dropped(site)
            storage.prepare = None
        self._collection.entry = None

    def _return(self, owner: TensorRef, site: Site) -> list[Entry]:
        """The commands that free the alias and make the owner's stream wait for that."""
        id_, alias, slot = self._alias.id, self._alias.storage, new_id()
        theirs, ours = alias.state.place.route, owner.storage.state.place.route
        count = sum(storage.ref_count for storage in alias.aliases or [alias])
        free, effects = (Drop(id_), Effects("drop", creates=-count)) if count > 1 else (id_, FREE)
        entries = [self._collection.entry] if self._collection.entry else []
        entries += [
            (theirs, Post(slot, id_), _POST, (), site),
            (theirs, free, effects, (), None),
            (ours, Collect(slot, owner.id, False, self._mutable), _RETURN, (), site),
        ]
        return entries


def _note_written(owner: WrapperTensor) -> None:
    """Tell all that stand for the same memory. A copy is written back at the next use of any."""
    if not owner.is_inference():
        torch.autograd.graph.increment_version(owner)
    own = owner._ref.storage
    note_write(owner._ref)
    if own.link is None:
        return

    def write_back() -> None:
        with own.state.place.stream.activate():
            after_write(owner)

    _before_next_use(_sharing(own), write_back)


def _before_next_use(storages: list[StorageMeta], action: Callable[[], None]) -> None:
    earlier = {storage: storage.prepare if storage.state.pending else None for storage in storages}

    def act(used: WrapperTensor) -> None:
        for storage, prepare in earlier.items():
            defer(storage, prepare) if prepare else ready(storage)
        action()
        settle(used)

    for storage in earlier:
        defer(storage, act)


#: By the storage of the alias.
_loans: weakref.WeakValueDictionary[StorageMeta, Loan] = weakref.WeakValueDictionary()


def _loan_of(storage: StorageMeta) -> Loan | None:
    """The borrow in progress whose alias this is, or stands for."""
    loans = (_loans.get(each) for each in _sharing(storage))
    return next((loan for loan in loans if loan is not None and loan._is_open), None)


def is_borrowed(storage: StorageMeta) -> bool:
    return _loan_of(storage) is not None


def _sharing(storage: StorageMeta) -> list[StorageMeta]:
    """The storages that a use of this one's memory can go through: its aliases and copies."""
    storages = [storage]
    for each in storages:
        near = [*(each.aliases or ()), *(each.followers or ())]
        if (base := getattr(each.link, "base", None)) is not None:
            near.append(base._ref.storage)
        storages += [other for other in dict.fromkeys(near) if other not in storages]
    return storages


def _restrict(storage: StorageMeta, access: Access | None) -> None:
    if storage.state.dropped_at is None:
        types = storage.types.but(blank=False)
        storage.state = storage.state.but(access=access, known=False, types=types)
