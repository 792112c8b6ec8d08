"""Differentiate a compiled call from outside, by a second recording of its backward."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from regent import _torch
from regent._common.autograd_graphs import nodes_behind
from regent._common.call_sites import call_site
from regent._ir.specs import Spec
from regent._protocol.messages import ReplayOptions
from regent._replay.programs import is_step
from regent._replay.recorder import Recorder
from regent._session import captures
from regent._spmd import gradient_types
from regent._spmd.adapters import SelfTypedFunction
from regent._spmd.context import unchecked
from regent._tensor.activation import Activation
from regent._tensor.backward import remote_leaves
from regent._tensor.borrows import crossings
from regent._tensor.pending import settle
from regent._tensor.places import Place
from regent._tensor.sharded.global_tensors import as_global
from regent._tensor.sharded.redistribution import allocate, copy_spec, moved
from regent._tensor.spmd_adapter import REMOTE
from regent._tensor.tensor import (
    StorageMeta,
    TensorRef,
    WrapperTensor,
    is_global,
    place_of,
    sharding_of,
    wrap,
)


def _blank_gradient(output: WrapperTensor) -> WrapperTensor:
    place = place_of(output)
    if is_global(output):
        return allocate(place, copy_spec(output._ref.spec, sharding_of(output).without_partial()))
    with unchecked(), place.stream.activate():
        blank: Any = torch.empty_like(output.detach(), memory_format=torch.contiguous_format)
    dual = gradient_types.dual(output)
    REMOTE.store(blank, dual.types, is_declaration=False)
    blank._ref.partition = dual.partition
    return blank


def _scaled_paths(outputs: Sequence[WrapperTensor]) -> set[frozenset[int]]:
    """For each node that multiplies by values of the forward, the outputs that it serves."""
    served: dict[object, set[int]] = {}
    for at, output in enumerate(outputs if len(outputs) > 1 else ()):
        for node in nodes_behind([output]):
            served.setdefault(node, set()).add(at)
    return {
        frozenset(users)
        for node, users in served.items()
        if _torch.saves_tensors(node)
        and not issubclass(_torch.function_of(node) or object, SelfTypedFunction)
    }


class RecordedBackward:
    """Records, straight after the forward, how `outputs` pass gradients to the leaves."""

    def __init__(
        self,
        recorder: Recorder,
        arguments: Sequence[WrapperTensor],
        outputs: Sequence[WrapperTensor],
    ) -> None:
        self._outputs: list[Any] = list(outputs)
        for reset in recorder.resets:
            reset()
        #: Where the forward's commands end.
        self.start = len(recorder.entries)
        self._blanks = [_blank_gradient(output) for output in outputs]
        self._first = len(recorder.entries)
        leaves = remote_leaves(outputs)
        twins = set(map(id, arguments))
        leaves = [leaf for leaf in leaves if id(leaf) in twins or leaf._ref.id not in recorder.made]
        self._leaves: list[Any] = leaves
        reached = [set(map(id, remote_leaves([output]))) for output in outputs]
        #: For each leaf, the outputs that depend on it.
        self._dependents = [
            {at for at, ids in enumerate(reached) if id(leaf) in ids} for leaf in leaves
        ]
        self._scaled = _scaled_paths(outputs)
        self._grads: list[Any] = []
        with contextlib.ExitStack() as stack:
            for leaf in leaves:  # Their hooks run when the real gradient arrives.
                stack.enter_context(_torch.without_hooks(leaf))
            if leaves:
                self._grads += torch.autograd.grad(outputs, leaves, self._blanks, allow_unused=True)
        with unchecked():
            self._grads = [self._owned(grad, recorder) for grad in self._grads]

    def _owned(self, grad: Any, recorder: Recorder) -> object:
        """A gradient that this part makes, and that stands for nothing else."""
        if grad is None:
            return None
        storage = grad._ref.storage
        is_passed_on = any(storage.root or storage is blank._ref.storage for blank in self._blanks)
        with place_of(grad).stream.activate():
            is_own = storage in recorder.storages and not (
                storage.link or storage.state.pending or is_passed_on
            )
            return grad if is_own else grad.clone()

    def bind(
        self,
        recorder: Recorder,
        position: Callable[[int], int],
        learner: Callable[[WrapperTensor], int],
        captured: Sequence[StorageMeta],
        options: ReplayOptions,
    ) -> RecordedBackward:
        """Ask the forward, through `position`, for the values that this part needs."""
        nodes, blanks = recorder.graph.nodes[self._first :], [t._ref.id for t in self._blanks]
        steps = list(filter(is_step, nodes))
        own = {value.id for node in steps for value in node.outputs}.union(blanks)
        used = dict.fromkeys(v.id for node in steps for v in node.inputs if v.id not in own)
        saved = [id_ for id_ in used if id_ in recorder.made]
        read = {storage for node in nodes for storage in node.reads}
        grads = list(dict.fromkeys(grad._ref.id for grad in self._grads if grad is not None))
        self._routine = recorder.call(nodes, [*blanks, *saved], grads, captured, options)
        self._saved = [position(id_) for id_ in saved]
        self._captured = [position(id_) for id_ in used if id_ in recorder.captured]
        self._specs = [(place_of(t), t._ref.spec, is_global(t)) for t in self._blanks]
        self._results = [None if g is None else grads.index(g._ref.id) for g in self._grads]
        self._reads_output = [output._ref.storage in read for output in self._outputs]
        self._outputs = [position(output._ref.id) for output in self._outputs]
        self._leaves = [learner(leaf) for leaf in self._leaves]
        self._resets = list(recorder.resets)
        del self._blanks, self._grads
        return self

    def attach(
        self,
        inputs: Sequence[WrapperTensor],
        learners: Sequence[WrapperTensor],
        values: Sequence[TensorRef],
        seeds: Sequence[int],
        tensor_at: Callable[[int], WrapperTensor],
    ) -> dict[int, WrapperTensor]:
        """The differentiable outputs of one run, by their positions among its values."""
        leaves = [learners[at] for at in self._leaves]
        saved, captured = ([values[at] for at in kept] for kept in (self._saved, self._captured))
        needed = {ref.storage for ref in (*saved, *captured)}
        watched = [t for t in (*inputs, *leaves) if t._ref.storage in needed]
        outputs = [wrap(values[at]) for at in self._outputs]
        results = _ReplayFunction.apply((self, saved, captured, seeds, watched, outputs), *leaves)
        if any(place_of(t) is not place_of(outputs[0]) for t in (*leaves, *outputs)):
            crossings.add(results[0].grad_fn)
        if not all(map(is_global, leaves)):
            gradient_types.gateways.add(results[0].grad_fn)
        return dict(zip(self._outputs, results, strict=True))

    def run(
        self, grads: Sequence[torch.Tensor | None], saved: Sequence[TensorRef], seeds: Sequence[int]
    ) -> list[WrapperTensor | None]:
        if capture := captures.current():
            capture.refuse("differentiates an earlier compiled call", "Make that call inside too.")
        for reset in self._resets:
            reset()
        given = [
            _conformed(grad, *described) for grad, described in zip(grads, self._specs, strict=True)
        ]
        refs = self._routine.run([*(t._ref for t in given), *saved], seeds, call_site())
        wrappers = [wrap(ref) for ref in refs]
        # An optimizer skips a parameter without a gradient, and decays one with zeros.
        used = {at for at, grad in enumerate(grads) if grad is not None}
        results = [
            None if at is None or used.isdisjoint(dependents) else wrappers[at]
            for at, dependents in zip(self._results, self._dependents, strict=True)
        ]
        self._require_harmless_zeros(used, results)
        return results

    def _require_harmless_zeros(
        self, used: set[int], results: Sequence[WrapperTensor | None]
    ) -> None:
        """Eager skips an unused output. Here it gets zeros, and 0 times infinity is NaN."""
        skipped = list(filter(used.isdisjoint, self._scaled))
        for grad, dependents in zip(results, self._dependents, strict=True) if skipped else ():
            users = next((each for each in skipped if each <= dependents), None)
            if grad is not None and users and _has_nan(grad):
                raise RuntimeError(
                    "a gradient of a compiled call has NaN, which may come from its differentiable "
                    f"result {min(users)}. Nothing uses that, but a recording cannot leave it out. "
                    "Detach it inside the function, or run backward there."
                )


def _has_nan(tensor: WrapperTensor) -> bool:
    with unchecked(), place_of(tensor).stream.activate():
        found = tensor.isnan().any()
        return bool(found) if is_global(found) else REMOTE.any_rank(found)


def _conformed(
    grad: torch.Tensor | None, place: Place, spec: Spec, is_global: bool
) -> WrapperTensor:
    """`grad`, laid out as the gradient was that backward was recorded with."""
    if is_global:
        if grad is None:
            return allocate(place, spec).zero_()  # type: ignore[return-value]
        grad = as_global(grad, place, "backward of a compiled function")
        settle(grad)
        is_ready = grad._ref.spec is spec and grad._ref.covers_storage
        return grad if is_ready else moved(grad, spec, "backward of a compiled function")
    if isinstance(grad, WrapperTensor) and grad._ref.spec is spec and grad._ref.covers_storage:
        settle(grad)
        return grad
    with Activation(place, follows_stream=False):
        blank: Any = torch.zeros(spec.shape, dtype=spec.dtype, device=spec.device)
    return blank if grad is None else blank.copy_(grad)


class _ReplayFunction(SelfTypedFunction):
    @staticmethod
    def forward(
        ctx: Any, run: tuple[Any, ...], *leaves: WrapperTensor
    ) -> tuple[WrapperTensor, ...]:
        ctx.backward_, saved, captured, ctx.seeds, watched, outputs = run
        read = [
            out
            for out, is_read in zip(outputs, ctx.backward_._reads_output, strict=True)
            if is_read
        ]
        ctx.count = len(saved)
        # Saved tensors are freed after backward, and raise there if they were overwritten.
        ctx.save_for_backward(*map(wrap, (*saved, *captured)), *watched, *read)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "create_graph=True cannot pass through a compiled call, whose backward is a "
                "recording. Take that gradient inside the compiled function."
            )
        saved = [tensor._ref for tensor in ctx.saved_tensors[: ctx.count]]
        return None, *ctx.backward_.run(grads, saved, ctx.seeds)
