"""Training steps of a tensor-parallel MLP and of a small GPT-2."""

import functools
import itertools

import torch

from benchmarks.workloads.timing import WARM_UP_STEPS, timed_steps


def _steps(engine, optimizer, loss_of, batches):
    """Warm up, and return an iterator that takes a step for each loss that it yields."""

    @engine.compile
    def step(batch):
        optimizer.zero_grad()
        loss = loss_of(batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    steps = map(step, batches)
    for _ in range(WARM_UP_STEPS):
        next(steps)
    return steps


def _measure(engine, steps, count):
    """Only the last loss is read, after the clocks have stopped."""

    def work():
        *_, loss = itertools.islice(steps, count)
        return loss

    figures, loss = timed_steps(engine, work, count)
    return figures | {"loss": engine.mean_over_ranks(loss.item())}


@functools.cache
def _mlp_steps(engine):
    torch.manual_seed(0)
    mlp = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 64))
    data = torch.randn(16, 2, 32, 64)
    model, replicate = engine.tensor_parallel(mlp)
    batches = itertools.cycle([(replicate(x), replicate(y)) for x, y in data])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return _steps(engine, optimizer, lambda xy: (model(xy[0]) - xy[1]).square().mean(), batches)


def mlp_step(engine, count):
    return _measure(engine, _mlp_steps(engine), count)


def _gpt2(length, dropout):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 4096, "n_positions": length, "n_embd": 384, "n_layer": 4, "n_head": 6}
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    return GPT2LMHeadModel(
        GPT2Config(**sizes, **rates, use_cache=False, bos_token_id=0, eos_token_id=0)
    )


@functools.lru_cache(maxsize=1)
def _gpt2_steps(engine, length, fully_shard, dropout):
    gpt2 = _gpt2(length, dropout)
    # Small tokens are commoner, so that there is something to learn and a wrong step shows.
    data = (torch.rand(16, 8, length) ** 4 * gpt2.config.vocab_size).long()
    model = engine.data_parallel(gpt2, gpt2.transformer.h, fully_shard)
    batches = map(engine.split_rows, itertools.cycle(data))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    return _steps(engine, optimizer, lambda batch: model(batch, labels=batch).loss, batches)


def gpt2_step(engine, count, length, fully_shard, dropout):
    return _measure(engine, _gpt2_steps(engine, length, fully_shard, dropout), count)
