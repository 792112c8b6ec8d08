"""Real models from the Hub load, give Transformers' logits, take a step, and reload in it."""

import pytest
import torch
import transformers

import regent
from tests.huggingface.models import identical, padded_batch, weights


def text():
    return padded_batch() | {"input_ids": torch.randint(1000, 9000, (4, 12))}


def images():
    return {"pixel_values": torch.randn(2, 3, 224, 224), "labels": torch.tensor([3, 700])}


def speech():
    return {"input_features": torch.randn(2, 80, 3000), "labels": text()["input_ids"][:2]}


def rarely(*values):
    return pytest.param(*values, marks=pytest.mark.downloads)


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("name", "make_batch"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", text),
        ("distilbert/distilgpt2", text),
        rarely("google/flan-t5-small", text),
        rarely("google-bert/bert-base-uncased", text),
        rarely("google/vit-base-patch16-224", images),
        rarely("openai/whisper-tiny", speech),
    ],
)
def test_a_published_model(grid, tmp_path, name, make_batch):
    how = {"fully_shard": "dp", "data_parallel": "dp", "dtype": torch.float32}
    model, batch = regent.from_pretrained(name, grid, regent.plans.auto(), **how), make_batch()
    plain = getattr(transformers, type(model).__name__).from_pretrained(name, dtype=torch.float32)
    identical(weights(model), dict(plain.state_dict()))

    def step(model):
        (output := model(**batch)).loss.backward()
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        torch.optim.SGD(model.parameters(), 1e-4).step()
        return regent.gather((output.logits.detach(), gradients))

    (logits, gradients), (expected_logits, expected) = step(model), step(plain)
    assert (logits - expected_logits).abs().max() <= 1e-4 * expected_logits.abs().max()
    errors = [(a - b).norm() for a, b in zip(gradients, expected, strict=True)]
    assert torch.stack(errors).norm() <= 1e-3 * torch.nn.utils.get_total_norm(expected)

    model.save_pretrained(tmp_path)
    identical(dict(type(plain).from_pretrained(tmp_path).state_dict()), weights(model))
