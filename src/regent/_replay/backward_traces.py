"""Replay a backward pass that has come before, with one command.

The second time that a pass has some key, it runs as usual while its commands are noted. From then
on they are a program on the workers. Autograd still walks the graph, but is handed no gradient, so
no formula runs: the walk only checks that saved tensors are unchanged, and releases them.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from regent import _torch
from regent._common import locking
from regent._common.call_sites import call_site, outermost
from regent._common.limits import MAX_TRACED_COMMANDS, MAX_TRACES
from regent._ir.schemas import Args, Kwargs
from regent._ir.writes import schema_of
from regent._protocol.effects import Entry
from regent._replay import passes
from regent._replay.backward_keys import (
    AutogradGraph,
    BackwardPass,
    NotReplayable,
    PassKey,
    common_length,
)
from regent._replay.programs import Program, is_step
from regent._replay.recorded_calls import written_by
from regent._session import captures
from regent._session.routes import HOUSEKEEPING, Route
from regent._spmd.adapters import SelfTypedFunction
from regent._tensor.graph import Graph, Node, Run
from regent._tensor.operators import FactoryMode
from regent._tensor.places import Place, State, new_id
from regent._tensor.sharded import accumulation, explain
from regent._tensor.sharded.global_tensors import TapedFunction
from regent._tensor.tape import TRACES
from regent._tensor.tensor import (
    StorageMeta,
    TensorRef,
    WrapperTensor,
    is_global,
    observer,
    place_of,
    wrap,
)
from regent._torch import get_grad, patches, set_grad

aten = torch.ops.aten
#: Runs autograd's engine from some roots, given their gradients and whether to retain the graph.
_Engine = Callable[[Sequence[torch.Tensor], Sequence[torch.Tensor], bool], object]

_state = operator.attrgetter("state")
_ref_count = operator.attrgetter("ref_count")


# The walk


class _NoGradient(SelfTypedFunction):
    @staticmethod
    def forward(ctx: object, *roots: torch.Tensor) -> torch.Tensor:
        with _torch.no_dispatch():
            return torch.zeros((), device="cpu")

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class _NoKernels(_torch.DispatchMode):
    """A few formulas call their kernel even with no gradient, and leave it to return nothing."""

    def __torch_dispatch__(
        self, op: _torch.Op, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if op is aten.detach.default:  # Autograd unpacks a saved result so.
            return wrap(args[0]._ref) if isinstance(args[0], WrapperTensor) else op(*args)
        count = len(_torch.schema(op).returns)
        return (None,) * count if count > 1 else None


def _walk(engine: _Engine, roots: Sequence[torch.Tensor], retain_graph: bool) -> None:
    with torch.enable_grad():
        start = _NoGradient.apply(*roots)
    with _NoKernels():
        engine((start,), (start,), retain_graph)


# Recording


class _ValueWatch(_torch.DispatchMode):
    """Notices a formula whose commands may depend on values, as those on the controller can."""

    culprit: _torch.Op | None = None

    def __torch_dispatch__(
        self, op: _torch.Op, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        operands = [tensor for _, tensor in schema_of(op).operands(args, kwargs or {})]
        is_dynamic = torch.Tag.dynamic_output_shape in op.tags and (
            op is not aten.index.Tensor
            or any(index.dtype in (torch.bool, torch.uint8) for index in operands[1:])
        )
        is_plain = not all(isinstance(tensor, WrapperTensor) for tensor in operands)
        if is_dynamic or is_plain or torch.Tag.data_dependent_output in op.tags:
            self.culprit = op
        # Another trip through the dispatcher would drop absent arguments, and so need new plans.
        (mode,) = _torch.mode_stack()
        return _torch.call_without(mode, mode.__torch_dispatch__, (op, types, args, kwargs), {})


@contextlib.contextmanager
def _noting_commands(route: Route) -> Iterator[list[Entry]]:
    """A block that holds the lock. Afterwards the list has what was queued during it."""
    sent: list[Entry] = []
    first, last = ((route, new_id(), HOUSEKEEPING, (), None) for _ in range(2))

    def observe(seq: int, route: Route, entries: Sequence[Entry]) -> None:
        sent.extend(entries)

    observers = route.session.outbox.observers
    route.session.post(functools.partial(observers.append, observe))
    try:
        route.session.flush()
        with locking.held():
            route.release(first)
            yield sent
            route.release(last)
        route.session.flush()
    finally:
        route.session.post(functools.partial(observers.remove, observe))
    start, end = (at for at, entry in enumerate(sent[:]) if entry is first or entry is last)
    sent[:] = sent[start + 1 : end]


class _Trace:
    """The commands of a pass, as a program whose inputs are positions in the pass's lists."""

    def __init__(
        self,
        done: BackwardPass,
        states: Sequence[State],
        entries: Sequence[Entry],
        events: explain.Explanation,
    ) -> None:
        """`states` are those that the pass's storages had before it."""
        self._events, route = events, done.place.route
        line = outermost(done.site)  # Other threads' commands may be among them.
        nodes = [n for n in Graph(entries).nodes if is_step(n) and outermost(n.site) == line]
        made = {value.id for node in nodes for value in node.outputs}
        used = dict.fromkeys(v.id for node in nodes for v in node.inputs if v.id not in made)
        positions = dict(zip(done.ids, done.key.data_flow, strict=True))
        if not used or not positions.keys() >= used.keys():
            raise NotReplayable("backward uses a tensor that forward's operators did not")
        self._inputs = [positions[id_] for id_ in used]
        self._states = [states[at] for at in self._inputs]
        storages = [done.storages[at] for at in self._inputs]
        for node in nodes:
            _require_repeatable(node, route, set(storages) if _addresses_storage(node) else ())
        written = written_by(nodes).intersection(storages)
        #: Of the leaves: those whose ``.grad`` is added to, and those that get a new one.
        self._added_to: list[int] = []
        self._assigned: list[int] = []
        outputs, totals = [], set()
        for at, (leaf, earlier) in enumerate(zip(done.leaves, done.earlier, strict=True)):
            if (grad := get_grad(leaf)) is not earlier:
                if not is_global(grad) or grad.requires_grad:
                    raise NotReplayable("a leaf's gradient is not a detached global tensor")
                self._assigned.append(at)
                outputs.append(grad._ref)
            elif grad is not None and grad._ref.storage in written:
                self._added_to.append(at)
                totals.add(grad._ref.storage)
        is_own = all(ref.id in made and _stands_alone(ref.storage) for ref in outputs)
        is_own &= len({ref.id for ref in outputs}) == len(outputs)
        is_own &= set(storages).isdisjoint(ref.storage for ref in outputs)
        if not (is_own and written == totals and list(map(_state, storages)) == self._states):
            raise NotReplayable("backward changes tensors other than the leaves' gradients")
        results, homes = [ref.id for ref in outputs], dict.fromkeys([*used, *made], route)
        steps = passes.improve(nodes, results, homes, exact=True)
        self._program = Program(steps, list(used), results, homes, done.options, holds_inputs=True)
        new = {storage: at for at, storage in enumerate(dict.fromkeys(r.storage for r in outputs))}
        self._sizes = [storage.nbytes for storage in new]
        self._outputs = [(ref.spec, new[ref.storage], ref.offset) for ref in outputs]
        count, writes = len(storages), [at for at, s in enumerate(storages) if s in written]
        self._program.declare("backward", range(count), [*writes, *range(count, count + len(new))])
        #: The value of `script_hook_count` when its leaves' nodes were last seen to have no hooks.
        self.hooks = done.tape.hooks
        self.size = len(nodes)
        self._is_proven = False

    def admits(self, next_pass: BackwardPass) -> bool:
        """Whether its inputs are as they were: not dropped, lent or out of date."""
        storages = list(map(next_pass.storages.__getitem__, self._inputs))
        return list(map(_state, storages)) == self._states and all(map(_ref_count, storages))

    def prove(self, engine: _Engine, roots: Sequence[torch.Tensor]) -> None:
        """Try the walk once while nothing is lost if it fails."""
        if not self._is_proven:
            try:
                _walk(engine, roots, retain_graph=True)
            except RuntimeError:
                raise NotReplayable("a formula needs its gradient, or autograd raised") from None
            self._is_proven = True

    def replay(self, next_pass: BackwardPass, walk: Callable[[], None]) -> None:
        ids = list(map(next_pass.ids.__getitem__, self._inputs))
        storages = list(map(next_pass.storages.__getitem__, self._inputs))
        self._program.make_room()
        with self._program.holding(ids, next_pass.site):
            walk()
            new = [StorageMeta(next_pass.place.global_state, nbytes) for nbytes in self._sizes]
            refs = [TensorRef(new_id(), spec, new[at], start) for spec, at, start in self._outputs]
            self._program.run([ref.id for ref in refs], (), storages + new, next_pass.site)
        bases: dict[StorageMeta, WrapperTensor] = {}
        for at, ref in zip(self._assigned, refs, strict=True):
            grad = bases[ref.storage] = wrap(ref, bases.get(ref.storage))
            set_grad(next_pass.leaves[at], grad)
        _torch.increment_versions([get_grad(next_pass.leaves[at]) for at in self._added_to])
        explain.repeat(self._events)


