"""The errors for a call that cannot take one of its operands. Each is a `TypeError`."""

from regent._common.errors import (
    BorrowedError,
    BorrowedWriteError,
    DroppedError,
    OperandError,
    PlainTensorError,
    ReadOnlyError,
    RequiresGradError,
    WrongMeshError,
    WrongStreamError,
    WrongViewError,
)

__all__ = [
    "BorrowedError",
    "BorrowedWriteError",
    "DroppedError",
    "OperandError",
    "PlainTensorError",
    "ReadOnlyError",
    "RequiresGradError",
    "WrongMeshError",
    "WrongStreamError",
    "WrongViewError",
]
