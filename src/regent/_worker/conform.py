"""Hold real results to what the controller predicted.

The controller has already planned later commands on the prediction. A different layout is
repaired with a copy. A different shape, dtype or aliasing is an error, never a guess.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from regent._ir.outputs import Output, describe
from regent._ir.specs import Spec
from regent._torch import guess_memory_format
from regent._worker.values import allocate


class PredictionError(RuntimeError):
    """A call did something other than what the controller was told it would."""


def conform(
    results: Sequence[torch.Tensor], expected: Sequence[Output], operands: Sequence[torch.Tensor]
) -> tuple[Sequence[torch.Tensor], bool]:
    """Return the results as `expected` describes them, and whether they already were."""
    if len(results) != len(expected):
        raise PredictionError(f"returned {len(results)} tensors; {len(expected)} were predicted")
    misplaced = []
    for index, (real, wanted) in enumerate(zip(describe(results, operands), expected, strict=True)):
        a, b = real.spec, wanted.spec
        if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
            raise PredictionError(f"result {index} is {a}, but {b} was predicted")
        in_place = real.storage == wanted.storage and a.same_layout(b)
        if in_place and (real.offset == wanted.offset or not b.numel):
            continue
        if wanted.storage < len(operands):
            raise PredictionError(
                f"result {index} was predicted to be a view of tensor argument {wanted.storage}, "
                "and is not that view. To predict a new tensor, use torch.empty_like."
            )
        misplaced.append(wanted.storage)
    if not misplaced:
        return results, True
    moved = [index for index, wanted in enumerate(expected) if wanted.storage in misplaced]
    results = list(results)
    for index, home in zip(moved, allocate([expected[i] for i in moved], operands), strict=True):
        results[index] = home.copy_(results[index])
    return results, False


def hides_format(tensor: torch.Tensor, spec: Spec) -> bool:
    """Whether kernels would take `tensor` for another memory format than the controller does.

    They guess it from the strides, those of a size of 1 included, which other kernels set freely.
    """
    return (
        tensor.dim() in (4, 5)
        and tensor.stride() != spec.strides
        and Spec.of(tensor).same_layout(spec)
        and guess_memory_format(tensor) != guess_memory_format(spec.empty("meta"))
    )
