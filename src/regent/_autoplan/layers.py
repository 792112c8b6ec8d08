"""Find the layers of a model at which a pipeline could cut it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from torch import nn


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _is_stack(module: nn.Module) -> bool:
    if not isinstance(module, nn.Sequential):
        return isinstance(module, nn.ModuleList | nn.ModuleDict)
    kinds = Counter(type(child) for child in filter(_has_parameters, module.children()))
    return max(kinds.values(), default=0) > 1


def units(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The modules with parameters that no cut goes through: the members of the outermost stacks
    of layers, and what lies around those. They come in the order of ``named_modules()``.
    """
    for key, child in module.named_children():
        if not _has_parameters(child):
            continue
        is_container = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if is_container or (not _is_stack(module) and any(map(_is_stack, child.modules()))):
            yield from units(child, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}"


def possible_splits(model: nn.Module, names: Sequence[str], calls: Sequence[str]) -> list[str]:
    """The most of the units `names` that `calls` reach in order, and only once.

    One that is out of that order runs on the stage that has been reached, with borrowed weights.
    """
    position = {name: at for at, name in enumerate(names)}
    runs: list[list[str]] = []
    for name in dict.fromkeys(calls):
        earlier = (run for run in runs if position[run[-1]] < position[name])
        runs.append([*max(earlier, key=len, default=[]), name])
    uses = Counter(id(each) for _, each in model.named_modules(remove_duplicate=False))
    return [
        name
        for name in max(runs, key=len, default=[])[1:]
        if calls.count(name) == uses[id(model.get_submodule(name))] == 1
    ]
