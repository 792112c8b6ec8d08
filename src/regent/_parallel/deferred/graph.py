"""The operators that a constructor ran, and how to run those that one tensor depends on.

Every random operator has a seed of its own. So each tensor can be computed apart from the others
and on any mesh, and copies of a layer still come out equal.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from regent import _torch
from regent._common.errors import RegentError
from regent._ir.schemas import Schema, substitute
from regent._ir.specs import CPU, Spec
from regent._tensor.activation import Activation
from regent._torch import tree_leaves


class DeferredOutput(NamedTuple):
    """One of a node's outputs."""

    node: DeferredCall
    position: int


@dataclass(eq=False)
class DeferredCall:
    """One call. Its arguments hold a `DeferredOutput` for each deferred tensor."""

    schema: Schema
    args: Sequence[Any]
    kwargs: dict[str, Any]
    #: The calls that made its operands, and the last writes to the storages that it reads.
    needs: list[DeferredCall]
    outputs: list[Spec | None]
    seed: int | None
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    order: int = field(default_factory=itertools.count().__next__)
    #: Where it has drawn. The controller and a mesh get different values from one seed.
    drew_here: bool = False
    drew_on_a_mesh: bool = False

    def run(self, args: Sequence[Any], kwargs: dict[str, Any], device: torch.device) -> Any:
        if kwargs.get("device") is not None:
            kwargs = kwargs | {"device": device}
        with _ambient(self.default_dtype, self.seed):
            return self.schema.op(*args, **kwargs)


class Recipe(NamedTuple):
    """A tensor as it was at one moment."""

    value: DeferredOutput
    last_write: DeferredCall | None


#: ``run(node, args, kwargs)``, with real tensors among the arguments.
Runner = Callable[[DeferredCall, Sequence[Any], dict[str, Any]], Any]


@contextlib.contextmanager
def _ambient(dtype: torch.dtype, seed: int | None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if dtype != (outer := torch.get_default_dtype()):
            stack.callback(torch.set_default_dtype, outer)
            torch.set_default_dtype(dtype)
        if seed is not None:
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(seed)
        yield


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Run operators just as they were recorded, whatever block the script is in."""
    with (
        Activation(None),
        _torch.suspend_modes(),
        _torch.no_overrides(),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield


def nodes_for(recipes: Iterable[Recipe]) -> list[DeferredCall]:
    """All that `recipes` depend on, in the order in which it ran."""
    found: set[DeferredCall] = set()
    waiting = [node for value, write in recipes for node in (value.node, write) if node]
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.needs
    return sorted(found, key=lambda node: node.order)


def compute(recipes: Sequence[Recipe], run: Runner) -> list[torch.Tensor]:
    """Each intermediate tensor is let go after its last use."""
    nodes, kept = nodes_for(recipes), {recipe.value.node for recipe in recipes}
    last_user = {need: node for node in nodes for need in (node, *node.needs)}
    outputs: dict[DeferredCall, list[Any]] = {}

    def look_up(value: DeferredOutput) -> Any:
        tensor = outputs[value.node][value.position]
        return tensor.detach()  # Or an operator such as ``t_()`` would change it for later users.

    for node in nodes:
        outputs[node] = tree_leaves(
            run(node, *substitute(DeferredOutput, look_up, node.args, node.kwargs))
        )
        for done in {node, *node.needs} - kept:
            if last_user[done] is node:
                del outputs[done]
    return [look_up(recipe.value) for recipe in recipes]


def compute_here(recipes: Sequence[Recipe]) -> list[torch.Tensor]:
    """On the controller's CPU."""

    def run(node: DeferredCall, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if node.drew_on_a_mesh:
            raise RegentError(
                "this deferred tensor shares random values with a model that has been placed, so "
                "only a mesh can compute it. Call parallelize on its module too."
            )
        node.drew_here = node.seed is not None
        return node.run(args, kwargs, CPU)

    with undisturbed():
        return compute(recipes, run)
