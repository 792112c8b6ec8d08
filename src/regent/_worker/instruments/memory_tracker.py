"""Keep track of a worker's storages: which command made each, and which were there at the peak."""

from __future__ import annotations

import pickle
import threading
import weakref
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import torch

from regent import _torch
from regent._protocol.messages import Collect, Put, ResizeStorage
from regent._torch.device import memory_snapshot, record_memory_history
from regent._worker.values import Values

#: A command's label, and which of its steps if it is a replay. Label 0 is unknown.
Origin = tuple[int, int | None]


class _LiveStorage(NamedTuple):
    nbytes: int
    origin: Origin
    #: Of the first tensor seen on it.
    shape: tuple[int, ...]
    dtype: str
    device: str


def _touched(command: object) -> Iterable[int]:
    """The tensors whose storages it may have made or resized."""
    if type(command) is tuple:
        _, outputs, *_ = command
        return [outputs] if type(outputs) is int else outputs or ()
    if isinstance(command, (Put, ResizeStorage, Collect)):
        return [command.id]
    return getattr(command, "outputs", ())


class MemoryTracker:
    def __init__(self, values: Values, on_gpu: bool) -> None:
        self._values, self._on_gpu = values, on_gpu
        self._live: dict[int, _LiveStorage] = {}
        self._references: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        #: Storages die on any thread, and in the middle of anything.
        self._freed: deque[int] = deque()
        self._lock = threading.Lock()
        self._total = self._peak = 0
        #: None while the live storages are the peak's. They are copied when the first one goes.
        self._at_peak: list[_LiveStorage] | None = None

    def start(self, max_entries: int) -> bool:
        if self._on_gpu:
            record_memory_history(max_entries)
        self._see_all()
        return True

    def stop(self) -> None:
        if self._on_gpu:
            record_memory_history(None)

    def after(self, command: object, origin: Origin) -> None:
        with self._lock:
            for tensor in map(self._values.by_id.get, _touched(command)):
                if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                    self._see(tensor, origin, type(command) is Collect)

    def _see_all(self) -> None:
        with self._lock:
            addresses = set()
            for tensor in self._values.tensors():
                address = tensor.untyped_storage().data_ptr()
                self._see(tensor, (0, None), bool(address) and address in addresses)
                addresses.add(address)
            self._forget_freed()

    def _see(self, tensor: torch.Tensor, origin: Origin, is_alias: bool) -> None:
        """A borrow is a storage of its own over the lender's memory, and is not counted."""
        storage, key = tensor.untyped_storage(), _torch.storage_id(tensor)
        self._forget_freed()
        old, nbytes = self._live.get(key), storage.nbytes()
        if key not in self._references:
            note_freed = self._freed.append
            self._references[key] = weakref.ref(storage, lambda _: note_freed(key))
            if is_alias:
                return
        elif old is None or old.nbytes == nbytes:
            return
        self._grow(nbytes - (old.nbytes if old else 0))
        shape, dtype = tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")
        self._live[key] = _LiveStorage(nbytes, origin, shape, dtype, tensor.device.type)

    def _forget_freed(self) -> None:
        while self._freed:
            del self._references[key := self._freed.popleft()]
            if key in self._live:
                self._grow(-self._live[key].nbytes)
                del self._live[key]

    def _grow(self, nbytes: int) -> None:
        self._total += nbytes
        if self._total > self._peak:
            self._peak, self._at_peak = self._total, None
        elif nbytes < 0 and self._at_peak is None:
            self._at_peak = list(self._live.values())

    def snapshot(self) -> tuple[list[object], list[object], bytes | None]:
        """The live storages, those at the peak, and the GPU allocator's pickled snapshot."""
        self._see_all()
        with self._lock:
            live = list(self._live.values())
            peak = live if self._at_peak is None else self._at_peak
        allocator = pickle.dumps(memory_snapshot()) if self._on_gpu else None
        return [*map(tuple, live)], [*map(tuple, peak)], allocator
