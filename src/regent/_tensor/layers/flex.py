"""``flex_attention`` as ordinary operators, so that a split batch and split heads stay split.

As in PyTorch's own unfused form, the mods run under ``vmap`` over all scores, and so see global
indices. What differs is indexing: ``tensor[b]`` for every ``b`` is the tensor itself, which needs
no lookup, and so no communication if it is split along that dimension.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from regent import _torch
from regent._session.backends import options_in_force
from regent._tensor.activation import Activation, active_place, in_global_view
from regent._tensor.tensor import WrapperTensor, place_of
from regent._torch import FlexBlocks, patches

Mod = Callable[..., Tensor]


def _is_remote(tensor: Tensor) -> bool:
    return isinstance(_torch.without_transforms(tensor), WrapperTensor)


class _Indexing(TorchFunctionMode):
    """Indexes by the scalars of a mod. `positions` are its batch, head, query and key."""

    def __init__(self, positions: Sequence[Tensor]) -> None:
        super().__init__()
        self._positions = positions

    def __torch_function__(
        self, function: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> object:
        if function is Tensor.__getitem__:
            tensor, indices = args[0], args[1] if isinstance(args[1], tuple) else args[1:]
            tensors = [index for index in indices if type(index) is not int]
            is_lookup = all(isinstance(t, Tensor) and t.dtype != torch.bool for t in tensors)
            if is_lookup and any(map(_is_remote, [tensor, *tensors])):
                return self._index(tensor, list(indices))
        return function(*args, **(kwargs or {}))

    def _index(self, tensor: Tensor, indices: list[Any]) -> Tensor:
        for dim in reversed(range(len(indices))):
            if type(indices[dim]) is int:
                tensor = tensor.select(dim, indices.pop(dim))
        for position in self._positions if _is_remote(tensor) else ():
            found = [dim for dim, index in enumerate(indices) if index is position]
            length = len(_torch.without_transforms(position))
            is_outer = _torch.transform_level(tensor) < _torch.transform_level(position)
            if found and is_outer and tensor.size(dim := found[0]) >= length:
                tensor = tensor.narrow(dim, 0, length) if tensor.size(dim) > length else tensor
                tensor = _torch.mapped_with(indices.pop(dim), tensor, dim)
        return torch.ops.aten.index(tensor, indices) if indices else tensor.clone()


def _with_indexing(mod: Mod, extra: Sequence[object] = ()) -> Mod:
    @functools.wraps(mod)
    def indexing(*args: Tensor) -> Tensor:
        with _Indexing(args[-4:]):
            return mod(*args, *extra)

    return indexing


def _everywhere(mod: Mod, extra: Sequence[object], like: Tensor, *scores: Tensor) -> Tensor:
    """`mod` at each position of `like`."""
    mod = _with_indexing(mod, extra)
    for dim in reversed(range(4)):
        mod = torch.vmap(
            mod, (*(0 for _ in scores), *(0 if at == dim else None for at in range(4)))
        )
    return mod(*scores, *(torch.arange(size, device=like.device) for size in like.shape))


def _dense(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """1 for each block that is among the first `counts` of its row's `indices`."""
    is_listed = torch.arange(indices.size(-1), device=indices.device) < counts.unsqueeze(-1)
    listed = torch.where(is_listed, indices, columns).long()
    blank = torch.zeros_like(counts, dtype=torch.int32).unsqueeze(-1)
    return F.pad(blank, (0, columns)).scatter(-1, listed, 1)[..., :columns].contiguous()


