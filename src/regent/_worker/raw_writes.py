"""Notice the writes that pass both the dispatcher and the version counter, as NumPy's do.

Only the bytes show those, so operands are checksummed before and after the function. That is too
slow for every call. So a call may leave it until the function asks for a tensor's memory, which is
seen by wrapping the attributes that hand it out.
"""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import functools
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping

import torch

from regent import _torch
from regent._ir.outputs import byte_offset
from regent._ir.specs import Spec
from regent._torch import patches, storage_id

_METHODS = ("numpy", "data_ptr", "untyped_storage", "__dlpack__")
#: How much of a GPU's tensor is brought to the host at a time.
_CHUNK_BYTES = 64 << 20

_active: contextvars.ContextVar[RawWrites | None] = contextvars.ContextVar("raw", default=None)


class RawWrites:
    def __init__(self, operands: Mapping[int, torch.Tensor]) -> None:
        """`operands` are those to watch, by position."""
        self._operands = operands
        self._unexposed: dict[int, list[int]] = {}
        for at, operand in operands.items():
            self._unexposed.setdefault(storage_id(operand), []).append(at)
        self._checksums: dict[int, int] = {}
        #: The positions of those that changed, once `watching` has ended.
        self.written: list[int] = []

    def expose(self, tensor: torch.Tensor) -> None:
        """From here on, anything may write to the memory of `tensor`."""
        with contextlib.suppress(RuntimeError):  # It has no storage.
            for at in self._unexposed.pop(storage_id(tensor), ()):
                self._checksums[at] = _checksum(self._operands[at])

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)
            sums = self._checksums.items()
            self.written = [at for at, before in sums if _checksum(self._operands[at]) != before]


def _checksum(tensor: torch.Tensor) -> int:
    storage, start = tensor.untyped_storage(), byte_offset(tensor)
    stop, checksum = min(start + Spec.of(tensor).nbytes, storage.nbytes()), 0
    for first in range(start, stop, _CHUNK_BYTES):
        with _torch.no_dispatch():
            chunk = storage[first : min(first + _CHUNK_BYTES, stop)].cpu()
        memory = (ctypes.c_char * chunk.nbytes()).from_address(chunk.data_ptr())
        checksum = zlib.crc32(memory, checksum)
    return checksum


def _exposing(access: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(access)
    def exposing(tensor: torch.Tensor, /, *args: object, **kwargs: object) -> object:
        if (watch := _active.get()) is not None:
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if not caller.startswith("regent."):  # The engine declares what it writes.
                watch.expose(tensor)
        return access(tensor, *args, **kwargs)

    return exposing


@functools.cache
def watch_for_exposure() -> None:
    """Have tensors call `RawWrites.expose`. Only for a process that is the worker's own."""
    patches.around_memory_access(_exposing, _METHODS)
