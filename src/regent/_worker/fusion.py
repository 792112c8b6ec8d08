"""Hand runs of a recording's operators to ``torch.compile``, and to CUDA graphs.

A run holds only operators that write nothing, draw nothing and wait for no peer, so it can be
repeated one step at a time if it fails. A compiler is free to choose its results' layouts and
aliasing, and the controller has already planned on both. So a run returns only tensors with
storages of their own, which are conformed, and the views that outlive it are made again after it.
"""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from regent._common.roles import role
from regent._ir.outputs import Output
from regent._protocol.messages import Bind, Export, ReplayOptions
from regent._worker.binding import LOCAL, BoundOp, Command, Scope, bound_for
from regent._worker.conform import conform
from regent._worker.cuda_graphs import Graphed, GraphPool, can_capture
from regent._worker.values import Values

#: A command, with its number among the steps of all workers.
Step = tuple[int, Any]
_PureFunction = Callable[..., Sequence[torch.Tensor]]
#: Their results depend on where in its storage a tensor lies, which a compiler may change.
_READ_STORAGE = ("aten.as_strided", "aten._reshape_alias", "aten.set", "aten.resize")
_IN_PROCESS = (
    "a local_proc_mesh replays without the backend, because compiling would rewind the script's "
    "random generator under it. Use proc_mesh to compile."
)


class _FusibleOperator(NamedTuple):
    bound: BoundOp
    command: Command
    operands: Sequence[int]
    outputs: Sequence[int]
    is_view: bool


def _operator(command: object, values: Values, options: ReplayOptions) -> _FusibleOperator | None:
    """`command`, if a run can hold it."""
    if type(command) is not tuple:
        return None
    bound = bound_for(command, values)
    if not (isinstance(bound, BoundOp) and bound.is_proven and bound.op is not None):
        return None
    template, count = bound.template, bound.template.operand_count
    if template.writes or not template.outputs or bound.op.namespace != "aten":
        return None
    specs = [*bound.operand_specs, *(output.spec for output in template.outputs)]
    if template.name.startswith(_READ_STORAGE) or any(spec.conj or spec.neg for spec in specs):
        return None
    capturable = [*map(can_capture, specs)]
    if options.cuda_graph and not all(capturable) and (any(capturable) or not options.backend):
        return None
    is_view = all(output.storage < count for output in template.outputs)
    is_fresh = all(
        output == Output(output.spec, storage, 0, output.spec.nbytes) and output.spec.dense
        for storage, output in enumerate(template.outputs, count)
    )
    if not (is_view or is_fresh):
        return None
    operands, outputs = bound.operand_ids(command), bound.output_ids(command)
    return _FusibleOperator(bound, command, operands, outputs, is_view)


class FusedRun:
    """One step that does the work of `steps`, and leaves `results` in the worker's table."""

    def __init__(
        self,
        steps: list[Step],
        operators: Sequence[_FusibleOperator],
        results: dict[int, Output],
        values: Values,
    ) -> None:
        self.steps, self.outputs, self._values = steps, tuple(results), values
        made = {id_ for operator in operators for id_ in operator.outputs}
        used = dict.fromkeys(id_ for operator in operators for id_ in operator.operands)
        self._inputs = [id_ for id_ in used if id_ not in made]
        self._expected = [
            output._replace(storage=storage)
            for storage, output in enumerate(results.values(), len(self._inputs))
        ]
        self._function = _over_locals(operators, self._inputs, self.outputs)
        self._subject = f"the {len(operators)} operators that start here"
        self._is_proven = False

    def accelerate(
        self, options: ReplayOptions, transient: Collection[int], pool: GraphPool
    ) -> None:
        """`transient` are the tensors whose addresses differ from one replay to the next."""
        means, specs = [], [output.spec for output in self._expected]
        if options.backend is not None:
            means.append(f"torch.compile(backend={options.backend!r})")
            self._function = _compiled(self._function, options.backend)
        if options.cuda_graph and can_capture(specs[0]):
            means.append("a CUDA graph")
            resident = [at for at, id_ in enumerate(self._inputs) if id_ not in transient]
            self._function = Graphed(self._function, specs, resident, pool)
        self._subject += f" could not run with {' and '.join(means)}"

    def __call__(self) -> None:
        inputs = self._values.get(self._inputs)
        try:
            results = self._function(*inputs)
            if not self._is_proven:
                results, self._is_proven = conform(results, self._expected, inputs)
        except Exception as error:
            raise RuntimeError(f"{self._subject}: {type(error).__name__}: {error}") from error
        self._values.store(self.outputs, results)


