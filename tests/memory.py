"""Measure a process's heap. Workers import this, so it uses only the standard library."""

import ctypes

_libc = ctypes.CDLL(None)
CAN_MEASURE = hasattr(_libc, "mallinfo2")


class _Info(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def allocated():
    """The bytes that malloc has given out in this process."""
    _libc.mallinfo2.restype = _Info
    counts = _libc.mallinfo2().counts
    return counts[4] + counts[7]  # Mapped on their own, and in arenas.
