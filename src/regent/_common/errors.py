"""The exceptions and warnings that Regent raises."""

from __future__ import annotations

from collections.abc import Mapping


class RegentError(Exception):
    """Base class of every error that Regent defines."""

    __module__ = "regent"


class RemoteError(RegentError, RuntimeError):
    """A worker raised while computing something that this value depends on.

    The mesh stays usable: recompute the value from healthy inputs, or overwrite it.

    Attributes:
        original: The worker's exception, or None if it could not be unpickled here.
        coords: The failing rank's coordinates.
        controller_traceback: Where the script made the failing call.
        worker_traceback: Where the worker was when it raised.
    """

    __module__ = "regent"

    def __init__(
        self,
        message: str,
        original: BaseException | None = None,
        coords: Mapping[str, int] | None = None,
        controller_traceback: str = "",
        worker_traceback: str = "",
    ) -> None:
        super().__init__(message)
        self.original = original
        self.coords = dict(coords or {})
        self.controller_traceback = controller_traceback
        self.worker_traceback = worker_traceback


class WorkerLostError(RegentError, RuntimeError):
    """A worker died, stopped responding or never started.

    Attributes:
        coords: The worker's coordinates in the mesh that started it.
    """

    __module__ = "regent"
    #: Whether it only went because its mesh was closed.
    _was_closed = False

    def __init__(self, message: str, coords: Mapping[str, int] | None = None) -> None:
        super().__init__(message)
        self.coords = dict(coords or {})


class DeviceAssertError(RemoteError, WorkerLostError):
    """A GPU's kernel found a bad value, such as a label or an index that is out of range.

    On a CPU that is a `RemoteError`. On a GPU it also costs the worker, which `Mesh.repair`
    replaces. `recovering` raises it, because the program would only fail again.
    """

    __module__ = "regent"


class ActorError(RegentError, RuntimeError):
    """An endpoint or a constructor raised, or the actor could not take the call.

    Attributes:
        original: The actor's exception, or None if there is none that could be unpickled here.
        coords: The actor's coordinates in the mesh that it was spawned on.
        worker_traceback: Where the actor was when it raised.
    """

    __module__ = "regent"

    def __init__(
        self,
        message: str,
        original: BaseException | None = None,
        coords: Mapping[str, int] | None = None,
        worker_traceback: str = "",
    ) -> None:
        super().__init__(message)
        self.original = original
        self.coords = dict(coords or {})
        self.worker_traceback = worker_traceback


class RankMismatchError(RegentError, RuntimeError):
    """The script needs one value or shape, and the ranks hold different ones."""

    __module__ = "regent"


class SpmdTypeError(RegentError, RuntimeError):
    """A call would give a wrong value or a wrong gradient, by its operands' SPMD types."""

    __module__ = "regent"

    def __init__(self, msg: str = "", *, context: str | None = None) -> None:
        super().__init__(f"{msg}\n\n{context}" if context else msg)
        #: More about the call, which a hook of the script's may give. It follows the message.
        self.context = context


class RedistributeError(SpmdTypeError):
    """A collective would leave the shards of a dimension out of order."""

    __module__ = "regent.spmd"


class StallWarning(RuntimeWarning):
    """Workers have made no progress for a long time."""

    __module__ = "regent"


class OperandError(RegentError, TypeError):
    """A call was refused for one of its operands, and has changed nothing.

    The message marks every operand that is at fault. The class is that of the first.
    """

    __module__ = "regent.errors"
    #: What the message marks such an operand with.
    _label = ""


class WrongMeshError(OperandError):
    """A tensor, group or object is on another mesh than the call."""

    __module__, _label = "regent.errors", "wrong mesh"


class WrongStreamError(OperandError):
    """A tensor belongs to another stream than the call."""

    __module__, _label = "regent.errors", "wrong stream"


class WrongViewError(OperandError):
    """A global tensor is in a per-rank call, or the reverse."""

    __module__, _label = "regent.errors", "wrong view"


class DroppedError(OperandError):
    """A tensor, group or object has been dropped."""

    __module__, _label = "regent.errors", "dropped"


class PlainTensorError(OperandError):
    """A plain tensor is where only a remote one can be."""

    __module__, _label = "regent.errors", "plain"


class BorrowedError(OperandError):
    """A tensor is used while another stream has borrowed it mutably."""

    __module__, _label = "regent.errors", "borrowed"


class BorrowedWriteError(OperandError):
    """A tensor is written during a borrow that only allows reading."""

    __module__, _label = "regent.errors", "borrowed read-only"


class ReadOnlyError(OperandError):
    """A tensor is written where the write could not reach its aliases."""

    __module__, _label = "regent.errors", "read-only"


class RequiresGradError(OperandError):
    """A tensor needs a gradient, and the call has no backward."""

    __module__, _label = "regent.errors", "needs a gradient"
