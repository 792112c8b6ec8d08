"""Annotations and declarations, under the module name that spmd_types gives them."""

# ruff: noqa: F403, F405
from regent.spmd._api import *
from regent.spmd.types import *

__all__ = [
    "Infer",
    "assert_local_type",
    "assert_local_type_like",
    "assert_type",
    "assert_type_like",
    "get_axis_local_type",
    "get_local_type",
    "get_partition_spec",
    "has_local_type",
    "local",
    "local_map",
    "merge_types",
    "mutate_type",
    "no_typecheck",
    "register_autograd_function",
    "register_decomposition",
    "register_local_autograd_function",
    "register_no_typecheck",
    "reinterpret_no_grad",
    "trace",
]
