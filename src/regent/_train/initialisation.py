"""Give values to tensors that came from the meta device, each rank making its own piece."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from regent._tensor.activation import Activation
from regent._tensor.places import Place
from regent._tensor.tensor import Link, RemoteTensor


class _Untouched(Link):
    """Marks a storage until its first write."""

    def written(self, view: RemoteTensor) -> None:
        view._handle.cell.link = None


def initialise(
    module: nn.Module, blank: Mapping[str, Any], kept: Sequence[torch.Tensor], place: Place | None
) -> None:
    """Run the module's own initialisers on the global tensors, sparing those that had values."""
    saved = [tensor.detach().clone() for tensor in kept]
    for tensor in blank.values():
        _Untouched(tensor._handle.cell)
    with Activation(place), torch.no_grad():
        for child in reversed(list(module.modules())):  # A parent may refine its children's.
            for name in ("reset_parameters", "_reset_parameters"):  # Attention has the second.
                if callable(reset := getattr(child, name, None)):
                    reset()
                    break
        if callable(reset := getattr(module, "initialize_weights", None)):  # Hugging Face.
            reset()
        for tensor, value in zip(kept, saved, strict=True):
            tensor.copy_(value)
        missed = {n: t for n, t in blank.items() if t._handle.cell.link is not None and t.numel()}
        for tensor in missed.values():
            tensor.fill_(float("nan") if tensor.is_floating_point() else 0)
    if missed:
        warnings.warn(
            f"no reset_parameters() initialises {', '.join(missed)}, so they hold NaN, or 0, "
            "until you load or fill them",
            stacklevel=3,
        )
