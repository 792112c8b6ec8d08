"""One microbatch's way through the stages.

The model's own forward runs as a coroutine, which pauses where a stage begins. Whatever it uses
of an earlier stage is brought over at first use, so nothing has to be traced or declared.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from regent import _torch
from regent._common.call_sites import call_site
from regent._common.errors import WrongMeshError
from regent._parallel.pipeline.backward import StageGraph
from regent._parallel.pipeline.transfers import Inlet, Loans, Outlet, StageEdge, send
from regent._parallel.pipeline.whole_batch.arguments import leaves
from regent._parallel.pipeline.whole_batch.contributions import Contributions
from regent._parallel.pipeline.whole_batch.dependence import Formula
from regent._parallel.pipeline.whole_batch.functions import Calls, apply_custom, apply_own
from regent._parallel.pipeline.whole_batch.tracking import TrackedStorage
from regent._spmd.settings import Trusted
from regent._tensor import rng
from regent._tensor.activation import Activation, in_global_view
from regent._tensor.coroutines import ThreadCoroutine
from regent._tensor.places import Place
from regent._tensor.tensor import (
    StorageMeta,
    TensorRef,
    WrapperTensor,
    observer,
    place_of,
    storage_of,
)
from regent._torch.custom_backward import around_node


class Passage:
    """`function` runs with each stage's mesh active, unless `global_view` is None.

    `finish` makes the passage's result of the function's, on the last stage that was reached.
    """

    def __init__(
        self,
        function: Callable[[], Any],
        finish: Callable[[Passage, Any], Any],
        name: str,
        places: Sequence[Place],
        loans: Loans,
        global_view: bool | None,
        contributions: Contributions,
    ) -> None:
        self.contributions, self._finish = contributions, finish
        contributions.bring = self.bring
        self._places, self._loans, self._global_view = places, loans, global_view
        self._is_training = torch.is_grad_enabled()
        self._function, self._name, self._seed = function, name, rng.next_seed()
        self._rng_state = _torch.branched_rng_state(self._seed)
        self._coroutine: ThreadCoroutine | None = None
        #: The stage that is running, forward or backward.
        self.stage = 0
        #: One for each stage that has begun.
        self.graphs: list[StageGraph] = []
        self.result: Any = None
        #: Whether its loss is waiting for the other microbatches' forwards.
        self.is_waiting = False
        #: A tensor's successor, and the stage that made it. That has any later writes.
        self._copies = WeakIdKeyDictionary()  # type: ignore[no-untyped-call, unused-ignore]
        self._aliases = _Aliases()
        #: Those that follow it from stage to stage.
        self._activations: list[Activation] = []

    @property
    def has_returned(self) -> bool:
        return self._coroutine is not None and self._coroutine.is_finished

    def resume(self) -> None:
        """Run the forward until its next pause.

        It draws from a random stream of its own, so what it draws does not depend on what runs
        during its pauses. Activation checkpointing relies on that to draw the same again.
        """
        outer = torch.get_rng_state()
        torch.set_rng_state(self._rng_state)
        try:
            if self._coroutine is None:
                self._coroutine = ThreadCoroutine(self._forward, self._name, call_site())
            self._coroutine.resume()
        finally:
            self._rng_state = torch.get_rng_state()
            torch.set_rng_state(outer)

    def _pause(self) -> None:
        assert self._coroutine is not None
        self._coroutine.pause()

    def _forward(self) -> None:
        rng.branch.set(self._seed)
        active = None if self._global_view is None else self._places[0]
        token = observer.set(self)
        try:
            with Activation(active, bool(self._global_view)) as activation:
                self._activations.append(activation)
                self.graphs.append(StageGraph(_torch.next_node_number()))
                with self.contributions.tracker, Calls(self.contributions, self._operands):
                    result = self._function()
                self.result = self._finish(self, _torch.tree_map(self.bring, result))
                self._aliases.check()
        finally:
            observer.reset(token)

    @contextlib.contextmanager
    def on_stages(self) -> Iterator[None]:
        """Within the block, factories allocate on the running stage's mesh."""
        with Activation(self._places[self.stage], in_global_view()) as activation:
            activation.is_implicit = True
            self._activations.append(activation)
            yield

    def wait(self) -> None:
        """Pause until the first backward is due."""
        self.is_waiting = True
        self._pause()
        self.is_waiting = False

    def close(self) -> None:
        """Give the microbatch up."""
        if self._coroutine is not None:
            self._coroutine.close()
        self.contributions.close()

    def _operands(self, arguments: Any) -> Any:
        assert self._coroutine is not None
        self._coroutine.check_cancelled()
        return self.bring(arguments)

    def enter(self, stage: int, arguments: Any) -> Any:
        """Pause until `stage` is due. Its `arguments` are sent after the first of two pauses."""
        while self.stage < stage:
            self._aliases.check()
            self._pause()
            self.stage += 1
            self.graphs.append(StageGraph(_torch.next_node_number()))
            for activation in self._activations:
                activation.place = activation.place and self._places[self.stage]
            self.bring(arguments)
            self._pause()
        return self.bring(arguments)

    def bring(self, value: Any, place: Place | None = None) -> Any:
        """`value` with each tensor in it made the running stage's own."""
        kind = type(value)
        if kind is tuple or kind is list:
            return kind([self.bring(item, place) for item in value])
        if kind is dict:
            items = {key: self.bring(item, place) for key, item in value.items()}
            return value if all(items[key] is value[key] for key in value) else items
        if not isinstance(value, WrapperTensor):
            return value
        tracker = self.contributions.tracker
        with _torch.no_overrides():
            was, tracker.is_paused = tracker.is_paused, True
            try:
                copy = self._brought(value, place or self._places[self.stage])
            finally:
                tracker.is_paused = was
            if copy is not value:
                tracker.copied(value, copy)
            return copy

    def _brought(self, tensor: WrapperTensor, place: Place) -> Any:
        if tensor.is_leaf and tensor.requires_grad:
            self._loans.on_use(tensor)
        while (successor := self._copies.get(tensor)) and successor[0] <= self.stage:
            tensor = successor[1]
        maker = self._maker(tensor)
        if maker == self.stage and place_of(tensor) is place:
            return tensor
        if _torch.in_backward():  # A checkpointed layer is running again.
            return send(tensor, place)
        if self._loans.covers(tensor):
            return self._loans.borrow(tensor, place)
        with torch.set_grad_enabled(self._is_training):  # A later use may need the gradient.
            copy = send(tensor, place)
            if maker != self.stage:
                cut, earlier, graph = (
                    StageEdge(place_of(tensor)),
                    self.graphs[maker],
                    self.graphs[-1],
                )
                earlier.roots.append(Outlet.apply(tensor, cut))
                earlier.arriving.append(cut)
                graph.leaving.append(cut)
                copy = Inlet.apply(graph.anchor, copy.detach(), cut)
        self._copies[tensor] = self.stage, copy
        self._aliases.add(tensor, copy)
        return copy

    def _maker(self, tensor: WrapperTensor) -> int:
        """The stage whose graph `tensor` belongs to. The running one if it has no graph."""
        if tensor.grad_fn is None or not self._is_training:
            return self.stage
        number = _torch.node_number(tensor.grad_fn)
        after = bisect.bisect(self.graphs, number, key=lambda graph: graph.first_node)
        return min(max(after - 1, 0), self.stage)

    # As the thread's `Observer`.

    def made(
        self, results: Sequence[TensorRef], operands: Sequence[TensorRef], function: str | None
    ) -> None:
        self.contributions.tracker.note_sources(results, operands, function)

    def gathered(self, tensor: WrapperTensor, copy: torch.Tensor) -> None:
        if not (tracker := self.contributions.tracker).is_paused:
            with _torch.no_overrides():
                if found := tracker.of(tensor):
                    found = found.unrecorded() if isinstance(found, Formula) else found
                    storage = TrackedStorage(order=tracker.value(tensor).storage.order)
                    tracker.add(copy, tracker.tolerated(found), storage)

    def read(self, tensor: WrapperTensor, value: object) -> None:
        if not self.contributions.tracker.is_paused:
            self.contributions.note_read(tensor, value)

    def tested(self, tensor: WrapperTensor) -> torch.Tensor:
        return tensor if self.contributions.tracker.is_paused else self.contributions.tested(tensor)


