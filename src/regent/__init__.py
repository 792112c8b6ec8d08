"""Regent: one ordinary script drives PyTorch on a mesh of workers.

The public names load on first use, because they need torch and an agent must start without it.
"""

import importlib as _importlib
import typing as _typing

__version__ = "0.1.0.dev0"

if _typing.TYPE_CHECKING:
    from regent._api import *  # noqa: F403
else:

    def _public() -> dict[str, object]:
        names = vars(_importlib.import_module("regent._api"))
        return {name: value for name, value in names.items() if not name.startswith("_")}

    def __getattr__(name: str) -> object:
        if name == "__all__":
            return list(_public())
        if not name.startswith("_"):
            globals().update(_public())
        if name not in globals():
            raise AttributeError(f"module 'regent' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return list(_public())
