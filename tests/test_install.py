"""An installed copy runs the README's example and the notebook, and has its types."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib

import nbformat
import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager

from tests.markdown import ROOT, examples

EXAMPLE = examples(ROOT / "README.md")[0]
# The environment has the checkout installed too, so each side must say which copy it runs.
WHICH_COPY = """
with regent.proc_mesh(dp=1) as mesh, mesh.activate():
    print(regent.__file__)
    print(regent.call_on_shard_and_fetch(lambda: __import__("regent").__file__).result())
"""
WORKERS_PRINT = """
with regent.proc_mesh(dp=2) as mesh, mesh.activate():
    regent.remote(print)("hello from a worker")
"""
# A kernel sets its own handler for every cell. Python drops an exception from a finalizer.
INTERRUPTED_IN_A_FINALIZER = """
import os, signal, sys
def interrupt(frame, event, argument):
    if frame.f_code.co_name == "__del__":
        os.kill(os.getpid(), signal.SIGINT)
try:
    sys.settrace(interrupt)
    del doomed
    sys.settrace(None)
except KeyboardInterrupt:
    print("interrupted")
"""
TYPED_SCRIPT = """
from typing import assert_type

import torch

import regent

with regent.proc_mesh(dp=2) as mesh:
    x = regent.distribute(torch.ones(4), mesh, dp=regent.S(0))
    assert_type(x.mesh, regent.Mesh)
    assert_type(x.redistribute(dp=regent.R), regent.RemoteTensor)
    assert_type(x.to_local().reduce("dp").to_mesh(mesh), regent.RemoteTensor)
    assert_type(regent.from_local(x.to_local(), dp=regent.S(0)), regent.RemoteTensor)
    assert_type(regent.compile(torch.relu)(x + 1), torch.Tensor)
    x.to_locale()
"""
# The parts of PyTorch that the script has no use for take most of the time.
MYPY_CONFIG = """
[mypy]
strict = true
[mypy-torch._dynamo.*,torch._inductor.*,torch.distributed.*,torch.fx.*,torch.onnx.*,ray.*]
follow_imports = skip
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(requirement, site):
    """Dependencies and the build backend come from this environment, so nothing is downloaded."""
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, requirement)
    return site


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository with the package as it is now, committed or not."""
    copy = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "src", copy / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Add the package"]):
        run(*git, *arguments, cwd=copy, env=env)
    return copy


@pytest.fixture(scope="module")
def from_wheel(repository, tmp_path_factory):
    dist = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", dist, repository)
    (wheel,) = dist.glob("*-py3-none-any.whl")
    return install(wheel, tmp_path_factory.mktemp("site"))


@pytest.fixture(scope="module")
def from_git(repository, tmp_path_factory):
    return install(f"git+{repository.as_uri()}", tmp_path_factory.mktemp("site"))


def environment(site):
    return {**os.environ, "PYTHONPATH": str(site)}


def which_copy(site):
    return f"{site / 'regent' / '__init__.py'}\n" * 2


def contents(site):
    package = site / "regent"
    files = [*package.rglob("*.py"), package / "py.typed"]
    return {path.relative_to(package): path.read_bytes() for path in files}


def test_both_installs_hold_the_whole_package(repository, from_wheel, from_git):
    assert contents(from_wheel) == contents(from_git) == contents(repository / "src")


def test_the_extra_that_the_readme_names_has_what_its_example_imports():
    (extra,) = re.findall(r'pip install "\.\[(\w+)\]"', (ROOT / "README.md").read_text("utf-8"))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    required = project["dependencies"] + project["optional-dependencies"][extra]
    imported = re.findall(r"^(?:import|from) (\w+)", EXAMPLE.code, re.M)
    assert set(imported) - {re.match(r"\w+", each)[0] for each in required} == {"regent"}


@pytest.mark.timeout(400)  # The first run downloads the model.
def test_the_example_runs_as_a_script_with_no_main_guard(from_wheel, tmp_path):
    assert "__main__" not in EXAMPLE.code
    (tmp_path / "first.py").write_text(EXAMPLE.code + WHICH_COPY)
    output = run(sys.executable, "first.py", cwd=tmp_path, env=environment(from_wheel))
    assert output == EXAMPLE.output + which_copy(from_wheel)


@pytest.mark.timeout(400)
def test_the_example_runs_from_the_command_line(from_git, tmp_path):
    code = EXAMPLE.code + WHICH_COPY
    output = run(sys.executable, "-c", code, cwd=tmp_path, env=environment(from_git))
    assert output == EXAMPLE.output + which_copy(from_git)


def test_a_type_checker_finds_the_tensors_methods(from_wheel, tmp_path):
    (tmp_path / "typed.py").write_text(TYPED_SCRIPT)
    (tmp_path / "mypy.ini").write_text(MYPY_CONFIG)
    command = [sys.executable, "-m", "mypy", "typed.py", "--no-error-summary"]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=tmp_path, env=environment(from_wheel)
    )
    (error,) = done.stdout.splitlines()
    assert '"RemoteTensor" has no attribute "to_locale"; maybe "to_local"?' in error


@pytest.fixture
def kernel(from_wheel, tmp_path):
    spec = tmp_path / "kernels" / "installed"
    spec.mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (spec / "kernel.json").write_text(json.dumps({"argv": argv, "display_name": "installed"}))
    manager = KernelManager(
        kernel_name="installed",
        kernel_spec_manager=KernelSpecManager(kernel_dirs=[str(spec.parent)]),
        connection_file=str(tmp_path / "connection.json"),
    )
    env = environment(from_wheel) | {"IPYTHONDIR": str(tmp_path / "ipython")}
    manager.start_kernel(cwd=tmp_path, env=env)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=60)
        yield client
    finally:
        client.stop_channels()
        manager.shutdown_kernel()


def shown(outputs):
    """What a cell printed, and the tables that it drew."""
    return "".join(each.get("text") or each["data"]["text/html"] for each in outputs)


def run_cell(kernel, code):
    """What the cell shows. The client passes on only the messages that belong to it."""
    messages = []
    reply = kernel.execute_interactive(code, output_hook=messages.append, timeout=100)["content"]
    assert reply["status"] == "ok", "\n".join(reply["traceback"])
    contents = [message["content"] for message in messages]
    return shown(each for each in contents if each.get("name") == "stdout" or "data" in each)


def test_the_notebook_shows_its_saved_outputs(kernel):
    notebook = nbformat.read(ROOT / "examples" / "tour.ipynb", as_version=4)
    nbformat.validate(notebook)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [run_cell(kernel, cell.source) for cell in cells] == [shown(c.outputs) for c in cells]


def test_in_jupyter_workers_print_to_the_cell_and_an_interrupt_arrives(kernel, from_wheel):
    assert run_cell(kernel, "import regent, torch" + WHICH_COPY) == which_copy(from_wheel)

    lines = sorted(run_cell(kernel, WORKERS_PRINT).splitlines())
    assert lines == [f"[dp={rank}] hello from a worker" for rank in range(2)]

    run_cell(kernel, "doomed = regent.distribute(torch.ones(2), regent.proc_mesh(dp=1))")
    assert run_cell(kernel, INTERRUPTED_IN_A_FINALIZER) == "interrupted\n"
