"""What workers print."""

import contextlib
import ctypes
import io
import os
import sys

import pytest

import regent
from tests.launch.support import on_worker


def printed_by(mesh, function):
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr), mesh.activate():
        regent.remote(function)()
    return sorted(stdout.getvalue().splitlines()), sorted(stderr.getvalue().splitlines())


@pytest.mark.parametrize(
    "write",
    [
        lambda: print("héllo"),
        lambda: print("héllo", end=""),
        lambda: print("héllo", end="", file=sys.__stdout__),
        lambda: os.write(1, "héllo\n".encode()),
        lambda: ctypes.CDLL(None).printf("héllo\n".encode()),
        lambda: os.system("echo héllo"),
    ],
    ids=["print", "unfinished", "original stream", "descriptor", "C", "subprocess"],
)
def test_output_reaches_a_swapped_stdout_labelled_before_the_call_returns(pair, write):
    assert printed_by(pair, write) == (["[dp=0, tp=0] héllo", "[dp=1, tp=0] héllo"], [])


def test_stderr_stays_apart_and_undecodable_bytes_are_replaced(grid):
    one = grid.slice(dp=1, tp=1)

    assert printed_by(one, lambda: os.write(2, b"a\xff\n")) == ([], ["[dp=1, tp=1] a\ufffd"])


def test_more_output_than_a_pipe_holds_arrives_whole(grid):
    lines, _ = printed_by(grid.slice(dp=0, tp=0), lambda: print(*range(50_000), sep="\n"))

    assert lines == sorted(f"[dp=0, tp=0] {number}" for number in range(50_000))


def test_a_worker_outlives_a_function_that_closes_its_stdout(grid):
    with regent.proc_mesh(dp=1, device="cpu") as mesh:
        on_worker(mesh, lambda: sys.stdout.close())

        assert on_worker(mesh, lambda: "alive") == "alive"
