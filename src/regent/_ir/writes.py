"""Find out which of its tensors an arbitrary function writes."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch

from regent import _torch
from regent._ir.schemas import Args, Kwargs, Schema
from regent._torch import Op, storage_id, tree_leaves

_ONLY_READ = {"c10d::send", "c10d::barrier", "c10d::monitored_barrier_"}
_schemas: dict[Op, Schema] = {}


def schema_of(op: Op) -> Schema:
    return _schemas.get(op) or _schemas.setdefault(op, Schema(op))


class WriteWatcher(_torch.DispatchMode):
    """Notes the storages that operators write.

    Version counters would be cheaper, but collectives, ``.data`` and batch norm bypass them.
    """

    def __init__(self, operands: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._operands = [storage_id(operand) for operand in operands]
        self._written: set[int] = set()

    @property
    def written(self) -> tuple[int, ...]:
        """The positions of the operands written so far."""
        return tuple(i for i, storage in enumerate(self._operands) if storage in self._written)

    def run(self, op: Op, args: Args, kwargs: Kwargs) -> object:
        return op(*args, **kwargs)

    def __torch_dispatch__(
        self, func: Op, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if any(map(_torch.is_dtensor_class, types)):
            return NotImplemented  # DTensor goes first, and its operators on shards come here.
        kwargs = kwargs or {}
        schema = schema_of(func)
        if func.namespace == "c10d":
            targets = [] if schema.name in _ONLY_READ else tree_leaves(args[0])
        elif torch.Tag.inplace_view in func.tags:
            targets = []
        else:
            names = schema.written(args, kwargs)
            targets = [t for name, t in schema.operands(args, kwargs) if name in names]
        for target in targets:
            with contextlib.suppress(NotImplementedError):  # A sparse tensor has no storage.
                self._written.add(storage_id(target))
        return self.run(func, args, kwargs)
