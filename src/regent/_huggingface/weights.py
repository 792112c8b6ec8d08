"""Load safetensors files into any module, through Transformers' conversions if it has some."""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from regent._checkpoint.safetensors_files import StoredWeight, read_headers
from regent._checkpoint.weights import Contents, Unmatched, fill
from regent._parallel.deferred.assembly import as_source
from regent._parallel.deferred.tensor import recipe_of
from regent._parallel.sources import TensorSource
from regent._tensor.activation import Activation


def load_weights(module: nn.Module, path: str | os.PathLike[str], strict: bool = True) -> Unmatched:
    """Fill the parameters and buffers of `module` from safetensors files, and wait for that.

    Values are converted to the module's dtypes, and a tied weight may be stored under any one of
    its names. A Transformers model takes its published files as well as its own ``state_dict``.

    Args:
        path: A file, an index of several, or a folder that has either. The workers must see it
            at the same absolute path.
        strict: Whether missing and unexpected names are errors. Wrong shapes always are, and so
            are different values for one tied weight, and quantisation scales that have no place.

    Returns:
        The names that were skipped, as ``missing_keys`` and ``unexpected_keys``.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"load_weights takes an nn.Module, got {type(module).__name__}")
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    with torch.no_grad(), Activation(None):
        stored = read_headers(Path(path).expanduser().absolute())
        contents = Contents(
            path,
            stored,
            _converted(module, stored) if isinstance(module, base) else stored,
            getattr(module, "base_model_prefix", ""),
            getattr(module, "_keys_to_ignore_on_load_unexpected", None) or (),
        )
        return fill(module, contents, strict)


def _converted(model: Any, stored: Mapping[str, StoredWeight]) -> Mapping[str, TensorSource]:
    """By the model's names. What has no place in it keeps the name that it is stored under."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    own, transforms = model.state_dict(), get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    sources: dict[str, TensorSource] = {}
    fused: dict[str, Any] = {}
    for key in sorted(stored, key=loading.dot_natural_key):  # Experts are stacked in this order.
        name, pattern = loading.rename_source_key(
            key, renamings, converters, model.base_model_prefix, own
        )
        if name not in own or pattern is None:
            is_free = name in own and name not in sources and name not in stored
            sources[name if is_free else key] = stored[key]
        elif stored[key].is_quantised:
            raise ValueError(f"{key} is quantised. Load it with regent.from_pretrained.")
        else:
            fused[name] = fused.get(name) or copy.deepcopy(by_pattern[pattern])
            fused[name].add_tensor(name, key, pattern, stored[key].deferred())
    if fused and stored.keys() <= own.keys():
        shapes = {name: torch.empty(t.shape, device="meta") for name, t in own.items()}
        if not stored.keys() <= loading.revert_weight_conversion(model, shapes).keys():
            return stored  # A state dict, since the published files have other names.
    for name, converter in fused.items():
        try:
            results = converter.convert(name, model=model, config=model.config)
        except RuntimeError as error:
            raise ValueError(f"the stored parts of {name} do not fit together: {error}") from error
        for target, value in results.items():
            tensor = value[0] if isinstance(value, list) else value
            sources[target] = as_source(target, recipe_of(tensor))
    return sources
