"""In-place reshapes, such as ``t_()``, of a tensor that shares its storage with views.

To differentiate a view of a subclass, autograd repeats the view's operator on its base, which is
wrong once the base has another shape. So the base is left as it is, and the script's object
becomes a view of it. Only a method can do that, since beneath autograd it is too late.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from regent import _torch
from regent._ir.specs import Spec
from regent._tensor.tensor import WrapperTensor


def has_views(tensor: WrapperTensor) -> bool:
    """Whether it is a base, and another tensor shares its storage, or a copy that follows that."""
    storage = tensor._ref.storage
    return bool(storage.ref_count > 1 or storage.followers) and not _torch.is_view(tensor)


def refuse_if_viewed(tensor: WrapperTensor, name: str) -> None:
    """For a reshape that autograd has already seen."""
    if tensor.requires_grad and has_views(tensor) and _torch.is_held(tensor):
        raise RuntimeError(
            f"{name} would give wrong gradients to the earlier views of this remote tensor. Delete "
            "them first, or assign the result of the out-of-place operator."
        )


def _is_entangled(tensor: WrapperTensor) -> bool:
    return _torch.is_view(tensor) or (has_views(tensor) and _torch.is_held(tensor))


def _become_view(tensor: WrapperTensor, view: Callable[[torch.Tensor], Any]) -> WrapperTensor:
    with torch.enable_grad():  # As in one process, it keeps its history under `no_grad` too.
        result = view(tensor)
    attributes = dict(vars(tensor))
    tensor._ref.moves += 1
    _torch.exchange_tensors(tensor, result)
    vars(tensor).update(attributes, _ref=result._ref)
    vars(result).update(attributes)
    return tensor


def reshape(name: str) -> Callable[..., torch.Tensor]:
    """The in-place method for the view `name`."""
    in_place, out_of_place = getattr(torch.Tensor, f"{name}_"), getattr(torch.Tensor, name)

    @functools.wraps(in_place)
    def method(self: WrapperTensor, *args: object, **kwargs: object) -> torch.Tensor:
        base = _torch.base_of(self)
        # A leaf has to stay one, and a retained gradient is tied to the tensor as it is.
        if (base.is_leaf and base.requires_grad) or self.retains_grad or not _is_entangled(self):
            return in_place(self, *args, **kwargs)
        return _become_view(self, lambda tensor: out_of_place(tensor, *args, **kwargs))

    return method


def resize(name: str) -> Callable[..., torch.Tensor]:
    in_place = getattr(torch.Tensor, name)

    @functools.wraps(in_place)
    def method(self: WrapperTensor, *args: object, **kwargs: object) -> torch.Tensor:
        if self.requires_grad or not _is_entangled(self):
            return in_place(self, *args, **kwargs)
        ref, resized = self._ref, in_place(self.detach(), *args, **kwargs)
        spec = Spec.of(resized)
        if resized._ref is ref:
            return self
        base = _torch.base_of(self)._ref
        if ref.offset + spec.nbytes <= base.offset + base.spec.nbytes and base.spec.dense:
            return _become_view(self, lambda tensor: tensor.as_strided(spec.shape, spec.strides))
        return in_place(self, *args, **kwargs)  # No view of the base reaches that far.

    return method
