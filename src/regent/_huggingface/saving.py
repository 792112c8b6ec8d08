"""Have ``save_pretrained`` convert a sharded model's weights without moving them.

It splits fused experts and undoes renamings before it writes anything, which on remote tensors
would replicate the model. So it is given deferred tensors, on which that costs nothing, and each
result is fetched as its file is written.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import torch

from regent._checkpoint.live_tensors import source_of
from regent._checkpoint.publishing import publishing
from regent._checkpoint.saving import skips_saving
from regent._parallel.deferred.tensor import DeferredTensor, from_source
from regent._parallel.shard_loading import memory_of
from regent._tensor.activation import Activation
from regent._tensor.tensor import WrapperTensor


def _deferred(state: Mapping[str, Any]) -> dict[str, Any]:
    """Tied weights stay tied."""
    made: dict[Hashable, torch.Tensor] = {}
    result = dict(state)
    for key, tensor in state.items():
        if isinstance(tensor, WrapperTensor):
            if (memory := memory_of(tensor)) not in made:
                made[memory] = from_source(source_of(key, tensor), tensor.dtype)
            result[key] = made[memory]
    return result


def patch(modeling_utils: Any) -> None:
    original = modeling_utils.PreTrainedModel.save_pretrained
    signature = inspect.signature(original)

    @functools.wraps(original)
    def save_pretrained(model: torch.nn.Module, *args: object, **kwargs: object) -> object:
        call = signature.bind(model, *args, **kwargs)
        state = call.arguments.get("state_dict")
        tensors = model.parameters() if state is None else state.values()
        if not any(isinstance(tensor, WrapperTensor | DeferredTensor) for tensor in tensors):
            return original(model, *args, **kwargs)
        folder = Path(call.arguments["save_directory"]).absolute()
        if skips_saving((model, state), folder):
            return None
        if call.arguments.get("push_to_hub"):  # The folder's name is the repository's by default.
            call.arguments["kwargs"] = {"repo_id": folder.name} | call.arguments.get("kwargs", {})
        with Activation(None), publishing(folder) as call.arguments["save_directory"]:
            call.arguments["state_dict"] = _deferred(model.state_dict() if state is None else state)
            return original(*call.args, **call.kwargs)

    modeling_utils.PreTrainedModel.save_pretrained = save_pretrained
