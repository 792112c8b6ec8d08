"""Log the calls that user code makes on process groups."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from regent import _torch
from regent._ir.writes import schema_of
from regent._torch import Op, tree_leaves

_NAMESPACES = ("c10d", "_dtensor", *_torch.FUNCTIONAL_COLLECTIVES)
#: Where an operator's name is not that of the function in ``torch.distributed``.
_SPELLINGS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "_base": "",
}
_PEERS = ("src", "dst", "root_rank")


def logged_collectives(
    log: logging.Logger, dims: Mapping[dist.ProcessGroup, Sequence[str]]
) -> contextlib.AbstractContextManager[object]:
    """A context in which this thread's calls on any process group go to `log`, at debug level.

    `dims` names the mesh dimensions of the groups that have some. The level is read now, and
    above debug nothing is installed.
    """
    if not log.isEnabledFor(logging.DEBUG):
        return contextlib.nullcontext()
    return _CollectiveLogger(log, {group.group_name: tuple(names) for group, names in dims.items()})


class _CollectiveLogger(_torch.DispatchMode):
    def __init__(self, log: logging.Logger, dims: Mapping[str, tuple[str, ...]]) -> None:
        super().__init__()
        self._log, self._dims = log, dims

    def __torch_dispatch__(
        self, func: Op, types: Iterable[type], args: Sequence[object] = (), kwargs: Any = None
    ) -> object:
        if any(map(_torch.is_dtensor_class, types)):
            return NotImplemented  # DTensor goes first, and its collectives come here.
        kwargs = kwargs or {}
        if isinstance(func, Op) and func.namespace in _NAMESPACES:
            self._note(func, schema_of(func).named(args, kwargs))
        return func(*args, **kwargs)

    def _note(self, op: Op, named: dict[str, object]) -> None:
        """Before the call, so that the last line of a rank that hangs says where."""
        if "process_group" not in named and "group_name" not in named:
            return
        tensors = [leaf for leaf in tree_leaves(named) if isinstance(leaf, torch.Tensor)]
        if any(map(_torch.is_dataless, tensors)):
            return
        group, reduction = _torch.group_and_reduction(named)
        name = op.overloadpacket.__name__.strip("_")
        for spelling, usual in _SPELLINGS.items():
            name = name.replace(spelling, usual)
        details = [f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in tensors]
        details += [f"op={reduction}"] * ("reduce" in name)
        details += [f"{peer}={named[peer]}" for peer in _PEERS if peer in named]
        shown = "" if "barrier" in name else ", ".join(details)  # Its tensor is c10d's own.
        dims = self._dims.get(group.group_name)
        where = f"group {group.group_name!r}" if dims is None else f"({', '.join(dims)})"
        self._log.debug("%s(%s) over %s", name, shown, where)
