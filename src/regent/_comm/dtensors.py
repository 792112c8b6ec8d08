"""Convert between a rank's shard of a global tensor and a DTensor.

Both cut a dimension as ``torch.chunk`` does, so a shard serves either as it is.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch.distributed.device_mesh import DeviceMesh

from regent import _torch
from regent._common.grid import Grid, format_coords
from regent._ir.axis_types import P, R
from regent._ir.layout import Sharding
from regent._rpc import payload
from regent._sharding.placements import Placement, S, place, placements_of, show

if TYPE_CHECKING:  # Importing it takes a second, which only its users should pay.
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor import Placement as DTensorPlacement


@dataclass(frozen=True, eq=False, repr=False)
class AsDTensor:
    """Marks a global tensor that is to arrive on the workers as a DTensor."""

    tensor: torch.Tensor

    def __repr__(self) -> str:
        return f"as_dtensor(<tensor of shape {list(self.tensor.shape)}>)"

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self} has meaning only as an argument of a call on the workers")


def dtensor_placements(sharding: Sharding, names: Sequence[str]) -> list[Placement]:
    """One placement for each mesh axis. Raises `ValueError` if DTensor has none that say this."""
    if not names:
        raise ValueError(
            "a DeviceMesh needs a dimension, and this mesh has none. "
            "Keep one of size 1, as mesh.slice(dp=slice(0, 1)) does."
        )
    found = placements_of(sharding, names)
    plain = {n: S(p.dim) if isinstance(p := found[n], S) else p for n in names}
    if place(Sharding.replicated(sharding.mesh, sharding.shape), names, plain) != sharding:
        remedy = ", ".join(f"{name}={p}" for name, p in plain.items() if isinstance(p, S))
        raise ValueError(
            f"a DTensor cannot be split as {show(sharding, names)}: its Shard cuts a whole "
            f"dimension, over axes in the mesh's order. Call redistribute({remedy}) first."
        )
    return list(plain.values())


def to_dtensor(
    shard: torch.Tensor, sharding: Sharding, strides: Sequence[int], mesh: DeviceMesh
) -> DTensor:
    """A DTensor over the memory of `shard`. `strides` are those of the whole tensor."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    placements = [
        Shard(p.dim) if isinstance(p, S) else Partial() if p is P else Replicate()
        for p in dtensor_placements(sharding, mesh.mesh_dim_names or ())
    ]
    shape = torch.Size(sharding.shape)
    return DTensor.from_local(shard, mesh, placements, shape=shape, stride=tuple(strides))


def from_dtensor(dtensor: DTensor, grid: Grid, worker: int) -> tuple[torch.Tensor, Sharding]:
    """The shard that `worker` holds, and how the shards on `grid` make the whole.

    A placement that global tensors lack, such as a pending mean, is replicated first. That
    communicates, so every rank has to make this call.
    """
    names = _matching_names(dtensor.device_mesh, grid, worker)
    shard, kept = _local(dtensor)
    whole = Sharding.replicated(grid.shape, dtensor.shape)
    sharding = place(whole, grid.names, dict(zip(names, map(_from_placement, kept), strict=True)))
    if shard.shape != (due := sharding.local_shape(grid.point(worker))):
        raise ValueError(
            f"this rank's shard of a DTensor split as {show(sharding, grid.names)} has shape "
            f"{list(shard.shape)}, and should have {list(due)}. For uneven shards, give "
            "DTensor.from_local the whole tensor's shape and stride."
        )
    return shard, sharding


def _from_placement(placement: object) -> Placement:
    from torch.distributed.tensor import Partial, Shard

    if type(placement) is Shard:
        return S(placement.dim)
    return P if type(placement) is Partial and placement.reduce_op == "sum" else R


def _local(dtensor: DTensor) -> tuple[torch.Tensor, tuple[DTensorPlacement, ...]]:
    """This rank's shard under placements that global tensors have too, and those."""
    from torch.distributed.tensor import Replicate

    kept = tuple(Replicate() if _from_placement(p) is R else p for p in dtensor.placements)
    with torch.no_grad():
        if kept != dtensor.placements:
            dtensor = dtensor.redistribute(placements=kept)
        return _torch.awaited(dtensor.to_local()).detach(), kept


def settled_copies(tensors: Sequence[Any]) -> list[torch.Tensor]:
    """As `payload.settled_copies`. `from_dtensor` takes a DTensor's copy without communicating."""
    found = {at: _local(t) for at, t in enumerate(tensors) if _torch.is_dtensor(t)}
    shards = [found[at][0] if at in found else tensor for at, tensor in enumerate(tensors)]
    copies = payload.settled_copies(shards)
    for at, (_, placements) in found.items():
        old = tensors[at]
        copies[at] = type(old).from_local(
            copies[at], old.device_mesh, placements, shape=old.shape, stride=old.stride()
        )
    return copies


def _matching_names(mesh: DeviceMesh, grid: Grid, worker: int) -> Sequence[str]:
    """The axis of `grid` that each dimension of `mesh` is."""
    names = mesh.mesh_dim_names or grid.names
    sizes = dict(zip(names, mesh.shape, strict=False))
    spanned = {name: size for name, size in grid.sizes.items() if size > 1 or name in sizes}
    if len(names) != mesh.ndim or sizes != spanned:
        raise ValueError(
            f"a DTensor on {sizes if mesh.mesh_dim_names else mesh.shape} cannot become a global "
            f"tensor of Mesh({grid}), because the dimensions differ. Put it on a DeviceMesh that "
            "has them all, or return its to_local()."
        )
    theirs, own = dict(zip(names, mesh.get_coordinate() or (), strict=False)), grid.coords(worker)
    if theirs != {name: own[name] for name in names}:
        raise ValueError(
            f"the rank at {format_coords(own)} is at {theirs} in the DTensor's DeviceMesh. "
            "Order the ranks of that as the mesh does."
        )
    return names
