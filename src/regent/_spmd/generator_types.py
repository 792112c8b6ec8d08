"""Which random generators the ranks share. Only plain tensors need to be told."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from regent import _torch
from regent._common.errors import SpmdTypeError
from regent._common.gpus import ACCELERATOR
from regent._ir.axis_types import EQUAL, UNTYPED, Axis, AxisType, AxisTypes, P, R
from regent._torch.device import device_module

#: A generator has neither attributes nor weak references, so a declared one is kept alive.
_declared: dict[int, tuple[torch.Generator, AxisTypes]] = {}


def types_of(generator: torch.Generator) -> AxisTypes:
    return _declared.get(_torch.generator_id(generator), (None, UNTYPED))[1]


def default_for(device: torch.device) -> torch.Generator:
    if device.type != ACCELERATOR.type:
        return torch.default_generator
    index = device_module.current_device() if device.index is None else device.index
    return device_module.default_generators[index]


def declare(generator: torch.Generator, types: Mapping[Axis, AxisType], overwrite: bool) -> None:
    axis_types = types_of(generator)
    wanted = {axis: R if typ in EQUAL else typ for axis, typ in types.items()}
    for axis, typ in wanted.items():
        if typ is P:
            raise ValueError("a generator is R, if the ranks seeded it alike, or else V")
        if not overwrite and axis_types.by_axis.get(axis, typ) is not typ:
            raise SpmdTypeError(
                f'this generator was declared {axis_types.by_axis[axis]} on axis "{axis}", '
                f"not {typ}. After seeding it anew, say so with mutate_type."
            )
    _declared[_torch.generator_id(generator)] = (generator, axis_types.declare(wanted))
