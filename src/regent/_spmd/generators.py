"""Which random generators the ranks share. Only plain tensors need to be told."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from regent import _torch
from regent._common.errors import SpmdTypeError
from regent._ir.types import EQUAL, UNTYPED, Axis, AxisType, AxisTypes, P, R

#: A generator has neither attributes nor weak references, so a declared one is kept alive.
_declared: dict[int, tuple[torch.Generator, AxisTypes]] = {}


def kinds_of(generator: torch.Generator) -> AxisTypes:
    return _declared.get(_torch.generator_id(generator), (None, UNTYPED))[1]


def default_for(device: torch.device) -> torch.Generator:
    if device.type != "cuda":
        return torch.default_generator
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.default_generators[index]


def declare(generator: torch.Generator, types: Mapping[Axis, AxisType], overwrite: bool) -> None:
    axis_types = kinds_of(generator)
    wanted = {axis: R if kind in EQUAL else kind for axis, kind in types.items()}
    for axis, kind in wanted.items():
        if kind is P:
            raise ValueError("a generator is R, if the ranks seeded it alike, or else V")
        if not overwrite and axis_types.by_axis.get(axis, kind) is not kind:
            raise SpmdTypeError(
                f'this generator was declared {axis_types.by_axis[axis]} on axis "{axis}", '
                f"not {kind}. "
                "After seeding it anew, say so with mutate_type."
            )
    _declared[_torch.generator_id(generator)] = (generator, axis_types.declare(wanted))
