"""Ready plans for `regent.parallelize`. A plan is a plain dict, to use as it is or to add to."""

from regent._huggingface.plans import auto, gpt2, llama

__all__ = ["auto", "gpt2", "llama"]
