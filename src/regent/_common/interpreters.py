"""The command line that runs one of the engine's own programs in a new interpreter."""

from __future__ import annotations

import gc
import importlib
import json
import sys
from types import ModuleType
from typing import Any

from regent._common.imports import when_imported

# The user's script is never imported again, so it needs no ``__main__`` guard.
_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[2]); "
    "from regent._common.interpreters import import_quickly; "
    "import_quickly(sys.argv[1]).main(*sys.argv[3:])"
)


def import_quickly(module: str) -> ModuleType:
    """Importing torch makes no garbage worth looking for, and the collector's search takes a fifth
    of the time. Freezing what it did make keeps collections in forks from copying every page.
    """
    gc.disable()
    try:
        return importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def fork_by_default() -> None:
    """Have `multiprocessing` fork unless told otherwise, as it did before Python 3.14.

    The script's classes came here by value, so a new interpreter, such as a `DataLoader`'s, could
    not import them. ``set_start_method`` would make the script's own call of that fail.
    """

    def change(context: Any) -> None:
        context._default_context._default_context = context._default_context.get_context("fork")

    when_imported("multiprocessing.context", change)


def command_line(module: str, *arguments: object) -> list[str]:
    """Runs ``module.main(*arguments)``, given as strings, with this process's import path."""
    path = json.dumps([entry for entry in sys.path if isinstance(entry, str)])
    return [sys.executable, "-P", "-c", _BOOTSTRAP, module, path, *map(str, arguments)]
