"""A recording: a function's commands, what they need from outside, and what they leave."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from regent._common.call_sites import Site, call_site
from regent._common.future import Future
from regent._common.locking import exclusive
from regent._ir.axis_types import View
from regent._ir.specs import Spec
from regent._protocol import messages
from regent._protocol.messages import ReplayOptions
from regent._replay.guards import CapturedState, StorageGuard
from regent._replay.programs import is_step
from regent._replay.recorded_calls import written_by
from regent._replay.recorder import PendingFetch, Recorder
from regent._spmd.adapters import SelfTypedFunction
from regent._tensor.graph import Run, ids
from regent._tensor.pending import settle
from regent._tensor.places import Place
from regent._tensor.rng import Seed, redraw
from regent._tensor.sharded.redistributed_views import RedistributedView
from regent._tensor.tensor import (
    StorageMeta,
    TensorRef,
    WrapperTensor,
    place_of,
    state_of,
    wrap,
)
from regent._torch import get_grad, set_grad, tree_unflatten

_ADDRESS_STORAGE = ("aten.as_strided.default", "allocate", "resize_")


class _Input(NamedTuple):
    spec: Spec
    storage: StorageGuard
    covers: bool
    #: Its offset, if a command addresses its storage directly.
    offset: int | None
    #: The captured storage that it is in, if any.
    within: StorageMeta | None


class _Gradient(NamedTuple):
    #: The leaf's position among the arguments and then the outer leaves.
    leaf: int
    is_touched: bool
    takes_earlier: bool
    #: Where among the values its gradient is after a run.
    value: int | None


class RawRecording(NamedTuple):
    """What one run of the function left, before anything is sent."""

    recorder: Recorder
    #: The stand-ins for the tensor arguments.
    arguments: list[WrapperTensor]
    leaves: list[object]
    structure: Any
    #: The gradient that the function left on each of the recorder's leaves.
    gradients: list[WrapperTensor | None]
    #: For a function that is differentiated from outside: see `differentiation`.
    backward: Any


class Recording:
    """A run has a list of values: the inputs, the captured tensors, and then the outputs."""

    def __init__(
        self,
        draft: RawRecording,
        sources: Sequence[tuple[torch.Generator | int, int]],
        options: ReplayOptions,
    ) -> None:
        recorder, backward = draft.recorder, draft.backward
        leaves = list(recorder.leaves.values())
        inputs = [t._ref for t in draft.arguments] + [leaf.proxy for leaf in leaves if leaf.proxy]
        nodes = recorder.graph.nodes[: backward.start if backward else None]
        written = written_by(nodes)
        written |= {
            storage
            for storage in recorder.outer
            for w in written
            if w.root is (storage.root or storage)
        }
        self._around = CapturedState(recorder, written)
        self._captured_roots = {storage.root or storage for storage in self._around.storages}
        self._sources = sources
        addressed = {
            node.storages[0]
            for node in recorder.graph.nodes
            if node.storages and node.effects.name in _ADDRESS_STORAGE
        }
        self._inputs = [
            _Input(
                ref.spec,
                StorageGuard.of(ref.storage, recorder, ref.storage in written),
                ref.covers_storage,
                ref.offset if ref.storage in addressed else None,
                self._within(ref.storage),
            )
            for ref in inputs
        ]
        known = [*(ref.id for ref in inputs), *recorder.captured]
        positions = {id_: at for at, id_ in enumerate(known)}

        def position(id_: int) -> int:
            return positions.setdefault(id_, len(positions))

        def value(tensor: WrapperTensor) -> int:
            return position(tensor._ref.id)

        self._structure = draft.structure
        self._fetches = [(f.fetch, [*map(value, f.copies)], f.callbacks) for f in recorder.fetches]
        self._leaves = [
            _RecordedTensor(value(leaf))
            if isinstance(leaf, WrapperTensor)
            else _RecordedFetch(recorder.fetches.index(leaf))
            if isinstance(leaf, PendingFetch) and leaf in recorder.fetches
            else _PlainResult(leaf.clone())
            if type(leaf) is torch.Tensor and recorder.owns(leaf)
            else leaf
            for leaf in draft.leaves
        ]
        learners = {id(tensor): at for at, tensor in enumerate(draft.arguments)}
        self._argument_count = len(learners)
        #: Weak, so that replacing one frees it, and that is noticed.
        self._outer_leaves: list[weakref.ref[WrapperTensor]] = []

        def learner(leaf: WrapperTensor) -> int:
            if id(leaf) not in learners:
                self._outer_leaves.append(weakref.ref(leaf))
            return learners.setdefault(id(leaf), len(learners))

        self._gradients = [
            _Gradient(
                learner(leaf.tensor),
                leaf.is_touched,
                leaf.proxy is not None,
                None if grad is None else value(grad),
            )
            for leaf, grad in zip(leaves, draft.gradients, strict=True)
        ]
        self.backward = backward and backward.bind(
            recorder, position, learner, self._around.storages, options
        )
        #: The results that need a gradient, although no backward is recorded for them.
        self._spent = {
            value(leaf)
            for leaf in (() if backward else draft.leaves)
            if isinstance(leaf, WrapperTensor) and leaf.grad_fn and value(leaf) >= len(known)
        }
        outputs = list(positions)[len(known) :]
        given = [ref.id for ref in inputs]
        self._routine = recorder.call(nodes, given, outputs, self._around.storages, options)

    def _within(self, storage: StorageMeta) -> StorageMeta | None:
        root = storage.root or storage
        return root if root in self._captured_roots else None

    def outer_leaves(self) -> list[WrapperTensor]:
        """Those that are still alive."""
        return [leaf for reference in self._outer_leaves if (leaf := reference()) is not None]

    @exclusive
    def admit(
        self, arguments: Sequence[WrapperTensor]
    ) -> tuple[list[WrapperTensor], list[TensorRef], list[WrapperTensor]] | None:
        """What `run` takes, if this recording is right for those tensors as they are."""
        inputs, outer = list(arguments), self.outer_leaves()
        if len(outer) < len(self._outer_leaves):
            return None
        learners = [*arguments, *outer]
        for leaf, is_touched, takes_earlier, _ in self._gradients:
            if is_touched:
                earlier = get_grad(learners[leaf])
                if isinstance(earlier, WrapperTensor) != takes_earlier:
                    return None
                inputs += [earlier] * takes_earlier
            if not (learners[leaf].requires_grad or is_touched):
                return None
        for tensor, (spec, storage, covers, offset, within) in zip(
            inputs, self._inputs, strict=True
        ):
            ref = tensor._ref
            if (
                ref.spec is not spec
                or ref.covers_storage != covers
                or offset not in (None, ref.offset)
                or self._within(ref.storage) is not within
                or not storage.admits(ref)
            ):
                return None
        captured = self._around.hold()
        return None if captured is None else (inputs, captured, outer)

    @exclusive
    def _issue(
        self, inputs: Sequence[WrapperTensor], captured: list[TensorRef], seeds: Sequence[int]
    ) -> list[TensorRef]:
        refs = [tensor._ref for tensor in inputs]
        for ref in (*refs, *captured):
            if (
                type(ref.storage.link) is RedistributedView
            ):  # Another thread may have outdated it since.
                with ref.storage.state.place.stream.activate():
                    settle(wrap(ref))
        values = [*refs, *captured, *self._routine.run(refs, seeds, call_site())]
        self._around.apply(captured)
        for tensor, described in zip(inputs, self._inputs, strict=True):
            described.storage.apply(tensor._ref)
            if described.storage.is_written and not tensor.is_inference():
                torch.autograd.graph.increment_version(tensor)
        return values

    def run(
        self,
        inputs: Sequence[WrapperTensor],
        captured: list[TensorRef],
        outer: Sequence[WrapperTensor],
        seeds: Sequence[int] | None = None,
    ) -> Any:
        if seeds is None:
            seeds = redraw(self._sources)
        values = self._issue(inputs, captured, seeds)
        wrappers: dict[int, WrapperTensor] = dict(enumerate(inputs))

        def tensor_at(at: int) -> WrapperTensor:
            if at not in wrappers:
                storage = values[at].storage
                aliases = (t for t in wrappers.values() if t._ref.storage is storage)
                wrappers[at] = wrap(
                    values[at], next(aliases, None) if storage.ref_count > 1 else None
                )
            return wrappers[at]

        learners = [*inputs[: self._argument_count], *outer]
        if self.backward:
            wrappers |= self.backward.attach(inputs, learners, values, seeds, tensor_at)
        if (
            self._spent
            and (anchor := next((t for t in learners if t.requires_grad), None)) is not None
        ):
            wrappers |= {at: _Spent.apply([tensor_at(at)], anchor) for at in self._spent}
        if self._gradients:
            self._deliver(
                learners,
                [g.value if g.value is None else tensor_at(g.value) for g in self._gradients],
            )
        futures = [_start(fetch, map(tensor_at, at), calls) for fetch, at, calls in self._fetches]
        leaves = [
            tensor_at(leaf.position)
            if type(leaf) is _RecordedTensor
            else futures[leaf.position]
            if type(leaf) is _RecordedFetch
            else leaf.tensor.clone()
            if type(leaf) is _PlainResult
            else leaf
            for leaf in self._leaves
        ]
        return tree_unflatten(leaves, self._structure), leaves, futures

    def _deliver(
        self, learners: Sequence[WrapperTensor], grads: Sequence[WrapperTensor | None]
    ) -> None:
        sums: dict[tuple[Place, View], tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
        onward: tuple[list[torch.Tensor], list[torch.Tensor]] = ([], [])
        for (leaf, is_touched, _, _), grad in zip(self._gradients, grads, strict=True):
            tensor = learners[leaf]
            if grad is None and not is_touched:
                continue
            if not tensor.is_leaf:
                pair, first = onward, tensor
            elif is_touched or (first := get_grad(tensor)) is None:
                set_grad(tensor, grad)
                continue
            else:
                assert grad is not None
                pair = sums.setdefault((place_of(grad), state_of(grad).view), ([], []))
            if grad is not None:
                pair[0].append(first)
                pair[1].append(grad)
        for (place, _), (totals, terms) in sums.items():
            with torch.no_grad(), place.stream.activate():
                torch._foreach_add_(totals, terms)
        if onward[0]:
            torch.autograd.backward(*onward)


class _RecordedTensor(NamedTuple):
    position: int


class _RecordedFetch(NamedTuple):
    position: int


class _PlainResult(NamedTuple):
    """A result that the function made on the controller. Each caller gets a copy of its own."""

    tensor: torch.Tensor


class _Spent(SelfTypedFunction):
    """Detaching the result instead would leave its term out of a later backward, silently."""

    @staticmethod
    def forward(ctx: object, result: list[WrapperTensor], anchor: WrapperTensor) -> WrapperTensor:
        return result[0]

    @staticmethod
    def backward(ctx: object, grad: object) -> NoReturn:
        raise RuntimeError(
            "this differentiates a result of a compiled function that ran backward itself. "
            "Run every backward inside it, or every one outside, or detach the result."
        )


def _start(
    fetch: Callable[..., Future[object]],
    tensors: Iterable[WrapperTensor],
    callbacks: Sequence[Callable[[Future[object]], object]],
) -> Future[object]:
    future = fetch(list(tensors))
    for callback in callbacks:
        future.add_callback(callback)
    return future


class Outlined(NamedTuple):
    """One step of a run. Two runs did the same if their steps' essences are equal."""

    essence: object
    name: str
    site: Site


