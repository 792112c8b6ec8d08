"""Convert between SPMD types and DTensor's placements. Its own operators are not checked."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from regent import _torch
from regent._common.errors import SpmdTypeError
from regent._ir.axis_types import EQUAL, UNTYPED, I, P, R
from regent._sharding.placements import Placement, S
from regent._spmd import type_annotations
from regent._spmd.adapters import PLAIN
from regent._spmd.context import is_type_checking, unchecked
from regent._spmd.type_annotations import PartitionSpec, axes_of, spec_of
from regent._torch import patches
from regent._typecheck.operands import Typed

if TYPE_CHECKING:  # Importing these takes long.
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor

Apply = Callable[..., Tensor]


def dtensor_placement_to_spmd_type(placement: object, grad_placement: object = None) -> Placement:
    """``Shard`` is S and ``Partial`` is P. ``Replicate`` is I, or R if its gradient is partial."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    if type(placement) is Shard:
        return S(placement.dim)
    if type(placement) is Partial and placement.reduce_op == "sum":
        return P
    if type(placement) is Replicate:
        return R if isinstance(grad_placement, Partial) else I
    raise SpmdTypeError(f"{placement!r} has no SPMD type. Redistribute the DTensor first.")


def spmd_type_to_dtensor_placement(spmd_type: Placement) -> Any:
    """R and I are ``Replicate``, P is ``Partial`` and S is ``Shard``. V alone is none."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    if isinstance(spmd_type, S) and spmd_type.groups == 1:
        return Shard(spmd_type.dim)
    if spmd_type is P or spmd_type in EQUAL:
        return Partial() if spmd_type is P else Replicate()
    raise ValueError(f"{spmd_type!r} has no placement. For V, say which dimension with S(dim).")


def _placement_types(
    local: Tensor, mesh: DeviceMesh, placements: Sequence[object], grads: Any
) -> Typed:
    types, entries = {}, [list[object]() for _ in local.shape]
    for dim, placement in enumerate(placements):
        typ = dtensor_placement_to_spmd_type(placement, grads and grads[dim])
        if isinstance(typ, S):
            entries[typ.dim].append(mesh.get_group(dim))
        else:
            types[mesh.get_group(dim)] = typ
    return type_annotations.stated(local, [types, spec_of(entries)])


def _from_local(
    real: Apply, local: Tensor, mesh: DeviceMesh, placements: Sequence[object], *rest: object
) -> Tensor:
    typed = _placement_types(local, mesh, placements, rest[3] if len(rest) > 3 else None)
    if not (local.requires_grad and torch.is_grad_enabled()):  # R and I are then the same.
        types = PLAIN.operand(local).types
        equal = [axis for axis in typed.types.axes(*EQUAL) if types.on(axis) in EQUAL]
        typed = typed._replace(types=typed.types.declare({a: types.on(a) or R for a in equal}))
    type_annotations.declare(local, typed, "DTensor.from_local")
    with unchecked():
        return real(local, mesh, placements, *rest)


def _to_local(real: Apply, dtensor: DTensor, grads: object) -> Tensor:
    with unchecked():
        local = real(dtensor, grads)
    PLAIN.separate(local)
    PLAIN.store(local, UNTYPED)
    typed = _placement_types(local, dtensor.device_mesh, dtensor.placements, grads)
    PLAIN.assign(local, typed, "takes it from a DTensor")
    return local


def handler_of(cls: type) -> Apply | None:
    """For one of DTensor's autograd functions, what runs in place of ``apply``."""
    handlers: dict[str, Apply] = {"from_local": _from_local, "to_local": _to_local}
    return handlers.get(role, _bypass) if (role := _torch.dtensor_role(cls)) else None


def install() -> None:
    if cls := getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None):
        patches.around_to_local(cls, _to_local_without_grad)


def _to_local_without_grad(real: Apply, tensor: DTensor, grad_placements: object) -> Tensor:
    if torch.is_grad_enabled() or not is_type_checking():
        return real(tensor, grad_placements=grad_placements)
    return _to_local(lambda x, grads: real(x, grad_placements=grads), tensor, grad_placements)


def _bypass(real: Apply, *args: object, **kwargs: object) -> Tensor:
    with unchecked():
        return real(*args, **kwargs)


class TensorSharding(PartitionSpec):
    """The mesh dimensions, by name, that shard a DTensor's leading dimensions."""

    __module__ = "regent.spmd"

    def __new__(cls, *dim_shardings: object) -> TensorSharding:
        return tuple.__new__(cls, dim_shardings)


def spmd_redistribute(x: DTensor, src: TensorSharding, dst: TensorSharding) -> DTensor:
    """Redistribute the DTensor `x`, which has to be sharded as `src`, to `dst`."""
    from torch.distributed.tensor import Replicate, Shard

    names = x.device_mesh.mesh_dim_names or ()

    def placements(sharding: TensorSharding) -> tuple[Any, ...]:
        dims = {name: dim for dim, entry in enumerate(sharding) for name in axes_of(entry)}
        for entry in sharding:
            if [name for name in names if name in axes_of(entry)] != list(axes_of(entry)):
                raise ValueError(f"{entry} has to name dimensions of {names}, in that order")
        return tuple(Shard(dims[name]) if name in dims else Replicate() for name in names)

    if placements(src) != tuple(x.placements):
        raise ValueError(f"src says {placements(src)}, and the DTensor is {x.placements}")
    return x.redistribute(placements=placements(dst))
