"""Wrapper tensors, and what tensors and generators hide."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from regent._torch.dispatch import no_dispatch

_C: Any = torch._C


make_wrapper: Any = torch.Tensor._make_wrapper_subclass
no_torch_function = _C._disabled_torch_function_impl
#: C++ that asks for the address of the tensor's storage then raises, instead of getting null.
hide_address = _C._set_throw_on_mutable_data_ptr
share_storage = torch._functionalize_unsafe_set
copy_metadata: Callable[[torch.Tensor, torch.Tensor], None] = _C.TensorBase.data.__set__
has_storage: Callable[[torch.Tensor], bool] = _C._has_storage
is_view = torch.Tensor._is_view
set_conj = _C._set_conj
set_neg = _C._set_neg
increment_versions: Callable[[Iterable[torch.Tensor]], None] = _C._increment_version


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def storage_id(tensor: torch.Tensor) -> int:
    return int(torch.Tensor.untyped_storage(tensor)._cdata)


def shares_storage(tensor: torch.Tensor) -> bool:
    """Whether another tensor has its storage. The storage's Python object counts as one owner."""
    return bool(_C._storage_Use_Count(storage_id(tensor)) > 2)


def guess_memory_format(tensor: torch.Tensor) -> torch.memory_format:
    """As kernels do, from its strides."""
    return torch._prims_common.suggest_memory_format(tensor)


def generator_id(generator: torch.Generator) -> int:
    return int(generator._cdata)  # type: ignore[attr-defined, unused-ignore]


is_batched: Callable[[torch.Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """What operators see of a tensor inside ``vmap`` and the other transforms."""
    while is_batched(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


outside_transforms = _C._DisableFuncTorch


def is_vmap_innermost() -> bool:
    """Of the transforms that are active."""
    return bool(_C._functorch.peek_interpreter_stack().key() == _C._functorch.TransformType.Vmap)


def beneath_vmap(function: Callable[..., torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    """Call `function` outside the innermost ``vmap``, on the whole batch as a last dimension."""
    from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter

    transform = retrieve_current_functorch_interpreter()
    batch, dim = _C._functorch._unwrap_batched(tensor, transform.level())
    with transform.lower():
        batch = batch if dim is None else batch.movedim(dim, -1)
        result = function(batch)
    if result is batch or dim is None:
        return tensor if result is batch else result
    return _C._functorch._add_batch_dim(result, result.dim() - 1, transform.level())


def is_parameter_flagged(tensor: torch.Tensor) -> bool:
    return bool(getattr(tensor, "_is_param", False))


def branched_rng_state(seed: int) -> torch.Tensor:
    """A state for the default generator that draws from `seed` and keeps its initial seed."""
    state = torch.Generator().manual_seed(seed).get_state()
    with no_dispatch():
        state[:8] = torch.get_rng_state()[:8]
    return state


#: ``.grad``, past a subclass's property.
get_grad: Callable[[torch.Tensor], Any] = _C.TensorBase.grad.__get__
set_grad: Callable[[torch.Tensor, torch.Tensor | None], None] = _C.TensorBase.grad.__set__
