"""What has to be as it was for a replay to give what running the function would."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from regent import _torch
from regent._ir.axis_types import P, V, View
from regent._replay.recorder import Recorder
from regent._tensor.pending import note_write, settle
from regent._tensor.places import State
from regent._tensor.tensor import StorageLink, StorageMeta, TensorRef, WrapperTensor, wrap


class StorageGuard(NamedTuple):
    """What a recording needs of one storage from outside, and what it does to it."""

    #: Either will do at the start. The second is what a run leaves.
    before: State
    after: State
    is_stable: bool
    is_written: bool
    #: A weak reference to the `StorageLink` that its writes were recorded for, if any.
    link: weakref.ref[StorageLink] | None

    @staticmethod
    def of(storage: StorageMeta, recorder: Recorder, is_written: bool) -> StorageGuard:
        before, after = (
            s.but(pending=False) for s in (recorder.outer[storage].state, storage.state)
        )
        same_data = before.view is after.view and all(
            before.positions(kind) == after.positions(kind) for kind in (V, P)
        )
        # Autograd's first use of a leaf, or the first write to zeros, changes no command.
        same_types = before.view is View.CONSTANT or before.types == after.types
        took_sums = before.types.blank and any(made.types.partial for made in recorder.storages)
        is_stable = same_data and same_types and not took_sums
        link = weakref.ref(storage.link) if is_written and storage.link else None
        return StorageGuard(before, after, is_stable, is_written, link)

    def admits(self, ref: TensorRef) -> bool:
        storage = ref.storage
        if storage.state.pending:
            with storage.state.place.stream.activate():
                settle(wrap(ref))
        if storage.state.known:
            storage.state = storage.state.but(known=False)
        if self.is_written and storage.link is not (self.link and self.link()):
            return False
        return storage.state is self.before or (self.is_stable and storage.state is self.after)

    def apply(self, ref: TensorRef) -> None:
        storage = ref.storage
        if not storage.state.pending:
            storage.state = self.after
        if self.is_written and (storage.followers or storage.aliases):
            note_write(ref)


class _Captured(NamedTuple):
    ref: weakref.ref[TensorRef]
    moves: int
    storage: StorageGuard


def _module_state(module: nn.Module) -> tuple[object, ...]:
    tensors = _torch.tensors_of(module)
    return module.training, [(id(t), t is not None and t.requires_grad) for t in tensors]


def _learning(tensor: torch.Tensor) -> set[int] | None:
    return _torch.gradient_hook_ids(tensor) if tensor.requires_grad else None


class CapturedState:
    """The tensors and modules that a function uses without being given them."""

    def __init__(self, recorder: Recorder, written: set[StorageMeta]) -> None:
        self._captured = []
        #: Wrappers without data that share the version counters of what is written.
        self.counters: list[torch.Tensor] = []
        self.storages: list[StorageMeta] = []
        for ref, tensor in recorder.captured.values():
            meta = ref.storage
            if tensor._ref is not ref or meta.state.dropped_at is not None:
                raise RuntimeError(
                    f"{recorder.name} drops a tensor from outside, or changes its shape or its "
                    "storage in place, and a replay would not. Do that outside the function."
                )
            storage = StorageGuard.of(meta, recorder, meta in written)
            self._captured.append(_Captured(weakref.ref(ref), ref.moves, storage))
            self.storages.append(meta)
            if meta in written and not tensor.is_inference():
                self.counters.append(_counter(tensor))
        self._plain = list(recorder.plain.values())
        self._modules = [(weakref.ref(m), _module_state(m)) for m in recorder.variables.modules]
        self._variables = recorder.variables
        self._learning = [
            (weakref.ref(tensor), _learning(tensor)) for _, tensor in recorder.captured.values()
        ]
        self._resets = list(recorder.resets)

    def hold(self) -> list[TensorRef] | None:
        """The captured tensors, if everything is as it was."""
        for reset in self._resets:
            reset()
        refs = []
        for reference, moves, storage in self._captured:
            ref = reference()
            if ref is None or ref.moves != moves or not storage.admits(ref):
                return None
            refs.append(ref)
        for tensor, version in self._plain:
            if _torch.version(tensor) != version:
                return None
        for alive, state in self._modules:
            if (module := alive()) is not None and _module_state(module) != state:
                return None
        for wrapper, learning in self._learning:
            if (leaf := wrapper()) is not None and _learning(leaf) != learning:
                return None
        return refs if self._variables.are_unchanged() else None

    def apply(self, refs: Sequence[TensorRef]) -> None:
        for (_, _, storage), ref in zip(self._captured, refs, strict=True):
            if storage.is_written or storage.before is not storage.after:
                storage.apply(ref)
        if self.counters:
            torch.autograd.graph.increment_version(self.counters)


def _counter(tensor: WrapperTensor) -> torch.Tensor:
    alias: Any = tensor.detach()
    del alias._ref
    return alias
