"""Let a package load its public names on first use."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any


def exports(
    namespace: dict[str, Any], source: str
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """A module's ``__getattr__`` and ``__dir__``, which serve the public names of `source`."""

    def public() -> dict[str, object]:
        names = vars(importlib.import_module(source))
        return {name: value for name, value in names.items() if not name.startswith("_")}

    def get(name: str) -> object:
        if name == "__all__":
            return list(public())
        if not name.startswith("_"):
            namespace.update(public())
        if name not in namespace:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        return namespace[name]

    return get, lambda: list(public())
