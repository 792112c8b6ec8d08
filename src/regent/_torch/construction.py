"""What it takes to run a module's initialisers on other tensors than its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def with_tensors(module: torch.nn.Module, replace: Callable[[Any], Any]) -> torch.nn.Module:
    """A shallow copy of `module` and its descendants, with other parameters and buffers."""

    def table(entries: dict[str, Any], function: Callable[[Any], Any]) -> dict[str, Any]:
        return {
            name: entry if entry is None else function(entry) for name, entry in entries.items()
        }

    copy = object.__new__(type(module))
    vars(copy).update(
        vars(module),
        _parameters=table(module._parameters, replace),
        _buffers=table(module._buffers, replace),
        _modules=table(module._modules, lambda child: with_tensors(child, replace)),
    )
    return copy


def is_transient_buffer(root: torch.nn.Module, name: str) -> bool:
    """Whether `name` is a buffer that is left out of the state dict."""
    path, _, own = name.rpartition(".")
    return own in root.get_submodule(path)._non_persistent_buffers_set


def is_dispatch_bypassed() -> bool:
    """Whether this is inside `no_dispatch`."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)
