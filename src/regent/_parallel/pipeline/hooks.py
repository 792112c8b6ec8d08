"""Show a leaf's hooks the whole batch's gradient, once, as one process does.

Autograd would run them for each microbatch, and again for a weight that another stage also uses.
A hook that clips, or that steps an optimizer, would then give another answer.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch

from regent import _torch
from regent._parallel.pipeline.backward import without_autocast
from regent._tensor.places import Place, new_id
from regent._tensor.sharded.global_tensors import script_hook_ids
from regent._tensor.tensor import WrapperTensor, place_of, ref_of


@contextlib.contextmanager
def deferred_grad_hooks(parameters: Iterable[torch.Tensor]) -> Iterator[Callable[[object], None]]:
    """A leaf that has hooks gathers the block's gradients apart, and gets their sum at once.

    If the block raises, it gets none. The block can name more leaves, with the function it gets.
    """
    first_id, seen, hooked = new_id(), set(), []
    sums: dict[Place, list[tuple[torch.Tensor, torch.Tensor]]] = {}

    def defer(leaf: object) -> None:
        if isinstance(leaf, WrapperTensor) and ref_of(leaf).id < first_id and id(leaf) not in seen:
            seen.add(id(leaf))
            if ids := script_hook_ids(leaf):
                hooked.append(leaf)
                stack.enter_context(_torch.muted_hooks(leaf, ids))
                stack.callback(setattr, leaf, "grad", leaf.grad)
                leaf.grad = None

    with contextlib.ExitStack() as stack:
        for parameter in parameters:
            defer(parameter)
        yield defer
        for leaf in hooked:
            if leaf.grad is not None:
                sums.setdefault(place_of(leaf), []).append((leaf, leaf.grad))
    with without_autocast():
        while sums:  # A mesh at a time, so that a hook's factories allocate on its own.
            leaves, gradients = zip(*sums.popitem()[1], strict=True)
            torch.autograd.backward(leaves, gradients)
