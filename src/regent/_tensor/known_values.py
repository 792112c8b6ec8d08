"""Work out on the controller, if the script reads it, a constant that a placed module made.

Transformers builds positions with ``arange`` and then branches on them. The workers make such
tensors, and the controller only notes how. So a read waits for nobody, can be recorded, and is
right in a simulation, while a mask that is never read costs the controller nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from regent import _torch
from regent._ir.schemas import Kwargs, Schema, substitute
from regent._ir.specs import CPU, Spec
from regent._tensor.tensor import WrapperTensor

#: A longer chain of calls is forgotten, or a decoding loop's would grow without end.
_DEEPEST = 64


class _Derivation:
    """An operator, and its operands as they were. Later writes to those do not reach it."""

    def __init__(self, schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._op, self.depth = schema.op, 0
        self._args, self._kwargs = substitute(WrapperTensor, self._frozen, args, kwargs)
        self._specs: list[Spec] = []

    def _frozen(self, tensor: WrapperTensor) -> _FrozenOperand:
        ref, value = tensor._ref, tensor._ref.storage.value
        if isinstance(value, _DerivedStorage):
            self.depth = max(self.depth, value.call.depth + 1)
        elif isinstance(value, torch.Tensor):
            with _torch.no_dispatch():
                value = value.clone()
        return _FrozenOperand(value, ref.spec, ref.offset)

    def result(self, spec: Spec) -> _DerivedStorage:
        self._specs.append(spec)
        return _DerivedStorage(self, len(self._specs) - 1)

    def run(self) -> Any:
        with _torch.no_dispatch(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            args, kwargs = substitute(
                _FrozenOperand, _FrozenOperand.value, self._args, self._kwargs
            )
            if kwargs.get("device") is not None:
                kwargs = {**kwargs, "device": CPU}
            return self._op(*args, **kwargs)

    @functools.cached_property
    def storages(self) -> list[torch.Tensor]:
        values = [v for v in _torch.tree_leaves(self.run()) if isinstance(v, torch.Tensor)]
        with _torch.no_dispatch():
            pairs = zip(self._specs, values, strict=True)
            return [spec.empty(CPU).copy_(value) for spec, value in pairs]


class _DerivedStorage(NamedTuple):
    call: _Derivation
    position: int

    def __call__(self) -> torch.Tensor:
        return self.call.storages[self.position]


class _FrozenOperand:
    def __init__(self, storage: Any, spec: Spec, offset: int) -> None:
        self._storage, self._spec, self._offset = storage, spec, offset

    def value(self) -> torch.Tensor:
        storage = self._storage if isinstance(self._storage, torch.Tensor) else self._storage()
        return self._spec.view_of(storage.untyped_storage(), self._offset)


def note(
    schema: Schema, args: Sequence[Any], kwargs: Kwargs, outputs: Sequence[WrapperTensor]
) -> None:
    """Have `outputs`, which are new, remember the call that made them from known operands."""
    call = _Derivation(schema, args, kwargs)
    for output in outputs:
        storage = output._ref.storage
        if call.depth < _DEEPEST:
            storage.value = call.result(output._ref.spec)
        else:
            storage.state = storage.state.but(known=False)


def evaluate(schema: Schema, args: Sequence[Any], kwargs: Kwargs) -> Any:
    """The plain result of a call whose operands are all known."""
    return _Derivation(schema, args, kwargs).run()
