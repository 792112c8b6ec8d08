"""Define an operator in the ``regent`` namespace."""

from __future__ import annotations

from collections.abc import Callable

import torch

from regent._torch import Op

_library = torch.library.Library("regent", "FRAGMENT")


def define(signature: str, kernel: Callable[..., object], shapes: Callable[..., object]) -> Op:
    """The operator has no derivative, and its kernel is free to use autograd itself."""
    name = _library.define(signature)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"regent::{name}", shapes, lib=_library)
    return getattr(torch.ops.regent, name).default
