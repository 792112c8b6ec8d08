"""Real models match one process. `tests.sweeps.models` runs every combination."""

import copy
from collections import Counter

import pytest
import torch
from torch.testing import assert_close

import regent
from regent import S
from tests.parallel import models


@pytest.mark.parametrize(
    ("name", "way"),
    [
        ("gpt2", "sequence+full"),
        ("llama", "tensor+data"),
        ("bert", "tensor+full"),
        ("resnet", "tensor+full"),
        ("mixture", "expert+data"),
    ],
)
def test_loss_gradients_and_buffers_match_by_rules_alone(grid, name, way):
    models.check(grid, name, way)


def collectives(mesh):
    return Counter(mesh.stats()["collectives"])


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_tensor_parallel_layer_makes_two_all_reduces_each_way(grid, name):
    model = regent.parallelize(models.MODELS[name].build(), grid, getattr(regent.plans, name)())
    batch = regent.distribute(models.text(), grid)
    start = collectives(grid)
    loss = model(**batch).loss
    middle = collectives(grid)
    loss.backward()

    layers = model.config.num_hidden_layers
    assert middle - start == {"all_reduce": 2 * layers}
    assert collectives(grid) - middle == {"all_reduce": 2 * layers}


def test_sequence_parallelism_scatters_and_gathers_instead(grid):
    model = regent.parallelize(models.llama(), grid, regent.plans.llama(sequence_parallel=True))
    batch, start = regent.distribute(models.text(), grid), collectives(grid)
    model(**batch)
    assert collectives(grid) - start == {"reduce_scatter": 4, "all_gather": 5}


def test_a_warm_step_makes_no_plan_and_no_round_trip(grid):
    model = regent.parallelize(models.llama(), grid, regent.plans.llama(), fully_shard="dp")
    optimizer, seen = torch.optim.AdamW(model.parameters()), []
    for _ in range(3):
        tokens = regent.distribute(torch.randint(models.VOCABULARY, (5, 7)), grid, dp=S(0))
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seen.append([grid.stats()[counter] for counter in ("plan_misses", "round_trips")])
    assert seen[2] == seen[1]


@pytest.mark.parametrize(("name", "stored"), [("gpt2", None), ("llama", "dp")])
def test_generate_gives_the_same_tokens_with_or_without_an_active_mesh(grid, name, stored):
    reference = models.MODELS[name].build().eval()
    plan = getattr(regent.plans, name)()
    model = regent.parallelize(copy.deepcopy(reference), grid, plan, fully_shard=stored)
    prompt = {key: models.text(3)[key].flip(1) for key in ("input_ids", "attention_mask")}
    options = {"max_new_tokens": 2, "do_sample": False, "pad_token_id": 0}
    expected = reference.generate(**prompt, **options)

    models.assert_same(model.generate(**prompt, **options), expected)
    assert type(torch.zeros(1)) is torch.Tensor
    with grid.activate():
        tokens = model.generate(**regent.distribute(prompt, grid, dp=S(0)), **options)
    models.assert_same(tokens, expected)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_meta_model_starts_the_same_on_any_mesh(grid, pair, name):
    def initialised(mesh, plan, stored):
        with torch.device("meta"):
            model = models.MODELS[name].build()
        torch.manual_seed(1)
        regent.parallelize(model, mesh, plan, fully_shard=stored)
        return regent.gather(dict(model.named_parameters()) | dict(model.named_buffers()))

    values = initialised(grid, getattr(regent.plans, name)(), "dp")
    assert_close(values, initialised(pair, None, None), rtol=0, atol=0)
    reference = models.MODELS[name].build()
    for key, buffer in reference.named_buffers():
        assert_close(values[key], buffer)
    for key, parameter in reference.named_parameters():
        moments = torch.std_mean(values[key]), torch.std_mean(parameter)
        assert_close(*moments, rtol=0, atol=0.005)
