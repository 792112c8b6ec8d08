"""Notice when an object writes to a tensor that it was given in an earlier call.

The controller knows only of writes to a call's own operands. It would go on taking such a tensor
for unchanged, and perhaps for equal on all ranks.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from regent._ir.opaque import memo_of
from regent._torch import storage_id, version

_GIVEN = "given"


def note_given(operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> None:
    """Each object among these tensors may have kept the call's other operands."""
    for memo in _memos([*operands, *results]):
        given = memo.setdefault(_GIVEN, weakref.WeakValueDictionary())
        given.update({id(tensor): tensor for tensor in operands if memo_of(tensor) is None})


def versions_of_given(operands: Sequence[torch.Tensor]) -> list[tuple[torch.Tensor, int]]:
    """Of what the objects among `operands` may have kept, and the script still has."""
    given = [tensor for memo in _memos(operands) for tensor in memo.get(_GIVEN, {}).values()]
    own = set(map(storage_id, operands)) if given else ()
    return [(tensor, version(tensor)) for tensor in given if storage_id(tensor) not in own]


def require_unchanged(versions: Iterable[tuple[torch.Tensor, int]]) -> None:
    for tensor, before in versions:
        if version(tensor) != before:
            raise RuntimeError(
                f"wrote to a tensor of shape {list(tensor.shape)} that the object kept from an "
                "earlier call, and that the script still has. Pass it to this call too, or have "
                "the object keep a clone."
            )


def _memos(tensors: Iterable[torch.Tensor]) -> list[dict[str, Any]]:
    return [memo for memo in map(memo_of, tensors) if memo is not None]