def _addresses_storage(node: Node) -> bool:
    return node.effects.name == "aten.as_strided.default"


def _require_repeatable(node: Node, route: Route, addressed: Any) -> None:
    is_random = getattr(node.template, "seeding", None) is not None
    is_ordinary = isinstance(node.op, Run) and node.route is route and not is_random
    if not is_ordinary or (addressed and node.storages[0] in addressed):
        raise NotReplayable(f"backward has a step that cannot be repeated: {node.effects.name}")


def _stands_alone(storage: StorageMeta) -> bool:
    return storage.state is storage.state.place.global_state and not (storage.link or storage.root)


# Choosing


#: A recording costs about this many eager passes. A pass earns a share of one, and a replay more.
_RECORDING_COST, _EAGER_CREDIT, _REPLAY_CREDIT, _MOST_CREDIT = 1.0, 1 / 64, 1 / 8, 6.0
#: A trace gives way to a new one only if this many passes have gone by without it.
_STALE_AFTER = 256
_REMEMBERED_KEYS = 1024


class _Traces:
    """One mesh's traces, and the passes that it has seen without making one."""

    def __init__(self) -> None:
        #: Each with the number of the pass that last used it, oldest first.
        self._traces: OrderedDict[PassKey, tuple[_Trace, int]] = OrderedDict()
        #: By the hash of a key: why it has no trace, if it was tried, and when to try again.
        self._seen: OrderedDict[int, tuple[NotReplayable | None, int]] = OrderedDict()
        self._passes, self._credit = 0, _MOST_CREDIT
        #: Tensors with lower ids were there at the last pass.
        self.fresh_from = new_id()

    def run(self, next_pass: BackwardPass, engine: _Engine, arguments: Any) -> None:
        """Raises `NotReplayable` only if it has not run the pass."""
        (roots, _, retain_graph), key = arguments, next_pass.key
        self._passes += 1
        if (found := self._traces.pop(key, None)) is None:
            self._credit = min(self._credit + _EAGER_CREDIT, _MOST_CREDIT)
            self._require_due(next_pass)
            return self._record(next_pass, functools.partial(engine, *arguments))
        trace, _ = found
        if trace.hooks != next_pass.tape.hooks:
            self._require_no_node_hooks(next_pass)
            trace.hooks = next_pass.tape.hooks
        with locking.held():
            if not trace.admits(next_pass):
                raise NotReplayable("a saved tensor is not in the state that the trace expects")
            try:
                trace.prove(engine, roots)
            except NotReplayable as refusal:
                self._put_off(key, refusal)
                raise
            self._traces[key] = trace, self._passes
            self._credit = min(self._credit + _REPLAY_CREDIT, _MOST_CREDIT)
            trace.replay(next_pass, functools.partial(_walk, engine, roots, retain_graph))

    def _require_due(self, next_pass: BackwardPass) -> None:
        key = next_pass.key
        refusal, due = self._seen.setdefault(digest := hash(key), (None, self._passes + 1))
        self._seen.move_to_end(digest)
        if len(self._seen) > _REMEMBERED_KEYS:
            self._seen.popitem(last=False)
        if self._passes >= due and self._credit >= _RECORDING_COST and self._make_room():
            return
        if refusal:
            raise NotReplayable(refusal.reason, refusal.site)
        others = list(self._traces)
        nearest = max(others, key=lambda old: common_length(old.calls, key.calls), default=None)
        raise next_pass.difference_from(nearest) if nearest else NotReplayable("")

    def _make_room(self) -> bool:
        """Traces in use stay. Otherwise many shapes would each be recorded, and none replayed."""
        traces = self._traces
        while len(traces) >= MAX_TRACES or (
            sum(trace.size for trace, _ in list(traces.values())) > MAX_TRACED_COMMANDS
        ):
            oldest, (_, used) = next(iter(traces.items()))
            if self._passes - used < _STALE_AFTER:
                return False
            del traces[oldest]
        return True

    def _put_off(self, key: PassKey, refusal: NotReplayable) -> None:
        kept = NotReplayable(refusal.reason, refusal.site)  # Its traceback holds tensors.
        self._seen[hash(key)] = kept, self._passes + _STALE_AFTER

    def _require_no_node_hooks(self, next_pass: BackwardPass) -> None:
        """A leaf's node can outlive a step, and so can its hooks."""
        if any(map(_torch.has_node_hooks, next_pass.accumulators)):
            self._put_off(next_pass.key, refusal := NotReplayable("a leaf's node has a hook"))
            raise refusal

    def _record(self, next_pass: BackwardPass, run: Callable[[], object]) -> None:
        self._require_no_node_hooks(next_pass)
        self._credit -= _RECORDING_COST
        with _noting_commands(next_pass.place.route) as entries:
            states = list(map(_state, next_pass.storages))
            with explain.explain() as events, _ValueWatch() as watch:
                run()
        try:
            if watch.culprit is not None:
                raise NotReplayable(f"backward's {watch.culprit} depends on values")
            with locking.held():
                trace = _Trace(next_pass, states, entries, events)
            self._traces[next_pass.key] = trace, self._passes
        except NotReplayable as refusal:
            self._put_off(next_pass.key, refusal)
            explain.record_departure(refusal.reason, next_pass.site)


