"""Let a package load its public names on first use."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Collection
from typing import TypeVar

C = TypeVar("C", bound=type)


def exports(
    namespace: dict[str, object], *sources: str, submodules: Collection[str] = ()
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """A module's ``__getattr__`` and ``__dir__``, which serve the public names of `sources`.

    A source is imported only for a name that those before it lack. `submodules` are attributes
    too, which ``import *`` leaves out.
    """

    def public(source: str) -> dict[str, object]:
        names = vars(importlib.import_module(source))
        return {name: value for name, value in names.items() if not name.startswith("_")}

    def listed() -> list[str]:
        return [name for source in sources for name in public(source)]

    def get(name: str) -> object:
        if name == "__all__":
            return listed()
        if name in submodules:
            return importlib.import_module(f"{namespace['__name__']}.{name}")
        for source in () if name.startswith("_") else sources:
            namespace.update(public(source))
            if name in namespace:
                return namespace[name]
        raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")

    return get, listed


def exported_by(module: str) -> Callable[[C], C]:
    """Give a dataclass its public ``__module__``, once it is made.

    Python 3.15 asks that module for each field's annotation, which would load all its sources.
    """

    def rename(cls: C) -> C:
        cls.__module__ = module
        return cls

    return rename
