"""What travels through a pipe: a value's outline, which the controller may see, and its data."""

from __future__ import annotations

import enum
import pickle
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from regent._ir.calls import LocalMesh
from regent._ir.specs import CPU, Spec
from regent._rpc import payload
from regent._sharding.placements import Placement

#: A pickled `Outline`, and the elements of each tensor. It unpickles without importing torch.
Parcel: TypeAlias = tuple[bytes, list[bytes]]


class ProducerStatus(enum.Enum):
    """What follows the messages that a producer has sent."""

    MORE = enum.auto()
    ENDED = enum.auto()
    FAILED = enum.auto()
    #: A call on the worker's end failed, so later ones are skipped.
    SPOILED = enum.auto()


class Position(NamedTuple):
    """How far a pipe had got, which a producer reaches again by going the same way."""

    #: Each rank's, row-major, or one for all.
    seeds: tuple[int, ...]
    #: How often it had gone through the source, and how many messages it had given since.
    passes: int
    messages: int


class ProducerJob(NamedTuple):
    """What a producer is to do."""

    #: The pickled ``(source, args, kwargs)``.
    source: bytes
    #: The source is an iterable of whole values, and not a function that gives a rank's own.
    is_whole: bool
    placements: Mapping[str, Placement]
    default_dtype: torch.dtype
    resume: Position | None = None


class Start(NamedTuple):
    """A worker's first words to its producer."""

    job: ProducerJob
    mesh: LocalMesh
    seed: int
    threads: int


class Outline(NamedTuple):
    """A value, less the elements of its tensors."""

    skeleton: bytes
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[torch.dtype, ...]
    #: Of the elements, where ranks have to agree on them.
    checksum: int = 0

    @staticmethod
    def of(skeleton: bytes, tensors: Sequence[torch.Tensor]) -> Outline:
        specs = [Spec.of(tensor) for tensor in tensors]
        return Outline(skeleton, tuple(s.shape for s in specs), tuple(s.dtype for s in specs))

    def same_structure(self, other: Outline) -> bool:
        return self.dtypes == other.dtypes and payload.same_skeleton(self.skeleton, other.skeleton)

    def matches(self, other: Outline) -> bool:
        return self.shapes == other.shapes and self.same_structure(other)

    def __str__(self) -> str:
        specs = [Spec(s, None, d, CPU) for s, d in zip(self.shapes, self.dtypes, strict=True)]
        try:
            return repr(payload.loads(self.skeleton, lambda at: _Text(specs[at])))[:300]
        except Exception:  # Its own code may have needed real tensors.
            return f"an object with {', '.join(map(str, specs))}"


class _Text(str):
    __repr__ = str.__str__


def take_apart(value: Any) -> tuple[bytes, list[torch.Tensor]]:
    """As `payload.split_tensors`, but NumPy's arrays of numbers are data too."""
    found: dict[int, tuple[int, Any]] = {}
    array = getattr(sys.modules.get("numpy"), "ndarray", ())

    def reference(item: Any) -> int | None:
        if isinstance(item, torch.Tensor) or (
            isinstance(item, array) and item.dtype.kind in "biufc"
        ):
            return found.setdefault(id(item), (len(found), item))[0]
        return None

    skeleton = payload.dumps(value, reference)
    items = [item for _, item in found.values()]
    return skeleton, [x if torch.is_tensor(x) else torch.from_numpy(x.copy()) for x in items]


def elements(tensor: torch.Tensor) -> bytes:
    """Row-major."""
    return payload.elements(tensor.detach().contiguous())[1]


def pack(outline: Outline, tensors: Sequence[torch.Tensor]) -> Parcel:
    """`outline` describes the value, of which `tensors` may be one rank's pieces."""
    pieces = [tuple(tensor.shape) for tensor in tensors]
    return pickle.dumps((outline, pieces)), [*map(elements, tensors)]


def outline_of(parcel: Parcel) -> Outline:
    outline: Outline = pickle.loads(parcel[0])[0]
    return outline


def unpack(parcel: Parcel) -> tuple[Outline, list[torch.Tensor]]:
    outline, shapes = pickle.loads(parcel[0])
    specs = [Spec(s, None, dtype, CPU) for s, dtype in zip(shapes, outline.dtypes, strict=True)]
    return outline, [
        payload.unpack((spec.shape, spec.dtype, "cpu", spec.strides, data))
        for spec, data in zip(specs, parcel[1], strict=True)
    ]
