"""No option changes what a module computes, whatever its forward does."""

import functools
import os
import random

import pytest
import torch

import regent
from regent import S
from regent.pipelining import Pipeline
from tests.parallel.placed import plain
from tests.parallel.unusual import LAYERS, STATEFUL, WIDTH, Stack

SEEDS = range(int(os.environ.get("REGENT_TEST_SEEDS", "5")))
SPLIT = {"entry.weight": {"tp": S(1)}, "*.bias*": {"tp": S(0)}}
OPTIONS = {
    "replicated": {},
    "data parallel": {"data_parallel": "dp"},
    "fully sharded": {"data_parallel": "dp", "fully_shard": "dp"},
    "fully sharded twice": {"data_parallel": ("dp", "tp"), "fully_shard": ("dp", "tp")},
    "tensor parallel": {"data_parallel": "dp", "fully_shard": "dp", "plan": SPLIT},
}


def loss_of(model, x):
    return (model(x) - x.roll(1, 1)).square().mean()


def train(names, seed, place):
    """Two steps, so that the second runs on what the first has predicted and cached."""
    torch.manual_seed(seed)
    model = Stack(names, tied=seed % 2)
    step, history = place(model), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in torch.randn(2, 7, WIDTH):
        optimizer.zero_grad()
        loss = step(batch)
        history.append(plain((loss, {name: p.grad for name, p in model.named_parameters()})))
        optimizer.step()
    return history, plain(dict(model.state_dict()))


def as_it_is(model):
    def step(batch):
        (loss := loss_of(model, batch)).backward()
        return loss

    return step


def check(names, seed, place):
    got, wanted = train(names, seed, place), train(names, seed, as_it_is)
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-5, msg=lambda m: f"{names}: {m}")


@pytest.mark.parametrize("name", LAYERS)
def test_each_layer_fully_sharded_on_processes(pair, name):
    options = OPTIONS["fully sharded"]
    check([name] * 2, 0, lambda model: as_it_is(regent.parallelize(model, pair, **options)))


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("seed", SEEDS)
def test_random_stacks(threads, seed, option):
    names = random.Random(f"{seed} {option}").sample(sorted(LAYERS), 4)
    check(names, seed, lambda m: as_it_is(regent.parallelize(m, threads, **OPTIONS[option])))


@pytest.fixture(scope="module")
def stages():
    with regent.local_proc_mesh(pp=3, dp=2) as mesh:
        yield mesh


def in_stages(stages, model, **options):
    pipeline = Pipeline(model, stages, ["layers.1", "layers.2"], data_parallel="dp", **options)
    return lambda batch: pipeline.step(lambda part: loss_of(model, part), batch)


@pytest.mark.parametrize("name", sorted(LAYERS.keys() - STATEFUL))
def test_each_layer_in_equal_microbatches(stages, name):
    check([name] * 3, 0, lambda model: in_stages(stages, model, microbatches=3))


@pytest.mark.parametrize("stored", [None, "dp"])
@pytest.mark.parametrize("seed", SEEDS)
def test_random_stacks_in_three_stages(stages, seed, stored):
    chance = random.Random(f"{seed} {stored}")
    names, microbatches = chance.sample(sorted(LAYERS), 3), chance.choice([1, 2, 3])
    place = functools.partial(in_stages, stages, microbatches=microbatches, fully_shard=stored)
    try:
        check(names, seed, place)
    except (ValueError, RuntimeError) as error:
        is_explained = "microbatches cannot" in str(error) or "inplace operation" in str(error)
        if microbatches == 1 or STATEFUL.isdisjoint(names) or not is_explained:
            raise
