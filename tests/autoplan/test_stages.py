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
from regent._autoplan import staging
from regent._autoplan.candidates import Effort
from regent._autoplan.layers import possible_splits, units
from regent._autoplan.staging import StageCost, balance, staged_spaces
from regent._autoplan.trial import PlanningJob
from regent._simulator import hardware
from regent.pipelining import Pipeline
from train import small_gpt2

H100 = hardware.load("h100")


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
    parts = [StageCost(*(draw(0, 9) for _ in range(4))) for _ in range(draw(4, 9))]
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
    job = PlanningJob(model, squares, batch, torch.optim.AdamW, {"pp": 3}, H100)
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
    job = PlanningJob(model, language, batch, torch.optim.AdamW, sizes, H100)
    even = Plan(regent.plans.llama(), pipeline={"splits": ["model.layers.2"], "microbatches": 4})
    assert plan.predicted.step_seconds <= job.simulate(even).step_seconds


@pytest.mark.parametrize(
    ("calls", "splits"),
    [("abdceefg", "bdf"), ("bcda", "cd"), ("fabc", "bc"), ("abca", "bc"), ("abab", ""), ("", "")],
)
def test_a_stage_begins_only_where_calls_follow_the_modules_order(calls, splits):
    shared = nn.Linear(1, 1)
    model = nn.ModuleDict({name: nn.Linear(1, 1) for name in "abcdef"} | {"g": shared, "h": shared})
    assert possible_splits(model, list(units(model)), list(calls)) == list(splits)


class Chain(nn.ModuleDict):
    """Calls its layers in the order of `calls`."""

    def __init__(self, names, calls, width):
        super().__init__({name: nn.Linear(width, width, bias=False) for name in names})
        self.calls = calls

    def forward(self, x):
        for name in self.calls:
            x = self[name](x)
        return x


def test_a_head_that_is_defined_first_gets_the_single_process_gradients(threads):
    mesh, reference, batch = threads.rename(tp="pp"), Chain("zabc", "abcz", 4), torch.randn(2, 4)
    plan = regent.plan(reference, squares, mesh, batch=batch, pipeline="pp")
    pipeline = Pipeline(model := copy.deepcopy(reference), mesh, plan=plan, **plan.pipeline)
    pipeline.step(lambda part: squares(model, part), batch)
    squares(reference, batch).backward()
    for placed, plain in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(regent.gather(placed.grad), plain.grad)


def test_a_layer_that_is_called_again_costs_the_stage_that_calls_it():
    with torch.device("meta"):
        model = Chain("abc", "abca", 4096)
    job = PlanningJob(model, squares, torch.zeros(2, 64, 4096), torch.optim.SGD, {"pp": 2}, H100)
    space = next(staged_spaces(job, "pp", Effort(60)))
    _, second, last = space._parts(space.programs.replicated(), ())
    assert last.seconds > 1.5 * second.seconds
    assert last.passing >= second.passing + 2 * model["a"].weight.nbytes


def test_candidates_with_hopeful_estimates_do_not_crowd_out_a_faster_one():
    def step(model, x):
        return squares(model, x.expand(-1, 2048, -1).contiguous())

    model, batch, sizes = layers(8192, 8192), torch.zeros(4, 1, 2048), {"dp": 2, "pp": 2, "tp": 2}
    plan = planned(model, step, sizes, batch=batch)
    weights = {"*.0.weight": {"tp": S(0)}, "*.0.bias": {"tp": S(0)}, "*.2.weight": {"tp": S(1)}}
    stages = {"splits": ["1"], "microbatches": 2, "data_parallel": ["dp"]}
    written = Plan(weights | {"*.2:output": {"tp": regent.R}}, pipeline=stages)
    job = PlanningJob(model, step, batch, torch.optim.AdamW, sizes, H100)
    assert plan.predicted.step_seconds <= job.simulate(written).step_seconds
    assert plan.predicted.step_seconds == job.simulate(plan).step_seconds


def test_the_simulator_corrects_a_split_that_the_estimates_misplace(monkeypatch):
    monkeypatch.setattr(staging, "balance", lambda *_: [0, 1])
    plan = planned(layers(*[8192] * 4), squares, {"pp": 2}, batch=torch.empty(2, 1024, 2048))
    assert plan.pipeline["splits"] == ["2"]


def test_there_are_as_many_microbatches_as_the_limit_needs():
    def step(model, x):
        return squares(model, x.expand(-1, 4096, -1))

    model, batch = nn.Linear(8, 1024), torch.empty(16, 1, 8)
    free = planned(model, step, {"pp": 1}, batch=batch)
    tight = planned(model, step, {"pp": 1}, 100e6, batch=batch)
    assert (free.pipeline["microbatches"] <= 8, tight.pipeline["microbatches"]) == (True, 16)


def test_microbatches_that_the_step_refuses_are_passed_over():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    assert planned(model, squares, {"pp": 2}, batch=torch.empty(5, 4)).pipeline["microbatches"] == 2
    with pytest.raises(ValueError, match="given a microbatch of 1 of the 3 rows"):
        planned(model, squares, {"pp": 2}, batch=torch.empty(3, 4))


def test_a_detached_loss_is_named():
    with pytest.raises(TypeError, match=r"gave a tensor of shape \[\] that needs none"):
        planned(layers(8), lambda *a: squares(*a).detach(), {"pp": 1}, batch=torch.empty(1, 2048))


def test_a_batch_may_need_a_gradient():
    batch = torch.empty(2, 2048, requires_grad=True)
    assert planned(layers(8, 8), squares, {"pp": 2}, batch=batch).pipeline["splits"] == ["1"]


def test_if_nothing_fits_the_tensors_named_are_of_the_fullest_stage():
    def step(model, x):
        return model(x).repeat(8192, 1).square().mean()

    with pytest.raises(ValueError, match=r"aten\.repeat") as caught:
        planned(layers(1024, 8), step, {"pp": 2}, 1000, batch=torch.empty(2, 2048))
    assert "0.0.weight" not in str(caught.value)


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
        ({"pp": 3}, {}, r"'pp' has 3 ranks, and the model has too few layers .*\['1'\]"),
        ({"dp": 2}, {}, "'pp'"),
        ({"pp": 2}, {"pins": {"0.0.weight": {"pp": S(0)}}}, "'pp', which the stages lie along"),
        ({"pp": 2}, {"pins": Plan(pipeline={"splits": ["1"]})}, "pins fix only placements"),
        ({"pp": 2}, {"memory_limit": 1000}, "fits in 1,000 bytes"),
    ],
)
def test_what_cannot_be_staged_is_refused(sizes, options, message):
    with pytest.raises(ValueError, match=message):
        planned(layers(8, 8), squares, sizes, batch=torch.empty(4, 2048), **options)
