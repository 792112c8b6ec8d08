"""`regent.plan` chooses a pipeline's stages and microbatches."""

import copy
import itertools
import random

import pytest
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import regent
from regent import Plan, S
from regent._tools.planning.layers import clean_splits, units
from regent._tools.planning.staging import Part, balance
from regent._tools.planning.trial import Job
from regent._tools.simulator import hardware
from regent.pipelining import Pipeline
from train import small_gpt2


def language(model, tokens):
    return model(tokens, labels=tokens, use_cache=False).loss


def squares(model, x):
    return model(x).square().mean()


def layers(*widths):
    with torch.device("meta"):
        pairs = ((nn.Linear(2048, width), nn.GELU(), nn.Linear(width, 2048)) for width in widths)
        return nn.Sequential(*(nn.Sequential(*pair) for pair in pairs))


def planned(model, step, sizes, *args, **options):
    with regent.Simulator(), regent.proc_mesh(**sizes) as mesh:
        return regent.plan(model, step, mesh, *args, pipeline="pp", **options)


@pytest.mark.parametrize("seed", range(40))
def test_balancing_equals_exhaustive_search(seed):
    draw = random.Random(seed).randint
    parts = [Part(*(draw(0, 9) for _ in range(4))) for _ in range(draw(4, 9))]
    in_flight, budget = [min(left, 3) for left in range(draw(1, 4), 0, -1)], draw(20, 90)

    def judge(starts):
        stages = [parts[a:b] for a, b in itertools.pairwise([*starts, len(parts)])]
        peaks = [
            sum(p.kept + count * p.saved for p in stage) + max(p.passing for p in stage)
            for stage, count in zip(stages, in_flight, strict=True)
        ]
        slowest = max(sum(p.seconds for p in stage) for stage in stages)
        return (0, slowest) if max(peaks) <= budget else (1, max(peaks))

    every = itertools.combinations(range(1, len(parts)), len(in_flight) - 1)
    assert judge(balance(parts, in_flight, budget)) == min(judge((0, *cuts)) for cuts in every)


def test_the_demo_gets_stages_that_give_the_single_process_gradients(grid):
    mesh, reference, batch = grid.rename(tp="pp"), small_gpt2(), torch.randint(256, (8, 32))
    plan = regent.plan(reference, language, mesh, batch=batch, pipeline="pp")
    pipeline = Pipeline(model := copy.deepcopy(reference), mesh, plan=plan, **plan.pipeline)
    loss = pipeline.step(lambda part: language(model, part), batch)
    (expected := language(reference, batch)).backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    for placed, plain in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(regent.gather(placed.grad), plain.grad, atol=1e-5, rtol=1e-3)


def test_it_finds_the_best_of_all_splits_and_microbatches():
    model, batch = layers(16384, 8192, 2048, 2048, 6144), torch.empty(6, 512, 2048)
    plan = planned(model, squares, {"pp": 3}, batch=batch)
    job = Job(model, squares, batch, torch.optim.AdamW, {"pp": 3}, hardware.load("h100"))
    times = [
        job.simulate(Plan(pipeline={"splits": splits, "microbatches": count})).step_seconds
        for splits in itertools.combinations("1234", 2)
        for count in (3, 6)
    ]
    assert plan.predicted.step_seconds == pytest.approx(min(times), rel=0.01)
    assert max(times) > 1.5 * min(times)


def test_a_limit_moves_layers_to_the_stage_that_holds_fewer_microbatches():
    model, batch = layers(*[2048] * 8), torch.empty(4, 8192, 2048, device="meta")
    free = planned(model, squares, {"pp": 2}, batch=batch)
    tight = planned(model, squares, {"pp": 2}, 0.95 * free.predicted.peak, batch=batch)
    assert (free.pipeline["splits"], tight.pipeline["splits"]) == (["4"], ["3"])
    assert tight.predicted.peak <= 0.95 * free.predicted.peak


def test_it_is_no_slower_than_even_stages_of_a_ready_plan():
    shape = {"hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 4}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**shape, vocab_size=128_000)).bfloat16()
    batch, sizes = torch.zeros(4, 4096, dtype=torch.int64), {"pp": 2, "tp": 2}
    plan = planned(model, language, sizes, batch=batch)
    job = Job(model, language, batch, torch.optim.AdamW, sizes, hardware.load("h100"))
    even = Plan(regent.plans.llama(), pipeline={"splits": ["model.layers.2"], "microbatches": 4})
    assert plan.predicted.step_seconds <= job.simulate(even).step_seconds


def test_a_stage_begins_only_where_calls_follow_the_modules_order():
    shared = nn.Linear(1, 1)
    model = nn.ModuleDict({name: nn.Linear(1, 1) for name in "abcdef"} | {"g": shared, "h": shared})
    assert clean_splits(model, list(units(model)), list("abdceefg")) == ["b", "f"]


def test_no_cut_goes_through_a_layer_of_a_stack():
    model = nn.Sequential(nn.Embedding(1, 1), layers(1, 1), nn.ReLU(), nn.Linear(1, 1))
    assert list(units(model)) == ["0", "1.0", "1.1", "3"]


def test_a_pipeline_takes_full_sharding_from_the_plan(threads):
    plan = Plan(fully_shard="dp", pipeline={"splits": ["1"], "axis": "tp"})
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    with pytest.raises(ValueError, match="this plan has stages"):
        regent.parallelize(model, threads, plan)
    Pipeline(model, threads, plan=plan, **plan.pipeline)
    assert regent.type_of(model[1].weight) == {"dp": S(0)}


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ({"pp": 3}, {}, "'pp' has 3 ranks, and the model can be cut into at most 2 stages"),
        ({"dp": 2}, {}, "'pp'"),
        ({"pp": 2}, {"pins": {"0.0.weight": {"pp": S(0)}}}, "'pp'"),
        ({"pp": 2}, {"memory_limit": 1000}, "fits in 1,000 bytes"),
    ],
)
def test_what_cannot_be_staged_is_refused(sizes, options, message):
    with pytest.raises(ValueError, match=message):
        planned(layers(8, 8), squares, sizes, batch=torch.empty(4, 2048), **options)
