"""Let pickles that name a class by an earlier private path go on loading.

``torch.save`` of a placed module, a plan or a schedule writes such paths.
"""

from __future__ import annotations

import importlib
import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

#: The modules that released versions named in pickles, and where their classes are now.
_MOVED = {
    "regent._rules.types": "regent._ir.types",
    "regent._tools.planning.plan": "regent._autoplan.plan",
    "regent._train.boundaries": "regent._parallel.boundaries",
    "regent._train.pipeline.actions": "regent._parallel.pipeline.actions",
    "regent._train.pipeline.schedule": "regent._parallel.pipeline.schedule",
}


class _Finder(importlib.abc.Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if any(f"{old}.".startswith(f"{name}.") for old in _MOVED):
            return ModuleSpec(name, self, is_package=name not in _MOVED)
        return None

    def exec_module(self, module: ModuleType) -> None:
        if new := _MOVED.get(module.__name__):
            names = vars(importlib.import_module(new))
            vars(module).update({k: v for k, v in names.items() if isinstance(v, type)})


def redirect() -> None:
    sys.meta_path.append(_Finder())
