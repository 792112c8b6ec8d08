"""How a storage's value follows from what the script uploaded, as plain data, and working it out.

    Source           one storage of a node
      Leaf           a copy of an upload, or of a value that has been worked out
      Derivation     a `Formula`, with its scalars and its operands, each a `SourceView`

What a node stands for never changes: a write gives the storage another source. Only the bytes that
nodes hold come and go, under one budget, so any evaluation may fail.
"""

from __future__ import annotations

import collections
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch

from regent import _torch
from regent._common import limits
from regent._ir.schemas import Args, Kwargs, substitute
from regent._ir.specs import CPU, Spec
from regent._ir.templates import Hole
from regent._torch import Op

Storages: TypeAlias = Sequence[torch.UntypedStorage]

#: Roughly what a node takes besides its data, so that tiny ones count too.
_NODE_BYTES = 512


class Formula(NamedTuple):
    """A call with holes. Its storages are those of `outputs`, and then those that it `writes`."""

    op: Op
    args: Args
    kwargs: Kwargs
    outputs: Sequence[Spec]
    #: Positions among the operands.
    writes: Sequence[int] = ()
    #: The default dtype that it was called under, if that could matter.
    default_dtype: torch.dtype | None = None


class Source(NamedTuple):
    node: Leaf | Derivation
    position: int = 0


class SourceView(NamedTuple):
    """An operand as it was at the call. It has no source if only its shape and dtype count."""

    source: Source | None
    spec: Spec
    #: In bytes.
    offset: int


class Leaf:
    __slots__ = ("__weakref__", "origin", "storages")
    depth = 0

    def __init__(self, data: torch.UntypedStorage, origin: object) -> None:
        #: The `StorageMeta` that held this value.
        self.origin = weakref.ref(origin)
        self.storages: Storages | None = None
        budget.keep(self, (data,))


class Derivation:
    __slots__ = ("__weakref__", "depth", "formula", "operands", "scalars", "storages")

    def __init__(
        self, formula: Formula, operands: Sequence[SourceView], scalars: Sequence[object]
    ) -> None:
        self.formula, self.operands, self.scalars = formula, operands, scalars
        self.depth: int = 1 + max([o.source.node.depth for o in operands if o.source], default=0)
        #: Its results, once they have been worked out and for as long as there is room.
        self.storages: Storages | None = None

    def run(self, operands: list[torch.Tensor]) -> Storages:
        """Its results for these plain operands, which are left as they are."""
        formula = self.formula
        if formula.default_dtype not in (None, torch.get_default_dtype()):
            raise LookupError("the default dtype has changed")
        written = [operands[at].untyped_storage().clone() for at in formula.writes]
        for at, storage in zip(formula.writes, written, strict=True):
            operands[at] = self.operands[at].spec.view_of(storage, self.operands[at].offset)

        def fill(hole: Hole) -> object:
            return (operands if hole.is_tensor else self.scalars)[hole.position]

        args, kwargs = substitute(Hole, fill, formula.args, formula.kwargs)
        if kwargs.get("device") is not None:
            kwargs["device"] = CPU
        result = formula.op(*args, **kwargs)
        values = result if isinstance(result, list | tuple) else [result]
        pairs = zip(formula.outputs, values, strict=not written)
        return [spec.empty(CPU).copy_(value).untyped_storage() for spec, value in pairs] + written


class _Budget:
    """The bytes that nodes hold. Beyond the limit, the least recently used lose theirs."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._sizes = collections.OrderedDict[weakref.ref[Leaf | Derivation], int]()
        self._lock = threading.RLock()

    def keep(self, node: Leaf | Derivation, storages: Storages) -> None:
        size = sum(storage.nbytes() for storage in storages)
        with self._lock:
            if node.storages is not None or size > limits.MAX_KNOWN_BYTES:
                return
            node.storages = storages
            self._sizes[weakref.ref(node, self._release)] = size = size + _NODE_BYTES
            self.nbytes += size
            while self.nbytes > limits.MAX_KNOWN_TOTAL_BYTES and self._sizes:
                reference, size = self._sizes.popitem(last=False)
                self.nbytes -= size
                if (oldest := reference()) is not None:
                    oldest.storages = None

    def touch(self, node: Leaf | Derivation) -> None:
        with self._lock:
            if node.storages is not None:
                self._sizes.move_to_end(weakref.ref(node))

    def _release(self, reference: weakref.ref[Leaf | Derivation]) -> None:
        """A finalizer, so it takes no lock."""
        size = self._sizes.pop(reference, 0)
        self.nbytes -= size


budget = _Budget()


def evaluate(view: SourceView) -> torch.Tensor | None:
    """A plain tensor that must not be written. None if data has gone, or an operator raises.

    The workers ran that operator too, so asking them gives its error, with the line that called it.
    """
    no_autocast = torch.autocast("cpu", enabled=False)
    with _torch.no_dispatch(), _torch.no_overrides(), torch.no_grad(), no_autocast:
        try:
            return _tensor(view, {})
        except Exception:
            return None


def _tensor(view: SourceView, done: dict[Leaf | Derivation, Storages]) -> torch.Tensor:
    if view.source is None:
        return torch.empty((), dtype=view.spec.dtype, device=CPU).expand(view.spec.shape)
    node, position = view.source
    if (storages := done.get(node) or node.storages) is not None:
        budget.touch(node)
    elif isinstance(node, Derivation):
        storages = done[node] = node.run([_tensor(operand, done) for operand in node.operands])
        budget.keep(node, storages)
    else:
        raise LookupError("it made room for later values")
    return view.spec.view_of(storages[position], view.offset)
