"""Ready plans for `regent.parallelize`. Each is a plain dict, to use as it is or to add to."""

from regent._huggingface.plans import gpt2, llama

__all__ = ["gpt2", "llama"]
