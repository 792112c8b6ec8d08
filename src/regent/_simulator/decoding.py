"""End Hugging Face's ``generate`` on a simulated mesh.

It reads from a tensor whether it has finished, and a simulated read always says no.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch

#: What Hugging Face generates when it is given no length.
_DEFAULT_NEW_TOKENS = 20


class _Finished(Exception):
    """Carries the tokens out of the loop."""


def generate_in_full(module: Any, /, *args: object, **kwargs: Any) -> Any:
    """As ``module.generate``, where no sequence ends before the greatest length."""

    def setting(name: str) -> Any:
        configs = (kwargs.get("generation_config"), *args[1:2], module.generation_config)
        values = (kwargs.get(name), *(getattr(config, name, None) for config in configs))
        return next((value for value in values if value is not None), None)

    if setting("return_dict_in_generate") or (setting("num_beams") or 1) > 1 or setting("streamer"):
        raise NotImplementedError(
            "generate cannot be simulated with num_beams, return_dict_in_generate or a streamer"
        )
    most, length, made = setting("max_new_tokens"), setting("max_length"), itertools.count(1)

    def criterion(tokens: torch.Tensor, scores: Any, **others: Any) -> bool:
        is_full = next(made) >= (most or _DEFAULT_NEW_TOKENS)
        if is_full if most or not length else tokens.shape[-1] >= length:
            raise _Finished(tokens)
        return False

    kwargs["stopping_criteria"] = [*(kwargs.get("stopping_criteria") or ()), criterion]
    try:
        return type(module).generate(module, *args, **kwargs)
    except _Finished as finished:
        return finished.args[0]
