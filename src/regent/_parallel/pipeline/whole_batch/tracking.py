"""Follow each tensor's dependence on the batch through the operators of one microbatch."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from regent import _torch
from regent._common.call_sites import call_site
from regent._ir.schemas import Schema
from regent._ir.writes import schema_of
from regent._parallel.pipeline.whole_batch.dependence import (
    Dependence,
    Formula,
    MaskedElements,
    Mixed,
    Order,
    Rows,
    Term,
    TrackedOperand,
    mixed,
    overwritten,
    worst,
)
from regent._parallel.pipeline.whole_batch.positions import interleaves, orders_of
from regent._parallel.pipeline.whole_batch.propagation import Operation, of_function
from regent._tensor.places import new_id
from regent._tensor.tensor import TensorRef, WrapperTensor, ref_of, storage_of

#: Rows of a batch that an earlier step left on a module.
left_behind = WeakIdKeyDictionary()  # type: ignore[no-untyped-call, unused-ignore]
_ZEROS = {"zeros", "zeros_like", "new_zeros"}
_clock = itertools.count(1)


@dataclass(eq=False, slots=True)
class TrackedStorage:
    """What a tensor shares with its views."""

    #: The `storage_key` of one that the microbatch did not make.
    outside: Hashable | None = None
    #: Whether `replay` can compute it for the whole batch.
    is_replayable: bool = False
    is_zero: bool = False
    order: Order = field(default_factory=Order)
    #: What has been written to it, when, and through which view.
    written: Dependence = None
    time: int = 0
    writer: int = 0


@dataclass(eq=False, slots=True)
class TrackedTensor:
    """One tensor, and its copies on later stages."""

    dependence: Dependence
    storage: TrackedStorage
    time: int = 0
    #: The tensor itself, if the microbatch did not make it.
    tensor: torch.Tensor | None = None


def storage_key(tensor: torch.Tensor) -> Hashable:
    if isinstance(tensor, WrapperTensor):
        return storage_of(tensor)
    return _torch.storage_id(tensor) if tensor.layout == torch.strided else id(tensor)


class WholeBatch:
    """What the microbatches of one step know of each other."""

    def __init__(self, rows: int, per_microbatch: bool) -> None:
        self.rows, self.per_microbatch = rows, per_microbatch
        self.first_id = new_id()
        #: Whether each tensor that any of them made depends on the batch.
        self.made: dict[int, bool] = {}
        #: Which of them last wrote its own data to each outside storage.
        self.writers: dict[Hashable, int] = {}
        #: Whether rows were followed past a point where only the script's weights make them right.
        self.needs_weight = False
        #: By signature, the dependence of a call's results.
        self.repeats: dict[Hashable, list[Dependence]] = {}
        self._plain_ids = WeakIdKeyDictionary()  # type: ignore[no-untyped-call, unused-ignore]

    def id_of(self, tensor: torch.Tensor) -> int:
        if isinstance(tensor, WrapperTensor):
            return ref_of(tensor).id
        if (found := self._plain_ids.get(tensor)) is None:
            found = self._plain_ids[tensor] = -new_id()
        return found  # type: ignore[no-any-return, unused-ignore]


class Tracker(_torch.DispatchMode):
    """While it is on the mode stack, it classifies every operator's results."""

    def __init__(
        self, batch: WholeBatch, index: int, rows: int, given_weight: float | None
    ) -> None:
        super().__init__()
        self.batch, self._index, self.rows, self.share = batch, index, rows, rows / batch.rows
        #: Its fraction of the terms of a mean whose count is not known, if the script has said.
        self.given_weight = given_weight
        self.per_microbatch = batch.per_microbatch
        self.is_paused = False
        #: Counts that the running call is to take for constants, as it will with their wholes.
        self.counts: Collection[TrackedTensor] = ()
        #: The storages written, and whether anything was drawn, since these were last reset.
        self.writes: list[TrackedStorage] = []
        self.has_drawn = False
        #: Of the lists and arrays into which the script has read rows.
        self.lengths_read: set[int] = set()
        #: Told before an outside storage is first written. Says if the write stays private.
        self.before_write: Callable[[Hashable], bool] = lambda key: False
        #: Gives the fraction of the whole batch's selected elements that a mask picks here.
        self.fraction: Callable[[Any], torch.Tensor | None] = lambda mask: None
        #: Whether backward code has started another pass, or used a tensor of unknown origin.
        self.is_lost, self._task = False, -1
        self._values: dict[int, TrackedTensor] = {}
        self._outside: dict[Hashable, TrackedStorage] = {}
        #: By id: the ids and shapes that a tensor was made of, and by which function and where.
        self._sources: dict[int, Any] = {}

    def close(self) -> None:
        vars(self).pop("fraction", None)
        for value in self._values.values():
            value.dependence = value.storage.written = None
        self._values.clear()
        self._sources.clear()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = was

    @contextlib.contextmanager
    def in_backward(self) -> Iterator[None]:
        """Gradients are weighted already, so here nothing counts as a mean by consent."""
        self.is_lost, self._task = False, _torch.graph_task()
        self.per_microbatch = False
        try:
            with self:
                yield
        finally:
            self.per_microbatch, self._task = self.batch.per_microbatch, -1

    @property
    def is_in_backward(self) -> bool:
        return self._task >= 0

    # What reductions count for

    def averaged(self, selection: MaskedElements | None = None) -> Dependence:
        if selection is None:
            return Term(self.share, is_mean=True)
        fraction = self.fraction(selection.mask) if selection.mask else None
        if fraction is None:
            return mixed("the number of terms is not computed from the batch alone", True)
        return Term(fraction, is_mean=True)

    def selected_by(self, mask: torch.Tensor) -> MaskedElements:
        value = self.value(mask)
        return MaskedElements((mask.detach(), value, value.storage.time))

    # The table

    def value(self, tensor: torch.Tensor) -> TrackedTensor:
        id_ = self.batch.id_of(tensor)
        if (value := self._values.get(id_)) is None:
            value = self._values[id_] = self._first_sight(tensor, id_)
        return value

    def knows(self, tensor: torch.Tensor) -> bool:
        return self.batch.id_of(tensor) in self._values

    def of(self, tensor: torch.Tensor) -> Dependence:
        return self.now(self.value(tensor))

    def now(self, value: TrackedTensor) -> Dependence:
        storage = value.storage
        if storage.outside and self.batch.writers.get(storage.outside, self._index) != self._index:
            return self.tolerated(mixed("another microbatch has written to a tensor"))
        if storage.time > value.time:
            value.dependence = self.tolerated(overwritten(value.dependence, storage.written))
            value.time = storage.time
        return value.dependence

    def assign(self, tensor: torch.Tensor, dependence: Dependence) -> None:
        """Correct what the rules have found."""
        value = self.value(tensor)
        value.dependence, value.time = dependence, value.storage.time
        if value.tensor is None:
            self.batch.made[self.batch.id_of(tensor)] = dependence is not None
        if value.storage.writer == id(value):
            value.storage.written = dependence

    def add(
        self, tensor: torch.Tensor, dependence: Dependence, storage: TrackedStorage | None = None
    ) -> TrackedTensor:
        storage, id_ = storage or TrackedStorage(), self.batch.id_of(tensor)
        value = self._values[id_] = TrackedTensor(dependence, storage, storage.time)
        self.batch.made[id_] = dependence is not None
        return value

    def copied(self, source: torch.Tensor, copy: torch.Tensor) -> None:
        """`copy` has the values of `source`, on another mesh or spread otherwise."""
        value, id_ = self.value(source), self.batch.id_of(copy)
        self._values[id_] = value
        self.batch.made[id_] = value.tensor is None and value.dependence is not None

    def _first_sight(self, tensor: torch.Tensor, id_: int) -> TrackedTensor:
        made, dependence = self.batch.made.get(id_), left_behind.get(tensor)
        if (
            made is None
            and id_ > self.batch.first_id
            and not isinstance(tensor, torch.nn.Parameter)
        ):
            if not _torch.in_backward():
                return self._derived(id_, tensor.shape)
            self.is_lost = True
            return TrackedTensor(None, TrackedStorage())
        if made:
            dependence = mixed("a tensor of another microbatch is used, kept outside the module")
        key = storage_key(tensor)
        is_data = not (dependence or tensor.requires_grad or isinstance(tensor, torch.nn.Parameter))
        storage = self._outside.setdefault(key, TrackedStorage(key, is_data))
        return TrackedTensor(dependence, storage, 0, tensor)

    def note_sources(
        self, results: Sequence[TensorRef], operands: Sequence[TensorRef], function: str | None
    ) -> None:
        """The refs are not kept, since they would keep the workers' memory."""
        sources = [(ref.id, ref.spec.shape) for ref in operands]
        for result in results:
            self._sources[result.id] = sources, function, function and call_site()

    def _derived(self, id_: int, shape: Sequence[int]) -> TrackedTensor:
        """A tensor that the mode has not seen being made. One without sources is an upload."""
        sources, function, site = self._sources.get(id_, ((), None, None))
        given = [(self._values.get(key) or self._derived(key, of), of) for key, of in sources]
        given = [(value, of) for value, of in given if self.now(value)]
        if not given:
            return TrackedTensor(None, TrackedStorage())
        value, before = given[0]
        found = worst(self.now(each) for each, _ in given) or self.now(value)
        if function and not isinstance(found, Mixed):
            each = [(self.now(other), of) for other, of in given]
            found = of_function(function, each, shape, site)
        elif isinstance(found, Rows) and len(shape) != len(before):
            found = Rows() if shape else mixed("its reduction is not known", True)
        elif isinstance(found, Formula):
            found = found.unrecorded()
        like = Rows(((-len(shape), 1),)) if shape and not shape[0] % self.rows else None
        return TrackedTensor(self.tolerated(found, like), TrackedStorage(order=value.storage.order))

    def tolerated(self, dependence: Dependence, like: Rows | None = None) -> Dependence:
        """What the script has allowed counts as rows if it is `like` some, or else as a mean."""
        problem = dependence.nonlinear if isinstance(dependence, Formula) else dependence
        if self.per_microbatch and isinstance(problem, Mixed):
            weight = self.share if self.given_weight is None else self.given_weight
            return like or Term(weight, is_mean=True)
        return dependence

    # The mode

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._task >= 0 and _torch.graph_task() not in (self._task, -1):
            self.is_lost = True
        if self.is_paused or (self.is_lost and self._task >= 0):
            return op(*args, **kwargs)
        schema = schema_of(op)
        if schema.composite:  # Autograd expands these, except in inference mode.
            with self:
                return _torch.decompose(op, args, kwargs)
        with _torch.no_overrides():
            return self._run(schema, args, kwargs)

    def _run(self, schema: Schema, args: Any, kwargs: Any) -> Any:
        operands = [self._operand(name, t) for name, t in schema.operands(args, kwargs)]
        source = self.value(operands[0].tensor) if schema.is_view else None
        targets = self._targets(schema, args, kwargs, operands) if schema.may_write else []
        before = args
        if schema.changes_view:  # The rules are to see the shape that it had.
            before = (args[0].detach(), *args[1:])
            operands[0] = operands[0]._replace(tensor=before[0])
        if schema.random and schema.draws(args, kwargs):
            self.has_drawn = True
        result = schema.op(*args, **kwargs)
        outputs = _outputs(result) or [tensor for tensor, _ in targets]
        found: list[Dependence] = [None] * len(outputs)
        orders = [Order()]
        if outputs and any(operand.dependence for operand in operands):
            found = Operation(schema, before, kwargs, operands, outputs, self).results()
            ordered = self._orders(schema, before, kwargs, operands, outputs[0], found[0])
            if isinstance(ordered, Mixed):
                found = [worst([of, ordered]) for of in found]
            else:
                orders = ordered
            found = [self._checked(d, t, operands) for d, t in zip(found, outputs, strict=False)]
        elif schema.name == "lift_fresh" and result.dim() and len(result) in self.lengths_read:
            why = mixed("a tensor may be made of rows that Python or NumPy has worked on")
            self.add(result, self.tolerated(why, Rows(((-result.dim(), 1),))))
            self.has_drawn = True  # No replay could make it for the whole batch.
        for tensor, is_private in targets:
            at = next((at for at, output in enumerate(outputs) if output is tensor), 0)
            self._write(tensor, found[at], is_private)
            if isinstance(found[at], Rows):
                self.value(tensor).storage.order = orders[min(at, len(orders) - 1)]
        for at, (output, dependence) in enumerate(zip(outputs, found, strict=False)):
            if output is not None and not self.knows(output):
                new = TrackedStorage(
                    is_zero=schema.name in _ZEROS, order=orders[min(at, len(orders) - 1)]
                )
                self.add(output, dependence, source.storage if source else new)
            elif output is not None and schema.changes_view:
                self.assign(output, dependence)
        return result

    def _operand(self, name: str, tensor: torch.Tensor) -> TrackedOperand:
        value = self.value(tensor)
        dependence = None if value in self.counts else self.now(value)
        return TrackedOperand(name, tensor, dependence, value.storage.is_zero, value.storage.order)

    def _orders(
        self,
        schema: Schema,
        args: Any,
        kwargs: Any,
        operands: Sequence[TrackedOperand],
        output: torch.Tensor | None,
        found: Dependence,
    ) -> list[Order] | Mixed:
        if self.is_in_backward:  # A gradient's order is not known, and forward has been checked.
            return [Order()]
        if schema.pointwise and self.rows > 1 and (problem := interleaves(operands)):
            return problem
        first = operands[0].tensor
        key = self.batch.id_of(first), self.value(first).storage.time
        orders = orders_of(schema, schema.named(args, kwargs), operands, key, found)
        is_real = output is not None and output.is_floating_point()
        if is_real and not isinstance(orders, Mixed) and orders[0].into:
            return mixed("a row's position is used as a value")
        return orders

    def _checked(
        self, found: Dependence, output: Any, operands: Sequence[TrackedOperand]
    ) -> Dependence:
        if output is None or not isinstance(found, Mixed | Formula):
            return found
        for _, tensor, rows, *_ in operands:
            if isinstance(rows, Rows) and output.dim() == tensor.dim():
                is_weighted = self.given_weight is not None and not self.is_in_backward
                if is_weighted and isinstance(found, Mixed) and found.lacks_count:
                    self.batch.needs_weight = True
                    return rows
                return self.tolerated(found, rows)
        return self.tolerated(found)

    def _targets(
        self, schema: Schema, args: Any, kwargs: Any, operands: Sequence[TrackedOperand]
    ) -> list[tuple[torch.Tensor, bool]]:
        """The tensors that a call will write, and whether no other microbatch will see that."""
        names = () if schema.changes_view else schema.written(args, kwargs)
        found = []
        for tensor in (operand.tensor for operand in operands if operand.name in names):
            key = self.value(tensor).storage.outside
            found.append((tensor, key is None or self.before_write(key)))
        return found

    def _write(self, tensor: torch.Tensor, dependence: Dependence, is_private: bool) -> None:
        value = self.value(tensor)
        storage = value.storage
        if self.per_microbatch and storage.outside:  # Such as running statistics.
            dependence = None
        elif storage.outside and is_private and self.has_drawn:
            raise mixed("each of them draws its own").error("a buffer of the module")
        elif not is_private and dependence is not None:
            self.batch.writers[storage.outside] = self._index
        is_alone = storage.writer in (0, id(value)) or storage.written is None
        storage.written = dependence if is_alone else overwritten(storage.written, dependence)
        storage.writer = id(value) if is_alone else -1
        storage.is_replayable = storage.is_zero = False
        value.dependence, value.time = dependence, next(_clock)
        storage.time = value.time
        self.writes.append(storage)


def _outputs(result: Any) -> list[Any]:
    if isinstance(result, torch.Tensor):
        return [result]
    items = result if isinstance(result, tuple | list) else ()
    flat = [t for item in items for t in (item if isinstance(item, list) else [item])]
    return [item for item in flat if item is None or isinstance(item, torch.Tensor)]
