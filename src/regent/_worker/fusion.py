"""Hand runs of a recording's operators to ``torch.compile``, and to CUDA graphs.

A run holds ATen operators that wait for no peer. A compiler is free to choose its results' layouts
and aliasing, and the controller has already planned on both. So a run returns only tensors with
storages of their own, which are conformed, and the views that outlive it are made again after it.
"""

from __future__ import annotations

import itertools
import pickle
import warnings
import weakref
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any

import torch

from regent._common.roles import role
from regent._ir.outputs import Output
from regent._protocol.messages import Bind, Export, ReplayOptions
from regent._torch import is_tracing_error, storage_id
from regent._worker.binding import bound_for
from regent._worker.conform import conform
from regent._worker.cuda_graphs import Graphed, GraphPool, can_capture
from regent._worker.lowering import FusibleOperator, Lowered, TensorFunction, fusible
from regent._worker.redistribution import BoundAllocate
from regent._worker.values import Values

#: A command, with its number among the steps of all workers.
Step = tuple[int, Any]
_IN_PROCESS = (
    "a local_proc_mesh replays without the backend, because compiling would rewind the script's "
    "random generator under it. Use proc_mesh to compile."
)


class FusedRun:
    """One step that does the work of `steps`, and leaves `results` in the worker's table."""

    def __init__(
        self,
        steps: list[Step],
        operators: dict[int, FusibleOperator],
        results: dict[int, Output],
        values: Values,
    ) -> None:
        self.steps, self.outputs, self._values = steps, tuple(results), values
        #: The numbers of the steps that are not views.
        self.computing = [number for number, each in operators.items() if not each.is_view]
        self._specs = operators[self.computing[0]].specs
        made = {id_ for operator in operators.values() for id_ in operator.outputs}
        used = dict.fromkeys(id_ for operator in operators.values() for id_ in operator.operands)
        self._inputs = [id_ for id_ in used if id_ not in made]
        written = _written(operators.values())
        self._written = [at for at, id_ in enumerate(self._inputs) if id_ in written]
        self.writes_inputs = bool(self._written)
        self._expected = [
            output._replace(storage=storage)
            for storage, output in enumerate(results.values(), len(self._inputs))
        ]
        self._lowered = Lowered([*operators.values()], self._inputs, self.outputs)
        self._function = self._lowered.function
        self._subject = f"the {len(operators)} operators that start here"
        self._is_proven = False

    def accelerate(
        self, options: ReplayOptions, transient: Collection[int], pool: GraphPool
    ) -> None:
        """`transient` are the tensors whose addresses differ from one replay to the next."""
        means, specs = [], [output.spec for output in self._expected]
        if options.backend is not None:
            means.append(f"torch.compile(backend={options.backend!r})")
            key = (self._lowered.key, options)
            self._function = _compiled.setdefault(key, _CompiledFunction(self._function, options))
        if options.cuda_graph and can_capture(self._specs[0]):
            means.append("a CUDA graph")
            resident = [at for at, id_ in enumerate(self._inputs) if id_ not in transient]
            self._function = Graphed(self._function, specs, resident, pool, self._written)
        self._subject += f" could not run with {' and '.join(means)}"

    def __call__(self, scalars: Sequence[object]) -> None:
        inputs = self._values.get(self._inputs)
        try:
            extras = self._lowered.extras(scalars)
            if self._written and self._writes_an_alias(inputs):
                results = self._lowered.function(*inputs, *extras)
                results, _ = conform(results, self._expected, inputs)
            else:
                results = self._function(*inputs, *extras)
                if not self._is_proven:
                    results, self._is_proven = conform(results, self._expected, inputs)
        except Exception as error:
            raise RuntimeError(f"{self._subject}: {type(error).__name__}: {error}") from error
        self._values.store(self.outputs, results)

    def _writes_an_alias(self, inputs: Sequence[torch.Tensor]) -> bool:
        """Compiled code takes it that a write to one input changes no other."""
        storages = [*map(storage_id, inputs)]
        if len(set(storages)) == len(storages):
            return False
        return any(storages.count(storages[at]) > 1 for at in self._written)


def _written(operators: Collection[FusibleOperator]) -> set[int]:
    """The tensors that are written, directly or through a view that one of `operators` makes."""
    written: set[int] = set()
    for operator in reversed(list(operators)):
        template = operator.bound.template
        written.update(operator.operands[at] for at in template.writes)
        for id_, output in zip(operator.outputs, template.outputs, strict=True):
            if operator.is_view and id_ in written:
                written.add(operator.operands[output.storage])
    return written