def _within_blocks(mask: Tensor, blocks: FlexBlocks) -> Tensor:
    """A fused kernel skips the blocks that are not listed, and does not mask the full ones."""
    queries, keys = mask.shape[-2:]
    columns = max(-(-keys // blocks.key_size), blocks.indices.size(-1))
    rows_of = torch.arange(queries, device=mask.device) // blocks.query_size
    columns_of = torch.arange(keys, device=mask.device) // blocks.key_size

    def covered(counts: Tensor, indices: Tensor) -> Tensor:
        dense = _dense(counts, indices, columns).bool()
        return dense.index_select(-2, rows_of).index_select(-1, columns_of)

    mask = mask & covered(blocks.counts, blocks.indices)
    if blocks.full_counts is None or blocks.full_indices is None:
        return mask
    return mask | covered(blocks.full_counts, blocks.full_indices)


def _attention(
    real: Callable[..., object],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *args: Any,
    **kwargs: Any,
) -> object:
    operands = [_torch.without_transforms(tensor) for tensor in (query, key, value)]
    places = [place_of(tensor) for tensor in operands if isinstance(tensor, WrapperTensor)]
    if (place := places[0] if places else active_place()) is None:
        return real(query, key, value, *args, **kwargs)
    with contextlib.ExitStack() as stack:
        stack.enter_context(Activation(place, in_global_view())).is_implicit = True
        if torch.is_autocast_enabled(device := query.device.type):
            dtype = torch.get_autocast_dtype(device)
            query, key, value = (
                t if t.dtype == torch.float64 else t.to(dtype) for t in (query, key, value)
            )
            stack.enter_context(torch.autocast(device, enabled=False))
        return _attend(query, key, value, *args, **kwargs)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod,
    block_mask: Sequence[object],
    scale: float,
    kernel_options: dict[str, Any],
    score_mod_other_buffers: Sequence[object] = (),
    mask_mod_other_buffers: Sequence[object] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    if key.size(0) not in (1, query.size(0)):
        raise RuntimeError(f"Bq and Bkv must broadcast. Got Bq={len(query)} and Bkv={len(key)}")
    if (group := query.size(1) // key.size(1)) > 1:
        key, value = (
            t.unsqueeze(2).expand(-1, -1, group, -1, -1).flatten(1, 2) for t in (key, value)
        )
    precise, blocks = torch.promote_types(query.dtype, torch.float32), FlexBlocks.of(block_mask)
    scores = query.to(precise) @ key.to(precise).mT * scale
    mask = _everywhere(blocks.mask_mod, mask_mod_other_buffers, scores)
    if (options := options_in_force()) and options.backend == "inductor":
        mask = _within_blocks(mask, blocks)
    scores = _everywhere(score_mod, score_mod_other_buffers, scores, scores)
    scores = torch.where(mask, scores.to(precise), -math.inf)

    # A row with no score gives zeros, and must not give its gradients a NaN.
    is_empty = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    weights = scores.softmax(-1).masked_fill(is_empty, 0)
    output = weights.to(query.dtype) @ value.to(query.dtype)
    order = [*sorted(range(3), key=query.stride, reverse=True), 3]
    output = output.permute(order).contiguous().permute([*map(order.index, range(4))])

    unit = math.log(2) if _torch.flex_statistics_are_log2(kernel_options) else 1.0

    def statistic(name: str, reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
        if not kernel_options.get(name, True):
            return scores.new_empty(0)
        return reduce(scores, -1).masked_fill(is_empty.squeeze(-1), -math.inf) / unit

    maxima = statistic("OUTPUT_MAX", torch.amax).detach()
    return output, statistic("OUTPUT_LOGSUMEXP", torch.logsumexp), maxima


def _create_mask(
    real: Callable[..., Tensor], mod_fn: Mod, *args: object, **kwargs: object
) -> Tensor:
    indexing = _with_indexing(mod_fn)
    required = [p for p in inspect.signature(mod_fn).parameters.values() if p.default is p.empty]
    if len(required) == 4:  # PyTorch tells the two kinds apart by their code.
        return real(lambda b, h, q, k: indexing(b, h, q, k), *args, **kwargs)
    if len(required) == 5:
        return real(lambda score, b, h, q, k: indexing(score, b, h, q, k), *args, **kwargs)
    return real(mod_fn, *args, **kwargs)


def _to_dense(
    real: Callable[..., Tensor], counts: Tensor, indices: Tensor, *rest: int, **named: int
) -> Tensor:
    if not isinstance(remote := _torch.without_transforms(indices), WrapperTensor):
        return real(counts, indices, *rest, **named)
    with Activation(place_of(remote), in_global_view()):
        return _dense(counts, indices, (*rest, *named.values(), indices.size(-1))[0])


def install() -> None:
    patches.around_flex_attention(_attention, _create_mask, _to_dense)
