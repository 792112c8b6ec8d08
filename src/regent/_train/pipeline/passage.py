"""One microbatch's way through the stages.

The model's own forward runs as a coroutine, which pauses where a stage begins. Whatever it uses
of an earlier stage is brought over at first use, so nothing has to be traced or declared.
"""

from __future__ import annotations

import bisect
import contextvars
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from regent._base import torch_private
from regent._spmd.settings import Trusted
from regent._tensor import draws
from regent._tensor.activation import Activation
from regent._tensor.places import Place
from regent._tensor.sharded.redistribution import place_of
from regent._tensor.tensor import Cell, RemoteTensor
from regent._train.pipeline.backward import StageGraph
from regent._train.pipeline.coroutine import Coroutine
from regent._train.pipeline.transfers import Cut, Inlet, Loans, Outlet, send

_on_this_thread: contextvars.ContextVar[Passage | None] = contextvars.ContextVar(
    "regent_passage", default=None
)


class Passage:
    """`function` runs with each stage's mesh active, unless `global_view` is None."""

    def __init__(
        self,
        function: Callable[[], Any],
        name: str,
        places: Sequence[Place],
        loans: Loans,
        global_view: bool | None,
    ) -> None:
        self._places, self._loans, self._global_view = places, loans, global_view
        self._is_training = torch.is_grad_enabled()
        self.coroutine = Coroutine(lambda: self._forward(function), name, draws.next_seed())
        #: The stage that is running, forward or backward.
        self.stage = 0
        #: One for each stage that has begun.
        self.graphs: list[StageGraph] = []
        self.result: Any = None
        #: A tensor's successor, and the stage that made it. That has any later writes.
        self._copies = WeakIdKeyDictionary()  # type: ignore[no-untyped-call, unused-ignore]
        self._aliases = _Aliases()
        self._activation: Activation | None = None

    def _forward(self, function: Callable[[], Any]) -> None:
        active = None if self._global_view is None else self._places[0]
        token = _on_this_thread.set(self)
        try:
            with Activation(active, bool(self._global_view)) as self._activation:
                self.graphs.append(StageGraph(torch_private.next_node_number()))
                with _BringOperands(self):
                    result = function()
                self.result = torch_private.tree_map(self.bring, result)
                self._aliases.check()
        finally:
            _on_this_thread.reset(token)

    def enter(self, stage: int, arguments: Any) -> Any:
        """Pause until `stage` is due. Its `arguments` are sent after the first of two pauses."""
        while self.stage < stage:
            self._aliases.check()
            self.coroutine.pause()
            self.stage += 1
            self.graphs.append(StageGraph(torch_private.next_node_number()))
            if self._activation is not None and self._activation.place is not None:
                self._activation.place = self._places[self.stage]
            self.bring(arguments)
            self.coroutine.pause()
        return self.bring(arguments)

    def bring(self, value: Any, place: Place | None = None) -> Any:
        """`value` with each tensor in it made the running stage's own."""
        kind = type(value)
        if kind is tuple or kind is list:
            return kind([self.bring(item, place) for item in value])
        if kind is dict:
            items = {key: self.bring(item, place) for key, item in value.items()}
            return value if all(items[key] is value[key] for key in value) else items
        if not isinstance(value, RemoteTensor):
            return value
        with torch_private.no_overrides():
            return self._brought(value, place or self._places[self.stage])

    def _brought(self, tensor: RemoteTensor, place: Place) -> Any:
        while (successor := self._copies.get(tensor)) and successor[0] <= self.stage:
            tensor = successor[1]
        maker = self._maker(tensor)
        if maker == self.stage and place_of(tensor) is place:
            return tensor
        if torch_private.in_backward():  # A checkpointed layer is running again.
            return send(tensor, place)
        if self._loans.covers(tensor):
            return self._loans.borrow(tensor, place)
        with torch.set_grad_enabled(self._is_training):  # A later use may need the gradient.
            copy = send(tensor, place)
            if maker != self.stage:
                cut, earlier, graph = Cut(place_of(tensor)), self.graphs[maker], self.graphs[-1]
                earlier.roots.append(Outlet.apply(tensor, cut))
                earlier.arriving.append(cut)
                graph.leaving.append(cut)
                copy = Inlet.apply(graph.anchor, copy.detach(), cut)
        self._copies[tensor] = self.stage, copy
        self._aliases.add(tensor, copy)
        return copy

    def _maker(self, tensor: RemoteTensor) -> int:
        """The stage whose graph `tensor` belongs to. The running one if it has no graph."""
        if tensor.grad_fn is None or not self._is_training:
            return self.stage
        number = torch_private.node_number(tensor.grad_fn)
        after = bisect.bisect(self.graphs, number, key=lambda graph: graph.first_node)
        return min(max(after - 1, 0), self.stage)


class _Aliases:
    """Views of one tensor are copied separately, so a write to one would not reach the others."""

    def __init__(self) -> None:
        self._counts: Counter[Cell] = Counter()
        self._written: set[Cell] = set()
        self._latest: list[tuple[Cell, torch.Tensor, int]] = []

    def add(self, source: RemoteTensor, copy: RemoteTensor) -> None:
        self._counts[source._handle.cell] += 1
        if not copy.is_inference():
            self._latest.append((source._handle.cell, copy, torch_private.version(copy)))

    def check(self) -> None:
        """At the end of each stage."""
        latest, self._latest = self._latest, []
        self._written |= {cell for cell, copy, was in latest if torch_private.version(copy) != was}
        if any(self._counts[cell] > 1 for cell in self._written):
            raise RuntimeError(
                "a stage wrote in place to a tensor of an earlier stage, and another view of that "
                "tensor is used too, which would miss the write. Clone it, or split elsewhere."
            )


#: They read no data, so they leave a tensor where it is.
_METADATA = {
    *("__get__", "__len__", "dim", "ndimension", "size", "numel", "nelement", "element_size"),
    *("stride", "storage_offset", "is_contiguous", "is_conj", "is_neg", "is_inference"),
    *("is_floating_point", "is_complex"),
}
_VIEW_PROPERTIES = {"T", "mT", "H", "mH", "real", "imag", "data"}


class _BringOperands(TorchFunctionMode):
    def __init__(self, passage: Passage) -> None:
        super().__init__()
        self._passage = passage

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        is_view = name == "__get__" and getattr(func.__self__, "__name__", "") in _VIEW_PROPERTIES
        if name not in _METADATA or is_view:
            self._passage.coroutine.check()
            args, kwargs = self._passage.bring((args, kwargs))
        return func(*args, **(kwargs or {}))


def bring_to_function(cls: type, real: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Function modes do not see a custom function's arguments, only what it does with them."""
    passage = _on_this_thread.get()
    if passage is None:
        return real(*args, **kwargs)
    if issubclass(cls, Trusted):  # It has been told which mesh its operands are on.
        with torch_private.no_overrides():
            return real(*args, **kwargs)
    return real(*passage.bring(args), **passage.bring(kwargs))
