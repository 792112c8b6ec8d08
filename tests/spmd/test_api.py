"""The public names of `regent.spmd`, and what it takes to load them."""

import importlib
import pkgutil
import subprocess
import sys

import pytest

from regent import spmd

REGISTRATIONS = """
    register_autograd_function register_decomposition register_local_autograd_function
    register_no_typecheck
"""
TYPES = """
    I Invariant MeshAxis P Partial PartitionSpec PerMeshAxisLocalSpmdType R RedistributeError
    Replicate S Shard SpmdType SpmdTypeError TensorSharding V Varying normalize_axis normalize_mesh
    normalize_partition_spec DimSharding LocalSpmdType PerMeshAxisSpmdType PerMeshAxisSpmdTypes
"""
FORMS = """
    DeviceMeshAxis PartitionSpecEntry PerMeshAxisSpmdTypesArg format_axis normalize_dim_sharding
    normalize_local_type partition_spec_get_shard partition_spec_to_shard_types
    shard_types_to_partition_spec to_local_type
"""
RUNTIME = f"""{REGISTRATIONS}
    Infer assert_local_type assert_local_type_like assert_type assert_type_like get_axis_local_type
    get_local_type get_partition_spec has_local_type local local_map merge_types mutate_type
    no_typecheck reinterpret_no_grad trace
"""
COLLECTIVES = "all_gather all_reduce all_to_all convert reduce_scatter reinterpret"
PUBLIC = f"""{TYPES} {RUNTIME} {COLLECTIVES}
    Scalar TYPE_CHECKING checker current_mesh current_mesh_all_names current_mesh_names
    dtensor_placement_to_spmd_type invariant_to_replicate is_type_checking
    maybe_get_axis_local_type redistribute register_local_backward_hook reinterpret_mesh rules
    set_current_mesh set_dist shard spmd_redistribute spmd_type_to_dtensor_placement
    traceback_filtering typecheck unshard
"""
SUBMODULES = {
    "checker": "SpmdTypeMode is_type_checking local_map no_typecheck typecheck",
    "rulecheck": "RuleCheckError RuleCheckPlacement RuleCheckRejection RuleCheckReport rulecheck",
    "rules": f"{COLLECTIVES} NdimWithSpmdType einsum ignore output",
    "runtime": RUNTIME,
    "types": f"{TYPES} {FORMS}",
}


@pytest.mark.parametrize(
    ("suffix", "names"), [("", PUBLIC), *SUBMODULES.items()], ids=["spmd", *SUBMODULES]
)
def test_the_public_names_are_these_and_are_documented(suffix, names):
    module = importlib.import_module(f"regent.spmd.{suffix}".rstrip("."))
    assert sorted(module.__all__) == sorted(names.split())
    assert [name for name in module.__all__ if not getattr(module, name).__doc__] == []


def test_the_submodules_are_these():
    found = [module.name for module in pkgutil.iter_modules(spmd.__path__)]
    assert sorted(name for name in found if not name.startswith("_")) == sorted(SUBMODULES)
    assert all(getattr(spmd, name).__name__ == f"regent.spmd.{name}" for name in SUBMODULES)


def test_shards_and_specs_convert_to_each_other():
    forms, outer, inner = spmd.types, spmd.MeshAxis.of(2, 2), spmd.MeshAxis.of(2, 1)
    shards, spec = {inner: spmd.S(-1), outer: spmd.S(1)}, spmd.PartitionSpec(None, (outer, inner))
    assert forms.shard_types_to_partition_spec(shards, 2, [outer, inner]) == spec
    assert forms.partition_spec_to_shard_types(spec) == dict.fromkeys(shards, spmd.S(1))
    assert [forms.partition_spec_get_shard(s, inner) for s in (spec, None)] == [spmd.S(1), None]
    with pytest.raises(spmd.SpmdTypeError, match="axis_order"):
        forms.shard_types_to_partition_spec(shards, 2, [outer])
    with pytest.raises(spmd.SpmdTypeError, match="only one dimension"):
        forms.partition_spec_to_shard_types(spmd.PartitionSpec(inner, inner))


def test_a_local_type_is_normalized(fake_mesh):
    given = {"tp": spmd.P, spmd.MeshAxis.of(1, 1): spmd.R}
    assert spmd.types.normalize_local_type(given) == {spmd.normalize_axis("tp"): spmd.P}
    with pytest.raises(spmd.SpmdTypeError, match="overlap"):
        spmd.types.normalize_local_type({"tp": spmd.P, ("dp", "tp"): spmd.R})
    with pytest.raises(TypeError, match="R, I, V or P"):
        spmd.types.normalize_local_type({"tp": spmd.S(0)})


def test_registration_loads_no_torch_and_the_checker_loads_no_engine():
    script = f"""
import sys
from regent.spmd import {", ".join(REGISTRATIONS.split())}, register_local_backward_hook

class Function:
    apply = backward = None

register_local_autograd_function(Function)
register_local_backward_hook(register_no_typecheck(lambda: None))
print([name for name in sys.modules if name == "torch" or name.startswith("regent._spmd.")])

from regent.spmd import *
import {", ".join(f"regent.spmd.{name}" for name in SUBMODULES)}
with typecheck(debug=True):
    sys.modules["torch"].ones(2).sum()
print([name for name in sys.modules if name.startswith("regent._tensor")])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["['regent._spmd.registry']", "[]"], done.stderr
