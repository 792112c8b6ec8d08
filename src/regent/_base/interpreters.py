"""The command line that runs one of the engine's own programs in a new interpreter."""

from __future__ import annotations

import json
import sys

# The user's script is never imported again, so it needs no ``__main__`` guard. Importing
# torch makes no garbage worth looking for, and the collector's search takes a fifth of the time.
# Freezing what it did make keeps collections in forked children from copying every page.
_BOOTSTRAP = (
    "import gc, importlib, json, sys; sys.path[:] = json.loads(sys.argv[2]); gc.disable(); "
    "main = importlib.import_module(sys.argv[1]).main; gc.freeze(); gc.enable(); "
    "main(*sys.argv[3:])"
)


def command_line(module: str, *arguments: object) -> list[str]:
    """Runs ``module.main(*arguments)``, given as strings, with this process's import path."""
    path = json.dumps([entry for entry in sys.path if isinstance(entry, str)])
    return [sys.executable, "-P", "-c", _BOOTSTRAP, module, path, *map(str, arguments)]
