"""The types themselves, under the module name that spmd_types gives them."""

# ruff: noqa: F403, F405
from regent.spmd._api import *

__all__ = [
    "I",
    "Invariant",
    "MeshAxis",
    "P",
    "Partial",
    "PartitionSpec",
    "PerMeshAxisLocalSpmdType",
    "R",
    "RedistributeError",
    "Replicate",
    "S",
    "Shard",
    "SpmdType",
    "SpmdTypeError",
    "TensorSharding",
    "V",
    "Varying",
    "normalize_axis",
    "normalize_mesh",
    "normalize_partition_spec",
]
