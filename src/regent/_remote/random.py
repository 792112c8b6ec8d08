"""Random state.

Every random operator and remote function takes a seed from the controller's default
generator. So that generator, with any per-rank seeds, is the whole state of every mesh.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from regent import _torch
from regent._common.grid import as_integer
from regent._remote.fetching import fetch_shards, inspect
from regent._remote.functions import remote
from regent._tensor import rng
from regent._tensor.mesh import get_active_mesh
from regent._tensor.tensor import WrapperTensor, is_global, place_of

#: Keeps a per-rank state's generator apart from that of ``torch.manual_seed(first_ranks_seed)``.
_PER_RANK_MARK = 0x5BD1E995_9E3779B9


@dataclass(frozen=True, eq=False)
class RandomState:
    """What every rank will draw next, on its CPU and on its GPU."""

    _generator: torch.Tensor
    _salts: rng.RankSeeds


def get_state() -> RandomState:
    """Capture the state, without waiting for the workers."""
    return RandomState(torch.get_rng_state(), rng.installed.salts)


def set_state(state: RandomState) -> None:
    """Restore a state, so that the draws which followed it come again."""
    if not isinstance(state, RandomState):
        raise TypeError(f"expected a state from get_state or new_state, got {type(state).__name__}")
    with _torch.no_dispatch():
        torch.set_rng_state(state._generator)
    rng.installed.latest = state._salts


def new_state(seed: int | torch.Tensor) -> RandomState:
    """A state made from `seed`, leaving the current one alone.

    A remote integer scalar gives each rank its own seed, as in ``mesh.process_idx() + 42``.
    """
    salts = rng.NO_RANK_SEEDS
    if isinstance(seed, WrapperTensor):
        place = place_of(seed)
        values = [inspect(seed)] if is_global(seed) else fetch_shards(seed).result()
        with _torch.no_dispatch():
            seeds = [as_integer(v.squeeze().tolist(), "the seed") for v in values]
        seed = seeds[0]
        if len(set(seeds)) > 1:
            seed ^= _PER_RANK_MARK
            by_worker = dict(zip(place.grid.workers, seeds, strict=True))
            salts = rng.RankSeeds(place.session, by_worker, place.first_worker, seed % 2**64)
    generator = torch.Generator().manual_seed(as_integer(seed, "the seed"))
    return RandomState(generator.get_state(), salts)


def manual_seed(seed: int | torch.Tensor) -> None:
    """``set_state(new_state(seed))``. For one seed on all ranks, `torch.manual_seed` will do."""
    set_state(new_state(seed))


def seed() -> int:
    """Seed every rank alike from the operating system, and return the 64-bit seed."""
    value = int.from_bytes(os.urandom(8))
    manual_seed(value)
    return value


@contextlib.contextmanager
def per_rank(*dims: str) -> Iterator[None]:
    """Make factories and random operators differ along `dims`, by default along all."""
    token = rng.per_rank_dims.set(dims)
    try:
        yield
    finally:
        rng.per_rank_dims.reset(token)


def _use_deterministic_kernels() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False


def make_deterministic() -> None:
    """Have the active mesh's workers use deterministic kernels, and fail where none exists."""
    get_active_mesh()
    generator = torch.get_rng_state()
    remote(_use_deterministic_kernels, propagate="inspect")()
    torch.set_rng_state(generator)
