"""PEFT on a sharded model, and generation."""

import copy

import pytest
import torch

import regent
from regent._launch.engine import Engine
from tests.huggingface.models import (
    Causal,
    close,
    language_model,
    padded_batch,
    step,
    weights,
    with_lora,
)


@pytest.fixture
def base(tmp_path):
    language_model().save_pretrained(tmp_path)
    return tmp_path


def adapted(model, **options):
    torch.manual_seed(1)
    return with_lora(model, init_lora_weights=False, **options)


@pytest.mark.parametrize(
    "options", [{}, {"use_dora": True}, {"modules_to_save": ["norm"]}], ids=str
)
@pytest.mark.parametrize("order", ["before", "after"])
def test_adapters_train_merge_and_switch_off_as_in_one_process(threads, base, order, options):
    how = {"plan": regent.plans.auto(), "fully_shard": "dp", "data_parallel": "dp"}
    if order == "after":
        model = adapted(regent.from_pretrained(base, threads, **how), **options)
    else:
        model = adapted(regent.from_pretrained(base, None), **options)
        regent.parallelize(model, threads, **how)
    expected, batch = adapted(Causal.from_pretrained(base), **options), padded_batch()

    def outcomes(model):
        trained = step(model, batch)
        with model.disable_adapter():
            disabled = model(**batch).loss.item()
        merged = model.merge_and_unload()
        return trained, disabled, weights(merged), merged(**batch).loss.item()

    close(outcomes(model), outcomes(expected))


def test_frozen_weights_have_no_gradient_traffic(threads, base):
    model = adapted(regent.from_pretrained(base, threads, fully_shard="dp", data_parallel="dp"))
    loss = model(**padded_batch()).loss
    with regent.explain() as report:
        loss.backward()
    reduced = sum(event.bytes for event in report if event.kind != "all_gather")
    assert 0 < reduced <= 4 * model.num_parameters(only_trainable=True)


@pytest.mark.parametrize("fits", [True, False])
def test_generate_gathers_the_model_once_if_it_fits(grid, monkeypatch, fits):
    if not fits:
        monkeypatch.setattr(Engine, "free_memory", lambda self, place: 1000)
    model, ids = language_model().eval(), padded_batch()["input_ids"]
    placed = copy.deepcopy(model)
    regent.parallelize(placed, grid, regent.plans.auto(), "dp", data_parallel="dp")
    options = {"do_sample": False, "return_dict_in_generate": True}

    def gathers(count):
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        with regent.explain() as report:
            output = placed.generate(ids, **options, **lengths)
        close(regent.gather(output.sequences), model.generate(ids, **options, **lengths).sequences)
        keys = output.cache.layers[0].keys
        assert regent.type_of(keys) == {"dp": regent.S(0), "tp": regent.S(1)}
        return sum(event.count for event in report if "fully sharded" in event.reason)

    assert (gathers(2) == gathers(5) > 0) == fits
    assert not any(block.cache._copies for block in placed.forward._context.schedule.blocks)
