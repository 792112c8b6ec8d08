"""Act on a module without being the one who pays for importing it."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


class _ImportWatcher:
    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[Any], None]]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.actions or (spec := PathFinder.find_spec(name, path, target)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            for action in self.actions.pop(name, ()):
                action(module)

        loader.exec_module = exec_module
        return spec


_watcher = _ImportWatcher()


def when_imported(name: str, action: Callable[[Any], None]) -> None:
    """Call `action` with the module: now if it has been imported, and otherwise once it is."""
    if name in sys.modules:
        action(importlib.import_module(name))  # Another thread may be in the middle of it.
    else:
        _watcher.actions.setdefault(name, []).append(action)
        if _watcher not in sys.meta_path:
            sys.meta_path.insert(0, _watcher)
