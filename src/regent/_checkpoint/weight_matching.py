"""Decide which stored tensor goes where in a module, so that none is lost without a word."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from regent._parallel.deferred.tensor import DeferredTensor
from regent._sharding.placements import nearest
from regent._tensor.tensor import WrapperTensor, ref_of, spec_of, storage_of
from regent._tensor.uninitialised import is_unfilled

#: How quantisers name what it takes to read a weight, and those names that nothing else has.
_MAY_BE_A_SCALE = re.compile(r"scale|zero|absmax|quant|SCB")
_IS_A_SCALE = re.compile(r"weight_scale|scale_inv|zero_point|qzeros|absmax")


class Unmatched(NamedTuple):
    """The module's names that the files lack, and the files' names that were not loaded."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class StoredWeight(NamedTuple):
    file: str
    key: str
    shape: tuple[int, ...]
    #: In the words of safetensors, such as ``"BF16"``.
    dtype: str

    @property
    def is_quantised(self) -> bool:
        is_narrow = re.fullmatch(r"F[468](_.*)?|[IU]8|[IU]32", self.dtype)
        return bool(is_narrow) and len(self.shape) > 1


class Loads(NamedTuple):
    pairs: list[tuple[torch.Tensor, StoredWeight]]
    #: Entries of the state dict that only ``load_state_dict`` can put back, such as extra state.
    derived: dict[str, torch.Tensor]
    unmatched: Unmatched


def some(names: Sequence[str], limit: int = 6) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if names[limit:] else "")


def has_memory(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, DeferredTensor))


def memory_of(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are the same elements."""
    if isinstance(tensor, WrapperTensor):
        return storage_of(tensor), ref_of(tensor).offset, spec_of(tensor)
    return tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride(), tensor.dtype


def are_identical(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]], dtype: torch.dtype) -> bool:
    """Whether the two of each pair would load as the same values of `dtype`."""
    converted = ([part.to(dtype) for part in pair] for pair in pairs)
    return all(((a == b) | ((a != a) & (b != b))).all() for a, b in converted)


def tie_conflict(first: str, second: str) -> str:
    return (
        f"{first} and {second} are one tensor here, and are stored with different values. Untie "
        f"them before parallelize: {second} = torch.nn.Parameter({second}.detach().clone())"
    )


def match(
    module: nn.Module,
    found: Mapping[str, StoredWeight],
    strict: bool,
    path: object,
    blocks: Callable[[StoredWeight], Iterator[torch.Tensor]],
) -> Loads:
    """`blocks` reads a stored tensor, which is needed only if a tied weight is stored twice."""
    tensors = {n: t for n, t in module.state_dict(keep_vars=True).items() if torch.is_tensor(t)}
    buffers = dict(module.named_buffers(remove_duplicate=False))
    prefix = f"{getattr(module, 'base_model_prefix', '')}."

    def spellings(key: str) -> list[str]:
        return [key, *(n for n in (prefix + key, key.removeprefix(prefix)) if n not in found)]

    # Older files store buffers that the model now computes, and Hugging Face lists some more.
    obsolete = getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
    named: dict[str, StoredWeight] = {}
    skipped, unexpected = [], []
    for key, stored in found.items():
        name = next((name for name in spellings(key) if name in tensors or name in buffers), None)
        if name in buffers and is_unfilled(buffers[name]):
            tensors.setdefault(name, buffers[name])
        if name in tensors and name not in named:
            named[name] = stored
            continue
        skipped.append(key)
        if name not in buffers and not any(re.search(pattern, key) for pattern in obsolete):
            unexpected.append(key)

    problems = []
    if misshapen := [
        f"{name} is {list(tensor.shape)} in the module and {list(named[name].shape)} in the file"
        for name, tensor in tensors.items()
        if name in named and named[name].shape != tensor.shape
    ]:
        problems.append(f"wrong shapes: {some(misshapen)}.")
    firsts: dict[Hashable, str] = {}
    for name in (name for name in tensors if name in named):
        first = firsts.setdefault(memory_of(tensors[name]), name)
        parts = zip(blocks(named[first]), blocks(named[name]), strict=True)
        if first != name and not misshapen and not are_identical(parts, tensors[name].dtype):
            problems.append(tie_conflict(f"model.{first}", f"model.{name}"))
    owners = {_owner(name) for name in tensors}
    ours = [key for key in skipped if any(_owner(name) in owners for name in spellings(key))]
    if scales := _scales(ours, found):
        problems.append(
            f"the weights are quantised, and the module has no place for {some(scales)}, without "
            "which they mean nothing. Dequantise the file, or load an unquantised one."
        )
    is_hopeless = bool(problems)

    missing = [name for name, tensor in tensors.items() if memory_of(tensor) not in firsts]
    if strict and missing:
        problems.append(f"missing: {some(missing)}.{nearest(missing[0], unexpected)}")
    if strict and unexpected:
        problems.append(f"unexpected: {some(unexpected)}.")
    if problems:
        remedy = "" if is_hopeless else " Pass strict=False to load the rest."
        lines = "".join(f"\n  {problem}" for problem in problems)
        raise ValueError(
            f"{path} does not fit this {type(module).__name__}:{lines}\nNothing was loaded.{remedy}"
        )
    own = {memory_of(tensor) for tensor in (*module.parameters(), *buffers.values())}
    derived = {n: torch.empty_like(tensors[n]) for key, n in firsts.items() if key not in own}
    pairs = [(derived.get(name, tensors[name]), named[name]) for name in firsts.values()]
    return Loads(pairs, derived, Unmatched(missing, skipped))


def _owner(key: str) -> str:
    """The name of the layer, also of ``layer.weight.absmax``."""
    return re.sub(r"(^|\.)(weight\..*|[^.]*)$", "", key)


def _scales(keys: Sequence[str], found: Mapping[str, StoredWeight]) -> list[str]:
    quantised = {_owner(key) for key, stored in found.items() if stored.is_quantised}
    patterns = (_MAY_BE_A_SCALE if _owner(key) in quantised else _IS_A_SCALE for key in keys)
    return [k for k, p in zip(keys, patterns, strict=True) if p.search(k.removeprefix(_owner(k)))]
