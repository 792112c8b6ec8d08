"""The description of the accelerator agrees with PyTorch, and can be read without it."""

import subprocess
import sys

import torch

from regent._common import gpus

SCRIPT = """
import sys
from regent._common.machine import visible_gpus
print(visible_gpus(), any(name.partition(".")[0] == "torch" for name in sys.modules))
"""


def test_gpus_are_counted_without_importing_torch():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.stdout.split() == [str(torch.cuda.device_count()), "False"], done.stderr


def test_the_build_is_read_from_torch_version(tmp_path, monkeypatch):
    (package := tmp_path / "torch").mkdir()
    (package / "__init__.py").write_text("raise AssertionError")
    (package / "version.py").write_text("cuda = '13.0'\nxpu = None")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch")
    is_built_for = gpus.torch_is_built_for.__wrapped__
    assert [*map(is_built_for, ("cuda", "xpu", "mps"))] == [True, False, False]
