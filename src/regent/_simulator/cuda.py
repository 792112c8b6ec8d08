"""Let a script that asks for CUDA run on simulated meshes, whose tensors are all on the CPU."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from regent._tensor.remote_tensor import RemoteTensor
from regent._torch import patches


def _on_cpu(device: object) -> object:
    is_cuda = isinstance(device, str | torch.device) and str(device).partition(":")[0] == "cuda"
    return "cpu" if is_cuda or type(device) is int else device


class CudaAsCpu(TorchFunctionMode):
    """Without CUDA, autograd aborts the process if it meets even a dataless CUDA tensor."""

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") == "cuda":
            return args[0]
        if "device" in kwargs:
            kwargs = kwargs | {"device": _on_cpu(kwargs["device"])}
        if func is torch.Tensor.to and len(args) > 1:
            args = (args[0], _on_cpu(args[1]), *args[2:])
        return func(*args, **kwargs)


@contextlib.contextmanager
def cuda_as_cpu() -> Iterator[None]:
    """It changes PyTorch for the whole process, so it is for a process that only simulates."""

    def stay(tensor: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
        return tensor

    with patches.without_gpu_runtime(), mock.patch.object(RemoteTensor, "cuda", stay), CudaAsCpu():
        yield
