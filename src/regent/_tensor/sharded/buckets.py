"""Move many tensors with one collective, which runs while the workers carry on.

The targets are pending meanwhile. Whatever uses one first makes the workers wait for it.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from regent import _torch
from regent._common.locking import exclusive
from regent._ir.outputs import fresh
from regent._ir.specs import CPU, Spec
from regent._sharding.redistribution import COLLECTIVES, Move
from regent._sharding.templates import FinishTemplate, StartTemplate
from regent._tensor.pending import defer, ready, settle
from regent._tensor.places import Place
from regent._tensor.plans import OpPlan, cached
from regent._tensor.sharded import explain
from regent._tensor.sharded.redistribution import (
    allocate,
    costs_for,
    moved,
    moves_between,
    traffic_of,
)
from regent._tensor.tensor import (
    TensorRef,
    WrapperTensor,
    place_of,
    sharding_in,
    sharding_of,
    state_of,
    wrap,
)

#: A gradient bucket is reduced once it holds this much.
BUCKET_BYTES = 16 << 20
_TICKET = Spec((0,), None, torch.float32, CPU)


def kind_of(move: Move, spec: Spec) -> Hashable:
    """Moves of one kind can share a collective."""
    return move.kind, move.axes, spec.dtype, spec.device


def start_plan(place: Place, name: str, moves: tuple[Move, ...]) -> OpPlan:
    count, grid = len(moves), place.grid
    outputs, reads = (fresh(_TICKET, count),), tuple(range(count))
    template = StartTemplate(
        name=name, operand_count=count, outputs=outputs, reads=reads, grid=grid, moves=moves
    )
    return OpPlan(template, place.global_state, None, collectives=[moves[0].kind])


def finish_plan(place: Place, name: str, count: int) -> OpPlan:
    writes = tuple(range(1, count + 1))
    template = FinishTemplate(
        name=name, operand_count=count + 1, outputs=(), writes=writes, grid=place.grid
    )
    return OpPlan(template, place.global_state, None)


class Bucket:
    def __init__(self, place: Place, reason: str) -> None:
        self.place, self._reason = place, reason
        self._sources: list[WrapperTensor] = []
        self._targets: list[WrapperTensor] = []
        self._moves: list[Move] = []
        self._totals: list[tuple[WrapperTensor, WrapperTensor]] = []
        self._ticket: WrapperTensor | None = None
        self.nbytes = 0
        self.started = False

    def add(self, source: WrapperTensor, move: Move, target: WrapperTensor) -> None:
        """It keeps both wrappers."""
        settle(source)
        self._sources.append(source)
        self._targets.append(target)
        self._moves.append(move)
        self.nbytes += move.nbytes(source._ref.spec.itemsize)
        defer(target._ref.storage, self.finish)

    def add_later(self, total: WrapperTensor, target: WrapperTensor) -> None:
        """Add `target` to `total` once it has arrived."""
        self._totals.append((wrap(total._ref), wrap(target._ref)))
        defer(total._ref.storage, self.finish)

    def start(self, user: object = None) -> None:
        if self.started:
            return
        place, sources, moves = self.place, self._sources, tuple(self._moves)

        def make() -> tuple[OpPlan, explain.Traffic]:
            spec = self._sources[0]._ref.spec
            (first,) = traffic_of(moves[:1], spec, place)
            seconds = costs_for(spec, place).collective(first.kind, moves[0].ranks, self.nbytes)
            total = first._replace(nbytes=self.nbytes, seconds=seconds)
            return start_plan(place, self._reason, moves), total

        key = ("start", self._reason, *(t._ref.spec for t in (*sources, *self._targets)))
        plan, traffic = cached(place, key, make)
        for source in sources:
            ready(source._ref.storage)
        (self._ticket,) = plan.issue(sources)
        self._sources, self.started = [], True
        explain.record([traffic], self._reason)

    def finish(self, user: object = None) -> None:
        self.start()
        if self._ticket is None:
            return
        place, reason, count = self.place, self._reason, len(self._targets)
        plan = cached(place, ("finish", reason, count), lambda: finish_plan(place, reason, count))
        operands = [self._ticket, *self._targets]
        plan.issue(operands, notify=False)
        for target in self._targets:
            if target._ref.storage.prepare == self.finish:  # Or its source has been written since.
                ready(target._ref.storage)
        totals, self._ticket, self._targets, self._totals = self._totals, None, [], []
        for total, target in totals:
            ready(total._ref.storage)
            total.add_(target)


class _Reducer:
    """The buckets of one mesh during backward. Passes that run at once share them."""

    def __init__(self) -> None:
        self.filling: dict[Hashable, Bucket] = {}
        self.in_flight: Bucket | None = None
        #: The threads whose passes have reached a leaf, and not ended.
        self.threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

    def enter(self) -> None:
        if (thread := threading.current_thread()) not in self.threads:
            self.threads.add(thread)
            _torch.after_backward(functools.partial(self._leave, thread))

    @exclusive
    def _leave(self, thread: threading.Thread) -> None:
        self.drain()
        self.threads.discard(thread)

    def launch(self, bucket: Bucket) -> None:
        """At most two are under way, which bounds the memory that their buffers take."""
        bucket.start()
        if self.in_flight is not None:
            self.in_flight.finish()
        self.in_flight = bucket

    @exclusive
    def drain(self) -> None:
        for kind in list(self.filling):
            self.launch(self.filling.pop(kind))
        if self.in_flight is not None:
            self.in_flight.finish()
        self.in_flight = None


_reducers: weakref.WeakKeyDictionary[Place, _Reducer] = weakref.WeakKeyDictionary()


@exclusive
def reduce_gradient(grad: WrapperTensor, goal: Spec, is_total: bool = False) -> WrapperTensor:
    """`grad` sharded as `goal`. Its last collective shares a bucket and overlaps backward.

    Unless it `is_total`, autograd is about to add it to a leaf's ``.grad``.
    """
    place, reason = place_of(grad), "gradients"
    reducer = _reducers.setdefault(place, _Reducer())
    if _torch.in_backward():
        reducer.enter()
    moves = moves_between(place, goal, sharding_of(grad), sharding_in(place, goal))
    if not moves:
        return grad
    last = moves[-1]
    if last.kind not in COLLECTIVES:
        return moved(grad, goal, reason)
    source = moved(grad, last.before, reason) if len(moves) > 1 or grad._ref.storage.link else grad
    settle(source)
    kind = kind_of(last, goal)
    if kind not in reducer.filling or reducer.filling[kind].started:
        reducer.filling[kind] = Bucket(place, reason)
        _torch.after_backward(reducer.drain)
    result = allocate(place, goal)
    # Wrappers of its own, so that autograd can still take the originals over.
    reducer.filling[kind].add(wrap(source._ref), last, wrap(result._ref))
    # Autograd may have handed the same tensor to others, who could write to it before it is read.
    defer(source._ref.storage, reducer.filling[kind].start)
    if not is_total and len(reducer.threads) == 1:
        _defer_accumulation(reducer.filling[kind], result._ref)
    if reducer.filling[kind].nbytes >= BUCKET_BYTES:
        reducer.launch(reducer.filling.pop(kind))
    return result


def _defer_accumulation(bucket: Bucket, incoming: TensorRef) -> None:
    """Keep autograd from adding to an existing ``.grad`` at once, which would drain the bucket.

    The bucket adds instead, and autograd is handed the total as if it were a first gradient.
    """
    node = _torch.running_node()
    leaf = getattr(node, "variable", None)
    if leaf is None or not isinstance(total := leaf.grad, WrapperTensor) or torch.is_grad_enabled():
        return
    storage, spec = total._ref.storage, total._ref.spec
    if storage.link is not None or storage.followers or total.requires_grad:
        return
    if storage.state is bucket.place.global_state and spec == incoming.spec:
        _DeferredAccumulation(node, bucket, incoming)


class _DeferredAccumulation:
    """Hooks for one run of a leaf's node. They follow the script's own, which see the increment."""

    def __init__(self, node: Any, bucket: Bucket, incoming: TensorRef) -> None:
        self._leaf, self._total = node.variable, node.variable.grad
        self._bucket, self._incoming = bucket, weakref.ref(incoming.storage)
        hooks = node.register_prehook(self._before), node.register_hook(self._after)
        self._hooks = list(map(_torch.own_hook, hooks))
        _torch.after_backward(self._remove)  # `autograd.grad` never runs the node.

    @exclusive
    def _before(self, grads: Sequence[torch.Tensor | None]) -> tuple[WrapperTensor] | None:
        (grad,) = grads
        if not isinstance(grad, WrapperTensor) or grad._ref.storage is not self._incoming():
            return None
        if not state_of(grad).pending or self._leaf.grad is not self._total:
            return None
        if len(_reducers[self._bucket.place].threads) > 1:  # Another may be adding to it now.
            return None
        self._bucket.add_later(self._total, grad)
        torch.autograd.graph.increment_version(self._total)
        self._leaf.grad = None
        return (wrap(self._total._ref),)

    @exclusive
    def _after(self, *grads: object) -> None:
        if getattr(self._leaf.grad, "_ref", None) is self._total._ref:
            self._leaf.grad = self._total
        self._remove()

    @exclusive
    def _remove(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
