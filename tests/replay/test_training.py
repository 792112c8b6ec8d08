"""Compiled training equals eager training from the same seed."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close
from transformers import BatchEncoding, GPT2Config, GPT2LMHeadModel

import regent
from tests.replay.counting import counted

SIZES = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
SIZES |= {"bos_token_id": 0, "eos_token_id": 0}


def eagerly(function):
    return function, []


def train(mesh, compile_, fully_shard, checkpointing):
    """With dropout, AdamW, a schedule, clipping and two microbatches a step."""
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(**SIZES))
    model.loss_type = "ForCausalLM"
    if checkpointing:
        model.gradient_checkpointing_enable()
    model = regent.parallelize(model, mesh, regent.plans.gpt2(), fully_shard)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=4)
    seen = []

    def microbatch(batch):
        loss = model(batch, labels=batch, use_cache=False).loss / 2
        loss.backward()
        return loss.detach()

    microbatch, runs = compile_(microbatch)
    for _ in range(3):
        for batch in torch.randint(32, (2, 4, 8)):
            seen.append(regent.gather(microbatch(regent.distribute(batch, mesh, dp=regent.S(0)))))
        seen.append(regent.gather([parameter.grad for parameter in model.parameters()]))
        regent.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    return [*seen, regent.gather(list(model.parameters()))], len(runs)


@pytest.mark.parametrize(("fully_shard", "checkpointing"), [(None, False), ("dp", True)])
def test_losses_gradients_and_weights_are_identical(grid, fully_shard, checkpointing):
    eager, _ = train(grid, eagerly, fully_shard, checkpointing)
    compiled, runs = train(grid, counted, fully_shard, checkpointing)
    torch.testing.assert_close(compiled, eager, rtol=0, atol=0)
    assert runs <= 4


@pytest.mark.parametrize("fully_shard", [None, "dp"])
def test_a_whole_step_on_padded_batches_is_replayed_without_a_round_trip(pair, fully_shard):
    def train(compile_):
        torch.manual_seed(0)
        config = GPT2Config(**SIZES | {"n_layer": 1})
        model = regent.parallelize(GPT2LMHeadModel(config), pair, fully_shard=fully_shard)
        model.loss_type = "ForCausalLM"
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        schedule = lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))

        def step(batch):
            output = model(**batch, labels=batch.input_ids)
            output.loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step(), schedule.step(), optimizer.zero_grad()
            return output, norm

        (step, runs), seen, before = compile_(step), [], pair.stats()["round_trips"]
        for length in 3, 7, 5, 8, 4, 8, 6:
            mask = torch.arange(8) < torch.tensor([[8], [length]])
            batch = {"input_ids": torch.randint(32, (2, 8)), "attention_mask": mask.long()}
            output, norm = step(regent.distribute(BatchEncoding(batch), pair, dp=regent.S(0)))
            seen += [output.loss, output.logits, output.past_key_values.layers[0].keys, norm]
        assert pair.stats()["round_trips"] == before
        return regent.gather([t.detach() for t in (*seen, *model.parameters())]), len(runs)

    (eager, _), (compiled, runs) = train(eagerly), train(counted)
    assert_close(compiled, eager, rtol=0, atol=0)
    assert runs <= 4


def clears_first(loss, optimizer, schedule):
    optimizer.zero_grad()
    (result := loss()).backward()
    optimizer.step(), schedule.step()
    return result


def zeroes_in_place(loss, optimizer, schedule):
    (result := loss()).backward()
    optimizer.step(), optimizer.zero_grad(set_to_none=False), schedule.step()
    return result


def steps_twice(loss, optimizer, schedule):
    first = clears_first(loss, optimizer, schedule)
    return first.detach() - clears_first(loss, optimizer, schedule).detach()


def reads_the_rate(loss, optimizer, schedule):
    return clears_first(loss, optimizer, schedule).detach() * schedule.get_last_lr()[0]


def reads_the_groups(loss, optimizer, schedule):
    return clears_first(loss, optimizer, schedule).detach() * optimizer.param_groups[0]["lr"]


def passes_a_closure(loss, optimizer, schedule):
    def closure():
        optimizer.zero_grad()
        (result := loss()).backward()
        return result

    return optimizer.step(closure)


REPLAYED = [clears_first, zeroes_in_place, steps_twice]
CHANGES = {
    "nothing": lambda model, optimizer: None,
    "frozen layer": lambda model, optimizer: model[0].requires_grad_(False),
    "new group": lambda model, optimizer: optimizer.param_groups[0]["params"].append(model[2].bias),
    "replaced parameter": lambda model, optimizer: setattr(
        model[0], "bias", nn.Parameter(model[0].bias.detach() * 2)
    ),
    "step hook": lambda model, optimizer: optimizer.register_step_post_hook(
        lambda *_: setattr(model[1], "alpha", model[1].alpha + 1)
    ),
}


@pytest.mark.parametrize(
    ("step", "change"),
    [
        *((step, "nothing") for step in (*REPLAYED, reads_the_rate, reads_the_groups)),
        (passes_a_closure, "nothing"),
        *((steps_twice, change) for change in list(CHANGES)[1:]),
    ],
)
def test_an_optimizer_and_a_scheduler_inside_do_as_in_one_process(threads, step, change):
    def train(model, place, compile_):
        optimizer = torch.optim.Adam([*model.parameters()][:-1], 0.1)
        schedule = lr_scheduler.StepLR(optimizer, 5, 0.5)
        whole, runs = compile_(
            lambda x: step(lambda: model(x).square().mean(), optimizer, schedule)
        )
        seen = []
        for turn, x in enumerate(batches):
            if turn == 4:
                CHANGES[change](model, optimizer)
            seen.append(whole(place(x.clone())).detach())
        return regent.gather((seen, [(p.detach(), p.grad) for p in model.parameters()])), len(runs)

    plain = nn.Sequential(nn.Linear(3, 4), nn.ELU(), nn.Linear(4, 2)).double()
    batches = torch.randn(8, 4, 3, dtype=torch.float64)
    model = regent.parallelize(copy.deepcopy(plain), threads)
    found, runs = train(model, lambda x: regent.distribute(x, threads, dp=regent.S(0)), counted)
    assert_close(found, train(plain, lambda x: x, eagerly)[0])
    if change == "nothing":
        assert runs == (2 if step in REPLAYED else 8)


# Each of these steps a schedule that changes nothing until after the call has been recorded.


def reads_a_group_by_another_name(optimizer):
    schedule, group = lr_scheduler.StepLR(optimizer, 5), optimizer.param_groups[0]
    return lambda: (optimizer.step(), schedule.step(), group["lr"])[-1]


def steps_only_the_schedule(optimizer):
    schedule = lr_scheduler.StepLR(optimizer, 5)
    return lambda: (schedule.step(), optimizer.param_groups[0]["lr"])[-1]


def reads_a_rate_that_is_a_tensor(optimizer):
    rate = optimizer.param_groups[0]["lr"] = torch.tensor(0.1)
    schedule = lr_scheduler.StepLR(optimizer, 5)
    return lambda: (schedule.step(), rate.item())[-1]


def reads_what_the_schedule_s_function_writes(optimizer):
    state = {}

    def factor(step):
        state["phase"] = step // 5
        return 1.0

    schedule = lr_scheduler.LambdaLR(optimizer, factor)
    return lambda: (schedule.step(), state["phase"])[-1]


def reads_a_slice_that_the_schedule_s_function_writes(optimizer):
    phases = []

    def factor(step):
        phases[: len(phases)] = [step // 5]
        return 1.0

    schedule = lr_scheduler.LambdaLR(optimizer, factor)
    return lambda: (schedule.step(), phases[0])[-1]


def catches_the_end_of_the_schedule(optimizer):
    schedule = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=5)

    def step():
        try:
            schedule.step()
        except ValueError:
            return 0.0
        return 1.0

    return step


@pytest.mark.parametrize(
    "make",
    [
        reads_a_group_by_another_name,
        steps_only_the_schedule,
        reads_a_rate_that_is_a_tensor,
        reads_what_the_schedule_s_function_writes,
        reads_a_slice_that_the_schedule_s_function_writes,
        catches_the_end_of_the_schedule,
    ],
)
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
def test_the_code_after_a_scheduler_sees_what_it_did(threads, make):
    def values(compile_):
        optimizer = torch.optim.SGD([regent.distribute(torch.ones(2), threads)], 0.1)
        step, _ = compile_(make(optimizer))
        return [step() for _ in range(7)]

    expected = values(eagerly)
    assert values(counted) == expected
    assert expected[0] != expected[-1]


def test_an_optimizer_steps_on_the_stream_that_was_active(threads):
    stream = regent.Stream("training")
    with stream.activate():
        weight = regent.distribute(torch.zeros(2), threads).requires_grad_()
    optimizer = torch.optim.SGD([weight], 1.0)

    def step():
        with stream.activate():
            weight.sum().backward()
            optimizer.step(), optimizer.zero_grad()

    step, runs = counted(step)
    for _ in range(5):
        step()
    with stream.activate():
        assert (weight.tolist(), len(runs)) == ([-5, -5], 2)
