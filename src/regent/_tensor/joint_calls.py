"""Hold back the remote functions that slices run over their parent's group, and send them as one.

A send on one slice waits for a receive that the script has yet to issue on another. Sent at once,
it would hold up all that comes between. So such calls wait here until one of their tensors is next
used, and every command still waits only for what was issued before it. As one entry of the log,
they also share their failures: what was sent from a poisoned tensor is poisoned.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar

from regent._common.grid import mask_of
from regent._common.locking import exclusive
from regent._protocol.effects import Effects, Entry, Flags
from regent._protocol.messages import CallFunction, CallJointly
from regent._session import captures
from regent._tensor.pending import defer, ready
from regent._tensor.places import Place, new_id
from regent._tensor.tensor import StorageMeta, TensorRef, WrapperTensor

_joining: ContextVar[tuple[Place | None, Sequence[object]]]
_joining = ContextVar("regent_joining", default=(None, ()))


@contextlib.contextmanager
def joining(parent: Place, operands: Sequence[object]) -> Iterator[None]:
    """In this block, `operands` are used by one more of the calls that are held for `parent`."""
    token = _joining.set((parent, operands))
    try:
        yield
    finally:
        _joining.reset(token)


@exclusive
def hold(parent: Place, entry: Entry, tensors: Sequence[WrapperTensor]) -> JointCall:
    """`entry` is a call on a slice of `parent`, and `tensors` are its operands and results."""
    joint = parent.joint_call = parent.joint_call or JointCall(parent)
    joint.add(entry, tensors)
    return joint


def _over_memory_of(storage: StorageMeta) -> Iterable[StorageMeta]:
    base = getattr(storage.link, "base", None)
    return [*(storage.aliases or [storage]), *([] if base is None else [base._ref.storage])]


class JointCall:
    def __init__(self, parent: Place) -> None:
        self._parent = parent
        self._entries: list[Entry] = []
        #: None of them may be freed before the calls are in the queue.
        self._refs: list[TensorRef] = []
        self._deferred: list[StorageMeta] = []
        for group in parent.route.worker_groups:
            group.held_calls.add(self.issue)

    @property
    def flags(self) -> Flags | None:
        """The PyTorch flags that its calls were made under."""
        return next(filter(None, (effects.flags for _, _, effects, _, _ in self._entries)), None)

    def add(self, entry: Entry, tensors: Sequence[WrapperTensor]) -> None:
        self._entries.append(entry)
        self._refs += [tensor._ref for tensor in tensors]
        for tensor in tensors:
            for storage in _over_memory_of(tensor._ref.storage):
                if not storage.state.pending:
                    defer(storage, self._before_use)
                    self._deferred.append(storage)

    def _before_use(self, tensor: WrapperTensor) -> None:
        parent, operands = _joining.get()
        if self._entries and parent is self._parent and any(each is tensor for each in operands):
            return
        if (capture := captures.current()) and not capture.holds:
            capture.refuse("uses a tensor of a call that waits for other slices' calls", "")
        self.issue()
        ready(tensor._ref.storage)  # A block that was abandoned may have left it pending again.

    @exclusive
    def issue(self) -> None:
        if not self._entries:
            return
        entry, route = self._joined(), self._parent.route
        self._entries, self._parent.joint_call = [], None
        for group in route.worker_groups:
            group.held_calls.discard(self.issue)
        # Even if a worker has been lost, because the others need placeholders for the results.
        route.queue.append(entry)
        for storage in self._deferred:
            if storage.prepare == self._before_use:
                ready(storage)
        self._refs, self._deferred = [], []

    def _joined(self) -> Entry:
        """Its storages are all the operands' in turn, as workers number them, then the written."""
        calls: list[CallFunction] = []
        operands: list[StorageMeta] = []
        written: list[StorageMeta] = []
        for _, call, effects, storages, _ in self._entries:
            assert isinstance(call, CallFunction)
            calls.append(call)
            operands += storages[: len(call.operands)]
            written += [storages[at] for at in effects.writes]
        parts = [effects for _, _, effects, _, _ in self._entries]
        joined = Effects(
            " and ".join(dict.fromkeys(part.name for part in parts)),
            self._parent.grid,
            reads=range(len(operands)),
            writes=range(len(operands), len(operands) + len(written)),
            creates=sum(part.creates for part in parts),
            uses_groups=True,
            is_function=True,
            steps=self._entries,
            flags=self.flags,
        )
        command = CallJointly(new_id(), tuple(calls), self._parent.grid, calls[0].settings)
        route = self._parent.route.to(mask_of(w for _, each in command.members() for w in each))
        *_, site = self._entries[0]
        return route, command, joined, [*operands, *written], site
