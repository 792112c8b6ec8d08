"""Run ``srun`` for as long as this process's input lasts, and pass that input on.

Running agents end with their input. An ``srun`` that waits in the queue reads none, and without
this would stay there after its controller was killed.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading

_GRACE_SECONDS = 5


def main(*command: str) -> None:
    srun = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)
    signal.signal(signal.SIGTERM, lambda *_: srun.terminate())
    threading.Thread(target=_relay, args=(srun,), daemon=True).start()
    sys.exit(srun.wait())


def _relay(srun: subprocess.Popen[bytes]) -> None:
    assert srun.stdin is not None
    with srun.stdin, contextlib.suppress(BrokenPipeError):
        while data := os.read(0, 4096):
            srun.stdin.write(data)
    for end in (srun.terminate, srun.kill):
        with contextlib.suppress(subprocess.TimeoutExpired):
            srun.wait(_GRACE_SECONDS)
        end()
