"""Which steps a profile records."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Literal

from regent._common.grid import as_integer


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """After `skip_first` steps, cycles of `wait` idle, `warmup` discarded and `active` recorded
    steps. There are `repeat` cycles, or with 0 no end of them. Each makes one trace.
    """

    __module__ = "regent.profiler"

    wait: int = 0
    warmup: int = 0
    active: int = 1
    repeat: int = 0
    skip_first: int = 0

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            least = int(name == "active")
            if (value := as_integer(getattr(self, name), name)) < least:
                raise ValueError(f"{name} must be at least {least}, got {value}")

    def _phase(self, step: int) -> tuple[int, Literal["warmup", "active"]] | None:
        """The step's cycle, and its part in that. None if it is idle."""
        cycle, at = divmod(step - self.skip_first, self.wait + self.warmup + self.active)
        if cycle < 0 or at < self.wait or 0 < self.repeat <= cycle:
            return None
        return cycle, "warmup" if at < self.wait + self.warmup else "active"
