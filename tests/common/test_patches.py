"""Regent's changes to PyTorch are documented, and wait until a feature needs them."""

import inspect
import subprocess
import sys
from pathlib import Path

from regent._torch import patches

SCRIPT = """
import torch
from torch.optim import optimizer

def state():
    owners = torch, torch._C, torch.autograd, torch.nn.init, torch.Tensor, torch.nn.Parameter
    owners += torch.autograd.function._SingleLevelFunction, torch.optim.Optimizer
    functions = {
        (owner.__name__, name): id(value)
        for owner in owners
        for name, value in vars(owner).items()
        if not isinstance(value, type(torch))
    }
    kernels = torch._C._dispatch_dump("aten::_has_compatible_shallow_copy_type")
    hooks = len(optimizer._global_optimizer_pre_hooks), len(optimizer._foreach_supported_types)
    return functions | {"kernels": kernels, "hooks": hooks}

def changed():
    return [key for key, value in state().items() if value != before.get(key)]

before = state()
import regent
assert not hasattr(regent, "typo")
with regent.no_mesh.activate():
    assert not changed(), changed()
with regent.local_proc_mesh(dp=1):
    assert ("torch.autograd", "_engine_run_backward") in changed()
"""


def test_only_a_mesh_changes_pytorch():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_docs_list_every_patch():
    page = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
    own = inspect.getmembers(patches, lambda f: getattr(f, "__module__", "") == patches.__name__)
    assert [name for name, _ in own if name[0] != "_" and f"`{name}`" not in page] == []
