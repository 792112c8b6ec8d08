"""``regent run``"""

from __future__ import annotations

import argparse
import functools
import os
import runpy
import sys
from collections.abc import Callable
from typing import Any

from regent._cli import submitting
from regent._launch.launchers import choosing


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, got {text!r}")
    return int(text)


def take_script(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", help="a Python file")
    parser.add_argument("args", nargs=argparse.REMAINDER, help="the script's own arguments")


def script_runner(arguments: argparse.Namespace) -> Callable[[], None]:
    """A function that runs the script as ``python script.py`` would."""
    if not os.path.isfile(arguments.script):
        raise FileNotFoundError(f"there is no script {arguments.script}")
    return functools.partial(_run_script, arguments.script, arguments.args)


def _run_script(script: str, args: list[str]) -> None:
    sys.argv[:] = [script, *args]
    sys.path[: not sys.flags.safe_path] = [os.path.dirname(os.path.realpath(script))]
    runpy.run_path(os.path.abspath(script), run_name="__main__")


def add_to(commands: Any) -> None:
    parser = commands.add_parser("run", help="run a script, with its meshes on a launcher's hosts")
    parser.add_argument(
        "--launcher",
        help="local, ray, slurm, torchrun, job:NAME, or agents' addresses joined by commas",
    )
    parser.add_argument("--hosts", type=positive, help="how many hosts to use")
    submitting.take_request(parser, wait="show the job's log, and exit with its status")
    take_script(parser)
    parser.set_defaults(handle=_run)


def _run(arguments: argparse.Namespace) -> Callable[[], None] | int:
    run = script_runner(arguments)
    if arguments.launcher is not None:
        os.environ["REGENT_LAUNCHER"] = arguments.launcher
    if arguments.hosts is not None:
        os.environ["REGENT_HOSTS"] = str(arguments.hosts)
    if (status := submitting.submit(arguments)) is not None:
        return status
    choosing.before_script()
    return run
