"""The bytes of one message between processes, copied once, when the message is made.

Small ones travel in the packet. Others go into an anonymous memory file, whose descriptor
travels instead: it has no name to leak, and the size of ``/dev/shm`` does not limit it.
Receivers map a large one copy-on-write, so any number of them share one copy.
"""

from __future__ import annotations

import ctypes
import itertools
import mmap
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

#: A pickle, and then the buffers that it refers to.
Parts: TypeAlias = Sequence[bytes | bytearray | memoryview]

INLINE_BYTES = 48 << 10
#: From this size on a file is mapped instead of read, and used again once its readers let go.
MAPPED_BYTES = 1 << 20
_ALIGNMENT = 64
_MFD_CLOEXEC = 1
_POOL_FILES, _POOL_BYTES, _POOL_SECONDS = 8, 1 << 30, 2.0

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_numbers = itertools.count(1)
_forks = 0


def _offsets(sizes: Sequence[int]) -> list[int]:
    """Where each part starts, and then where the last ends."""
    return [0, *itertools.accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)]


def split(whole: bytearray | ctypes.Array[ctypes.c_char], sizes: Sequence[int]) -> Parts:
    view = memoryview(whole).cast("B")
    return [view[start : start + size] for start, size in zip(_offsets(sizes), sizes, strict=False)]


def _create_file() -> int:
    """Conda's Python is built for a C library so old that it has no ``os.memfd_create``."""
    descriptor: int = _libc.memfd_create(b"regent", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return descriptor


class MemoryFile:
    descriptor = -1

    def __init__(self, size: int) -> None:
        self.size = size
        self.descriptor = _create_file()
        os.ftruncate(self.descriptor, size)
        #: The loans that have yet to end. Finalizers end them, so it is changed without a lock.
        self.loans: set[int] = set()
        self.used = 0.0
        self._mapping: mmap.mmap | None = None

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)

    def lend(self) -> int:
        self.loans.add(loan := next(_numbers))
        return loan

    def mapping(self) -> mmap.mmap:
        self._mapping = self._mapping or mmap.mmap(self.descriptor, self.size)
        return self._mapping

    def fill(self, parts: Parts) -> None:
        """Writing is the fastest way to get new pages, and a mapping to change them."""
        for start, part in zip(_offsets([*map(len, parts)]), parts, strict=False):
            if self.used:
                self.mapping()[start : start + len(part)] = part
                continue
            written = 0
            while written < len(part):
                written += os.pwrite(self.descriptor, memoryview(part)[written:], start + written)
        self.used = time.monotonic()


class _FilePool:
    """The latest files. Filling one again is many times faster than faulting in a new one."""

    def __init__(self) -> None:
        self._files: list[MemoryFile] = []
        self._lock = threading.Lock()

    def take(self, size: int) -> tuple[MemoryFile, int]:
        with self._lock:
            fits = (f for f in self._files if not f.loans and size <= f.size <= 1.25 * size)
            file = next(fits, None) or MemoryFile(size)
            files = [*(other for other in self._files if other is not file), file][-_POOL_FILES:]
            while sum(kept.size for kept in files) > _POOL_BYTES:
                del files[0]
            self._files = files
            return file, file.lend()

    def expire(self) -> None:
        with self._lock:
            self._files = [f for f in self._files if time.monotonic() - f.used < _POOL_SECONDS]


pool = _FilePool()


class Message:
    """A pickle and its out-of-band buffers, copied, so the sender may change its own at once."""

    file: MemoryFile | None = None
    #: What the handles in its pickle refer to, and what it keeps alive on their behalf.
    claims: Sequence[Any] = ()
    _loan = 0

    def __init__(self, data: bytes, buffers: Sequence[memoryview] = ()) -> None:
        self.nbytes = len(data) + sum(map(len, buffers)) if buffers else len(data)
        #: The parts themselves, or else their sizes in `file`.
        self.contents: Parts | list[int]
        if self.nbytes + 8 * len(buffers) <= INLINE_BYTES:
            self.contents = (data, *map(bytearray, buffers))
            return
        sizes = [len(data), *map(len, buffers)]
        size = _offsets(sizes)[-1]
        self.file, self._loan = pool.take(size) if size >= MAPPED_BYTES else (MemoryFile(size), 0)
        self.file.fill([data, *buffers])
        self.contents = sizes

    @classmethod
    def with_room(cls, data: bytes, size: int) -> tuple[Message, memoryview]:
        """A pickle with one buffer, and that buffer to fill. Receivers on this host share it."""
        message, sizes = cls(b""), [len(data), size]
        message.file = file = MemoryFile(_offsets(sizes)[-1])
        message.contents, message.nbytes = sizes, sum(sizes)
        file.fill([data])
        mapping = mmap.mmap(file.descriptor, file.size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        return message, memoryview(mapping)[file.size - _offsets([size])[-1] :][:size]

    def __del__(self) -> None:
        if self.file is not None:
            self.file.loans.discard(self._loan)


def _note_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_note_fork)


def receive(descriptor: int, sizes: Sequence[int], release: Callable[[], None]) -> Parts:
    """The parts in a sender's file. `release` is called, from anywhere, once it may be reused."""
    size, forks = _offsets(sizes)[-1], _forks
    if size < MAPPED_BYTES:
        os.preadv(descriptor, [copy := bytearray(size)], 0)
        return split(copy, sizes)
    access = mmap.PROT_READ | mmap.PROT_WRITE
    # Python's own mapping would hold a descriptor for as long as a tensor lives in it.
    address = _libc.mmap(None, size, access, mmap.MAP_PRIVATE, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), f"cannot map a message of {size:,} bytes")

    def unmap() -> None:
        _libc.munmap(address, size)
        if _forks == forks:  # Or a child may still be reading it.
            release()

    whole = (ctypes.c_char * size).from_address(address)
    weakref.finalize(whole, unmap).atexit = False  # type: ignore[misc, unused-ignore]
    return split(whole, sizes)
