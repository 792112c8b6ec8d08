"""``regent status`` against jobs that are stuck."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time

import torch

import regent

COMMAND = """
import sys
from regent._cli.main import main
code = main(["status", *sys.argv[1:]])
assert "torch" not in sys.modules
sys.exit(code)
"""
BLOCKED_SCRIPT = """
import threading, regent

class Sleeper(regent.Actor):
    @regent.endpoint
    def sleep(self):
        print("asleep")
        threading.Event().wait()

    @regent.endpoint
    def visit(self, other):
        other.sleep.call_one().result()

actors = regent.proc_mesh(dp=2, device="cpu").spawn("sleeper", Sleeper)
actors.slice(dp=0).visit.call_one(actors.slice(dp=1)).result()
"""


def status(*arguments):
    command = [sys.executable, "-c", COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def rows(controller, pids, until):
    """The row of each of `pids`, once they satisfy `until`."""
    deadline = time.monotonic() + 30
    while True:
        done = status(controller)
        assert done.returncode == 0, done.stderr
        lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
        found = [next(line for line in lines if f" {pid} " in line) for pid in pids]
        if until(found):
            return found
        assert time.monotonic() < deadline, done.stdout


def test_it_shows_who_is_stuck_where_and_who_waits(grid):
    def hang(mesh):
        if mesh.rank("dp") == 1:
            threading.Event().wait()

    with (
        contextlib.suppress(InterruptedError),
        regent.proc_mesh(dp=3, device="cpu") as mesh,
        mesh.activate(),
    ):
        x = torch.ones(1 << 18)
        regent.remote(hang, propagate="inspect")(mesh)
        total = x.reduce("dp")
        total.neg()
        first, stuck, last = rows(
            os.getpid(),
            mesh.pids,
            lambda found: all("MiB dp=1 all_reduce" in row for row in found[::2]),
        )
        assert " running 3 1 MiB " in stuck
        assert "hang at " in stuck and "regent.remote(hang" in stuck
        assert " waiting 2 " in first and 'total = x.reduce("dp")' in last
        os.kill(mesh.pids[1], signal.SIGSTOP)
        first, _, _ = rows(os.getpid(), mesh.pids, lambda found: "not responding" in found[1])
        assert " dp=1 " in first
        raise InterruptedError  # Abandons the queued work.


def test_it_shows_actors_while_the_script_is_blocked_and_lists_controllers(grid):
    command = [sys.executable, "-u", "-c", BLOCKED_SCRIPT]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        try:
            assert "asleep" in job.stdout.readline()
            visitor, sleeper = rows(job.pid, ["waiting", "running 1"], bool)
            assert visitor.endswith("sleeper.sleep at dp=1 sleeper.visit")
            assert sleeper.endswith("- sleeper.sleep")
            listed = [line.split()[0] for line in status().stdout.splitlines()]
            assert {str(job.pid), str(os.getpid())} <= set(listed)
        finally:
            job.kill()
    gone = status(job.pid)
    assert gone.returncode == 1 and "is not a script of yours" in gone.stderr
