"""Run random operators on a worker's own generator.

Workers on threads share the process's default generator with each other and with the
controller, so they must not draw from it.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from regent._common.gpus import ACCELERATOR
from regent._ir.specs import CPU
from regent._ir.writes import WriteWatcher, schema_of
from regent._torch import Op, is_dataless
from regent._torch.device import device_module

#: Streams are threads, so another could seed them between one's seeding and its draw.
_default_generators = threading.RLock()


def seed_process(seed: int, device_type: str) -> None:
    torch.default_generator.manual_seed(seed)
    if device_type == ACCELERATOR.type:
        device_module.manual_seed(seed)


def _dropout(x: torch.Tensor, p: float, train: bool | None, generator: torch.Generator) -> Any:
    keep = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p, generator=generator)
    return x * keep * (0.0 if p == 1 else 1 / (1 - p)), keep


@functools.cache
def with_generator(op: Op, device_type: str) -> Callable[..., Any] | None:
    """The form of `op` that takes ``generator=``, if it has one."""
    if op is torch.ops.aten.native_dropout.default and device_type == "cpu":
        return _dropout

    def parameters(overload: Op) -> set[tuple[str, str]]:
        return {(argument.name, str(argument.type)) for argument in schema_of(overload).arguments}

    wanted = parameters(op) | {("generator", "Optional[Generator]")}
    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return next((overload for overload in overloads if parameters(overload) == wanted), None)


def draw(op: Op, args: Sequence[Any], kwargs: dict[str, Any], generator: torch.Generator) -> Any:
    form = with_generator(op, generator.device.type)
    if form is None:  # Fused GPU kernels and custom operators.
        with _default_generators:
            seed_process(generator.initial_seed(), generator.device.type)
            return op(*args, **kwargs)
    if "generator" in schema_of(op).named(args, {}):
        return form(*(generator if isinstance(a, torch.Generator) else a for a in args), **kwargs)
    return form(*args, **{**kwargs, "generator": generator})


class PrivateDraws(WriteWatcher):
    """Also redirects a remote function's draws from the default generator to `generator`."""

    def __init__(self, operands: Sequence[torch.Tensor], generator: torch.Generator) -> None:
        super().__init__(operands)
        self._generator = generator

    def run(self, op: Op, args: Any, kwargs: Any) -> Any:
        schema = schema_of(op)
        if not schema.draws(args, kwargs) or schema.named(args, kwargs).get("generator"):
            return op(*args, **kwargs)
        operands = [tensor for _, tensor in schema.operands(args, kwargs)]
        if any(map(is_dataless, operands)):  # As when DTensor works out a shape.
            return op(*args, **kwargs)
        tensors = (tensor.device for tensor in operands)
        device, generator = (
            torch.device(kwargs.get("device") or next(tensors, CPU)),
            self._generator,
        )
        if device != CPU or with_generator(op, "cpu") is None:  # It starts from a seed each time.
            seed = torch.empty((), dtype=torch.int64, device=CPU).random_(generator=generator)
            generator = torch.Generator(device).manual_seed(int(seed))
        return draw(op, args, kwargs, generator)
