"""Start one of the engine's own programs in a new interpreter, and see to its end."""

from __future__ import annotations

import contextlib
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from regent._common import notices
from regent._common.interpreters import command_line
from regent._common.limits import STOP_SECONDS
from regent._launch import programs


def spawn(module: str, *arguments: object, log: str, **options: Any) -> subprocess.Popen[bytes]:
    """Run ``module.main(*arguments)`` with this process's import path, and output to `log`."""
    command = command_line(module, *arguments)
    with open(log, "ab") as output, notices.blocked():
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options
        )


def wait_or_kill(process: subprocess.Popen[bytes], seconds: float) -> None:
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def log_tail(log: str) -> str:
    try:
        text = Path(log).read_text(errors="replace")[-2000:].strip()
    except OSError:
        text = ""
    return f":\n{text}" if text else ""


class AgentProcess:
    """A listening agent as a child of this process, which ends when this process does."""

    def __init__(
        self,
        key: bytes,
        listen: str,
        env: Mapping[str, str] | None = None,
        program: Sequence[str] = (),
    ) -> None:
        python = program or [sys.executable]
        # In a session of its own, so that a signal to our group lets it end its workers in order.
        with notices.blocked():
            self._process = subprocess.Popen(
                [*python, "-m", "regent", "agent", "--attached", f"--listen={listen}"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                env=env,
                start_new_session=True,
            )
        assert self._process.stdin is not None and self._process.stdout is not None
        self._lifeline, self._output = self._process.stdin, self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._lifeline.write(key + b"\n")
        self.address = programs.read_address(self._output)
        if not self.address:
            self.close()
            raise ConnectionError(
                f"the agent for {listen} on {socket.gethostname()} ended as it started, "
                f"with status {self._process.returncode}"
                + (f". {programs.ADVICE}" if program else "")
            )

    def wait(self) -> int:
        return self._process.wait()

    def give_notice(self, *ignored: object) -> None:
        """It tells its controller, now or when that connects."""
        self._process.send_signal(signal.SIGUSR1)

    def close(self) -> None:
        self._lifeline.close()
        self._process.send_signal(signal.SIGINT)  # A fork of ours may hold the lifeline too.
        wait_or_kill(self._process, STOP_SECONDS)
        self._output.close()