def _require_plain_call(place: Place, starts: Sequence[Any], create_graph: bool) -> None:
    if not all(is_global(tensor) and place_of(tensor) is place for tensor in starts):
        raise NotReplayable("a root or its gradient is not a global tensor of this mesh")
    if create_graph or torch.is_inference_mode_enabled():
        raise NotReplayable("backward is called with create_graph, or in inference mode")
    if accumulation.is_open(place) or observer.get():
        raise NotReplayable("backward is part of a pipeline's step")
    if not _torch.dispatch_is_plain(FactoryMode) or torch.is_anomaly_enabled():
        raise NotReplayable("a mode, a transform or anomaly detection watches backward")


def _run_backward(
    run_engine: Callable[..., object],
    roots: Sequence[Any],
    grad_outputs: Sequence[Any],
    retain_graph: bool,
    create_graph: bool,
    inputs: Sequence[object],
    *args: object,
    **options: object,
) -> object:
    def engine(roots: Sequence[object], grads: Sequence[object], retain: bool) -> object:
        with torch.autograd.set_multithreading_enabled(False):  # This thread holds the lock.
            return run_engine(roots, grads, retain, False, (), *args, **options)

    def eager() -> object:
        return run_engine(roots, grad_outputs, retain_graph, create_graph, inputs, *args, **options)

    if not (roots and is_global(roots[0])) or _torch.in_backward():
        return eager()
    place = place_of(roots[0])
    is_whole = options.get("accumulate_grad") and not inputs and not captures.current()
    try:
        try:
            if is_whole and place.route.worker_groups[0].replays:
                _require_plain_call(place, [*roots, *grad_outputs], create_graph)
                _replay(place, engine, (roots, grad_outputs, retain_graph))
                return None
        except NotReplayable as refusal:
            if refusal.reason:
                explain.record_departure(refusal.reason, refusal.site or call_site())
        return eager()
    finally:
        place.tapes.restart()


