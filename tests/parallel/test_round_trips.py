"""A stock model's step on a padded or packed batch waits for nothing, and repeats its commands."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

import regent
from regent import R, S

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
BERT_PLAN = {
    **{f"*.{n}.{p}": {"tp": S(0)} for n in ("query", "key", "value") for p in ("weight", "bias")},
    "*.attention.output.dense.weight": {"tp": S(1)},
    "*.attention.output.dense:output": {"tp": R},
}


def llama():
    config = transformers.LlamaConfig(**SIZES, num_attention_heads=2, use_cache=False)
    return transformers.LlamaForCausalLM(config), regent.plans.llama()


def bert():
    config = transformers.BertConfig(**SIZES, num_attention_heads=2)
    return transformers.BertForMaskedLM(config).eval(), BERT_PLAN


def padded():
    ids, mask = torch.randint(1, 32, (4, 8)), torch.arange(8) < torch.randint(2, 8, (4, 1))
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def packed():
    ids, positions = torch.randint(1, 32, (4, 8)), torch.arange(8) % torch.randint(2, 8, (4, 1))
    return {"input_ids": ids, "position_ids": positions, "labels": ids.clone()}


@pytest.mark.parametrize("mode", ["replicated", "fully sharded", "tensor parallel", "plain batch"])
@pytest.mark.parametrize(("build", "batch"), [(llama, padded), (llama, packed), (bert, padded)])
def test_a_step_makes_no_round_trip(threads, build, batch, mode):
    reference, plan = build()
    options = {
        "fully sharded": {"fully_shard": "dp"},
        "tensor parallel": {"plan": plan},
        "plain batch": {"data_parallel": "dp"},
    }
    model = regent.parallelize(copy.deepcopy(reference), threads, **options.get(mode, {}))
    history = [threads.stats()]
    for _ in range(6):  # By the last two, backward is replayed.
        plain = batch()
        given = plain if mode == "plain batch" else regent.distribute(plain, threads, dp=S(0))
        model.zero_grad()
        (loss := model(**given).loss).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        history.append(threads.stats())
    first, *_, a, b, c = history
    assert (c["round_trips"], c["plan_misses"]) == (first["round_trips"], a["plan_misses"])
    assert c["ops"] - b["ops"] == b["ops"] - a["ops"]
    (expected := reference(**plain).loss).backward()
    expected_norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
    assert_close(regent.gather([loss, norm]), [expected, expected_norm])


def test_a_grouped_product_in_float32_runs_on_shards_without_waiting(threads):
    x, experts = torch.randn(6, 8), torch.randn(2, 8, 16)
    ends = torch.tensor([2, 6], dtype=torch.int32)
    placed, before = regent.distribute(experts, threads, tp=S(2)), threads.stats()
    result = torch._grouped_mm(x, placed, ends)
    assert all(threads.stats()[name] == before[name] for name in ("round_trips", "collectives"))
    assert_close(regent.gather(result), torch._grouped_mm(x, experts, ends))
