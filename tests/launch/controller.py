"""A controller for `test_endings`. It imports torch once, and forks for each scenario.

Each line of input names a scenario, a directory and a gate. The child's output goes to
``log`` in that directory, and all its temporary files to ``tmp``.
"""

import gc
import os
import signal
import socket
import subprocess
import sys
import tempfile

import torch

import regent
from regent._ir.inference import warm_up


def start(gate_path):
    """A mesh that has communicated, and whose workers have children of their own."""
    mesh = regent.proc_mesh(dp=2, device="cpu")
    mesh.activate()
    assert mesh.rank("dp").reduce("dp").item() == 1
    regent.remote(lambda: subprocess.Popen(["sleep", "600"]) and None)()
    print("workers", *mesh.pids, flush=True)
    visit(gate_path)
    return mesh


def visit(path):
    """Wait at the test's gate."""
    with socket.socket(socket.AF_UNIX) as visitor:
        visitor.connect(path)
        visitor.recv(1)


def block_for_ever():
    regent.remote(lambda: signal.pause(), propagate="inspect")()


def close(gate_path):
    start(gate_path).close()
    visit(gate_path)


def fall_off_the_end(gate_path):
    global mesh
    mesh = start(gate_path)
    regent.remote(lambda: print("queued work ran"), propagate="inspect")()
    torch.ones(2)[torch.tensor([5])]


def uncaught_exception(gate_path):
    global mesh
    mesh = start(gate_path)
    block_for_ever()
    raise LookupError("the script is wrong")


def wait_for_ever(gate_path):
    mesh = start(gate_path)
    tensor = mesh.rank("dp")
    block_for_ever()
    future = regent.fetch_shard(tensor)
    visit(gate_path)
    future.result()


if __name__ == "__main__":
    sys.modules["triton"] = None  # Once frozen, its objects are reported as leaks at exit.
    warm_up()
    gc.freeze()  # Or each child searches, and so copies, all of torch as it exits.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for line in sys.stdin:
        scenario, directory, gate_path = line.split()
        if (pid := os.fork()) == 0:
            os.setsid()
            log = os.open(f"{directory}/log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            os.dup2(log, 1)
            os.dup2(log, 2)
            os.environ["TMPDIR"] = tempfile.tempdir = f"{directory}/tmp"
            globals()[scenario](gate_path)
            break
        print("pid", pid, flush=True)
        print("status", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
