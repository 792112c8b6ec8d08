"""However a controller, an agent or a fork server ends, nothing is left behind."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.launch.support import Gate, ends


@pytest.fixture(scope="module")
def forker():
    script = Path(__file__).with_name("controller.py")
    with subprocess.Popen(
        [sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        yield process


class Run:
    """A controller whose mesh is up, and the processes that descend from it."""

    def __init__(self, forker, scenario, directory, gate):
        self._forker, self._directory, self.gate = forker, directory, gate
        self._status = None
        (directory / "tmp").mkdir()
        print(scenario, directory, gate.path, file=forker.stdin, flush=True)
        self.controller = psutil.Process(self._read("pid"))
        assert self.controller.ppid() == forker.pid  # All its descendants will be killed.
        self.family = []

    def _read(self, wanted):
        """A test that failed may have left a status unread, which must not pass for a pid."""
        lines = map(str.split, self._forker.stdout)
        return next(int(number) for label, number in lines if label == wanted)

    def await_mesh(self):
        self.gate.await_arrival()
        self.family = self.controller.children(recursive=True)
        (self.agent,) = self.controller.children()
        (self.fork_server,) = self.agent.children()
        self.workers = self.fork_server.children()
        assert len(self.family) == 6 and self.files()
        for process in self.family:  # What has no name cannot be left over.
            maps = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
            assert all(line.endswith("(deleted)") for line in maps if "/dev/shm" in line)
        self.gate.release()

    def files(self):
        return list((self._directory / "tmp").glob("regent-*"))

    def log(self):
        return (self._directory / "log").read_text()

    def status(self):
        if self._status is None:
            assert ends(self.controller.pid), self.log()
            self._status = self._read("status")
        return self._status

    def assert_nothing_is_left(self):
        assert [process for process in self.family if not ends(process.pid)] == []
        assert self.files() == []

    def clean_up(self):
        for process in (self.controller, *self.family):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.status()


@pytest.fixture
def start(forker):
    with contextlib.ExitStack() as stack:

        def start(scenario):
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
            run = Run(forker, scenario, directory, stack.enter_context(Gate()))
            stack.callback(run.clean_up)
            run.await_mesh()
            return run

        yield start


def test_close_stops_the_workers_at_once_and_the_rest_while_the_script_goes_on(start):
    run = start("close")
    run.gate.await_arrival()

    assert all(ends(worker.pid, 0) for worker in run.workers)
    run.assert_nothing_is_left()
    run.gate.release()
    assert run.status() == 0


def test_exit_finishes_queued_work_and_shows_the_errors_that_nobody_fetched(start):
    run = start("fall_off_the_end")

    assert run.status() == 0
    assert ends(run.agent.pid, 0)
    assert "[dp=1] queued work ran" in run.log()
    assert run.log().count("regent.RemoteError") == 1
    assert "index 5 is out of bounds" in run.log()
    run.assert_nothing_is_left()


def test_an_uncaught_exception_does_not_wait_for_queued_work(start):
    run = start("uncaught_exception")

    assert run.status() == 1
    assert run.log().endswith("LookupError: the script is wrong\n")
    run.assert_nothing_is_left()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "kill -9"])
def test_a_signal_to_the_controller_s_group_leaves_nothing(start, number):
    run = start("wait_for_ever")
    run.gate.await_arrival()
    run.workers[0].suspend()
    run.gate.release()
    os.killpg(run.controller.pid, number)

    assert run.status() == -number
    run.assert_nothing_is_left()


@pytest.mark.parametrize("victim", ["agent", "fork server"])
def test_killing_one_of_the_engine_s_processes_is_an_error_and_leaves_nothing(start, victim):
    run = start("wait_for_ever")
    run.gate.await_arrival()
    getattr(run, victim.replace(" ", "_")).kill()
    run.gate.release()

    assert run.status() == 1
    assert "WorkerLostError" in run.log() and f"lost its {victim}" in run.log()
    run.assert_nothing_is_left()
