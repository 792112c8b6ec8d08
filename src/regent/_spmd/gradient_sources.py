"""The types of what backward starts from and ends at, where that is not simply a tensor.

A `GradientEdge` names only a node, ``retain_grad`` leaves a gradient that no leaf has, and
``torch.func`` differentiates wrappers whose tensors need no gradient.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from regent._spmd.adapters import TensorAdapter, adapter_of, holder_of, is_typed, tensors_in
from regent._spmd.context import checker, enforcing, override
from regent._torch import patches
from regent._typecheck.operands import CheckMode, Operand, Setup, Typed

#: By id, the live tensors with types that keep their gradient although they are no leaves.
retaining: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


class Source(NamedTuple):
    """A typed value that has a gradient."""

    adapter: TensorAdapter
    operand: Operand
    setup: Setup
    #: None behind an edge, which must not keep it alive.
    tensor: Tensor | None

    @property
    def is_checked(self) -> bool:
        return (checker.checking or self.adapter.is_remote) and enforcing()

    @property
    def dual(self) -> Typed:
        """The types of its gradient."""
        return Typed(self.operand.types.gradient(), self.operand.partition)


def source_of(value: object, name: str = "x") -> Source | None:
    """None for what has no types, and for an edge that was not taken of a tensor."""
    if isinstance(value, GradientEdge):
        if (leaf := leaf_behind(value)) is not value:
            return source_of(leaf, name)
        found: Source | None = value.node.metadata.get((Source, value.output_nr))
        return found and found._replace(operand=found.operand._replace(name=name))
    if not (isinstance(value, Tensor) and is_typed(tensor := holder_of(value))):
        return None
    adapter = adapter_of(tensor)
    operand = adapter.operand(tensor, name)._replace(requires_grad=value.requires_grad)
    if tensor is not value:  # Under vmap it has more dimensions.
        operand = operand._replace(partition=None)
    return Source(adapter, operand, adapter.setup(tensor), tensor)


def leaf_behind(value: Any) -> Any:
    """The leaf that an edge leads to, or else `value` itself."""
    return getattr(value.node, "variable", value) if isinstance(value, GradientEdge) else value


def _edge_noting_types(get: Callable[[Tensor], Any]) -> Callable[[Tensor], object]:
    def get_gradient_edge(tensor: Tensor) -> object:
        edge = get(tensor)
        if not tensor.is_leaf and (source := source_of(tensor)):
            edge.node.metadata[Source, edge.output_nr] = source._replace(tensor=None)
        return edge

    return get_gradient_edge


def _note_retaining(tensor: Tensor) -> None:
    if not tensor.is_leaf and is_typed(tensor):
        retaining[id(tensor)] = tensor


def _differentiated(function: Callable[..., object]) -> Callable[..., object]:
    """Operators see the tensors beneath the wrappers, so types have to say that gradients flow."""

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        inputs = (source_of(t) for t in tensors_in((args, kwargs)) if t.requires_grad)
        sources = [source for source in inputs if source and source.is_checked]
        if not sources:
            return function(*args, **kwargs)
        for adapter, operand, _, tensor in sources:
            assert tensor is not None
            adapter.use(tensor, operand.types.used())
        with override(check_mode=CheckMode.TRANSPARENT):
            return function(*args, **kwargs)

    return call


@functools.cache
def install() -> None:
    patches.around_function(torch.autograd.graph.get_gradient_edge, _edge_noting_types)
    patches.after_retain_grad(_note_retaining)
    patches.around_differentiated_functions(_differentiated)
