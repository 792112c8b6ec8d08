"""Names for the forms in which a script writes types, and conversions between those forms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from torch.distributed import ProcessGroup

from regent._common.errors import SpmdTypeError
from regent._ir.axis_types import AxisType
from regent._sharding.placements import S
from regent._spmd.axis_groups import normalize_axis
from regent._spmd.current_mesh import normalize_mesh
from regent._spmd.type_annotations import PartitionSpec, axes_of, spec_of
from regent._typecheck.axes import MeshAxis
from regent._typecheck.conversions import dimension, local_type

DeviceMeshAxis: TypeAlias = MeshAxis | ProcessGroup | str
PerMeshAxisSpmdType: TypeAlias = AxisType | S
PerMeshAxisSpmdTypes: TypeAlias = dict[DeviceMeshAxis, PerMeshAxisSpmdType]
PerMeshAxisSpmdTypesArg: TypeAlias = Mapping[DeviceMeshAxis, PerMeshAxisSpmdType]
LocalSpmdType: TypeAlias = dict[DeviceMeshAxis, AxisType]
PartitionSpecEntry: TypeAlias = DeviceMeshAxis | tuple[DeviceMeshAxis, ...] | None
DimSharding: TypeAlias = str | Sequence[str] | None


def to_local_type(typ: PerMeshAxisSpmdType) -> AxisType:
    """V for ``S(dim)``, and any other type as it is."""
    return local_type(typ)


def format_axis(axis: DeviceMeshAxis) -> str:
    """An axis as text. A name is quoted."""
    return repr(axis if isinstance(axis, str) else normalize_axis(axis))


def normalize_dim_sharding(dim_sharding: DimSharding) -> Sequence[str]:
    """The names of the axes that shard one dimension."""
    return (dim_sharding,) if isinstance(dim_sharding, str) else dim_sharding or ()


def normalize_local_type(spmd_type: Mapping[DeviceMeshAxis, AxisType]) -> dict[MeshAxis, AxisType]:
    """`spmd_type` in terms of `MeshAxis` objects, without those of size 1."""
    if not all(isinstance(typ, AxisType) for typ in spmd_type.values()):
        raise TypeError(f"a local type is R, I, V or P on each axis, got {spmd_type!r}")
    kept = normalize_mesh(list(spmd_type))
    return {axis: typ for key, typ in spmd_type.items() if (axis := normalize_axis(key)) in kept}


def partition_spec_to_shard_types(spec: PartitionSpec) -> dict[MeshAxis, S]:
    """``{axis: S(dim)}`` for each axis in `spec`."""
    shards: dict[MeshAxis, S] = {}
    for dim, entry in enumerate(spec):
        for axis in map(normalize_axis, axes_of(entry)):
            if shards.setdefault(axis, S(dim)) != S(dim):
                raise SpmdTypeError(f"an axis can shard only one dimension; got {spec}")
    return shards


def partition_spec_get_shard(spec: PartitionSpec | None, axis: DeviceMeshAxis) -> S | None:
    """``S(dim)`` if `axis` shards a dimension of `spec`."""
    return partition_spec_to_shard_types(spec or PartitionSpec()).get(normalize_axis(axis))


def shard_types_to_partition_spec(
    types: PerMeshAxisSpmdTypesArg, ndim: int, axis_order: Sequence[DeviceMeshAxis] | None = None
) -> PartitionSpec:
    """The spec that the ``S(dim)`` among `types` state. `axis_order` has the outermost first."""
    order = [normalize_axis(axis) for axis in axis_order or ()]
    by_axis = {normalize_axis(key): typ for key, typ in types.items()}
    entries: list[list[MeshAxis]] = [[] for _ in range(ndim)]
    for axis in dict.fromkeys([*order, *by_axis]):
        if isinstance(typ := by_axis.get(axis), S):
            (entry := entries[dimension(typ.dim, ndim)]).append(axis)
            if len(entry) > 1 and axis not in order:  # Those in it came first.
                raise SpmdTypeError(f"{entry} shard one dimension, and axis_order omits {axis}")
    return spec_of(entries)
