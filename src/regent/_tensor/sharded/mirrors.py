"""Views that need communication.

Such a view is a true view of a mirror: a redistributed copy of its base that is kept in step.
A write to the mirror goes back to the base at once. A write to the base leaves the mirror
pending, and it is copied again when next used. So this works for every view operator, and no
write is lost.
"""

from __future__ import annotations

from regent._rules.sharding.layout import Sharding
from regent._tensor.sharded.redistribution import assign, moved, whole_storage
from regent._tensor.tensor import Link, RemoteTensor, ready, wrap


class Mirror(Link):
    def __init__(self, base: RemoteTensor, copy: RemoteTensor, reason: str) -> None:
        spec = base._handle.spec
        overlaps = any(n > 1 and not step for n, step in zip(spec.shape, spec.strides, strict=True))
        refusal = "is a view of an expanded tensor, made with communication" if overlaps else None
        refusal = base._handle.cell.state.read_only or refusal
        super().__init__(copy._handle.cell, base, refusal)
        self._spec, self._reason = copy._handle.spec, reason
        #: Whether the copy's storage is laid out as the base's is.
        self.faithful = base._handle.covers_storage and _is_faithful(base)

    def refresh(self, view: RemoteTensor) -> None:
        reason = f"refreshing {self._reason}"
        assign(whole_storage(view, self._spec), self.base, reason, notify=False)

    def written(self, view: RemoteTensor) -> None:
        assign(self.base, whole_storage(view, self._spec), f"writing through {self._reason}")
        ready(view._handle.cell)  # That write changed nothing that this copy holds.


def _is_faithful(tensor: RemoteTensor) -> bool:
    link = tensor._handle.cell.link
    return not isinstance(link, Mirror) or link.faithful


def mirror(base: RemoteTensor, sharding: Sharding, reason: str) -> RemoteTensor:
    copy = wrap(moved(base, sharding, reason)._handle, base)
    Mirror(base, copy, reason)
    return copy


def addressable(tensor: RemoteTensor, name: str) -> RemoteTensor:
    """`tensor`, or a mirror of it, whose storage every rank holds as one process would."""
    handle = tensor._handle
    sharding = handle.spec.sharding
    if _is_faithful(tensor) and sharding is None:
        return tensor
    if not (_is_faithful(tensor) and sharding and handle.covers_storage):
        raise RuntimeError(
            f"{name} addresses storage directly, and this is a view of a sharded tensor, whose "
            "storage no rank holds. Call it on the base, or on a clone."
        )
    return mirror(tensor, Sharding.replicated(sharding.mesh, handle.spec.shape), name)
