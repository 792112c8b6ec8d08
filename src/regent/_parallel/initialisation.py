"""Give a module that was built without data the values that its constructor asked for.

A tensor whose value is not known gets none, and raises if it is used before it is filled.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import nn

from regent import _torch
from regent._launch.engine import engine_of
from regent._parallel.deferred.assembly import as_source, check_sources, is_stored
from regent._parallel.deferred.graph import Recipe, compute_on_cpu, compute_on_mesh, replay_context
from regent._parallel.deferred.reconstruction import reconstruct
from regent._parallel.deferred.tensor import DeferredTensor, has_values, recipe_of
from regent._parallel.plan_reading import NamedTensors
from regent._parallel.shard_loading import TensorLoad, load_with_progress
from regent._tensor import uninitialised
from regent._tensor.places import Place
from regent._tensor.sharded.global_tensors import scatter
from regent._tensor.tensor import WrapperTensor, place_of, sharding_of

_FILL = (
    "Load it with regent.load_weights, regent.checkpoint.load or load_state_dict, or overwrite all "
    "of it at once, as the functions of nn.init do."
)
_UNKNOWN = (
    "it was made on the meta device, so what its constructor would have put there is not known. "
    f"{_FILL} Or build the model under regent.deferred_init(), in place of torch.device('meta')."
)
_EMPTY = f"its constructor left it empty. {_FILL}"

#: What a tensor is to hold, or else why that is not known.
Source = Recipe | torch.Tensor | str


def initial_values(module: nn.Module, tensors: NamedTensors, place: Place) -> dict[str, Source]:
    """Before they are placed: where each of `tensors` that has no data is to get its values."""
    return engine_of(place).fill(lambda: _sources(module, tensors)) or {}


def _sources(module: nn.Module, tensors: NamedTensors) -> dict[str, Source]:
    with _torch.suspend_modes(), torch.inference_mode(False):
        known = reconstruct(module)
    sources: dict[str, Source] = {}
    for name, tensor in tensors.items():
        value = known.get(id(tensor), tensor)
        if isinstance(value, DeferredTensor):
            is_scratch = value is tensor and not isinstance(tensor, nn.Parameter)
            sources[name] = recipe_of(value) if has_values(value) or is_scratch else _EMPTY
        elif value is None or value.is_meta:
            sources[name] = _UNKNOWN
        elif value is not tensor:
            sources[name] = value.detach()
    check_sources(source for source in sources.values() if isinstance(source, Recipe))
    return sources


def initialise(module: nn.Module, tensors: NamedTensors, sources: Mapping[str, Source]) -> None:
    """After they are placed: fill `tensors`, each rank computing its own shards."""
    records = [vars(tensor).pop("_record", None) for tensor in tensors.values()]
    if any(records):
        _compute_attributes(module)
    loads = []
    for name, tensor in tensors.items():
        if (source := sources.get(name)) is None:
            continue
        assert isinstance(tensor, WrapperTensor)
        if isinstance(source, Recipe) and is_stored(source):
            loads.append(TensorLoad(tensor, as_source(name, source)))
        elif isinstance(source, Recipe):
            compute_on_mesh(source, tensor)
        elif isinstance(source, torch.Tensor):
            with replay_context():
                tensor.copy_(scatter(source, place_of(tensor), sharding_of(tensor)))
        elif tensor.numel():
            uninitialised.mark(tensor, f"{name} has no values yet: {source}")
    if loads:
        with replay_context():
            load_with_progress("reading weights", loads)


def _compute_attributes(module: nn.Module) -> None:
    """Tensors that are neither parameters nor buffers stay on the controller, as plain ones do."""
    found = {
        id(leaf): leaf
        for owner in module.modules()
        for name, value in vars(owner).items()
        if name not in _torch.MODULE_BOOKKEEPING
        for leaf in _torch.tree_leaves(value)
        if isinstance(leaf, DeferredTensor) and not leaf.requires_grad
    }
    if not found:
        return
    values = compute_on_cpu([recipe_of(tensor) for tensor in found.values()])
    plain = {key: value.to(found[key].device) for key, value in zip(found, values, strict=True)}
    for owner in module.modules():
        for name, value in vars(owner).items():
            if any(id(leaf) in plain for leaf in _torch.tree_leaves(value)):
                vars(owner)[name] = _torch.tree_map(lambda t: plain.get(id(t), t), value)
