"""Token-by-token decoding."""

import functools
import itertools

import torch

from benchmarks.workloads.timing import timed_steps


@functools.cache
def _decoder(engine):
    """A tensor-parallel Llama, how to give it a tensor, and where the next new lengths start."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 688}
    config = LlamaConfig(**sizes, num_hidden_layers=4, num_attention_heads=8)
    llama = LlamaForCausalLM(config).eval()
    return *engine.tensor_parallel_transformer(llama, llama.model.layers), itertools.count(8)


@torch.no_grad()
def generation(engine, count, repeat):
    """Greedy decoding of `count` tokens with a cache of keys and values, reading each token.

    The prompt is not timed. It is longer than any earlier sequence, so every token meets a new
    length, unless the same tokens are generated once beforehand, to `repeat` them.
    """
    model, replicate, lengths = _decoder(engine)
    length, *_ = itertools.islice(lengths, count + 1)
    prompt = torch.randint(4096, (1, length), generator=torch.Generator().manual_seed(length))

    def advance(tokens, cache):
        output = model(tokens, cache=cache, use_cache=True)
        return output.logits[:, -1].argmax(-1, keepdim=True), output.cache

    def decode(token, cache):
        for _ in range(count):
            token, cache = advance(token, cache)
            yield token.item()

    for _ in range(1 + repeat):
        tokens = decode(*advance(replicate(prompt), None))
        figures, tokens = timed_steps(engine, functools.partial(list, tokens), count)
    # In place of a loss, a digest that contestants share only if they agree on every token.
    return figures | {"loss": hash(tuple(tokens)) % 2**48}
