"""Python's operators on remote tensors.

PyTorch's turn any TypeError into NotImplemented, which would hide a refused call's message or, for
``plain += remote``, lose the write.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from regent._common.call_sites import steps
from regent._tensor.checks import last_refusal
from regent._tensor.tensor import WrapperTensor

Operator: TypeAlias = Callable[[WrapperTensor, Any], object]


def _raise_if_refused() -> None:
    """Raise the TypeError that PyTorch swallowed while evaluating the caller's operator."""
    frame = sys._getframe(2)
    if (frame.f_code, frame.f_lasti) in steps(last_refusal.site):
        last_refusal.site = None
        raise last_refusal.kind(last_refusal.message)


def operator(name: str) -> Operator:
    """``__name__``."""
    inherited = getattr(torch.Tensor, f"__{name}__")

    def method(self: WrapperTensor, other: object) -> object:
        result = inherited(self, other)
        if result is NotImplemented:
            _raise_if_refused()
        return result

    return method


def reflected(name: str) -> Operator:
    """``__rname__``."""
    forward, inherited = getattr(torch.Tensor, f"__{name}__"), getattr(torch.Tensor, f"__r{name}__")

    def method(self: WrapperTensor, other: object) -> object:
        if isinstance(other, torch.Tensor):
            _raise_if_refused()  # Python comes here after a refused ``plain += remote``.
            result = forward(other, self)
        else:
            result = inherited(self, other)
        if result is NotImplemented:
            _raise_if_refused()
        return result

    return method


def operators(name: str) -> tuple[Operator, Operator, Operator]:
    """The forward, the reflected and the in-place form."""
    return operator(name), reflected(name), operator(f"i{name}")
