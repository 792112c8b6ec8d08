"""Let pickles that name a class by an earlier private path go on loading.

``torch.save`` of a placed module, a random state, a plan or a report writes such paths.
"""

from __future__ import annotations

import importlib.abc
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

#: By the module in which a released version had them: each class's name then, and its path now.
_MOVED = {
    "_rules.types": {"AxisType": "_ir.axis_types:AxisType"},
    "_tensor.draws": {"Salts": "_tensor.rng:RankSeeds"},
    "_tensor.random": {"State": "_remote.random:RandomState"},
    "_tools.planning.plan": {"Predicted": "_autoplan.plan:Predicted"},
    "_tools.profiler.timers": {"Timing": "_profiler.timers:Timing"},
    "_tools.simulator.report": {
        "Report": "_simulator.report:Report",
        **{name: f"_simulator.figures:{name}" for name in ("Communication", "Ranks", "Span")},
    },
    "_tools.verify": {"Check": "_verify.verify:Check", "Report": "_verify.verify:VerifyReport"},
    "_train.boundaries": {"Boundary": "_parallel.boundaries:Boundary"},
    "_train.pipeline.actions": {n: f"_parallel.pipeline.actions:{n}" for n in ("Action", "Kind")},
    "_train.pipeline.schedule": {"Schedule": "_parallel.pipeline.schedule:Schedule"},
    "_train.pipeline.stages": {"_Hook": "_parallel.pipeline.stages:_Hook"},
    "_train.pipeline.timeline": {
        "Span": "_parallel.pipeline.timeline:ActionSpan",
        "Timeline": "_parallel.pipeline.timeline:Timeline",
    },
}


class _Finder(importlib.abc.Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if any(f"regent.{old}.".startswith(f"{name}.") for old in _MOVED):
            return ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        for name, path in _MOVED.get(module.__name__.removeprefix("regent."), {}).items():
            setattr(module, name, pkgutil.resolve_name(f"regent.{path}"))


def redirect() -> None:
    sys.meta_path.append(_Finder())
