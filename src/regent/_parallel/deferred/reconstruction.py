"""Work out what a plain meta model's constructors would have put in its tensors.

Nothing recorded them, so only two cases can be known. PyTorch's own layers fill themselves by
``reset_parameters``, and a Transformers model is a function of its config. Either holds only if the
module is not nested in another constructor, which may have written anything. And a tensor's version
tells whether the script has since written to it, or replaced it.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from regent import _torch
from regent._parallel.deferred.context import deferred_init
from regent._parallel.plan_reading import named_tensors

#: A tensor of the model, and one that has or defers its value. None if that is not known.
_InitialValues = Iterator[tuple[torch.Tensor, torch.Tensor | None]]


def reconstruct(module: nn.Module) -> dict[int, torch.Tensor | None]:
    """By id, for each tensor that the meta device left without values, those if they are known."""
    values: dict[int, torch.Tensor | None] = {}
    for tensor, value in _visit(module, False, set()):
        if values.setdefault(id(tensor), value) is not value:
            values[id(tensor)] = None  # The script tied it, and either layer may have made it.
    return values


def _visit(module: nn.Module, is_nested: bool, seen: set[tuple[int, bool]]) -> _InitialValues:
    if (id(module), is_nested) in seen or not _torch.holds_any(module, lambda t: t.is_meta):
        return
    seen.add((id(module), is_nested))
    if _follows_from_config(module):
        yield from _from_config(module, is_nested)
    elif not is_nested and _reset_of(module) and all(map(_is_torch_layer, module.modules())):
        yield from _from_resets(module)
    else:
        own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
        yield from ((tensor, None) for tensor in own if tensor.is_meta)
        for child in module.children():
            yield from _visit(child, is_nested or not _is_torch_layer(module), seen)


def _is_torch_layer(module: nn.Module) -> bool:
    return type(module).__init__.__module__.startswith("torch.nn.")


def _reset_of(module: nn.Module) -> Callable[[], object] | None:
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def _follows_from_config(module: nn.Module) -> bool:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    if not isinstance(module, base):
        return False
    constructor = type(module).__init__
    is_the_librarys = constructor.__module__.startswith("transformers.")
    return is_the_librarys or len(inspect.signature(constructor).parameters) == 2


def _writes(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else _torch.version(tensor)


def _is_as_built(tensor: torch.Tensor, fresh: torch.Tensor) -> bool:
    if tensor.shape != fresh.shape:
        return False
    if isinstance(tensor, nn.Parameter):
        return _writes(tensor) == _writes(fresh)
    return _writes(tensor) in (0, _writes(fresh))  # ``Module.to`` replaces a buffer.


def _from_resets(module: nn.Module) -> _InitialValues:
    tensors = {id(tensor): tensor for tensor in named_tensors(module).values()}
    with torch.device("cpu"), deferred_init():
        fresh = {key: torch.empty(t.shape, dtype=t.dtype) for key, t in tensors.items()}
        rebuilt = _torch.with_tensors(module, lambda tensor: fresh[id(tensor)])
        for child in reversed(list(rebuilt.modules())):  # A parent may refine its children's.
            if reset := _reset_of(child):
                reset()
    for key, tensor in tensors.items():
        if tensor.is_meta:
            yield tensor, fresh[key] if _is_as_built(tensor, fresh[key]) else None


def _from_config(model: Any, is_nested: bool) -> _InitialValues:
    """Within another model, only the buffers that no file stores, such as rotary frequencies."""
    untouched, values = {}, {}
    with contextlib.suppress(TypeError):  # Its constructor needs more than the config.
        with torch.device("meta"):
            untouched = named_tensors(type(model)(copy.deepcopy(model.config)))
        with torch.device("cpu"), deferred_init():
            values = named_tensors(type(model)(copy.deepcopy(model.config)))
    for name, tensor in named_tensors(model).items():
        is_as_built = name in values and _is_as_built(tensor, untouched[name])
        if tensor.is_meta:
            is_trusted = not is_nested or _torch.is_transient_buffer(model, name)
            yield tensor, values[name] if is_as_built and is_trusted else None
        elif (
            is_as_built and not untouched[name].is_meta and _writes(values[name]) > _writes(tensor)
        ):
            yield tensor, None  # ``torch.FloatTensor`` gave it memory, and nothing initialised it.
