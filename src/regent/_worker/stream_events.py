"""Pass tensors, and the order of events, from one of a worker's streams to another."""

from __future__ import annotations

import threading
from collections import deque
from typing import Any, NamedTuple

import torch

from regent._comm.groups import Groups
from regent._ir.outputs import byte_offset
from regent._ir.specs import Spec
from regent._protocol.messages import Collect, Post
from regent._rpc.interrupts import Interrupted, Interrupts
from regent._torch.device import current_stream, is_on_gpu, record_event
from regent._worker.values import Values


class _PostedTensor(NamedTuple):
    tensor: torch.Tensor
    is_poisoned: bool
    #: On a GPU, the point in the sender's stream.
    event: torch.Event | None


class StreamEvents:
    """A slot is a queue, because each replay of a recording posts to the same ones."""

    def __init__(self, values: Values, groups: Groups) -> None:
        self._values, self._on_gpu = values, groups.on_gpu
        self._slots: dict[int, deque[_PostedTensor]] = {}
        self._lock = threading.Lock()

    def post(self, command: Post, interrupts: Interrupts) -> None:
        tensor = self._values.by_id[command.id]
        event = record_event() if self._on_gpu else None
        posted = _PostedTensor(tensor, self._values.any_poisoned([tensor]), event)
        with self._lock:
            self._slots.setdefault(command.slot, deque()).append(posted)
        interrupts.notify()

    def collect(self, command: Collect, interrupts: Interrupts) -> None:
        interrupts.wait((), lambda: command.slot in self._slots)
        with self._lock:
            if command.slot not in self._slots:
                raise Interrupted("the worker is stopping")
            tensor, is_poisoned, event = self._slots[command.slot].popleft()
            if not self._slots[command.slot]:
                del self._slots[command.slot]
        if event is not None:
            current_stream().wait_event(event)
            if is_on_gpu(tensor) and command.makes:  # Its memory must outlast this stream's use.
                tensor.record_stream(current_stream())
        if command.makes:
            self._values.by_id[command.id] = _alias(tensor)
        if command.inherits:
            own = self._values.get([command.id])
            (self._values.poison if is_poisoned else self._values.unpoison)(own)


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory in a storage of its own, so that it can be dropped with just its views."""
    if tensor.is_meta:
        return torch.empty_like(tensor)
    storage: Any = tensor.untyped_storage()
    own = storage[:] if storage.nbytes() else storage.new()
    vars(own).update(vars(storage))
    return Spec.of(tensor).view_of(own, byte_offset(tensor))
