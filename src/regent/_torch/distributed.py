"""Backends, process groups, c10d's table of them, and distributed checkpoints."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from types import ModuleType
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from regent._common.gpus import ACCELERATOR
from regent._torch.patches import per_thread_groups

_C: Any = torch._C


class C10dBackend(Protocol):
    """Such as gloo's. PyTorch's stubs leave its collectives out."""

    size: Callable[[], int]
    name: Callable[[], str]
    abort: Callable[[], None]
    shutdown: Callable[[], None]
    get_error: Callable[[], Any]
    allreduce: Callable[..., dist.Work]
    alltoall_base: Callable[..., dist.Work]
    broadcast: Callable[..., dist.Work]
    reduce: Callable[..., dist.Work]
    _get_sequence_number_for_group: Callable[[], int]
    _allgather_base: Callable[..., dist.Work]
    _reduce_scatter_base: Callable[..., dist.Work]


def gloo_backend(store: dist.Store, rank: int, size: int, timeout: timedelta) -> C10dBackend:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout = timeout
    interfaces = filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
    devices = [gloo.create_device(interface=name) for name in interfaces]
    options._devices = devices or [gloo.create_device(hostname="127.0.0.1")]
    return gloo(store, rank, size, options)


def gpu_backend(store: dist.Store, rank: int, size: int, timeout: timedelta) -> C10dBackend:
    backend = getattr(dist, f"ProcessGroup{ACCELERATOR.backend.upper()}")
    options = backend.Options()
    options._timeout = timeout
    return backend(store, rank, size, options)


def backend_error(backend: C10dBackend) -> str | None:
    """What a GPU's backend has run into. Its collectives do not raise, and never complete."""
    kind = backend.get_error().name
    if kind == "SUCCESS":
        return None
    what = "a timeout" if kind == "TIMEOUT" else "a communication error"
    return f"{ACCELERATOR.backend.upper()} reported {what}"


def all_gather_flat(backend: C10dBackend, output: torch.Tensor, shard: torch.Tensor) -> dist.Work:
    return backend._allgather_base(output, shard)


def reduce_scatter_flat(
    backend: C10dBackend, output: torch.Tensor, full: torch.Tensor
) -> dist.Work:
    return backend._reduce_scatter_base(output, full)


def fake_backend(rank: int, size: int) -> C10dBackend:
    return _C._distributed_c10d.FakeProcessGroup._create_internal(rank, size)


def process_group(rank: int, size: int, backends: Mapping[str, Any]) -> dist.ProcessGroup:
    """A group over `backends`, keyed by device type, that no global table knows of."""
    group: Any = dist.ProcessGroup(dist.HashStore(), rank, size)  # type: ignore[call-arg, arg-type, unused-ignore]
    for device_type, backend in backends.items():
        kind = getattr(group.BackendType, backend.name().upper(), group.BackendType.CUSTOM)
        group._set_default_backend(kind)
        group._register_backend(torch.device(device_type), kind, backend)
    group._set_group_name(f"regent-{id(group)}")
    return group


def all_gather_single(module: ModuleType) -> Callable[..., object]:
    return getattr(module, "all_gather_single", None) or module.all_gather_into_tensor


def reduce_scatter_single(module: ModuleType) -> Callable[..., object]:
    return getattr(module, "reduce_scatter_single", None) or module.reduce_scatter_tensor


def known_groups() -> list[tuple[dist.ProcessGroup, list[int]]]:
    """The groups that this rank is in, each with its members."""
    groups = list(c10d._world.pg_group_ranks.items())
    return [(group, list(ranks)) for group, ranks in groups if isinstance(group, dist.ProcessGroup)]


def default_group() -> dist.ProcessGroup:
    return c10d._get_default_group()


def _backends(group: dist.ProcessGroup) -> list[Any]:
    backends = (group._get_backend(device) for device in group._device_types)
    return list(dict.fromkeys(getattr(backend, "wrapped_pg", backend) for backend in backends))


def gpu_backends(group: dist.ProcessGroup) -> list[C10dBackend]:
    return [backend for backend in _backends(group) if backend.name() == ACCELERATOR.backend]


