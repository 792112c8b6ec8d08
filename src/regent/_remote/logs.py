"""Log on the workers, in stream order, and set their level."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import SupportsFloat, SupportsIndex

import torch

from regent._common.grid import Grid
from regent._remote.functions import run
from regent._tensor.function_calls import Request
from regent._tensor.sharded.redistribution import reduce_partial
from regent._tensor.tensor import WrapperTensor, spec_of

_FUNCTIONS = "regent._worker.logs"


def log_remote(msg: str, /, *args: object, level: int | str = logging.INFO) -> None:
    """Log ``msg % args`` on every worker, after what was issued before. It does not wait.

    It runs on the mesh of the tensors among `args`, or else on the active mesh. Each rank
    formats its own shard of them. A global tensor's pending sums are taken first.
    """
    _check_format(msg, args)
    _send("log_remote", "emit", _level_number(level), msg, args)


def set_remote_log_level(level: int | str) -> None:
    """Have the active mesh's workers log from `level` up. They start at ``logging.INFO``.

    At ``logging.DEBUG`` they log each call that a remote function makes on a process group.
    """
    _send("set_remote_log_level", "set_level", _level_number(level))


def _send(name: str, function: str, *args: object) -> None:
    def request(worker_groups: Sequence[Grid]) -> Request:
        path = f"{_FUNCTIONS}:{function}"
        return Request(name, path, (worker_groups, *args), {}, random=False, any_view=True)

    with torch.no_grad():
        place = request(()).place
        call = request([worker_group.grid for worker_group in place.route.worker_groups])
        call.replace_sharded(lambda tensor: reduce_partial(tensor, name))
        run(call, "inspect")


def _level_number(level: object) -> int:
    if isinstance(level, str):
        known = logging.getLevelNamesMapping()
        if level.upper() not in known:
            raise ValueError(f"{level!r} is not a logging level. The levels are {sorted(known)}.")
        return known[level.upper()]
    if isinstance(level, bool) or not isinstance(level, int):
        raise TypeError(f"a level is a number such as logging.DEBUG, or its name; got {level!r}")
    return level


def _check_format(msg: object, args: Sequence[object]) -> None:
    """Refuse at this line what every worker would complain of later."""

    def stand_in(value: object) -> object:
        """Formatting a tensor, or what may hold one, would fetch it."""
        if value is None or isinstance(value, str | float):
            return value
        if isinstance(value, torch.Tensor):
            spec = spec_of(value) if isinstance(value, WrapperTensor) else None
            count = spec.sharding.largest_shard if spec and spec.sharding else value.numel()
            return 0 if count == 1 else torch.Tensor
        return 0 if isinstance(value, SupportsFloat | SupportsIndex) else type(value)

    if not isinstance(msg, str):
        raise TypeError(
            f"the message must be a string, got {type(msg).__name__}. Use log_remote('%s', value)."
        )
    values: object = tuple(map(stand_in, args))
    if len(args) == 1 and isinstance(args[0], Mapping) and args[0]:
        values = {key: stand_in(value) for key, value in args[0].items()}
    try:
        _ = msg % values if args else msg
    except (TypeError, ValueError, KeyError) as error:
        raise ValueError(f"the arguments do not fit the message {msg!r}: {error!r}") from None
