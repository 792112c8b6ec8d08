"""Start one of the engine's own programs in a new interpreter, and see to its end."""

from __future__ import annotations

import subprocess
from typing import Any

from regent._common.interpreters import command_line


def spawn(module: str, *arguments: object, log: str, **options: Any) -> subprocess.Popen[bytes]:
    """Run ``module.main(*arguments)`` with this process's import path, and output to `log`."""
    command = command_line(module, *arguments)
    with open(log, "ab") as output:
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
        with open(log, errors="replace") as output:
            text = output.read()[-2000:].strip()
    except OSError:
        text = ""
    return f":\n{text}" if text else ""
