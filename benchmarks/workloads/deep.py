"""The deep step: the stock training loop, on a model so narrow that its kernels take no time."""

import functools
import itertools
import statistics

import torch

from benchmarks.workloads.timing import WARM_UP_STEPS, timed_steps

ROWS, LENGTH, VOCABULARY, IGNORED = 4, 8, 64, -100


def _transformer(name, layers):
    """The model and its blocks. BERT keeps its default dropout of 0.1."""
    from transformers import BertConfig, BertForMaskedLM, LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "max_position_embeddings": 128,
    }
    if name == "llama":
        llama = LlamaForCausalLM(LlamaConfig(**sizes, use_cache=False))
        return llama, llama.model.layers
    bert = BertForMaskedLM(BertConfig(**sizes))
    return bert, bert.bert.encoder.layer


def padded_batch(length, generator):
    """One full row, and others that end at random places before it does."""
    ends = torch.randint(length // 2, length, (ROWS, 1), generator=generator)
    ends[0] = length
    padding = torch.arange(length) >= ends
    # Small tokens are commoner, so that there is something to learn and a wrong step shows.
    tokens = 1 + (torch.rand(ROWS, length, generator=generator) ** 4 * (VOCABULARY - 1)).long()
    return {
        "input_ids": tokens.masked_fill(padding, 0),
        "attention_mask": (~padding).long(),
        "labels": tokens.masked_fill(padding, IGNORED),
    }


class Trainer:
    """A model that is "dp", "fsdp" or "tp" on an engine, with its optimizer and data."""

    def __init__(self, engine, name, parallelism, layers):
        self._engine, self._splits_rows = engine, parallelism != "tp"
        self._first_target = 1 if name == "llama" else 0  # Nothing predicts a causal first token.
        self._generator = torch.Generator().manual_seed(0)
        self.new_lengths = itertools.count(LENGTH + 1)

        model, blocks = _transformer(name, layers)
        if self._splits_rows:
            model = engine.data_parallel(model, blocks, fully_shard=parallelism == "fsdp")
            self._place = engine.split_rows
        else:
            model, self._place = engine.tensor_parallel_transformer(model, blocks)
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)

        def step(batch, weight):
            loss = model(**batch).loss
            if weight is not None:
                loss = loss * weight
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            return loss

        self._step = engine.compile(step)

    def load(self, length):
        """The arguments of the next `step`. Making them is a data loader's work, and not timed."""
        batch = padded_batch(length, self._generator)
        targets = (batch["labels"][:, self._first_target :] != IGNORED).sum(1)
        return batch, self._engine.loss_weight(targets) if self._splits_rows else None

    def step(self, batch, weight):
        placed = {name: self._place(tensor) for name, tensor in batch.items()}
        return self._step(placed, weight).item()


@functools.lru_cache(maxsize=1)
def _warm_trainer(engine, name, parallelism, layers):
    trainer = Trainer(engine, name, parallelism, layers)
    for _ in range(WARM_UP_STEPS):
        trainer.step(*trainer.load(LENGTH))
    return trainer


def deep_step(engine, count, model, parallelism, layers, new_lengths=False):
    """`count` steps and their mean loss. With `new_lengths`, each is longer than any before."""
    trainer = _warm_trainer(engine, model, parallelism, layers)
    loaded = [
        trainer.load(next(trainer.new_lengths) if new_lengths else LENGTH) for _ in range(count)
    ]
    figures, losses = timed_steps(engine, lambda: [trainer.step(*each) for each in loaded], count)
    return figures | {"loss": engine.mean_over_ranks(statistics.fmean(losses))}
