"""What Regent has to know about each kind of accelerator. It imports no torch, so agents can ask.

A build of PyTorch has at most one, which is `ACCELERATOR`. Elsewhere "GPU" means a device of that
kind, and `_torch/device.py` drives it.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.machinery
import importlib.util
import os
from collections.abc import Callable, Mapping
from typing import NamedTuple

#: Set for the workers of a mesh that may use one GPU several times.
SHARE_GPUS = "REGENT_SHARE_GPUS"


class Accelerator(NamedTuple):
    #: As in ``torch.device(type)``, ``torch.<type>`` and ``torch.version.<type>``.
    type: str
    #: Its backend in ``torch.distributed``.
    backend: str
    #: The variable that lists the devices that a process sees, in order.
    visibility_variable: str
    #: The variable that names the backend's network interface.
    interface_variable: str
    #: Counts the visible devices without starting the runtime, which would fix their order.
    device_count: Callable[[], int]
    #: The backend's variables for a worker, given its unique name and what it inherits.
    backend_environment: Callable[[str, Mapping[str, str]], dict[str, str]]
    #: The class in ``torch.<type>`` that captures graphs as ``CUDAGraph`` does, if there is one.
    graph_class: str | None = None
    #: The categories of the calls to its runtime, in the traces of PyTorch's profiler.
    trace_categories: tuple[str, ...] = ()


def _count_cuda_devices() -> int:
    count = ctypes.c_uint()
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")  # Unlike CUDA's own driver, it survives a fork.
    except OSError:
        return 0
    if nvml.nvmlInit_v2() or nvml.nvmlDeviceGetCount_v2(ctypes.byref(count)):
        return 0
    if (listed := os.environ.get(_CUDA.visibility_variable)) is None:
        return count.value
    names = [*(name.strip() for name in listed.split(",")), ""]
    is_valid = [n.startswith(("GPU-", "MIG-")) or n in map(str, range(count.value)) for n in names]
    return is_valid.index(False)


def _nccl_environment(name: str, inherited: Mapping[str, str]) -> dict[str, str]:
    # Regent aborts a broken communicator itself. PyTorch's watchdog would end the process.
    defaults, settings = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}, {}
    if SHARE_GPUS in inherited:
        # NCCL refuses one GPU twice only within what it calls a host.
        settings["NCCL_HOSTID"] = name
        defaults |= {_CUDA.interface_variable: "lo", "NCCL_NET": "Socket"}
    return {key: value for key, value in defaults.items() if key not in inherited} | settings


_CUDA = Accelerator(
    type="cuda",
    backend="nccl",
    visibility_variable="CUDA_VISIBLE_DEVICES",
    interface_variable="NCCL_SOCKET_IFNAME",
    device_count=_count_cuda_devices,
    backend_environment=_nccl_environment,
    graph_class="CUDAGraph",
    trace_categories=("cuda_runtime", "cuda_driver"),
)
_SUPPORTED = (_CUDA,)


@functools.cache
def torch_is_built_for(device_type: str) -> bool:
    """Reads ``torch.version`` without importing its package."""
    torch = importlib.util.find_spec("torch")
    folders = (torch and torch.submodule_search_locations) or []
    spec = importlib.machinery.PathFinder.find_spec("torch.version", folders)
    if spec is None or spec.loader is None:
        return False
    spec.loader.exec_module(version := importlib.util.module_from_spec(spec))
    return bool(getattr(version, device_type, None))


#: A build with none takes CUDA, so that scripts that are written for it can be simulated.
ACCELERATOR = next((each for each in _SUPPORTED if torch_is_built_for(each.type)), _CUDA)
DEVICE_TYPES = ("cpu", ACCELERATOR.type)


def environment(local_rank: int, name: str, inherited: Mapping[str, str]) -> dict[str, str]:
    """The variables that give a worker its GPU. No other worker has its `name`."""
    listed = inherited.get(ACCELERATOR.visibility_variable)
    gpus = listed.split(",") if listed else list(map(str, range(ACCELERATOR.device_count())))
    # Each worker sees its own GPU as device 0, and the others too, which the backend needs.
    gpus.insert(0, gpus.pop(local_rank % len(gpus)))
    visible = {ACCELERATOR.visibility_variable: ",".join(gpus)}
    return ACCELERATOR.backend_environment(name, inherited) | visible