class _Aliases:
    """Views of one tensor are copied separately, so a write to one would not reach the others."""

    def __init__(self) -> None:
        self._counts: Counter[StorageMeta] = Counter()
        self._written: set[StorageMeta] = set()
        self._latest: list[tuple[StorageMeta, torch.Tensor, int]] = []

    def add(self, source: WrapperTensor, copy: WrapperTensor) -> None:
        self._counts[storage_of(source)] += 1
        if not copy.is_inference():
            self._latest.append((storage_of(source), copy, _torch.version(copy)))

    def check(self) -> None:
        """At the end of each stage."""
        latest, self._latest = self._latest, []
        self._written |= {storage for storage, copy, was in latest if _torch.version(copy) != was}
        if any(self._counts[storage] > 1 for storage in self._written):
            raise RuntimeError(
                "a stage wrote in place to a tensor of an earlier stage, and another view of that "
                "tensor is used too, which would miss the write. Clone it, or split elsewhere."
            )


def bring_to_function(cls: type, real: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Function modes do not see a custom function's arguments, only what it does with them."""
    passage = current if isinstance(current := observer.get(), Passage) else None
    if passage is None:
        return real(*args, **kwargs)
    if issubclass(cls, Trusted):  # It has been told which mesh its operands are on.
        with _torch.no_overrides():
            return apply_own(passage.contributions, real, args, kwargs)
    first = passage.stage
    result = apply_custom(passage.contributions, real, passage.bring(args), passage.bring(kwargs))
    if passage.stage != first:
        with _torch.no_overrides():
            node = next((t.grad_fn for t in leaves([result]) if t.grad_fn is not None), None)
        if _torch.function_of(node):
            around_node(node, functools.partial(_across_stages, cls.__name__, passage.stage))
    return result


def _across_stages(name: str, stage: int, backward: Callable[..., Any], *grads: Any) -> Any:
    """Backward can change stages only by calling the layers again, as a checkpoint's does."""
    try:
        return backward(*grads)
    except WrongMeshError as error:
        raise RuntimeError(
            f"stage {stage} begins inside the custom autograd function {name}, whose backward uses "
            "several stages' tensors at once. Split before or after the layers that it runs."
        ) from error
