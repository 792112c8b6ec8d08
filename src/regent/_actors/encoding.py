"""Turn arguments and results into cargo and back. Tensors and arrays bypass the pickle."""

from __future__ import annotations

import contextvars
import io
import os
import pickle
import sys
from collections.abc import Sequence
from typing import Any

from regent._rpc.buffers import Cargo, Parts
from regent._rpc.pickling import CodePickler

_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})
#: A packet has room for the sizes of this many buffers. Further ones go into the pickle.
_MAX_BUFFERS = 8192

NOTHING = Cargo(pickle.dumps(None))
NO_ARGUMENTS = Cargo(pickle.dumps(((), {})))


class Shards:
    """The remote tensors among a call's arguments. Each rank finds its own under `ticket`."""

    def __init__(self) -> None:
        self.ticket = os.urandom(12)
        self.tensors: list[Any] = []

    def reduce(self, tensor: Any) -> tuple[Any, ...]:
        self.tensors.append(tensor)
        return _shard, (len(self.tensors) - 1,)


_arrived: contextvars.ContextVar[Sequence[Any]] = contextvars.ContextVar("regent_shards")


def _shard(index: int) -> Any:
    return _arrived.get()[index]


class _ArgumentPickler(CodePickler):
    def __init__(self, file: io.BytesIO, buffers: list[memoryview], shards: Shards | None) -> None:
        def set_aside(buffer: pickle.PickleBuffer) -> bool:
            if stays := len(buffers) >= _MAX_BUFFERS:
                return stays
            buffers.append(buffer.raw())
            return False

        super().__init__(file, pickle.HIGHEST_PROTOCOL, buffer_callback=set_aside)
        self._shards = shards

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if (own := getattr(kind, "_reduce_for_actors", None)) is not None:
            return own(obj, self._shards)
        if kind.__name__ == "Tensor" and kind is getattr(sys.modules.get("torch"), "Tensor", None):
            from regent._rpc import payload

            return payload.reduce_to_buffer(obj)
        if kind.__name__ == "DTensor" and kind.__module__.startswith("torch."):
            raise TypeError(
                "a DTensor has meaning only in its process group. Send its full_tensor() or "
                "to_local(). To get a global tensor, return it from an "
                "@endpoint(propagate='wait') that is called with rref."
            )
        return super().reducer_override(obj)


def dumps(value: Any, shards: Shards | None = None) -> Cargo:
    if type(value) in _PLAIN:
        return Cargo(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
    file, buffers = io.BytesIO(), list[memoryview]()
    _ArgumentPickler(file, buffers, shards).dump(value)
    return Cargo(file.getvalue(), buffers)


def dump_arguments(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any], per_rank: bool = True
) -> tuple[Cargo, Shards | None]:
    """The second result is None unless there are remote tensors."""
    if not kwargs and _PLAIN.issuperset(map(type, args)):
        return Cargo(pickle.dumps((args, kwargs), pickle.HIGHEST_PROTOCOL)), None
    shards = Shards() if per_rank else None
    try:
        cargo = dumps((args, kwargs), shards)
    except Exception as error:
        raise TypeError(f"cannot send the arguments of {name}: {error}") from error
    return cargo, shards if shards and shards.tensors else None


def loads(parts: Parts | OSError, shards: Sequence[Any] = ()) -> Any:
    if isinstance(parts, OSError):
        raise parts
    if not shards:
        return pickle.loads(parts[0], buffers=parts[1:])
    token = _arrived.set(shards)
    try:
        return pickle.loads(parts[0], buffers=parts[1:])
    finally:
        _arrived.reset(token)
