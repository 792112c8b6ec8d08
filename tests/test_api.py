"""A public name is a promise, so adding or removing one has to be deliberate."""

import importlib
import inspect
import re
import subprocess
import sys

import pytest

import make_reference as reference
import regent

PUBLIC = """
    DeviceAssertError Plan Simulator launchers plan preemption profiler recovering
    Accumulator Actor ActorError ActorFailure ActorMesh Port RemoteBuffer ValueMesh WeightStore
    current_actor_id
    current_actor_name current_rank current_size endpoint init_process_group send supervise
    Borrow ControllerRemoteClass Future GradGenerator I Mesh OpaqueModule OpaqueObject OpaqueRef P
    Pipe R RankMismatchError RegentError RemoteError RemoteTensor S SpmdTypeError StallWarning
    Stream V WorkerLostError WorkerRemoteClass as_dtensor call_on_shard_and_fetch clip_grad_norm_
    checkpoint deferred_init errors
    coalescing compile create_pipe distribute explain fetch_shard fetch_shards from_local gather
    from_pretrained
    get_active_mesh get_active_stream grad_function grad_generator gradient_execution_order inspect
    load_weights local_map local_proc_mesh log_remote mixture_of_experts no_mesh opaque_method
    parallelize pipelining
    plans proc_mesh random reduce reduce_ register_rule remote remote_autograd_function
    remote_generator remote_method set_remote_log_level set_timeouts show slice_mesh spmd stream
    strict to_mesh type_of verify visualize
"""
MODULES = {
    "regent": PUBLIC,
    "regent.checkpoint": """
        CheckpointError Flat Manager Snapshots export load save save_in_background
    """,
    "regent.errors": """
        BorrowedError BorrowedWriteError DroppedError OperandError PlainTensorError ReadOnlyError
        RequiresGradError WrongMeshError WrongStreamError WrongViewError
    """,
    "regent.launchers": "Addresses Job Launcher Ray Slurm Torchrun",
    "regent.pipelining": "Pipeline Schedule",
    "regent.plans": "auto gpt2 llama",
    "regent.preemption": "noticed requeue watch",
    "regent.profiler": """
        ExecutionTimer Schedule Tensorboard dump_memory_snapshot profile record_function
        record_memory_history
    """,
    "regent.random": "get_state make_deterministic manual_seed new_state per_rank seed set_state",
    "regent.spmd": """
        I Infer Invariant MeshAxis P Partial PartitionSpec PerMeshAxisLocalSpmdType R
        RedistributeError Replicate S Scalar Shard SpmdType SpmdTypeError TYPE_CHECKING
        TensorSharding V Varying all_gather all_reduce all_to_all assert_local_type
        assert_local_type_like assert_type assert_type_like checker convert current_mesh
        current_mesh_all_names current_mesh_names dtensor_placement_to_spmd_type get_axis_local_type
        get_local_type get_partition_spec has_local_type invariant_to_replicate is_type_checking
        local local_map maybe_get_axis_local_type merge_types mutate_type no_typecheck
        normalize_axis normalize_mesh normalize_partition_spec redistribute reduce_scatter
        register_autograd_function register_decomposition register_local_autograd_function
        register_local_backward_hook register_no_typecheck reinterpret reinterpret_mesh
        reinterpret_no_grad rules set_current_mesh set_dist shard spmd_redistribute
        spmd_type_to_dtensor_placement trace traceback_filtering typecheck unshard
        DimSharding LocalSpmdType PerMeshAxisSpmdType PerMeshAxisSpmdTypes
    """,
    "regent.spmd.checker": "SpmdTypeMode is_type_checking local_map no_typecheck typecheck",
    "regent.spmd.rulecheck": """
        RuleCheckError RuleCheckPlacement RuleCheckRejection RuleCheckReport rulecheck
    """,
    "regent.spmd.rules": """
        NdimWithSpmdType all_gather all_reduce all_to_all convert einsum ignore output
        reduce_scatter reinterpret
    """,
    "regent.spmd.runtime": """
        Infer assert_local_type assert_local_type_like assert_type assert_type_like
        get_axis_local_type get_local_type get_partition_spec has_local_type local local_map
        merge_types mutate_type no_typecheck register_autograd_function register_decomposition
        register_local_autograd_function register_no_typecheck reinterpret_no_grad trace
    """,
    "regent.spmd.types": """
        I Invariant MeshAxis P Partial PartitionSpec PerMeshAxisLocalSpmdType R RedistributeError
        Replicate S Shard SpmdType SpmdTypeError TensorSharding V Varying normalize_axis
        normalize_mesh normalize_partition_spec DeviceMeshAxis DimSharding LocalSpmdType
        PartitionSpecEntry PerMeshAxisSpmdType PerMeshAxisSpmdTypes PerMeshAxisSpmdTypesArg
        format_axis normalize_dim_sharding normalize_local_type partition_spec_get_shard
        partition_spec_to_shard_types shard_types_to_partition_spec to_local_type
    """,
}


def test_the_public_modules_are_these():
    modules = list(reference.public_modules())
    assert sorted(module.__name__ for module in modules) == sorted(MODULES)
    exported = [getattr(module, name) for module in modules for name in module.__all__]
    assert set(filter(inspect.ismodule, exported)) <= set(modules)


@pytest.mark.parametrize("module", MODULES)
def test_the_public_names_are_these(module):
    assert sorted(importlib.import_module(module).__all__) == sorted(MODULES[module].split())


FIRST_IMPORTS = """
import importlib, os, sys, torch

for name in sys.argv[1:]:
    if not os.fork():  # Each child has torch already, and nothing of Regent.
        importlib.import_module(name)
        os._exit(0)
    assert os.wait()[1] == 0, name
"""


def test_each_public_module_can_be_the_first_import():
    names = [name for name in MODULES if name.count(".") == 1]
    subprocess.run([sys.executable, "-c", FIRST_IMPORTS, *names], check=True)


def test_every_public_name_method_and_property_has_a_docstring():
    found = {module.__name__: module for module in reference.public_modules()}
    for module, name, value in reference.public_names():
        path = f"{module.__name__}.{name}"
        found[path] = value
        found |= {f"{path}.{key}": member for key, member in reference.members(value).items()}
    assert {"regent.Mesh.sizes", "regent.RemoteTensor.to_mesh"} <= set(found)
    assert [path for path, value in found.items() if not reference.docstring(value)] == []


def test_the_reference_is_current():
    is_current = reference.PAGE.read_text(encoding="utf-8") == reference.render()
    assert is_current, "run `make docs`"


def test_the_reference_opens_with_twenty_names_that_it_describes():
    opening, _, rest = reference.render().partition("\n## regent\n")
    names = re.findall(r"^\| \[`(.*?)`\]", opening, re.M)
    assert len(names) == 20
    assert [name for name in names if f"\n### {name}\n" not in rest] == []


def test_the_reference_shows_no_private_path_or_address():
    assert re.findall(r"(?:regent|torch)[\w.]*\._[a-z]\S*| at 0x", reference.render()) == []


def test_every_error_is_a_regent_error():
    errors = [getattr(regent, name) for name in dir(regent) if name.endswith("Error")]
    assert len(errors) > 1
    assert all(issubclass(error, regent.RegentError) for error in errors)


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'proc_meshes'"):
        regent.proc_meshes  # noqa: B018