def _replay(place: Place, engine: _Engine, arguments: Any) -> None:
    (roots, grad_outputs, _), tape, site = arguments, place.tapes.own(), call_site()
    traces = place.plans.get(TRACES) or place.plans.setdefault(TRACES, _Traces())
    fresh_from, traces.fresh_from = traces.fresh_from, new_id()
    if not all(root.grad_fn for root in roots):
        raise NotReplayable("")
    tape.add(("backward",), roots, (), (), site)
    if tape.obstacle:
        raise NotReplayable(*tape.obstacle)
    if tape.hooks != _torch.script_hook_count():
        raise NotReplayable("a hook was registered during forward")
    graph, starts = AutogradGraph.behind(roots), [*roots, *grad_outputs]
    traces.run(BackwardPass(place, tape, graph, starts, fresh_from, site), engine, arguments)


def _apply(cls: type, real: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
    """The node of a function that writes to a view is hidden inside one of PyTorch's."""
    result = real(*args, **kwargs)
    if not (issubclass(cls, TapedFunction) or _torch.in_backward()):
        for output in result if isinstance(result, tuple) else (result,):
            if isinstance(output, WrapperTensor) and output.requires_grad:
                reason = f"{cls.__name__} is a custom autograd function"
                place_of(output).tapes.own().obstruct(reason, call_site())
    return result


def install() -> None:
    patches.around_apply(_apply)
    patches.around_backward(None, _run_backward)
