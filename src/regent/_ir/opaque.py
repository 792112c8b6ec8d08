"""The one mechanism for objects that live on workers.

An object is attached to the storage of a one-byte tensor, its ticket. So it is freed, ordered, lent
and poisoned exactly as a tensor is, and every remote function that gets it counts as a write.
"""

from __future__ import annotations

from typing import Any

import torch

from regent._common.roles import on_a_worker
from regent._torch import is_dataless


class OpaqueRef:
    """Wraps any value that a remote function returns, and keeps it on that worker.

    Pass the reference to later remote functions on the same mesh, and use ``.value`` there. The
    value is freed when the controller's last reference goes. A call that fails poisons it.
    """

    __module__ = "regent"

    def __init__(self, value: object = None) -> None:
        self._ticket = torch.zeros(1, dtype=torch.uint8, device="cpu")
        if self._is_here():
            self.value = value

    @staticmethod
    def _from_ticket(ticket: torch.Tensor) -> OpaqueRef:
        ref = object.__new__(OpaqueRef)
        ref._ticket = ticket
        return ref

    def _is_here(self) -> bool:
        return on_a_worker() and not is_dataless(self._ticket)

    def _storage(self) -> torch.UntypedStorage:
        if not self._is_here():
            raise RuntimeError(
                "the value of an OpaqueRef is on the workers. Use it inside a remote function, or "
                "read from it with regent.call_on_shard_and_fetch."
            )
        return self._ticket.untyped_storage()

    @property
    def value(self) -> Any:
        """This rank's object. Only a worker can read or set it."""
        box = getattr(self._storage(), "_resident", None)
        if box is None:
            raise RuntimeError("this OpaqueRef was not made by a remote function, so it is empty")
        return box[0]

    @value.setter
    def value(self, value: object) -> None:
        vars(self._storage()).setdefault("_resident", [None])[0] = value

    def drop(self) -> None:
        """Free the value now, after the calls already made with it."""
        self._ticket.drop()  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        return f"OpaqueRef({self.value!r})" if self._is_here() else "OpaqueRef(<on the workers>)"

    def __deepcopy__(self, memo: object) -> OpaqueRef:
        return self


def memo_of(tensor: torch.Tensor) -> dict[str, Any] | None:
    """On a worker, if `tensor` is an object's ticket: a dict that lasts as long as the object."""
    if tensor.dtype is not torch.uint8 or tensor.layout != torch.strided:
        return None
    attributes = vars(tensor.untyped_storage())
    return attributes if "_resident" in attributes else None
