"""Five small models, how each can be spread, and the comparison with one process.

Batches are padded, some labels are ignored, and few sizes divide by two or three.
"""

import contextlib
import copy
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import regent
from regent import R, S
from regent._tensor.sharded.planner import GlobalCall

VOCABULARY = 61


def gpt2():
    sizes = {"n_embd": 24, "n_inner": 35, "n_layer": 2, "n_head": 4, "n_positions": 17}
    dropout = {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}
    config = hf.GPT2Config(
        vocab_size=VOCABULARY, bos_token_id=1, eos_token_id=2, **sizes, **dropout
    )
    return hf.GPT2LMHeadModel(config)


def llama(layers=2):
    sizes = {"hidden_size": 24, "intermediate_size": 35, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 6}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=VOCABULARY, **sizes, **heads))


def bert():
    sizes = {"hidden_size": 24, "intermediate_size": 35, "max_position_embeddings": 17}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 3}
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return hf.BertForMaskedLM(hf.BertConfig(vocab_size=VOCABULARY, **sizes, **counts, **dropout))


def resnet():
    sizes = {"embedding_size": 5, "hidden_sizes": [7, 9], "depths": [1, 1]}
    return hf.ResNetForImageClassification(
        hf.ResNetConfig(layer_type="basic", num_labels=5, **sizes)
    )


class Experts(nn.Module):
    """Each token goes to two of five experts, as far as those have room."""

    def __init__(self, width, hidden=11, count=5, capacity=13):
        super().__init__()
        self.capacity = capacity
        self.router = nn.Linear(width, count)
        self.up = nn.Parameter(torch.randn(count, width, hidden) / 4)
        self.down = nn.Parameter(torch.randn(count, hidden, width) / 4)
        self.dispatch = nn.Identity()

    def forward(self, x):
        tokens = x.flatten(0, 1)
        scores = self.router(tokens).softmax(-1)
        weights, chosen = scores.topk(2)
        gates = torch.zeros_like(scores).scatter(1, chosen, weights)
        queue = (gates > 0).cumsum(0) * (gates > 0)
        seats = (queue[..., None] == torch.arange(1, self.capacity + 1)).to(x.dtype)
        inputs = self.dispatch(torch.einsum("tec,td->ecd", seats, tokens))
        outputs = F.gelu(inputs @ self.up) @ self.down
        mixed = torch.einsum("tec,ecd->td", seats * gates[..., None], outputs)
        return mixed.view_as(x), scores.mean(0).square().sum()


class Mixture(nn.Module):
    def __init__(self, width=10):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.layers = nn.ModuleList(Experts(width) for _ in range(2))
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, input_ids, attention_mask, labels):
        x, imbalance = self.embedding(input_ids) * attention_mask[..., None], 0
        for layer in self.layers:
            mixed, extra = layer(x)
            x, imbalance = x + mixed, imbalance + extra
        loss = F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())
        return SimpleNamespace(loss=loss + imbalance / 10)


def text(rows=5, length=7):
    mask = torch.arange(length) < torch.tensor([length, 3, 5, 2, length - 1])[:rows, None]
    tokens = torch.randint(3, VOCABULARY, (rows, length)) * mask
    labels = tokens.masked_fill(~mask, -100)
    labels[0, :3] = -100
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


def images():
    pixels = torch.randn(5, 3, 19, 17, dtype=torch.float64)
    return {"pixel_values": pixels, "labels": torch.tensor([1, -100, 4, 0, 2])}


def over(axis, placements):
    return {glob: {axis: placement} for glob, placement in placements.items()}


def bert_plan(between):
    columns = ("query", "key", "value", "intermediate.dense")
    return over(
        "tp",
        {
            **{f"*.{name}.*": S(0) for name in columns},
            "*.output.dense.weight": S(1),
            "*.word_embeddings.weight": S(0),
            "*.attention.self:input": R,
            "*.intermediate:input": R,
            "*.output.dense:output": between,
            "*.embeddings:output": between,
        },
    )


@dataclass
class Model:
    build: Callable
    batch: Callable
    plans: dict


CHANNELS = {"*.layer.0.convolution.weight": S(0), "*.layer.1.convolution.weight": S(1)}
CHANNELS |= {f"*.layer.0.normalization.{name}": S(0) for name in ("weight", "bias", "running_*")}
EXPERTS = {"*.up": S(0), "*.down": S(0), "*.dispatch:output": S(0)}
MODELS = {
    "gpt2": Model(
        gpt2,
        text,
        {"tensor": regent.plans.gpt2(), "sequence": regent.plans.gpt2(sequence_parallel=True)},
    ),
    "llama": Model(
        llama,
        text,
        {"tensor": regent.plans.llama(), "sequence": regent.plans.llama(sequence_parallel=True)},
    ),
    "bert": Model(bert, text, {"tensor": bert_plan(R), "sequence": bert_plan(S(1))}),
    "resnet": Model(resnet, images, {"tensor": over("tp", CHANNELS)}),
    "mixture": Model(
        Mixture,
        text,
        {"tensor": over("tp", {"*.up": S(2), "*.down": S(1)}), "expert": over("tp", EXPERTS)},
    ),
}


def ways(name):
    """Each parallelism alone, and each plan with data parallelism and with full sharding."""
    plans = MODELS[name].plans
    return [
        *plans,
        *(f"{p}{batch}" for batch in ("data", "full") for p in ("", *(f"{p}+" for p in plans))),
    ]


def gradients(module):
    return {name: parameter.grad for name, parameter in module.named_parameters()}


def assert_same(actual, expected, **tolerances):
    assert_close(regent.gather(actual), expected, **tolerances)


@contextlib.contextmanager
def only_rules():
    """Fail if an operator that is planned in the block is decomposed or gathered."""
    lacking, plan = set(), GlobalCall._without_rule

    def record(call):
        lacking.add(str(call._schema))
        return plan(call)

    with mock.patch.object(GlobalCall, "_without_rule", record), regent.explain() as report:
        yield
    assert lacking | {event.reason for event in report if event.kind == "fallback"} == set()


def check(mesh, name, way):
    """One step on `mesh` gives one process's loss, gradients and buffers."""
    model, parts = MODELS[name], way.split("+")
    reference, batch = model.build().double(), model.batch()
    with torch.no_grad():  # Zero biases and unit scales would hide a term that is counted twice.
        for parameter in reference.parameters():
            parameter.add_(torch.randn_like(parameter) / 10)
    plan, stored = model.plans.get(parts[0]), "dp" if "full" in parts else None
    module = regent.parallelize(copy.deepcopy(reference), mesh, plan, fully_shard=stored)
    rows = S(0) if parts[-1] in ("data", "full") else R
    with only_rules():
        loss = module(**regent.distribute(batch, mesh, dp=rows)).loss
        loss.backward()
    expected = reference(**batch).loss
    expected.backward()

    assert_same(loss, expected)
    assert_same(gradients(module), gradients(reference))
    assert_same(dict(module.named_buffers()), dict(reference.named_buffers()))
    for parameter in module.parameters():
        assert regent.type_of(parameter.grad) == regent.type_of(parameter)
