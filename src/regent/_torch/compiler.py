"""The internals of ``torch.compile`` and ``flex_attention``. This imports neither."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

_functorch: Any = torch._C._functorch


def is_tracing_error(error: BaseException) -> bool:
    """Whether Dynamo gave up on a function before it reached the backend."""
    from torch._dynamo import exc

    refusals = exc.Unsupported, exc.TorchRuntimeError, exc.FailOnRecompileLimitHit
    return isinstance(error, (*refusals, exc.InternalTorchDynamoError))


def backend_of(callback: Any) -> tuple[str, dict[str, Any]]:
    """The name of a Dynamo callback's backend, and what else ``torch.compile`` needs to use it."""
    from torch._dynamo import list_backends, lookup_backend

    while hasattr(callback, "_torchdynamo_orig_backend"):
        callback = callback._torchdynamo_orig_backend
    if isinstance(callback, torch._TorchCompileInductorWrapper):
        return "inductor", {"options": dict(callback.config)} if callback.config else {}
    keywords, name = {}, getattr(callback, "__name__", type(callback).__name__)
    if isinstance(callback, torch._TorchCompileWrapper):
        keywords, name = dict(callback.kwargs), callback.compiler_name
        callback = callback.compiler_fn
    is_registered = name in list_backends(exclude_tags=()) and lookup_backend(name) is callback
    if not (is_registered and callback.__module__.startswith("torch.")):
        keywords["backend"] = callback
    return name, keywords


# flex_attention


class FlexBlocks(NamedTuple):
    """The parts of a ``BlockMask`` that say which scores count."""

    counts: torch.Tensor
    indices: torch.Tensor
    full_counts: torch.Tensor | None
    full_indices: torch.Tensor | None
    query_size: int
    key_size: int
    mask_mod: Callable[..., torch.Tensor]

    @staticmethod
    def of(block_mask: Sequence[Any]) -> FlexBlocks:
        return FlexBlocks(*block_mask[2:6], *block_mask[-3:])


def flex_statistics_are_log2(kernel_options: dict[str, Any]) -> bool:
    """Whether ``flex_attention`` expects its operator to count in base 2."""
    from torch.nn.attention.flex_attention import flex_attention

    is_flash = kernel_options.get("BACKEND") == "FLASH"
    return not (is_flash and "stats_are_log2" in inspect.getsource(flex_attention))


def transform_level(tensor: torch.Tensor) -> int:
    """The innermost transform of ``torch.func`` that has wrapped it, or -1."""
    return _functorch.maybe_get_level(tensor)


def without_transforms(tensor: torch.Tensor) -> torch.Tensor:
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def mapped_with(index: torch.Tensor, tensor: torch.Tensor, dim: int) -> torch.Tensor:
    """`tensor`, as if the ``vmap`` that made `index` had been given it too, to map over `dim`."""
    return _functorch._add_batch_dim(tensor, dim, transform_level(index))
