"""Debug a real script through a real terminal."""

import contextlib
import os
import pty
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = str(Path(__file__).with_name("controller.py"))
ENVIRON = {name: value for name, value in os.environ.items() if name != "PYTHONBREAKPOINT"}


class User:
    def __init__(self, *scenarios):
        self._terminal, far_end = pty.openpty()
        gate, self._gate = os.pipe()
        self.process = subprocess.Popen(
            [sys.executable, SCRIPT, *scenarios],
            **dict.fromkeys(("stdin", "stdout", "stderr"), far_end),
            env=ENVIRON | {"GATE": str(gate)},
            pass_fds=[gate],
            start_new_session=True,
        )
        os.close(far_end)
        os.close(gate)
        self._unread = ""

    def sees(self, text):
        """All the output up to `text`."""
        while text not in self._unread:
            chunk = b""
            if select.select([self._terminal], [], [], 60)[0]:
                with contextlib.suppress(OSError):
                    chunk = os.read(self._terminal, 65536)
            if not chunk:
                pytest.fail(f"{text!r} never came after:\n{self._unread}")
            self._unread += chunk.decode().replace("\r", "")
        before, _, self._unread = self._unread.partition(text)
        return before

    def types(self, line, until):
        os.write(self._terminal, f"{line}\n".encode())
        return self.sees(until)

    def opens_gate(self):
        os.write(self._gate, b"x")

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._terminal)
        os.close(self._gate)


def test_actors_are_debugged_from_a_terminal():
    scenarios = ("actors", "notebook", "disabled", "death", "close", "interrupt")
    with contextlib.closing(User(*scenarios)) as user:
        user.sees("modules: set()")
        if "Attached" in user.sees("controller.py"):  # The other rank was slow to stop.
            user.sees("stopped in count")
            user.types("detach", "(regent) ")
        else:
            user.sees("(regent) ")
        assert f"1     dp=1    counter  count     {SCRIPT}:" in user.types("list", "(regent) ")
        assert "[counter dp=0] 0\n[counter dp=1] 10\n" in user.types("cast * p total", "(regent) ")
        user.types("attach dp=1", "(Pdb 1) ")
        if sys.version_info >= (3, 13):  # It stops on the line of ``breakpoint()`` itself.
            user.types("n", "(Pdb 1) ")
        assert "->\t        total += 1" in user.types("l", "(Pdb 1) ")
        assert "_actors" not in user.types("where", "(Pdb 1) ")
        user.types("total = 40", "(Pdb 1) ")
        assert "-> return total" in user.types("n", "(Pdb 1) ")
        user.types("detach", "(regent) ")
        assert "-> return total" in user.types("attach 1", "(Pdb 1) ")
        assert "--Return--" in user.types("s", "(Pdb 1) ")
        assert "_actors" not in user.types("s", "(regent) ")
        user.types("continue", "counted: [1, 41]")
        user.sees("torch: False")

        assert "__init__()" in user.sees("(Pdb 0) ")
        assert "only_the_controller_has_this = 7" in user.types("l", "(Pdb 0) ")
        stop = "breakpoint()" if sys.version_info >= (3, 13) else "return self.value"
        assert f"get()\n-> {stop}" in user.types("c", "(Pdb 0) ")
        assert "async def get" in user.types("ll", "(Pdb 0) ")
        user.types("n\n" * (sys.version_info >= (3, 13)) + "n", "cell: 7")

        assert "Pdb" not in user.sees("disabled: 1")

        user.sees("(Pdb 0) ")
        user.types("import os; os._exit(3)", "death: WorkerLostError")
        user.types("for the script", "typed: for the script")

        user.sees("(Pdb 0) ")
        user.opens_gate()
        assert "The mesh is closing" in user.sees("closed: 1")

        user.sees("(Pdb 0) ")
        user.process.send_signal(signal.SIGINT)
        user.sees("KeyboardInterrupt")
        assert user.process.wait(30) == -signal.SIGINT


def test_a_stopped_function_and_its_waiting_peer_do_not_stall():
    with contextlib.closing(User("functions")) as user:
        for seconds in (1.6, 0):  # On processes for longer than the timeouts, then on threads.
            assert "Attached to rank 1 (dp=1)" in user.sees("(Pdb 1) ")
            user.opens_gate()
            linger = f"p __import__('time').sleep({seconds}) or x"
            assert "StallWarning" not in user.types(linger, "tensor([1.])")
            user.opens_gate()
            assert "StallWarning" not in user.sees("gate: passed")
            user.types("c", "total: [2.0]")
        assert user.process.wait(30) == 0


def test_a_batch_job_says_so_once_and_runs_on():
    command = [sys.executable, SCRIPT, "actors", "notebook"]
    output = subprocess.check_output(command, stdin=subprocess.DEVNULL, env=ENVIRON, text=True)

    assert output.count("continuing past breakpoints, because stdin is at end of file") == 1
    assert "(Pdb" not in output and "(regent)" not in output
    assert "counted: [1, 11]" in output
    assert "cell: 7" in output
