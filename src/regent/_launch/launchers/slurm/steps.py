"""One ``srun`` with a task on each node, which this process holds by its standard streams."""

from __future__ import annotations

import contextlib
import os
import queue
import re
import shlex
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from regent._common import notices
from regent._common.interpreters import command_line
from regent._launch import programs
from regent._launch.launchers.slurm import commands

#: Both report in a line, and last until their input ends. Where Slurm tracks processes by control
#: group it signals only the task, which is this shell, so that passes notices of preemption on.
_AGENT = (
    "trap '' TERM USR1; exec 3<&0; "
    '"$@" <&3 3<&- & '
    "trap 'kill -USR1 $!' TERM USR1; while kill -0 $! 2>/dev/null; do wait $!; done; "
    "trap '' TERM USR1; echo regent-agent ended; exec cat >/dev/null"
)
_PLACEHOLDER = (
    "trap '' TERM USR1; "
    'echo "regent-agent $SLURM_PROCID $SLURM_STEP_NUM_TASKS $SLURM_JOB_ID $SLURMD_NODENAME -"; '
    "exec cat >/dev/null"
)
_REPORT = re.compile(r"regent-agent (?:ended|(\d+) (\d+) (\d+) (\S+) (\S+))$")

_steps: weakref.WeakSet[SrunStep] = weakref.WeakSet()


class PlacedTask(NamedTuple):
    job: str
    node: str
    address: str


def start_srun(*command: str) -> subprocess.Popen[bytes]:
    """It lasts until the returned process's input ends, and its end closes that one's output."""
    with notices.blocked():  # In a session of its own, so that Ctrl-C reaches the controller alone.
        wrapper = subprocess.Popen(
            command_line(f"{__package__}.srun_wrapper", *command),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            env=commands.environment(),
            start_new_session=True,
        )
    wrapper.wait()
    return wrapper


class SrunStep:
    def __init__(
        self, flags: Sequence[str], key: bytes | None, program: Sequence[str] = ()
    ) -> None:
        """With no key it starts no agents, and only holds the nodes."""
        srun = [commands.find("srun"), "--job-name=regent", "--input=all", *commands.STEP_FLAGS]
        # Quoted into one word, because srun takes a ":" anywhere for the start of another job.
        agent = shlex.join(programs.command(program, f"{__package__}.node"))
        task = f"set -- {agent}; {_AGENT}" if key else _PLACEHOLDER
        self._wrapper = start_srun(*srun, *flags, "sh", "-c", task)
        self._advice = [programs.ADVICE] if key and program else []
        assert self._wrapper.stdin is not None
        self.lifeline = self._wrapper.stdin
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._is_up = False
        _steps.add(self)
        self._reader = threading.Thread(target=self._read, name="regent-srun", daemon=True)
        self._reader.start()
        with contextlib.suppress(BrokenPipeError):
            self.lifeline.write((key or b"") + b"\n")

    def _read(self) -> None:
        assert self._wrapper.stdout is not None
        with self._wrapper.stdout as stdout:
            for raw in stdout:
                line = raw.decode(errors="replace").rstrip()
                if not self._is_up:
                    self._lines.put(line)
                elif not (_REPORT.search(line) or self.lifeline.closed):
                    print(line, file=sys.stderr, flush=True)  # A time limit, for one.
        self._lines.put(None)

    def tasks(self, seconds: float | None = None) -> list[PlacedTask]:
        """Wait for them all, and return them in the order of their nodes."""
        deadline = None if seconds is None else time.monotonic() + seconds
        placed: dict[int, PlacedTask] = {}
        output: list[str] = []
        while True:
            try:
                line = self._lines.get(timeout=deadline and max(deadline - time.monotonic(), 0))
            except queue.Empty:
                output.append(f"Nothing came within {seconds:g} s.")
                break
            if line is None:
                break
            if not (report := _REPORT.search(line)):
                output.append(line)
                if line.startswith("srun: ") and not re.match("srun: (error|fatal)", line):
                    print(f"regent: {line}", file=sys.stderr, flush=True)  # News of the queue.
            elif report[1] is None:
                output += self._final_output()
                break
            else:
                index, count, job, node, address = report.groups()
                placed[int(index)] = PlacedTask(job, node, address)
                if len(placed) == int(count):
                    self._is_up = True
                    return [placed[index] for index in sorted(placed)]
        lines = ["srun could not start the agents:", *output[-40:], *self._advice]
        raise ConnectionError("\n".join(lines))

    def _final_output(self) -> list[str]:
        """An agent's traceback travels apart from the news of its end, and may come after it."""
        self.lifeline.close()
        return [line for line in iter(self._lines.get, None) if not _REPORT.search(line)]

    def close(self) -> None:
        if not (self._is_up or self.lifeline.closed):
            with contextlib.suppress(BrokenPipeError):
                self.lifeline.write(b"\n")
        self.lifeline.close()
        self._reader.join()


def _close_inputs_after_fork() -> None:
    """A forked child, such as a DataLoader's, must not keep the parent's nodes."""
    for step in _steps:
        step.lifeline.close()


os.register_at_fork(after_in_child=_close_inputs_after_fork)
