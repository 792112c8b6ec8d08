"""A read of a value that the controller knows, such as ``mask.all()``, as a guard.

The derivation from the call's tensors to the value is kept, and worked out again from the next
call's. The recording fits if the outcome is the same.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch

from regent import _torch
from regent._ir.specs import CPU, Spec
from regent._tensor.derivations import Derivation, Leaf, Source, SourceView, evaluate
from regent._tensor.tensor import StorageMeta, TensorRef


class _Outer(NamedTuple):
    """The storage of the tensor from outside that had this id and this offset."""

    id: int
    offset: int


class _Result(NamedTuple):
    step: int
    position: int


#: None if only the shape and the dtype count.
_Origin: TypeAlias = _Outer | _Result | torch.UntypedStorage | None


class _Operand(NamedTuple):
    origin: _Origin
    spec: Spec
    offset: int


def bytes_of(tensor: torch.Tensor) -> bytes:
    flat = tensor.clone(memory_format=torch.contiguous_format).view(-1)
    return flat.view(torch.uint8).numpy().tobytes()


def _scalar(storage: StorageMeta) -> bytes | None:
    with _torch.no_dispatch():
        return bytes_of(storage.value) if storage.state.known is True else None


class ValueGuards:
    def __init__(self) -> None:
        #: Derivations that have no sources, with their operands.
        self._steps: list[tuple[Derivation, list[_Operand]]] = []
        self._reads: list[tuple[_Operand, bytes]] = []
        #: By id, tensors of one element. What follows from those has no derivation.
        self._scalars: dict[int, bytes | None] = {}

    def hold(self, refs: Mapping[int, TensorRef]) -> bool:
        if any(_scalar(refs[id_].storage) != value for id_, value in self._scalars.items()):
            return False
        if not self._reads:
            return True
        results: list[Sequence[torch.UntypedStorage]] = []
        with _torch.no_dispatch(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            try:
                for step, operands in self._steps:
                    results.append(step.run([_value(each, refs, results) for each in operands]))
                return all(
                    bytes_of(_value(read, refs, results)) == was for read, was in self._reads
                )
            except Exception:  # The Python will meet the same, and know what to do.
                return False


def _value(
    operand: _Operand,
    refs: Mapping[int, TensorRef],
    results: Sequence[Sequence[torch.UntypedStorage]],
) -> torch.Tensor:
    origin, spec, offset = operand
    if origin is None:
        return torch.empty((), dtype=spec.dtype, device=CPU).expand(spec.shape)
    if isinstance(origin, _Result):
        return spec.view_of(results[origin.step][origin.position], offset)
    if not isinstance(origin, _Outer):
        return spec.view_of(origin, offset)
    ref = refs[origin.id]
    source = ref.storage.value if ref.storage.state.known else None
    view = SourceView(source, spec, offset - origin.offset + ref.offset)
    if type(source) is not Source or (value := evaluate(view)) is None:
        raise LookupError("the controller does not know the value")
    return value


class ValueReads:
    """Makes `guards` from the reads of a call that is being recorded."""

    def __init__(self) -> None:
        self.guards = ValueGuards()
        self._outer: dict[Source, _Outer] = {}
        self._numbers: dict[Derivation, int | None] = {}
        #: For each known storage of one element, those from outside that it follows from: by id,
        #: with the values that they began with.
        self._scalars: dict[StorageMeta, dict[int, bytes | None]] = {}
        self._uses_scalars = False

    def see_outer(self, ref: TensorRef) -> None:
        storage = ref.storage
        if storage.state.known is True:
            self._scalars.setdefault(storage, {ref.id: _scalar(storage)})
        elif type(storage.value) is Source:
            self._outer.setdefault(storage.value, _Outer(ref.id, ref.offset))

    def see_command(self, storages: Iterable[StorageMeta]) -> None:
        if self._scalars:
            sources = {i: v for each in storages for i, v in self._scalars.get(each, {}).items()}
            for storage in storages if sources else ():
                if storage.state.known is True:
                    self._scalars[storage] = sources

    def see_read(self, ref: TensorRef, value: torch.Tensor) -> bool:
        """Whether it depends on a number from outside. `LookupError` if it cannot be guarded."""
        self._uses_scalars = False
        if type(source := ref.storage.value) is not Source:
            self._guard_scalars(ref.storage)
        elif isinstance(origin := self._origin(source), _Outer | _Result):
            with _torch.no_dispatch():
                self.guards._reads.append((_Operand(origin, ref.spec, ref.offset), bytes_of(value)))
        return self._uses_scalars

    def _guard_scalars(self, storage: object) -> None:
        sources = self._scalars.get(storage, {})  # type: ignore[call-overload]
        self._uses_scalars |= bool(sources)
        self.guards._scalars |= sources

    def _origin(self, source: Source) -> _Origin:
        if source in self._outer:
            return self._outer[source]
        node, steps = source.node, self.guards._steps
        if isinstance(node, Leaf):
            self._guard_scalars(node.origin())
        elif node not in self._numbers:
            views = node.operands
            origins = [view.source and self._origin(view.source) for view in views]
            varies = any(isinstance(origin, _Outer | _Result) for origin in origins)
            self._numbers[node] = len(steps) if varies or node.storages is None else None
            if self._numbers[node] is not None:
                blanks = [view._replace(source=None) for view in views]
                operands = [_Operand(o, *view[1:]) for o, view in zip(origins, views, strict=True)]
                steps.append((Derivation(node.formula, blanks, node.scalars), operands))
        if not isinstance(node, Leaf) and (number := self._numbers[node]) is not None:
            return _Result(number, source.position)
        if node.storages is None:
            raise LookupError("it has made room for later values")
        return node.storages[source.position]
