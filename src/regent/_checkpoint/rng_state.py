"""The controller's generators and the ranks' own seeds, as plain values."""

from __future__ import annotations

import random
from typing import Any, TypedDict

import numpy
import torch

from regent._tensor import rng
from regent._tensor.places import Place
from regent._torch.device import device_module


class RngState(TypedDict):
    torch: bytes
    cuda: list[bytes]
    python: tuple[object, ...]
    numpy: Any
    rank_seeds: dict[int, int]


def capture() -> RngState:
    salts = rng.installed.salts

    def number(worker: int) -> int:
        """A replacement has the process number of the worker that it replaced."""
        slot = salts.session.group_of[worker].slots[worker] if salts.session else worker
        return slot - salts.first_worker

    legacy: Any = numpy.random.get_state()
    on_gpus = device_module.get_rng_state_all() if device_module.is_initialized() else []
    return {
        "torch": torch.get_rng_state().numpy().tobytes(),
        "cuda": [state.numpy().tobytes() for state in on_gpus],
        "python": random.getstate(),
        "numpy": (legacy[0], legacy[1].tolist(), *legacy[2:]),
        "rank_seeds": {number(worker): salt for worker, salt in salts.by_worker.items()},
    }


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def install(state: RngState, places: list[Place]) -> None:
    """The ranks' seeds go by process number, to the workers that `places` now have."""
    torch.set_rng_state(_as_tensor(state["torch"]))
    for device, data in enumerate(state["cuda"][: device_module.device_count()]):
        device_module.set_rng_state(_as_tensor(data), device)
    random.setstate(state["python"])
    numpy.random.set_state(state["numpy"])
    seeds, salts = state["rank_seeds"], rng.NO_RANK_SEEDS
    if seeds and places:
        first = min(place.first_worker for place in places)
        groups = {group for place in places for group in place.route.worker_groups}
        numbers = {worker: slot - first for g in groups for slot, worker in g.current.items()}
        by_worker = {worker: seeds[n] for worker, n in numbers.items() if n in seeds}
        salts = rng.RankSeeds(places[0].session, by_worker, first, torch.initial_seed())
    elif seeds:
        salts = rng.RankSeeds(None, seeds, 0, torch.initial_seed())
    rng.installed.latest = salts
