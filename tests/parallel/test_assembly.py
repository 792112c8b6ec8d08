"""Any part of a deferred tensor that is made from stored ones is what eager operators give."""

import random

import pytest
import torch

import regent
from regent._checkpoint import chunks
from regent._checkpoint.safetensors_files import read_headers
from regent._parallel.deferred.assembly import as_source
from regent._parallel.deferred.tensor import recipe_of
from regent._parallel.sources import read_box


def random_operator(rng, x):
    """A function of a tensor like `x`."""
    rank, dtype = x.dim(), rng.choice([torch.bfloat16, torch.float32, torch.float64])
    new = rng.randint(-rank - 1, rank)
    choices = [
        lambda t: t.to(dtype),
        lambda t: t.contiguous(),
        lambda t: t.squeeze(),
        lambda t: t * 2,
        lambda t: t.clone().add_(1),
        lambda t: t.reshape(-1),
        lambda t: t.unsqueeze(new),
        lambda t: torch.stack([t, t.half(), -t], new),
    ]
    if rank and x.numel():
        dim, other, order = (
            rng.randrange(-rank, rank),
            rng.randrange(rank),
            rng.sample(range(rank), rank),
        )
        size = x.shape[dim]
        at, end, step = (
            rng.randrange(-size, size),
            rng.randint(-size, size + 2),
            rng.choice([1, 1, 2]),
        )
        choices += 2 * [
            lambda t: t.transpose(dim, other),
            lambda t: t.permute(order),
            lambda t: t.select(dim, at),
            lambda t: t.unbind(dim)[at],
            lambda t: t.chunk(3, dim)[-1],
            lambda t: t.split([at % size, size - at % size], dim)[1],
            lambda t: t.movedim(dim, 0)[at:end:step],
            lambda t: torch.cat([t, t.narrow(dim, 0, at % size), t.bfloat16()], dim),
        ]
    return rng.choice(choices)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    from safetensors.torch import save_file

    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 17)
    save_file({"x": (value := torch.randn(3, 5, 4))}, file := tmp_path / "x.safetensors")
    return value, read_headers(file)["x"]


def chain(rng, value, weight):
    deferred = weight.deferred()
    for _ in range(rng.randint(1, 5)):
        function = random_operator(rng, value)
        value, deferred = function(value), function(deferred)
    return value, deferred


def test_any_box_of_a_random_chain(stored):
    for seed in range(400):
        value, deferred = chain(rng := random.Random(seed), *stored)
        box = tuple(
            slice(*sorted(rng.sample(range(n + 1), 2))) if n else slice(0, 0) for n in value.shape
        )
        actual = read_box(as_source("x", recipe_of(deferred)), box, deferred.dtype)
        torch.testing.assert_close(actual, value[box], rtol=0, atol=0, msg=f"seed {seed}")


def test_random_chains_are_placed_on_processes(grid, stored):
    pairs = [chain(random.Random(seed), *stored) for seed in range(40)]
    module = torch.nn.ParameterList(deferred.detach() for _, deferred in pairs)
    regent.parallelize(module, grid, fully_shard=("dp", "tp"))
    expected = [value for value, _ in pairs]
    torch.testing.assert_close(regent.gather([*module]), expected, rtol=0, atol=0)
