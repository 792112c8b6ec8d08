"""Random state across the ranks of a mesh."""

from regent._remote.random import (
    get_state,
    make_deterministic,
    manual_seed,
    new_state,
    per_rank,
    seed,
    set_state,
)

__all__ = [
    "get_state",
    "make_deterministic",
    "manual_seed",
    "new_state",
    "per_rank",
    "seed",
    "set_state",
]
