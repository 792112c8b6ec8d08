"""Copy and save tensors so that those which share memory still do.

In one process both work on whole storages. No rank holds a global tensor's storage, and a view that
needs communication lies in a redistributed copy, so here both follow such copies back to the base.
"""

from __future__ import annotations

import threading
import weakref
from multiprocessing.context import get_spawning_popen
from typing import Any

import torch

from regent import _torch
from regent._common.locking import exclusive
from regent._ir.axis_types import View
from regent._ir.outputs import Output
from regent._ir.specs import CPU, Spec
from regent._sharding.templates import AliasTemplate
from regent._tensor import reads
from regent._tensor.checks import check_call
from regent._tensor.plans import OpPlan, remember
from regent._tensor.sharded.redistributed_views import RedistributedView, locate
from regent._tensor.tensor import WrapperTensor, place_of, wrap


def deep_copy(tensor: WrapperTensor, memo: dict[object, Any]) -> torch.Tensor:
    """Its data, detached. PyTorch gives parameters and lazy conjugates memory of their own."""
    ref, data = tensor._ref, tensor.detach()
    storage, spec = ref.storage, ref.spec
    is_apart = _torch.is_parameter_flagged(tensor) or spec.conj or spec.neg
    if is_apart or not spec.numel or not isinstance(storage.link, RedistributedView | None):
        return data.clone()
    if storage.state.view is View.GLOBAL:
        return _copy_global(tensor, memo)
    key = (storage, tensor.dtype)
    if key not in memo:
        memo[key] = data.as_strided((storage.nbytes // spec.itemsize,), (1,), 0).clone()
    copy: torch.Tensor = memo[key].as_strided(spec.shape, spec.strides, tensor.storage_offset())
    return copy.detach()


@exclusive
def _copy_global(tensor: WrapperTensor, memo: dict[object, Any]) -> WrapperTensor:
    storage = tensor._ref.storage
    check_call("deepcopy", [("tensor", tensor)], place_of(tensor))
    if storage in memo:
        return _alias([tensor, memo[storage]])
    copy = _alias([tensor])
    if isinstance(storage.link, RedistributedView):
        base = _copy_global(storage.link.base, memo)
        copy = wrap(copy._ref, base)
        storage.link.repeat(base, copy)
    memo[storage] = wrap(copy._ref, copy)
    return copy


def _alias(operands: list[WrapperTensor]) -> WrapperTensor:
    ref, place = operands[0]._ref, place_of(operands[0])
    count, nbytes = len(operands), ref.storage.nbytes if len(operands) == 1 else 0
    offset = ref.offset if count == 1 else 0  # A view of an operand is shifted at each call.
    key = ("alias", ref.spec, count, offset, nbytes)
    if (plan := place.plans.get(key)) is None:
        template = AliasTemplate(
            name="deepcopy",
            operand_count=count,
            outputs=(Output(ref.spec, 1, offset, nbytes),),
            reads=tuple(range(count)),
            grid=place.grid,
        )
        remember(place, key, plan := OpPlan(template, place.global_state, None))
    results: list[WrapperTensor] = plan.issue(operands, shift=ref.offset - operands[-1]._ref.offset)
    return results[0]


#: The plain storages that stand for remote ones, for as long as a pickler holds on to them.
_saving: weakref.WeakValueDictionary[object, torch.UntypedStorage] = weakref.WeakValueDictionary()


def to_save(tensor: WrapperTensor) -> torch.Tensor:
    """Its plain value, laid out as in one process, in one storage with the aliases saved with it.

    Each tensor fills in its own elements, so none is stale and nothing else is fetched.
    """
    if get_spawning_popen() is not None:  # The copy would be gone before the process mapped it.
        raise RuntimeError(
            "a process that multiprocessing starts cannot use its parent's remote tensors. Give "
            "DataLoader workers plain tensors, made outside activate()."
        )
    value, spec = reads.agreed_value(tensor), tensor._ref.spec
    if spec.conj or spec.neg or not spec.numel:
        return value
    meta, offset, strides = locate(tensor._ref)
    key = (threading.get_ident(), meta.root or meta, meta.nbytes, spec.dtype)
    with _torch.no_dispatch():
        if (storage := _saving.get(key)) is None:
            blank = torch.zeros(meta.nbytes, dtype=torch.uint8, device=CPU)
            storage = _saving[key] = blank.untyped_storage()
        result = Spec(spec.shape, strides, spec.dtype, CPU).view_of(storage, offset)
        once = tuple(slice(None if stride else 1) for stride in strides)
        result[once].copy_(value[once])
    return result
