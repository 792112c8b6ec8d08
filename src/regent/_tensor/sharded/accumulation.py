"""Sum the gradients of several backward passes on each rank, and over the ranks only once.

Meanwhile ``.grad`` is a partial global tensor. That has the right value like any other, so an
error needs no care: only the time of the communication changes.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from regent import _torch
from regent._common.locking import exclusive
from regent._ir.layout import Sharding
from regent._ir.specs import Spec
from regent._tensor.places import Place
from regent._tensor.sharded.buckets import reduce_gradient
from regent._tensor.sharded.redistribution import moved
from regent._tensor.tensor import WrapperTensor, place_of, sharding_in, sharding_of


class Accumulation:
    def __init__(self) -> None:
        #: Whether the running pass is the last for the leaves that it reaches.
        self.is_last = True
        #: By id, the leaves whose ``.grad`` is partial: each with its goal and its hook.
        self._open: dict[int, tuple[torch.Tensor, Spec, RemovableHandle]] = {}

    def keeps_partial(self, leaf: Any, sharding: Sharding, goal: Spec) -> bool:
        """Whether a gradient that is sharded as `sharding` joins ``leaf.grad`` as it is.

        A ``.grad`` that is reduced already stays so, or it would be needed twice over.
        """
        if leaf.grad is None:
            wanted = sharding_in(place_of(leaf), goal)
            if not sharding.partial or sharding.without_partial() != wanted:
                return False
            if id(leaf) not in self._open and not self.is_last:
                hook = leaf.register_post_accumulate_grad_hook(self._added)
                self._open[id(leaf)] = leaf, goal, hook
        elif id(leaf) in self._open and sharding_of(leaf.grad) != sharding:
            self._close(id(leaf), _reduce_now)  # Or autograd's addition would have to communicate.
        return id(leaf) in self._open

    def _added(self, leaf: torch.Tensor) -> None:
        if self.is_last:
            self._close(id(leaf), functools.partial(reduce_gradient, is_total=True))

    def _close(self, key: int, reduce: Callable[[WrapperTensor, Spec], WrapperTensor]) -> None:
        leaf, goal, hook = self._open.pop(key)
        hook.remove()
        if isinstance(leaf.grad, WrapperTensor):
            leaf.grad = reduce(leaf.grad, goal)

    def close(self) -> None:
        """Reduce the gradients of the leaves that their last pass did not reach."""
        with torch.no_grad():
            for key in list(self._open):
                self._close(key, _reduce_now)


def _reduce_now(grad: WrapperTensor, goal: Spec) -> WrapperTensor:
    return moved(grad, goal, "gradients")


#: By mesh and not by thread, since a GPU's backward runs on a thread of its own.
_accumulations: dict[Place, Accumulation] = {}


@contextlib.contextmanager
def accumulating(places: Iterable[Place]) -> Iterator[Accumulation]:
    accumulation = Accumulation()
    own = {place: accumulation for place in places if place not in _accumulations}
    _accumulations.update(own)
    try:
        yield accumulation
    finally:
        for place in own:
            del _accumulations[place]
        accumulation.close()


def is_open(place: Place) -> bool:
    return place in _accumulations


@exclusive
def gradient_to_accumulate(grad: WrapperTensor, goal: Spec) -> WrapperTensor:
    """What autograd should add to the ``.grad`` of a leaf that is sharded as `goal`."""
    if accumulation := _accumulations.get(place_of(grad)):
        leaf, sharding = getattr(_torch.running_node(), "variable", None), sharding_of(grad)
        if leaf is not None and accumulation.keeps_partial(leaf, sharding, goal):
            # Autograd copies a first gradient that it cannot take over, which would reduce it.
            return moved(grad, goal.with_sharding(sharding), None) if leaf.grad is None else grad
    return reduce_gradient(grad, goal)