def _over_locals(
    operators: Sequence[_FusibleOperator], inputs: Sequence[int], results: Sequence[int]
) -> _PureFunction:
    def names(ids: Sequence[int]) -> str:
        return "".join(LOCAL.format(id_) + ", " for id_ in ids)

    scope, lines, needed = Scope(), [f"return ({names(results)})"], set(results)
    for operator in reversed(operators):
        mentioned = dict.fromkeys([*operator.operands, *operator.outputs])
        if finished := [id_ for id_ in mentioned if id_ not in needed]:
            lines.append(f"del {names(finished)}")
        needed.update(finished)
        lines.append(operator.bound.local_statement(operator.command, scope))
    source = "\n ".join([f"def run({names(inputs)}):", *reversed(lines)])
    return scope.define(compile(source, "<recording>", "exec"))


def _compiled(function: _PureFunction, backend: str) -> _PureFunction:
    """It waits for the first call, so that a backend which this worker lacks fails a step."""

    @functools.cache
    def compiled() -> _PureFunction:
        return torch.compile(function, backend=backend, fullgraph=True, dynamic=False)

    return lambda *inputs: compiled()(*inputs)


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
    for segment in _segments(steps, operators, options.cuda_graph):
        fused += _with_run(segment, operators, values)
    transient, pool = _transient(steps, values), GraphPool()
    for _, command in fused:
        if type(command) is FusedRun:
            command.accelerate(options, transient, pool)
    return fused


def _segments(
    steps: Sequence[Step], operators: dict[int, _FusibleOperator], by_device: bool
) -> Iterator[list[Step]]:
    """Cut `steps` around each one that no run can hold. Bookkeeping cuts nothing."""
    kind: object = None

    def kind_of(step: Step) -> object:
        nonlocal kind
        number, command = step
        if number in operators:
            kind = by_device and operators[number].bound.template.outputs[0].spec.device
        elif type(command) not in (int, Bind, Export):
            kind = None
        return kind

    return (list(segment) for _, segment in itertools.groupby(steps, kind_of))


def _with_run(
    segment: list[Step], operators: dict[int, _FusibleOperator], values: Values
) -> list[Step]:
    """Bind, run, make the views that live on, export, and then free what is left to free."""
    own = {number: operators[number] for number, _ in segment if number in operators}
    made = {id_ for operator in own.values() for id_ in operator.outputs}
    binds, exports, frees = ([s for s in segment if type(s[1]) is k] for k in (Bind, Export, int))
    kept = made.difference(id_ for _, id_ in frees).union(export.id for _, export in exports)
    views: list[Step] = []
    computed: list[_FusibleOperator] = []
    read: set[int] = set()
    for number, operator in reversed(own.items()):
        if operator.is_view and kept.intersection(operator.outputs):
            views.append((number, operator.command))
            kept.update(operator.operands, operator.outputs)
        if not operator.is_view or read.intersection(operator.outputs):
            computed.append(operator)
            read.update(operator.operands)
    results = {
        id_: output
        for operator in own.values()
        for id_, output in zip(operator.outputs, operator.bound.template.outputs, strict=True)
        if id_ in kept and not operator.is_view
    }
    if not results:
        return segment
    inner = made - kept
    steps = [(n, c) for n, c in segment if n in own or (type(c) is int and c in inner)]
    run = FusedRun(steps, computed[::-1], results, values)
    outer = [(number, id_) for number, id_ in frees if id_ not in inner]
    return [*binds, (next(iter(own)), run), *views[::-1], *exports, *outer]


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
