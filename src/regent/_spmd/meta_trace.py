"""Type a composite whose shards have length 1, by rehearsing it on longer ones without data.

A product flattens its batch dimensions on the way to a kernel, and restores them afterwards. A
length of 1 leaves no trace in the flattened shape, so the operators alone would lose track of a
rank's one head or one sample.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from regent._common.limits import MAX_PLANS
from regent._ir.schemas import substitute
from regent._ir.types import P, V
from regent._spmd import labels
from regent._spmd.ambient import CurrentMesh, changed, here, unchecked
from regent._spmd.plain import PLAIN
from regent._spmd.settings import setting_of
from regent._torch import tree_leaves
from regent._typecheck import partitions
from regent._typecheck.operands import Setup, Typed, Violation

#: Composites that flatten, and take no sizes.
FLATTENING = {
    *(torch.matmul, torch.linalg.matmul, Tensor.matmul, Tensor.__matmul__, Tensor.__rmatmul__),
    *(torch.einsum, torch.tensordot, torch.inner, Tensor.inner),
    *(F.linear, F.scaled_dot_product_attention, torch.repeat_interleave, Tensor.repeat_interleave),
}
_rehearsed: dict[tuple[Any, ...], Typed | None] = {}


def call(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Make the call, in global mode."""
    leaves = tree_leaves((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    short = next(filter(_has_short_shard, tensors), None)
    if short is None or "out" in kwargs or not all(setting_of(t).is_typed(t) for t in tensors):
        return func(*args, **kwargs)
    key = (func, here.token, *kwargs, *map(_described, leaves))
    if key not in _rehearsed:
        if len(_rehearsed) >= MAX_PLANS:
            _rehearsed.clear()
        _rehearsed[key] = _rehearse(func, args, kwargs, tensors, setting_of(short).setup(short))
    if (typed := _rehearsed[key]) is None:
        return func(*args, **kwargs)
    with changed(is_global=False):
        result = func(*args, **kwargs)
    setting = setting_of(result)
    types = setting.typed(result).types.declare(dict.fromkeys(typed.types.axes(P), P))
    setting.assign(result, typed._replace(types=types), "sums over a sharded dimension", tensors)
    return result


def _has_short_shard(tensor: Tensor) -> bool:
    setting = setting_of(tensor)
    if 1 not in tensor.shape or not setting.is_typed(tensor):
        return False
    return any(tensor.shape[dim] == 1 for dim in setting.typed(tensor).shards().values())


def _described(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    return leaf.shape, leaf.dtype, setting_of(leaf).typed(leaf)


def _rehearse(
    func: Any, args: Any, kwargs: Any, tensors: Sequence[Tensor], setup: Setup
) -> Typed | None:
    """None if the real operands have something wrong with them that they can show better."""
    for typed in (setting_of(tensor).operand(tensor).typed for tensor in tensors):
        if any(map(setup.checks_shards, set(typed.types.axes(V)) - set(typed.shards()))):
            return None
    args, kwargs = substitute(Tensor, _doubled, args, kwargs)
    mesh = CurrentMesh(setup.axes, setup.local_axes)
    try:
        with changed(mesh=mesh, strict=False, debug=False, tracing=False), torch.no_grad():
            typed = PLAIN.typed(func(*args, **kwargs))
        return typed._replace(partition=partitions.settled(typed.partition))
    except (RuntimeError, Violation):
        return None


def _doubled(tensor: Tensor) -> Tensor:
    typed = setting_of(tensor).operand(tensor).typed
    entries = typed.entries(tensor.dim())
    shape = [size * 2 if axes else size for size, axes in zip(tensor.shape, entries, strict=True)]
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype  # Autocast mixes them.
    with unchecked():
        stand_in = torch.empty(shape, dtype=dtype, device="meta")
    labels.label_new(stand_in, typed.types, {}, typed.partition)
    return stand_in
