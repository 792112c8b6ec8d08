"""Small stock models, and what the tests of this folder do with them."""

import collections
import functools

import peft
import torch
import transformers

import regent

Causal = transformers.AutoModelForCausalLM
SIZES = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "initializer_range": 0.1,
}

identical = functools.partial(torch.testing.assert_close, rtol=0, atol=0)
close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


def language_model(kind="llama", **options):
    return Causal.from_config(transformers.AutoConfig.for_model(kind, **SIZES | options))


def with_lora(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", **options))


def padded_batch():
    ids = torch.randint(3, 90, (4, 12))
    mask = (torch.arange(12) < torch.tensor([[12], [9], [8], [7]])).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def weights(model):
    return regent.gather(dict(model.state_dict()))


def step(model, batch):
    """The loss and the gradients."""
    (loss := model(**batch).loss).backward()
    return regent.gather((loss.detach(), {name: p.grad for name, p in model.named_parameters()}))


def traffic(mesh, function):
    """How many collectives of each kind `function` makes, and its result."""
    before = collections.Counter(mesh.stats()["collectives"])
    result = function()
    return collections.Counter(mesh.stats()["collectives"]) - before, result
