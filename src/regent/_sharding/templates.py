"""Templates for global tensors. Their outputs are whole, and each worker works out its piece."""

from __future__ import annotations

import io
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import cloudpickle

from regent._common.grid import Grid
from regent._ir.layout import Point, Sharding
from regent._ir.outputs import Output
from regent._ir.specs import Spec
from regent._ir.templates import OpTemplate, Template
from regent._sharding.local import Share, local_spec
from regent._sharding.redistribution import Move


@dataclass(frozen=True, kw_only=True)
class ShardedOpTemplate(OpTemplate):
    grid: Grid
    #: A pickled `Share`. It may hold a user's functions.
    share: bytes
    #: The operator's schema, as text.
    signature: str


class _SharePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Workers have the rules' own classes and functions, so it need not find that out each time."""

    def reducer_override(self, obj: Any) -> Any:
        if (
            type(obj) in (type, FunctionType)
            and str(obj.__module__).startswith(("regent._ir.", "regent._sharding."))
            and "<" not in obj.__qualname__
        ):
            return NotImplemented
        return super().reducer_override(obj)


def pickle_share(share: Share) -> bytes:
    _SharePickler(file := io.BytesIO()).dump(share)
    return file.getvalue()


@dataclass(frozen=True, kw_only=True)
class GlobalTemplate(Template):
    grid: Grid


@dataclass(frozen=True, kw_only=True)
class AllocateTemplate(GlobalTemplate):
    """Its outputs, uninitialised. One that views an operand starts where the storage does."""


@dataclass(frozen=True, kw_only=True)
class AliasTemplate(GlobalTemplate):
    """The first operand's view, of the second's storage or else of a copy of its own."""


@dataclass(frozen=True, kw_only=True)
class CrossTemplate(GlobalTemplate):
    """The operand's piece as the output's piece, in the same memory if `shares`."""

    shares: bool


@dataclass(frozen=True, kw_only=True)
class MoveTemplate(GlobalTemplate):
    """Redistribute the first operand, into the output or else into the second operand."""

    moves: tuple[Move, ...]


@dataclass(frozen=True, kw_only=True)
class StartTemplate(GlobalTemplate):
    """Start one collective that makes a like move of each operand. The output is its ticket."""

    moves: tuple[Move, ...]


@dataclass(frozen=True, kw_only=True)
class FinishTemplate(GlobalTemplate):
    """Wait for the first operand's collective, and write its results to the other operands."""


@dataclass(frozen=True, kw_only=True)
class ReshardTemplate(GlobalTemplate):
    """Copy a tensor from `source` to `grid`, each piece straight to the ranks that need it."""

    source: Grid
    before: Sharding
    after: Sharding


def shard_spec(spec: Spec, point: Point) -> Spec:
    """A replicated tensor is its own piece, strides and all."""
    return spec if spec.sharding is None else local_spec(spec, spec.sharding, point)


def local_outputs(
    outputs: Sequence[Output], point: Point, operand_count: int
) -> tuple[Output, ...]:
    pieces, storages = [], itertools.count(operand_count)
    for output in outputs:
        spec = shard_spec(output.spec, point)
        if output.storage < operand_count:
            pieces.append(Output(spec, output.storage, 0, 0))
        elif output.spec.sharding is None:
            pieces.append(output._replace(storage=next(storages)))
        else:
            pieces.append(Output(spec, next(storages), 0, spec.nbytes))
    return tuple(pieces)
