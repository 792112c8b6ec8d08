"""Start one of the engine's own programs in a new interpreter."""

from __future__ import annotations

import json
import subprocess
import sys
from typing import Any

# The user's script is never imported again, so it needs no ``__main__`` guard. Importing
# torch makes no garbage worth looking for, and the collector's search takes a fifth of the time.
# Freezing what it did make keeps collections in forked children from copying every page.
_BOOTSTRAP = (
    "import gc, importlib, json, sys; sys.path[:] = json.loads(sys.argv[2]); gc.disable(); "
    "main = importlib.import_module(sys.argv[1]).main; gc.freeze(); gc.enable(); "
    "main(*sys.argv[3:])"
)


def spawn(module: str, *arguments: object, log: str, **options: Any) -> subprocess.Popen[bytes]:
    """Run ``module.main(*arguments)`` with this process's import path, and output to `log`."""
    path = json.dumps([entry for entry in sys.path if isinstance(entry, str)])
    command = [sys.executable, "-P", "-c", _BOOTSTRAP, module, path, *map(str, arguments)]
    with open(log, "ab") as output:
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options
        )


def last_words(log: str) -> str:
    try:
        with open(log, errors="replace") as output:
            text = output.read()[-2000:].strip()
    except OSError:
        text = ""
    return f":\n{text}" if text else ""
