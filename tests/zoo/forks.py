"""Run each task in a forked process, so that a hang or a crash costs only its own result."""

import dataclasses
import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import time


@dataclasses.dataclass(frozen=True)
class Lost:
    """Stands for the result of a task that gave none."""

    reason: str


def _child(task, results):
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends it.
    faulthandler.enable(sys.__stderr__)
    faulthandler.register(signal.SIGTERM, sys.__stderr__, chain=True)  # Shows where it hung.
    results.send(task())
    os._exit(0)  # A thread that a failure left behind would hold up an ordinary exit.


def _end(process):
    process.terminate()
    process.join(1)
    process.kill()
    process.join()


def run_each(tasks, jobs, timeout):
    """Yield `(key, result)` for each function in the dict `tasks`, as they finish."""
    context = multiprocessing.get_context("fork")
    waiting = list(reversed(tasks.items()))
    running = {}
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                key, task = waiting.pop()
                reader, writer = context.Pipe(duplex=False)
                process = context.Process(target=_child, args=(task, writer))
                process.start()
                writer.close()
                running[reader] = key, process, time.monotonic() + timeout

            soonest = min(deadline for _, _, deadline in running.values())
            multiprocessing.connection.wait(running, soonest - time.monotonic())
            for reader, (key, process, deadline) in list(running.items()):
                if reader.poll():
                    try:
                        result = reader.recv()
                    except EOFError:
                        process.join(timeout)
                        result = Lost(f"crashed with exit code {process.exitcode}")
                    process.kill()
                elif time.monotonic() >= deadline:
                    result = Lost(f"no result after {timeout:g} s")
                else:
                    continue
                _end(process)
                running.pop(reader)
                reader.close()
                yield key, result
    finally:
        for _, process, _ in running.values():
            process.kill()
            process.join()
