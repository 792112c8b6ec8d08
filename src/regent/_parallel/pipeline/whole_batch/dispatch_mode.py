"""Follow each tensor's dependence on the batch through the operators of one microbatch."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from regent import _torch
from regent._common.call_sites import Site, call_site
from regent._ir.schemas import Schema
from regent._ir.writes import schema_of
from regent._parallel.pipeline.whole_batch.dependence import (
    Dependence,
    Formula,
    MaskedElements,
    Mixed,
    OperatorCall,
    RowOrder,
    Rows,
    Term,
    TrackedOperand,
    TrackedStorage,
    TrackedTensor,
    after_move,
    mixed,
    overwritten,
    worst,
)
from regent._parallel.pipeline.whole_batch.operator_rules import OperatorRules, of_remote_function
from regent._parallel.pipeline.whole_batch.row_order import orders_of
from regent._tensor.places import new_id
from regent._tensor.tensor import TensorRef, WrapperTensor, ref_of, storage_of
from regent._torch import Op

#: Rows of a batch that an earlier step left on a module.
carried_over = WeakIdKeyDictionary()
_ZEROS = {"zeros", "zeros_like", "new_zeros"}
_clock = itertools.count(1)


def storage_key(tensor: Tensor) -> Hashable:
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
        #: By `call_cache.cache_key`, the dependence of a call's results.
        self.call_cache: dict[Hashable, list[Dependence]] = {}
        self._plain_ids = WeakIdKeyDictionary()

    def id_of(self, tensor: Tensor) -> int:
        if isinstance(tensor, WrapperTensor):
            return ref_of(tensor).id
        if (found := self._plain_ids.get(tensor)) is None:
            found = self._plain_ids[tensor] = -new_id()
        return found


class DependenceMode(_torch.DispatchMode):
    """While it is on the mode stack, it classifies every operator's results."""

    def __init__(self, batch: WholeBatch, index: int, rows: int, weight: float | None) -> None:
        super().__init__()
        self.batch, self.index, self.rows, self.share = batch, index, rows, rows / batch.rows
        #: Its fraction of the terms of a mean whose count is not known, if the script has said.
        self.given_weight = weight
        self.per_microbatch = batch.per_microbatch
        self.is_paused = False
        #: Counts that are constants to the running call, whose formula will get their whole values.
        self.counts: Collection[TrackedTensor] = ()
        #: The storages written, and whether anything was drawn, since these were last reset.
        self.writes: list[TrackedStorage] = []
        self.has_drawn = False
        #: The lengths of the lists and arrays into which the script has read rows.
        self.lengths_read: set[int] = set()
        #: Told before an outside storage is first written. Says if the write stays private.
        self.before_write: Callable[[Hashable], bool] = lambda key: False
        #: Whether backward code has started another pass, or used a tensor of unknown origin.
        self.is_lost, self._task = False, -1
        self._records: dict[int, TrackedTensor] = {}
        self._outside: dict[Hashable, TrackedStorage] = {}
        #: By id: the ids and shapes that a tensor was made of, and by which function and where.
        self._sources: dict[int, tuple[list[tuple[int, Sequence[int]]], str | None, Site]] = {}

    def close(self) -> None:
        for record in self._records.values():
            record.dependence = record.storage.written = None
        self._records.clear()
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
        """Gradients are weighted already, so ``per_microbatch=True`` excuses nothing here."""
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

    def averaged(self, selection: MaskedElements | None) -> Dependence:
        """The dependence of a mean over the rows, or over a `selection` of them."""
        if selection is None:
            return Term(self.share, is_mean=True)
        return mixed("the number of terms is not computed from the batch alone", lacks_count=True)

    # The records

    def record(self, tensor: Tensor) -> TrackedTensor:
        id_ = self.batch.id_of(tensor)
        if (record := self._records.get(id_)) is None:
            record = self._records[id_] = self._first_sight(tensor, id_)
        return record

    def knows(self, tensor: Tensor) -> bool:
        return self.batch.id_of(tensor) in self._records

    def dependence(self, tensor: Tensor) -> Dependence:
        return self.current(self.record(tensor))

    def current(self, record: TrackedTensor) -> Dependence:
        """Its dependence after any writes through other views."""
        storage = record.storage
        if storage.outside and self.batch.writers.get(storage.outside, self.index) != self.index:
            return self.tolerated(mixed("another microbatch has written to a tensor"))
        if storage.time > record.time:
            record.dependence = self.tolerated(overwritten(record.dependence, storage.written))
            record.time = storage.time
        return record.dependence

    def assign(self, tensor: Tensor, dependence: Dependence) -> None:
        """Correct what the rules have found."""
        record = self.record(tensor)
        record.dependence, record.time = dependence, record.storage.time
        if record.tensor is None:
            self.batch.made[self.batch.id_of(tensor)] = dependence is not None
        if record.storage.writer == id(record):
            record.storage.written = dependence

    def add(
        self, tensor: Tensor, dependence: Dependence, storage: TrackedStorage | None = None
    ) -> TrackedTensor:
        storage, id_ = storage or TrackedStorage(), self.batch.id_of(tensor)
        record = self._records[id_] = TrackedTensor(dependence, storage, storage.time)
        self.batch.made[id_] = dependence is not None
        return record

    def copied(self, source: Tensor, copy: Tensor) -> None:
        """`copy` has the values of `source`, on another mesh or sharded otherwise."""
        record, id_ = self.record(source), self.batch.id_of(copy)
        self._records[id_] = record
        self.batch.made[id_] = record.tensor is None and record.dependence is not None

    def _first_sight(self, tensor: Tensor, id_: int) -> TrackedTensor:
        made, dependence = self.batch.made.get(id_), carried_over.get(tensor)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        if made is None and id_ > self.batch.first_id and not is_parameter:
            if not _torch.in_backward():
                return self._derived(id_, tensor.shape)
            self.is_lost = True
            return TrackedTensor(None, TrackedStorage())
        if made:
            dependence = mixed("a tensor of another microbatch is used, kept outside the module")
        key = storage_key(tensor)
        is_data = not (dependence or tensor.requires_grad or is_parameter)
        storage = self._outside.setdefault(key, TrackedStorage(key, is_data))
        return TrackedTensor(dependence, storage, 0, tensor)

    def note_sources(
        self, results: Sequence[TensorRef], operands: Sequence[TensorRef], function: str | None
    ) -> None:
        """The refs are not kept, since they would keep the workers' memory."""
        sources: list[tuple[int, Sequence[int]]] = [(ref.id, ref.spec.shape) for ref in operands]
        for result in results:
            self._sources[result.id] = sources, function, call_site() if function else None

    def _derived(self, id_: int, shape: Sequence[int]) -> TrackedTensor:
        """A tensor that the mode has not seen being made. One without sources is an upload."""
        sources, function, site = self._sources.get(id_, ([], None, None))
        given = [(self._records.get(key) or self._derived(key, of), of) for key, of in sources]
        given = [(record, of) for record, of in given if self.current(record)]
        if not given:
            return TrackedTensor(None, TrackedStorage())
        record, before = given[0]
        found = worst(self.current(each) for each, _ in given) or self.current(record)
        if function and not isinstance(found, Mixed):
            operands = [(self.current(each), of) for each, of in given]
            found = of_remote_function(function, site, operands, shape)
        else:
            found = after_move(found, len(before), len(shape))
        like = Rows(((-len(shape), 1),)) if shape and not shape[0] % self.rows else None
        storage = TrackedStorage(order=record.storage.order)
        return TrackedTensor(self.tolerated(found, like), storage)

    def tolerated(self, dependence: Dependence, like: Rows | None = None) -> Dependence:
        """What the script has allowed counts as rows if it is `like` some, or else as a mean."""
        problem = dependence.nonlinear if isinstance(dependence, Formula) else dependence
        if self.per_microbatch and isinstance(problem, Mixed):
            weight = self.share if self.given_weight is None else self.given_weight
            return like or Term(weight, is_mean=True)
        return dependence

    # The mode

    def __torch_dispatch__(self, op: Op, types: object, args: Any = (), kwargs: Any = None) -> Any:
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

    def _run(self, schema: Schema, args: Sequence[Any], kwargs: dict[str, object]) -> object:
        operands = [self._operand(name, t) for name, t in schema.operands(args, kwargs)]
        base = operands[0].record.storage if schema.is_view else None
        targets = []
        if schema.may_write and not schema.changes_view:
            names = schema.written(args, kwargs)
            targets = [(o.tensor, self._is_private(o.record)) for o in operands if o.name in names]
        before = args
        if schema.changes_view:  # The rules are to see the shape that it had.
            before = (args[0].detach(), *args[1:])
            operands[0] = operands[0]._replace(tensor=before[0])
        if schema.random and schema.draws(args, kwargs):
            self.has_drawn = True
        result = schema.op(*args, **kwargs)
        outputs = _outputs(result) or [tensor for tensor, _ in targets]
        found: list[Dependence] = [None] * len(outputs)
        orders = [RowOrder()]
        if outputs and any(operand.dependence for operand in operands):
            call = OperatorCall(schema, schema.named(before, kwargs), operands, outputs, self.rows)
            found = OperatorRules(call, self.share, self.averaged).results()
            key = self.batch.id_of(operands[0].tensor), operands[0].record.storage.time
            # A gradient's order is not known, and forward has been checked.
            ordered = orders if self.is_in_backward else orders_of(call, key, found[0])
            if isinstance(ordered, Mixed):
                found = [worst([each, ordered]) for each in found]
            else:
                orders = ordered
            found = [self._allowed(d, t, call) for d, t in zip(found, outputs, strict=False)]
        elif schema.name == "lift_fresh" and result.dim() and len(result) in self.lengths_read:
            why = mixed("a tensor may be made of rows that Python or NumPy has worked on")
            self.add(result, self.tolerated(why, Rows(((-result.dim(), 1),))))
            self.has_drawn = True  # No replay could make it for the whole batch.
        for tensor, is_private in targets:
            at = next((at for at, output in enumerate(outputs) if output is tensor), 0)
            self._write(tensor, found[at], is_private)
            if isinstance(found[at], Rows):
                self.record(tensor).storage.order = orders[min(at, len(orders) - 1)]
        for at, (output, dependence) in enumerate(zip(outputs, found, strict=False)):
            if output is not None and not self.knows(output):
                order, is_zero = orders[min(at, len(orders) - 1)], schema.name in _ZEROS
                self.add(output, dependence, base or TrackedStorage(is_zero=is_zero, order=order))
            elif output is not None and schema.changes_view:
                self.assign(output, dependence)
        return result

    def _operand(self, name: str, tensor: Tensor) -> TrackedOperand:
        record = self.record(tensor)
        dependence = None if record in self.counts else self.current(record)
        return TrackedOperand(name, tensor, dependence, record, record.storage.order)

    def _allowed(self, found: Dependence, output: Tensor | None, call: OperatorCall) -> Dependence:
        """`found`, or what ``weight=`` or ``per_microbatch=True`` lets it count as."""
        if output is None or not isinstance(found, Mixed | Formula):
            return found
        for _, tensor, rows, *_ in call.operands:
            if isinstance(rows, Rows) and output.dim() == tensor.dim():
                is_weighted = self.given_weight is not None and not self.is_in_backward
                if is_weighted and isinstance(found, Mixed) and found.lacks_count:
                    self.batch.needs_weight = True
                    return rows
                return self.tolerated(found, rows)
        return self.tolerated(found)

    def _is_private(self, target: TrackedTensor) -> bool:
        """Whether no other microbatch will see the write that is about to be made."""
        return target.storage.outside is None or self.before_write(target.storage.outside)

    def _write(self, tensor: Tensor, dependence: Dependence, is_private: bool) -> None:
        record = self.record(tensor)
        storage = record.storage
        if self.per_microbatch and storage.outside:  # Such as running statistics.
            dependence = None
        elif storage.outside and is_private and self.has_drawn:
            raise mixed("each of them draws its own").error("a buffer of the module")
        elif not is_private and dependence is not None:
            self.batch.writers[storage.outside] = self.index
        is_alone = storage.writer in (0, id(record)) or storage.written is None
        storage.written = dependence if is_alone else overwritten(storage.written, dependence)
        storage.writer = id(record) if is_alone else -1
        storage.is_replayable = storage.is_zero = False
        record.dependence, record.time = dependence, next(_clock)
        storage.time = record.time
        self.writes.append(storage)


def _outputs(result: object) -> Sequence[Tensor | None]:
    if isinstance(result, Tensor):
        return [result]
    items = result if isinstance(result, tuple | list) else ()
    flat = [t for item in items for t in (item if isinstance(item, list) else [item])]
    return [item for item in flat if item is None or isinstance(item, Tensor)]
