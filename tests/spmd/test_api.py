"""The public names of `regent.spmd`, and what it takes to load them."""

import importlib
import subprocess
import sys

import pytest

from regent import spmd

REGISTRATIONS = """
    register_autograd_function register_decomposition register_local_autograd_function
    register_no_typecheck
"""
SUBMODULES = ["checker", "rulecheck", "rules", "runtime", "types"]


@pytest.mark.parametrize("name", SUBMODULES)
def test_a_submodule_is_an_attribute(name):
    assert spmd.__getattr__(name) is importlib.import_module(f"regent.spmd.{name}")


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


EARLY_APPLY = """
import torch, regent
from regent import spmd

class Times(torch.autograd.Function):
    forward = staticmethod(lambda ctx, a, b: a * b)

held = [Times.apply]
with regent.local_proc_mesh(tp=2) as mesh, mesh.activate():
    assert held[0](torch.ones(1), torch.ones(1)).item() == 1
    try:
        held[0](spmd.assert_type(torch.ones(1, requires_grad=True), spmd.I), mesh.rank("tp"))
    except regent.SpmdTypeError:
        print("refused")
"""


def test_an_apply_that_was_bound_before_the_checker_loaded_does_not_escape_it():
    done = subprocess.run([sys.executable, "-c", EARLY_APPLY], capture_output=True, text=True)
    assert done.stdout == "refused\n", done.stderr