def gpu_collectives_launched(group: dist.ProcessGroup) -> int:
    """So far, without sends and receives."""
    return sum(backend._get_sequence_number_for_group() for backend in gpu_backends(group))


def set_group_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    for backend in _backends(group):
        older = getattr(backend, "_set_default_timeout", None)
        if setter := getattr(backend, "set_timeout", older):
            setter(timeout)


#: The first of some tags under which nobody sends.
_UNUSED_TAG = 0x7E6E0000


def sever(group: dist.ProcessGroup) -> None:
    """End the group's pending and future operations with an error, whoever still holds it.

    Gloo's ``abort`` does nothing. But when a receive times out, gloo closes the connections to all
    peers, so we let one time out on each of its devices.
    """
    for backend in _backends(group):
        if backend.name() != "gloo":
            with contextlib.suppress(RuntimeError):
                backend.abort()
            continue
        for tag in range(_UNUSED_TAG, _UNUSED_TAG + len(backend.options._devices)):
            for peer in set(range(group.size())) - {group.rank()}:
                with contextlib.suppress(RuntimeError):
                    receipt = backend.recv([torch.empty(1, device="cpu")], peer, tag)
                    receipt.wait(timedelta(milliseconds=1))


def group_and_reduction(named: dict[str, Any]) -> tuple[dist.ProcessGroup, str]:
    """Of a collective operator's arguments. The reduction is ``"sum"`` if it has none."""
    group = named["process_group" if "process_group" in named else "group_name"]
    if isinstance(group, str):
        group = c10d._resolve_process_group(group)  # type: ignore[arg-type, unused-ignore]
    elif isinstance(group, torch.ScriptObject):
        group = dist.ProcessGroup.unbox(group)
    reduction = named.get("reduce_op", "sum")
    if not isinstance(reduction, str):
        reduction = dist.ReduceOp.RedOpType(reduction.op()).name  # type: ignore[call-arg, attr-defined, unused-ignore]
    return group, reduction.lower()


#: The namespaces of their operators.
FUNCTIONAL_COLLECTIVES = ("_c10d_functional", "_c10d_functional_autograd", "c10d_functional")


def async_tensor_class() -> Any:
    """The class of a functional collective's result. Importing it registers their operators."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return AsyncCollectiveTensor


def is_functional_collective(function: type) -> bool:
    """Whether `function` is the autograd function that PyTorch generates for one."""
    return function.__name__.removeprefix("GeneratedBackwardFor_").startswith(
        FUNCTIONAL_COLLECTIVES
    )


@contextlib.contextmanager
def registered(
    groups: Sequence[tuple[dist.ProcessGroup, Sequence[int]]], rank: int, world_size: int
) -> Iterator[None]:
    """Make `groups`, each with its members' global ranks, known to this thread's c10d calls.

    `dist.get_rank`, ``src=`` and ``dst=`` need a default group. Ours has no backend, so that
    a collective which forgets ``group=`` raises instead of doing nothing.
    """
    world = per_thread_groups()
    default = process_group(rank, world_size, {})
    members = dict([*groups, (default, range(world_size))])
    configs = {
        group: ",".join(f"{d.type}:{group._get_backend(d).name()}" for d in group._device_types)
        for group in members
    }
    shadows = {
        "default_pg": default,
        "pg_group_ranks": {g: {r: k for k, r in enumerate(ranks)} for g, ranks in members.items()},
        "pg_map": {g: (config.rpartition(":")[2], None) for g, config in configs.items()},
        "pg_names": {group: f"regent-{id(group)}" for group in members},
        "pg_backend_config": configs,
    }
    vars(world).update(shadows)
    for group in dict(groups):  # Functional collectives find a group by its name.
        _C._distributed_c10d._register_process_group(group.group_name, group)
    try:
        yield
    finally:
        for group in dict(groups):
            _C._distributed_c10d._unregister_process_group(group.group_name)
        for name in shadows:
            del vars(world)[name]


#: The private names that the index of a `torch.distributed.checkpoint` is pickled with.
CHECKPOINT_INDEX_GLOBALS = {
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch.distributed.checkpoint.metadata", "_MEM_FORMAT_ENCODING"),
    ("torch.serialization", "_get_layout"),
}


def checkpoint_storage_info(file: str, offset: int, length: int) -> object:
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)
