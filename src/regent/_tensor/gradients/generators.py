"""Yield gradients one at a time.

It is a single pass of autograd's own engine, reordered and paused at each gradient. So hooks,
checkpointing, types, placements and the freeing of saved tensors are those of ``autograd.grad``.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from regent import _torch
from regent._common.call_sites import Site, call_site
from regent._session import captures
from regent._spmd.gradient_types import typed_result
from regent._tensor.backward import stream_of
from regent._tensor.coroutines import ThreadCoroutine
from regent._tensor.gradients.order import AutogradSubgraph
from regent._torch import storage_id, tree_flatten, tree_unflatten
from regent._torch.device import current_stream, is_on_gpu

Tensors = Tensor | Iterable[Tensor]


def grad_generator(
    roots: Tensors,
    with_respect_to: Tensors,
    grad_roots: Tensor | Iterable[Tensor | None] | None = None,
) -> Generator[Tensor | None, None, None]:
    """Yield what ``torch.autograd.grad`` returns, running backward only as far as each needs.

    A target that the roots do not depend on yields None. Each gradient may be changed in place.

    Args:
        roots: The tensors to differentiate.
        with_respect_to: The targets, leaves or not, in the order that their gradients are wanted.
        grad_roots: A gradient for each root. None stands for the 1 of a scalar.
    """
    outputs, targets = _tensors(roots, "roots"), _tensors(with_respect_to, "with_respect_to")
    grad_outputs = [grad_roots] if isinstance(grad_roots, Tensor) else list(grad_roots or ())
    if grad_outputs and len(grad_outputs) != len(outputs):
        raise ValueError(f"there are {len(outputs)} roots, but {len(grad_outputs)} grad_roots")
    made = _torch.make_grad_outputs(outputs, grad_outputs or [None] * len(outputs))
    return _BackwardPass(outputs, made, targets).gradients(call_site())


def gradient_execution_order(roots: Tensors, with_respect_to: Tensors) -> list[int]:
    """The targets' indices, in the order that backward would finish their gradients.

    Nothing is computed. Targets that the roots do not depend on come last.
    """
    outputs, targets = _tensors(roots, "roots"), _tensors(with_respect_to, "with_respect_to")
    return AutogradSubgraph(_nodes(outputs), _nodes(targets)).by_readiness()


class GradGenerator:
    """Collects roots and groups of targets during forward. Iterating over it runs backward.

    It yields a group's gradients in the structure of the group, and the last group first.
    """

    __module__ = "regent"

    def __init__(self) -> None:
        self._roots: list[Tensor] = []
        self._grad_outputs: list[Tensor | None] = []
        self._groups: list[tuple[list[Any], Any]] = []

    def root(self, tensor: Tensor, grad: Tensor | None = None) -> None:
        """Differentiate `tensor`, starting from `grad`, which a scalar does not need."""
        self._roots += _tensors([tensor], "root")
        self._grad_outputs.append(grad)

    def grad(self, tree: object) -> None:
        """Add a group: a tensor, or lists, tuples and dicts of them.

        What needs no gradient, such as a frozen parameter, gets None.
        """
        self._groups.append(tree_flatten(tree))

    def __iter__(self) -> Iterator[Any]:
        groups = self._groups[::-1]
        targets = [leaf for leaves, _ in groups for leaf in leaves[::-1] if _is_target(leaf)]
        with contextlib.closing(
            grad_generator(self._roots, targets, self._grad_outputs)
        ) as gradients:
            for leaves, structure in groups:
                yield tree_unflatten(
                    [next(gradients) if _is_target(leaf) else None for leaf in leaves[::-1]][::-1],
                    structure,
                )


def _is_target(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _tensors(given: Tensors, name: str) -> list[Tensor]:
    tensors = [given] if isinstance(given, Tensor) else list(given)
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} takes tensors, but element {index} is {type(tensor).__name__}")
        if not tensor.requires_grad:
            raise RuntimeError(f"element {index} of {name} does not require grad")
    return tensors


def _nodes(tensors: Sequence[Tensor]) -> list[Node]:
    return [_edge(tensor).node for tensor in tensors]


def _edge(tensor: Tensor) -> GradientEdge:
    # It makes a view, which needs a graph, and which no worker need hear of.
    with torch.inference_mode(False), _torch.no_dispatch():
        return get_gradient_edge(tensor)


class _BackwardPass:
    """One backward pass. A hook on each target notes its gradient, and pauses if that is due."""

    def __init__(
        self, roots: list[Tensor], grad_outputs: Sequence[Tensor | None], targets: list[Tensor]
    ) -> None:
        self._roots, self._grad_outputs, self._wanted = roots, grad_outputs, targets
        self._edges = {id(target): _edge(target) for target in targets}
        nodes = [self._edges[id(target)].node for target in targets]
        self._graph = AutogradSubgraph(_nodes(roots), nodes)
        #: The targets that the roots reach, and whose gradients are yet to be known.
        self._missing = {id(t): t for t in targets if self._edges[id(t)].node in self._graph.stages}
        #: Each gradient that is yet to be yielded, with the GPU stream that computes it.
        self._arrived: dict[int, tuple[Tensor | None, torch.Stream | None]] = {}
        self._due = 0
        self._hooks: dict[int, RemovableHandle] = {}
        #: Memory that backward or the script may still read, so that a gradient must not be it.
        self._shared: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self._task: int | None = None
        self._thread: int | None = None

    def gradients(self, site: Site) -> Generator[Tensor | None, None, None]:
        capture, last = captures.holding(), {id(t): at for at, t in enumerate(self._wanted)}
        self._engine = ThreadCoroutine(self._run, "regent-backward", site)
        try:
            for at, target in enumerate(self._wanted):
                self._due = id(target)
                if self._due in self._missing:
                    if captures.holding() is not capture:
                        raise RuntimeError(
                            "this grad_generator was started on the other side of "
                            "regent.coalescing(). Take all of its gradients inside that, or all "
                            "outside."
                        )
                    self._engine.resume()
                yield self._take(target, is_last=last[id(target)] == at)
        finally:
            self._engine.close()

    def _take(self, target: Tensor, is_last: bool) -> Tensor | None:
        take = self._arrived.pop if is_last else self._arrived.get
        grad, stream = take(id(target), (None, None))
        if grad is None:
            return None
        if stream is not None and stream != (own := current_stream(grad.device)):
            own.wait_stream(stream)
            grad.record_stream(own)
        with stream_of(grad):
            return typed_result(target, grad if is_last else grad.clone())

    def _run(self) -> None:
        self._thread = threading.get_ident()
        self._share(self._grad_outputs)
        keys = list(self._missing)
        with self._graph.in_stages(), contextlib.ExitStack() as stack:
            # A GPU's nodes would otherwise run, and pause, on a thread that others need.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            for key, target in self._missing.items():
                self._hooks[key] = self._watch(key, target)
                stack.callback(self._hooks[key].remove)
            for node in {root.grad_fn for root in self._roots if root.grad_fn}:
                stack.callback(node.register_prehook(self._note_task).remove)
            for node in self._graph.forks():
                stack.callback(node.register_hook(self._note_fork).remove)
            edges = [self._edges[key] for key in keys]
            results = _torch.run_grad(self._roots, self._grad_outputs, edges)
        for key, result in zip(keys, results, strict=True):
            if key in self._missing:  # An in-place operator left its hooks on an earlier node.
                self._keep(key, result)

    def _watch(self, key: int, target: Tensor) -> RemovableHandle:
        """``autograd.grad`` takes a gradient before its hooks if backward goes on, else after."""
        goes_on = self._graph.goes_on_from(self._edges[key].node)
        hidden = _torch.without_hooks(target) if goes_on else contextlib.nullcontext()
        with _torch.no_overrides(), hidden:  # A function mode could hook another tensor instead.
            return target.register_hook(functools.partial(self._arrive, key))

    def _note_task(self, grads: object = None) -> None:
        if self._task is None:
            self._task = _torch.graph_task()

    def _note_fork(self, passed_on: Sequence[Tensor | None], received: object) -> None:
        storages = [storage_id(grad) for grad in passed_on if _has_storage(grad)]
        self._share(g for g in passed_on if _has_storage(g) and storages.count(storage_id(g)) > 1)

    def _share(self, grads: Iterable[Tensor | None]) -> None:
        for grad in grads:
            if _has_storage(grad):
                self._shared[storage_id(grad)] = grad.untyped_storage()

    def _arrive(self, key: int, grad: Tensor | None) -> Tensor | None:
        """Other passes run this hook too: the script's own, and those nested in this one."""
        if threading.get_ident() != self._thread:
            return None
        self._note_task()
        is_ours = _torch.graph_task() == self._task
        if not is_ours or _torch.running_node() is not self._edges[key].node:
            return None
        self._hooks[key].remove()
        target = self._keep(key, grad)
        is_replaceable = target.is_leaf and _has_storage(grad) and _has_storage(target)
        # The engine holds what a hook returns until it ends, so give it what lives on anyway.
        kept = target if is_replaceable and type(grad) is type(target) else None
        del grad
        if key == self._due and self._missing:
            self._engine.pause()
        return kept

    def _keep(self, key: int, grad: Tensor | None) -> Tensor:
        target, stream = self._missing.pop(key), None
        if grad is not None:
            is_own = target.is_leaf and _has_storage(grad) and storage_id(grad) not in self._shared
            grad = grad if is_own and not _overlaps(grad) else grad.clone()
            if is_on_gpu(grad) and type(grad) is Tensor and _has_storage(grad):
                stream = current_stream(grad.device)
        self._arrived[key] = (grad, stream)
        return target


def _has_storage(grad: Tensor | None) -> TypeGuard[Tensor]:
    return grad is not None and grad.layout == torch.strided


def _overlaps(grad: Tensor) -> bool:
    return any(not step and size > 1 for size, step in zip(grad.shape, grad.stride(), strict=True))
