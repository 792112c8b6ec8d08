"""Compiled training equals eager training from the same seed."""

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import regent


def train(mesh, compile_, fully_shard, checkpointing):
    """With dropout, AdamW, a schedule, clipping and two microbatches a step."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    model.loss_type = "ForCausalLM"
    if checkpointing:
        model.gradient_checkpointing_enable()
    model = regent.parallelize(model, mesh, regent.plans.gpt2(), fully_shard)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=4)
    runs, seen = [], []

    @compile_
    def microbatch(batch):
        runs.append(None)
        loss = model(batch, labels=batch, use_cache=False).loss / 2
        loss.backward()
        return loss.detach()

    for _ in range(3):
        for batch in torch.randint(32, (2, 4, 8)):
            seen.append(regent.gather(microbatch(regent.distribute(batch, mesh, dp=regent.S(0)))))
        seen.append(regent.gather([parameter.grad for parameter in model.parameters()]))
        regent.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    return [*seen, regent.gather(list(model.parameters()))], len(runs)


@pytest.mark.parametrize(("fully_shard", "checkpointing"), [(None, False), ("dp", True)])
def test_losses_gradients_and_weights_are_identical(grid, fully_shard, checkpointing):
    eager, _ = train(grid, lambda function: function, fully_shard, checkpointing)
    compiled, runs = train(grid, regent.compile, fully_shard, checkpointing)
    torch.testing.assert_close(compiled, eager, rtol=0, atol=0)
    assert runs <= 3
