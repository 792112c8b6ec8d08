"""Tensors that have memory and no values yet. Reading one raises, until it is wholly overwritten.

Such a storage is pending, so no plan fits it and every use settles it, which is what raises.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from regent._common.errors import RegentError
from regent._ir.schemas import Kwargs, Schema
from regent._tensor.pending import defer, ready
from regent._tensor.tensor import Prepare, StorageMeta, TensorRef, WrapperTensor
from regent._torch import tree_leaves

#: Operators whose result has no values if their operand has none.
COPIES = ("clone", "_to_copy")


@dataclass(frozen=True)
class _Refusal:
    message: str

    def __call__(self, tensor: WrapperTensor) -> NoReturn:
        raise RegentError(self.message)


def mark(tensor: WrapperTensor, message: str) -> None:
    """Have any read of the storage of `tensor` raise with `message`."""
    defer(tensor._ref.storage, _Refusal(message))


def is_unfilled(tensor: object) -> bool:
    return isinstance(tensor, WrapperTensor) and type(tensor._ref.storage.prepare) is _Refusal


def _chain(tensor: object) -> Iterator[TensorRef]:
    """Its ref and, if it is in a copy, those of the bases that a write goes through to."""
    base: Any = tensor
    while is_unfilled(base):
        yield base._ref
        base = getattr(base._ref.storage.link, "base", None)


@contextlib.contextmanager
def overlooking(tensors: Iterable[object]) -> Iterator[dict[StorageMeta, Prepare]]:
    """Allow any use of `tensors` in a block. A storage removed from the result counts as filled."""
    storages: dict[StorageMeta, Prepare] = {
        ref.storage: prepare
        for t in tensors
        for ref in _chain(t)
        if (prepare := ref.storage.prepare)
    }
    for storage in storages:
        ready(storage)
    try:
        yield storages
    finally:
        for storage, refusal in storages.items():
            defer(storage, refusal)


def run(call: Callable[[], Any], schema: Schema, args: Sequence[Any], kwargs: Kwargs) -> Any:
    """Make a call with unfilled operands, if it needs none of their values."""
    operands: list[tuple[str, Any]] = [*schema.operands(args, kwargs)]
    operands = [(name, tensor) for name, tensor in operands if is_unfilled(tensor)]
    passes_on = schema.is_view or schema.name in COPIES
    overwritten: list[TensorRef] = []
    for name, tensor in operands:
        refs = list(_chain(tensor))
        if schema.overwrites(name) and all(ref.covers_storage for ref in refs):
            overwritten += refs
        elif not (passes_on or schema.ignores_values):
            tensor._ref.storage.prepare(tensor)
    with overlooking(tensor for _, tensor in operands) as storages:
        result = call()
        for ref in overwritten:
            storages.pop(ref.storage, None)
        for output in tree_leaves(result) if passes_on else ():
            storages.setdefault(output._ref.storage, storages[operands[0][1]._ref.storage])
    return result