def first_difference(old: Sequence[Outlined], new: Sequence[Outlined]) -> int | None:
    pairs = zip(old, new, strict=False)
    differing = (at for at, (a, b) in enumerate(pairs) if a.essence != b.essence)
    at = next(differing, min(len(old), len(new)))
    return at if at < max(len(old), len(new)) else None


def outline(draft: RawRecording) -> list[Outlined]:
    recorder = draft.recorder
    numbers: dict[int, object] = {
        t._ref.id: ("argument", at) for at, t in enumerate(draft.arguments)
    }

    def named(tensors: Sequence[int]) -> list[object]:
        return [
            numbers.setdefault(i, ("own", len(numbers))) if i in recorder.made else i
            for i in tensors
        ]

    def shown(value: object) -> object:
        if isinstance(value, WrapperTensor):
            return named([value._ref.id])
        if isinstance(value, torch.Tensor):
            return value.shape, value.tolist()
        return repr(value) if isinstance(value, int | float | complex | str) else type(value)

    steps: list[Outlined] = []
    for node in filter(is_step, recorder.graph.nodes):
        details: object
        match op := node.op:
            case Run():
                details = node.effects.digest, [repr(s) for s in op.scalars if type(s) is not Seed]
            case messages.Put() | messages.CallFunction():
                details = op.payload
            case _:
                details = type(op), op.id if isinstance(op, messages.Measure) else None
        tensors = named(ids(node.inputs)), named(ids(node.outputs))
        essence = node.route, node.effects.flags, details, tensors
        steps.append(Outlined(essence, node.effects.name, node.site))
    result = [shown(value) for value in (*draft.leaves, *draft.gradients)]
    return [*steps, Outlined((result, draft.structure), "returning its result", None)]
