"""Show a parameter's hooks the whole batch's gradient, once, as one process does.

Autograd would run them for each microbatch, and again for a weight that another stage borrowed.
A hook that clips, or that steps an optimizer, would then give another answer.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from regent._base import torch_private
from regent._tensor.places import Place
from regent._tensor.sharded.placing import script_hook_ids
from regent._tensor.sharded.redistribution import place_of
from regent._tensor.tensor import RemoteTensor
from regent._train.pipeline.coroutine import without_autocast


@contextlib.contextmanager
def hooks_at_the_end(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    """A parameter that has hooks gathers the block's gradients apart, and gets their sum at once.

    If the block raises, it gets none.
    """
    hooked = [p for p in parameters if isinstance(p, RemoteTensor) and script_hook_ids(p)]
    sums: dict[Place, list[Any]] = {}
    with contextlib.ExitStack() as stack:
        for parameter in hooked:
            stack.enter_context(torch_private.muted_hooks(parameter, script_hook_ids(parameter)))
            stack.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        yield
        for parameter in hooked:
            if parameter.grad is not None:
                sums.setdefault(place_of(parameter), []).append((parameter, parameter.grad))
    with without_autocast():
        while sums:  # A mesh at a time, so that a hook's factories allocate on its own.
            leaves, gradients = zip(*sums.popitem()[1], strict=True)
            torch.autograd.backward(leaves, gradients)
