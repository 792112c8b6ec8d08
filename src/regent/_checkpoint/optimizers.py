"""An optimizer's state by parameter name, so that it does not depend on the parameters' order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from regent._checkpoint.chunks import CheckpointError, abbreviate


def names_of(optimizer: Optimizer, state: Mapping[str, object]) -> list[list[str]] | None:
    """Each group's names, if `state` has every parameter. Several modules' get a prefix."""
    groups = [[id(parameter) for parameter in group["params"]] for group in optimizer.param_groups]
    wanted = {number for group in groups for number in group}
    found: dict[int, tuple[str, str]] = {}
    for owner, value in state.items():
        named = [(owner, value)] if isinstance(value, torch.Tensor) else []
        for name, parameter in value.named_parameters() if isinstance(value, nn.Module) else named:
            if id(parameter) in wanted:
                found.setdefault(id(parameter), (owner, name))
    if len(found) < len(wanted):
        return None
    clash = len({name for _, name in found.values()}) < len(found)
    return [[".".join(found[n]) if clash else found[n][1] for n in group] for group in groups]


def named_state(optimizer: Optimizer, state: Mapping[str, object]) -> dict[str, object]:
    numbered, names = optimizer.state_dict(), names_of(optimizer, state)
    if names is None:
        return numbered
    pairs = list(zip(numbered["param_groups"], names, strict=True))
    renamed = {n: name for g, listed in pairs for n, name in zip(g["params"], listed, strict=True)}
    return numbered | {
        "state": {renamed.get(n, n): entry for n, entry in numbered["state"].items()},
        "param_groups": [group | {"params": listed} for group, listed in pairs],
    }


def could_belong(shape: Sequence[int], parameter: torch.Tensor, optimizer: Optimizer) -> bool:
    """PyTorch's optimizers keep scalars, or one value for each element, row or column."""
    kind = type(optimizer)
    if not shape or kind is torch.optim.LBFGS or not kind.__module__.startswith("torch."):
        return True
    sizes = zip(shape, parameter.shape, strict=False)
    return len(shape) == parameter.dim() and all(size in (1, own) for size, own in sizes)


def match(
    title: str, optimizer: Optimizer, state: Mapping[str, object], saved: Sequence[Sequence[object]]
) -> list[Sequence[object]]:
    """What each parameter of each group was saved as: by name if both have names, else in order."""
    names = names_of(optimizer, state)
    if names and len(names) == len(saved) and all(isinstance(n, str) for g in saved for n in g):
        for at, (own, theirs) in enumerate(zip(names, saved, strict=True)):
            if odd := sorted(set(own) ^ set(map(str, theirs))):
                raise CheckpointError(
                    f"group {at} of {title} differs from the saved one in {abbreviate(odd)}"
                )
        return list(names)
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if sizes != [*map(len, saved)]:
        raise CheckpointError(
            f"{title} has groups of {sizes} parameters, and was saved with {[*map(len, saved)]}"
        )
    return list(saved)
