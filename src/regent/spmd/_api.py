"""The public names of `regent.spmd`. This is the only list of them, but for its decorators."""

# mypy: implicit-reexport
import regent.spmd.checker as checker
import regent.spmd.rules as rules
from regent._common.errors import RedistributeError, SpmdTypeError
from regent._ir.axis_types import AxisType as PerMeshAxisLocalSpmdType
from regent._ir.axis_types import I, P, R, V
from regent._ir.axis_types import I as Invariant
from regent._ir.axis_types import P as Partial
from regent._ir.axis_types import R as Replicate
from regent._ir.axis_types import V as Varying
from regent._sharding.placements import S
from regent._sharding.placements import S as Shard
from regent._spmd.axis_groups import normalize_axis, set_dist
from regent._spmd.checker.api import (
    TYPE_CHECKING,
    local,
    no_typecheck,
    trace,
    traceback_filtering,
    typecheck,
)
from regent._spmd.checker.dtensor import (
    TensorSharding,
    dtensor_placement_to_spmd_type,
    spmd_redistribute,
    spmd_type_to_dtensor_placement,
)
from regent._spmd.collectives.api import (
    all_gather,
    all_reduce,
    all_to_all,
    convert,
    invariant_to_replicate,
    redistribute,
    reduce_scatter,
    reinterpret,
    shard,
    unshard,
)
from regent._spmd.context import is_type_checking
from regent._spmd.current_mesh import (
    current_mesh,
    current_mesh_all_names,
    current_mesh_names,
    normalize_mesh,
    normalize_partition_spec,
    reinterpret_mesh,
    set_current_mesh,
)
from regent._spmd.local_map import Infer, local_map
from regent._spmd.registry import *  # noqa: F403
from regent._spmd.type_annotations import (
    PartitionSpec,
    SpmdType,
    assert_local_type,
    assert_local_type_like,
    assert_type,
    assert_type_like,
    get_axis_local_type,
    get_local_type,
    get_partition_spec,
    has_local_type,
    maybe_get_axis_local_type,
    merge_types,
    mutate_type,
    reinterpret_no_grad,
)
from regent._spmd.type_dicts import (
    DimSharding,
    LocalSpmdType,
    PerMeshAxisSpmdType,
    PerMeshAxisSpmdTypes,
)
from regent._spmd.typed_scalars import Scalar
from regent._typecheck.axes import MeshAxis
