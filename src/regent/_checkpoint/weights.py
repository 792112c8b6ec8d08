"""Load safetensors files into a module, with each worker reading only what it holds.

The controller reads headers alone, and checks them all before anything is written. Only if a tied
weight is stored twice does it read values, to compare them.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from regent._checkpoint.chunks import abbreviate
from regent._checkpoint.safetensors_files import StoredWeight, check_readable
from regent._launch.engine import engine_of
from regent._parallel import shard_loading
from regent._parallel.deferred.tensor import has_memory
from regent._parallel.shard_loading import TensorLoad, memory_of
from regent._parallel.sources import TensorSource
from regent._sharding.placements import nearest
from regent._tensor.checks import check_call
from regent._tensor.function_calls import Request
from regent._tensor.uninitialised import is_unfilled, overlooking

_NAME = "load_weights"
#: How quantisers name what it takes to read a weight, and those names that nothing else has.
_MAY_BE_A_SCALE = re.compile(r"scale|zero|absmax|quant|SCB")
_IS_A_SCALE = re.compile(r"weight_scale|scale_inv|zero_point|qzeros|absmax")


class Unmatched(NamedTuple):
    """The module's names that the files lack, and the files' names that were not loaded."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Contents(NamedTuple):
    """What some files hold."""

    path: object
    stored: Mapping[str, StoredWeight]
    #: Those tensors, or what the module's library makes of them.
    sources: Mapping[str, TensorSource]
    #: What a name may have or lack in front.
    prefix: str
    #: Patterns of the names that older files have, and that are no longer needed.
    obsolete: Iterable[str]


def fill(module: nn.Module, contents: Contents, strict: bool) -> Unmatched:
    loads, derived, unmatched = _match(module, contents, strict)
    if keys := [load.source.key for load in loads if not has_memory(load.tensor)]:
        raise ValueError(
            f"{keys[0]} would go to a tensor that has no memory. Call regent.parallelize first."
        )
    files = sorted({stored.file for stored in contents.stored.values()})
    for place, group in shard_loading.by_call(loads):
        named = [(load.source.key, load.tensor) for load in group]
        with overlooking(load.tensor for load in group):
            check_call(_NAME, named, place, range(len(group)))
        probe = Request(_NAME, check_readable, (files,), {}, place, random=False)
        engine_of(place).fill(functools.partial(probe.observe, place.constant))
    shard_loading.load_with_progress(_NAME, loads)
    if derived:
        module.load_state_dict(derived, strict=False)
    return unmatched


def _match(
    module: nn.Module, contents: Contents, strict: bool
) -> tuple[list[TensorLoad], dict[str, torch.Tensor], Unmatched]:
    """Also gives the entries that only ``load_state_dict`` can put back, such as extra state."""
    tensors = {n: t for n, t in module.state_dict(keep_vars=True).items() if torch.is_tensor(t)}
    buffers = dict(module.named_buffers(remove_duplicate=False))
    path, found, prefix = contents.path, contents.sources, f"{contents.prefix}."

    def spellings(key: str) -> list[str]:
        return [key, *(n for n in (prefix + key, key.removeprefix(prefix)) if n not in found)]

    named: dict[str, TensorSource] = {}
    skipped, unexpected = [], []
    for key, stored in found.items():
        name = next((name for name in spellings(key) if name in tensors or name in buffers), None)
        if name in buffers and is_unfilled(buffers[name]):
            tensors.setdefault(name, buffers[name])
        if name in tensors and name not in named:
            named[name] = stored
            continue
        skipped.append(key)
        # Older files store buffers that the model now computes.
        if name not in buffers and not any(re.search(old, key) for old in contents.obsolete):
            unexpected.append(key)

    problems = []
    if misshapen := [
        f"{name} is {list(tensor.shape)} in the module and {list(named[name].shape)} in the file"
        for name, tensor in tensors.items()
        if name in named and named[name].shape != tensor.shape
    ]:
        problems.append(f"wrong shapes: {abbreviate(misshapen)}.")
    firsts: dict[Hashable, str] = {}
    for name in (name for name in tensors if name in named):
        first = firsts.setdefault(memory_of(tensors[name]), name)
        if first != name and not misshapen:
            tied = {f"model.{first}": named[first], f"model.{name}": named[name]}
            problems += shard_loading.tie_problems(tied, tensors[name].dtype)
    owners = {_owner(name) for name in tensors}
    ours = [key for key in skipped if any(_owner(name) in owners for name in spellings(key))]
    if scales := scales_among(ours, contents.stored):
        problems.append(
            f"the weights are quantised, and the module has no place for {abbreviate(scales)}, "
            "without which they mean nothing. Dequantise the file, or load an unquantised one."
        )
    is_fatal = bool(problems)

    missing = [name for name, tensor in tensors.items() if memory_of(tensor) not in firsts]
    if strict and missing:
        problems.append(f"missing: {abbreviate(missing)}.{nearest(missing[0], unexpected)}")
    if strict and unexpected:
        problems.append(f"unexpected: {abbreviate(unexpected)}.")
    if problems:
        remedy = "" if is_fatal else " Pass strict=False to load the rest."
        lines = "".join(f"\n  {problem}" for problem in problems)
        raise ValueError(
            f"{path} does not fit this {type(module).__name__}:{lines}\nNothing was loaded.{remedy}"
        )
    own = {memory_of(tensor) for tensor in (*module.parameters(), *buffers.values())}
    derived = {n: torch.empty_like(tensors[n]) for key, n in firsts.items() if key not in own}
    loads = [TensorLoad(derived.get(name, tensors[name]), named[name]) for name in firsts.values()]
    return loads, derived, Unmatched(missing, skipped)


def _owner(key: str) -> str:
    """The name of the layer, also of ``layer.weight.absmax``."""
    return re.sub(r"(^|\.)(weight\..*|[^.]*)$", "", key)


def scales_among(keys: Sequence[str], found: Mapping[str, StoredWeight]) -> list[str]:
    quantised = {_owner(key) for key, stored in found.items() if stored.is_quantised}
    patterns = (_MAY_BE_A_SCALE if _owner(key) in quantised else _IS_A_SCALE for key in keys)
    return [k for k, p in zip(keys, patterns, strict=True) if p.search(k.removeprefix(_owner(k)))]
