"""Combine the ranks' terms of a reduction, in the order of the ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch

Fold: TypeAlias = Callable[..., torch.Tensor]


def needs_widening(dtype: torch.dtype, count: int) -> bool:
    """Whether a running result of `count` terms could round or overflow before it is complete."""
    return count > 2 and dtype in (torch.float16, torch.bfloat16)


def fold_into(terms: Sequence[torch.Tensor], fold: Fold, out: torch.Tensor) -> torch.Tensor:
    """Half precision accumulates in float32 and rounds once, as PyTorch's own reductions do."""
    if len(terms) == 1:
        return out.copy_(terms[0])
    is_narrow = needs_widening(out.dtype, len(terms))
    first = terms[0].float() if is_narrow else terms[0]
    total = fold(first, terms[1], out=first if is_narrow else out)
    for term in terms[2:]:
        fold(total, term, out=total)
    return out.copy_(total) if is_narrow else out
