"""DTensor and its meshes. DTensor is slow to import, so that waits for its first use."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from regent._torch.patches import lock_dtensor_inference


def is_dtensor_class(cls: type) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and issubclass(cls, getattr(module, "DTensor", ()))


def is_dtensor(tensor: object) -> bool:
    return is_dtensor_class(type(tensor))


def dtensor_role(function: type) -> str | None:
    """What one of DTensor's autograd functions is for. None for any other function."""
    if not function.__module__.startswith("torch.distributed.tensor"):
        return None
    roles = {"_FromTorchTensor": "from_local", "_ToTorchTensor": "to_local"}
    return roles.get(function.__name__, "other")


def awaited(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` or, if it stands for the result of a functional collective, that result."""
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        return tensor.trigger_wait()  # type: ignore[attr-defined]
    return tensor


def forget_device_meshes() -> None:
    """DTensor's caches would hand a mesh over destroyed groups to the users of an equal one."""
    if "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor import _redistribute, debug

        debug._clear_sharding_prop_cache()  # type: ignore[no-untyped-call, unused-ignore]
        _redistribute._gen_transform_infos.cache_clear()
        getattr(_redistribute, "clear_redistribute_planner_cache", bool)()


class _EngineMesh(DeviceMesh):
    """Equal only to the meshes of the same rank over the same groups.

    DTensor's caches hand back any equal mesh. That would otherwise be another thread's, or one
    whose groups were closed after a failure.
    """

    def _create_sub_mesh(self, *args: Any, **kwargs: Any) -> DeviceMesh:
        return _identify(super()._create_sub_mesh(*args, **kwargs), self._thread_id)


def _identify(mesh: Any, identity: int | None) -> DeviceMesh:
    mesh.__class__, mesh._thread_id, mesh._hash = _EngineMesh, identity, None
    return mesh


@functools.lru_cache(256)
def _mesh_over(
    device_type: str,
    ranks: tuple[int, ...],
    sizes: tuple[tuple[str, int], ...],
    rank: int,
    group_names: tuple[str, ...],
) -> DeviceMesh:
    lock_dtensor_inference()
    names, shape = zip(*sizes, strict=True)
    layout = torch.tensor(ranks, device="cpu").view(shape)
    mesh: Any = DeviceMesh(device_type, layout, mesh_dim_names=names, _init_backend=False)
    mesh._dim_group_names = list(group_names)
    return _identify(mesh, hash((rank, group_names)))


@contextlib.contextmanager
def device_mesh(
    device_type: str,
    ranks: tuple[int, ...],
    sizes: Mapping[str, int],
    groups: Sequence[dist.ProcessGroup],
) -> Iterator[DeviceMesh]:
    """A mesh of `ranks`, row-major, over one `registered` group for each dimension.

    It lets go of the groups afterwards, because DTensor's caches keep it for ever.
    """
    by_name = {group.group_name: group for group in groups}
    mesh = _mesh_over(device_type, ranks, tuple(sizes.items()), dist.get_rank(), tuple(by_name))
    registry = getattr(mesh, "_pg_registry", {})
    registry.update(by_name)
    try:
        yield mesh
    finally:
        registry.clear()