class _CompiledFunction:
    """It waits for the first call, so that a backend which this worker lacks fails a step."""

    def __init__(self, function: TensorFunction, options: ReplayOptions) -> None:
        self._function, self._options = function, options
        self._compiled: TensorFunction | None = None

    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        if self._compiled is None:
            keywords: dict[str, Any] = {"backend": self._options.backend}
            keywords |= pickle.loads(self._options.keywords) if self._options.keywords else {}
            self._compiled = torch.compile(
                self._function, fullgraph=True, dynamic=False, **keywords
            )
        try:
            return self._compiled(*inputs)
        except Exception as error:
            if not is_tracing_error(error):
                raise
            # The script did not write this function, so it is not to blame. Nothing has run yet.
            reason = str(error).partition("\n")[0]
            warnings.warn(
                f"some operators are not compiled: {reason}", RuntimeWarning, stacklevel=1
            )
        self._compiled = self._function
        return self._function(*inputs)


#: Each lives as long as a run that uses it.
_compiled = weakref.WeakValueDictionary[Hashable, _CompiledFunction]()


def _operator(command: object, values: Values, options: ReplayOptions) -> FusibleOperator | None:
    if (operator := fusible(command, values)) is None:
        return None
    capturable = [*map(can_capture, operator.specs)]
    if options.cuda_graph and not all(capturable) and (any(capturable) or not options.backend):
        return None
    return operator


def fuse(steps: list[Step], values: Values, options: ReplayOptions) -> list[Step]:
    """Steps that do the same, with a `FusedRun` for each segment that `options` can speed up."""
    if options.backend is not None and not type(role).is_worker:
        warnings.warn(_IN_PROCESS, RuntimeWarning, stacklevel=1)
        return steps
    if options.backend is None and not options.cuda_graph:
        return steps
    found = {number: _operator(command, values, options) for number, command in steps}
    operators = {number: operator for number, operator in found.items() if operator}
    fused: list[Step] = []
    for segment in _segments(steps, operators, values, options.cuda_graph):
        fused += _with_run(segment, operators, values)
    transient, pool = _transient(steps, values), GraphPool()
    for _, command in fused:
        if type(command) is FusedRun:
            command.accelerate(options, transient, pool)
    return fused


def _segments(
    steps: Sequence[Step], operators: dict[int, FusibleOperator], values: Values, by_device: bool
) -> Iterator[list[Step]]:
    """Cut `steps` around each one that no run can hold.

    Bookkeeping cuts nothing. Nor does an allocation that can come before the run, as that of each
    reduced gradient can.
    """
    kind: object = None
    made: set[int] = set()

    def is_early(command: object) -> bool:
        if type(command) is not tuple:
            return False
        bound = bound_for(command, values)
        return type(bound) is BoundAllocate and made.isdisjoint(bound.operand_ids(command))

    def kind_of(step: Step) -> object:
        nonlocal kind
        number, command = step
        if number in operators:
            kind = by_device and operators[number].specs[0].device
            made.update(operators[number].outputs)
        elif type(command) not in (int, Bind, Export) and not is_early(command):
            kind = None
            made.clear()
        return kind

    return (list(segment) for _, segment in itertools.groupby(steps, kind_of))


def _with_run(
    segment: list[Step], operators: dict[int, FusibleOperator], values: Values
) -> list[Step]:
    """Bind and allocate, run, make the views that live on, export, and free what is left."""
    own = {number: operators[number] for number, _ in segment if number in operators}
    made = {id_ for operator in own.values() for id_ in operator.outputs}
    exports, frees = ([s for s in segment if type(s[1]) is kind] for kind in (Export, int))
    early = [(n, c) for n, c in segment if n not in own and type(c) not in (Export, int)]
    kept = made.difference(id_ for _, id_ in frees).union(export.id for _, export in exports)
    views: list[Step] = []
    computed: list[tuple[int, FusibleOperator]] = []
    read: set[int] = set()
    for number, operator in reversed(own.items()):
        if operator.is_view and kept.intersection(operator.outputs):
            views.append((number, operator.command))
            kept.update(operator.operands, operator.outputs)
        if not operator.is_view or read.intersection(operator.outputs):
            computed.append((number, operator))
            read.update(operator.operands)
    results = {
        id_: output
        for operator in own.values()
        for id_, output in zip(operator.outputs, operator.bound.template.outputs, strict=True)
        if id_ in kept and not operator.is_view
    }
    if not (results or any(operator.bound.template.writes for operator in own.values())):
        return segment
    inner = made - kept
    steps = [(n, c) for n, c in segment if n in own or (type(c) is int and c in inner)]
    run = FusedRun(steps, dict(computed[::-1]), results, values)
    outer = [(number, id_) for number, id_ in frees if id_ not in inner]
    return [*early, (run.computing[0], run), *views[::-1], *exports, *outer]


def _transient(steps: Sequence[Step], values: Values) -> set[int]:
    """The inputs, what the steps allocate, and the views of those."""
    ids: set[int] = set()
    for _, command in steps:
        if type(command) is Bind:
            ids.add(command.id)
        elif type(command) is tuple and (bound := bound_for(command, values)).template.outputs:
            operands = bound.operand_ids(command)
            for id_, output in zip(bound.output_ids(command), bound.template.outputs, strict=True):
                if output.storage >= len(operands) or operands[output.storage] in ids:
                    ids.add(id_)
    return ids
