"""``regent run``"""

from __future__ import annotations

import argparse
import os
import runpy
import sys
from collections.abc import Callable
from typing import TypeAlias

from regent._cli import submitting
from regent._launch import programs
from regent._launch.launchers import choosing

Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, got {text!r}")
    return int(text)


def export_launcher(arguments: argparse.Namespace) -> None:
    """Make ``--launcher``, ``--hosts`` and ``--program`` the defaults of `proc_mesh`."""
    if arguments.launcher == "":  # An unset shell variable must not mean this host.
        raise ValueError("--launcher is empty")
    for name, value in (("REGENT_LAUNCHER", arguments.launcher), ("REGENT_HOSTS", arguments.hosts)):
        if value is not None:
            os.environ[name] = str(value)
    if arguments.program is not None:
        programs.words_of(arguments.program)
        if choosing.normalise(None) not in ("slurm", "ray"):
            raise ValueError(
                "--program needs --launcher slurm or ray. Give a job its program when you create "
                "it, and start torchrun or `regent agent` inside the container."
            )
        os.environ["REGENT_PROGRAM"] = arguments.program


def script_runner(arguments: argparse.Namespace) -> Callable[[], None]:
    """A function that runs the script as ``python script.py`` would."""
    if not os.path.isfile(arguments.script):
        raise FileNotFoundError(f"there is no script {arguments.script}")

    def run() -> None:
        sys.argv[:] = [script := arguments.script, *arguments.args]
        sys.path[: not sys.flags.safe_path] = [os.path.dirname(os.path.realpath(script))]
        runpy.run_path(os.path.abspath(script), run_name="__main__")

    return run


def add_to(commands: Subparsers) -> None:
    parser = commands.add_parser("run", help="run a script, with its meshes on a launcher's hosts")
    parser.add_argument(
        "--launcher",
        help="local, ray, slurm, torchrun, job:NAME[/MESH], or addresses, as in 'node[1-4]:7000'",
    )
    parser.add_argument("--hosts", type=positive, help="how many hosts to use")
    submitting.add_slurm_arguments(parser, wait="show the job's log, and exit with its status")
    parser.add_argument("script", help="a Python file")
    parser.add_argument("args", nargs=argparse.REMAINDER, help="the script's own arguments")
    parser.set_defaults(handler=_run)


def _run(arguments: argparse.Namespace) -> Callable[[], None] | int:
    run = script_runner(arguments)
    export_launcher(arguments)
    if (status := submitting.submit(arguments)) is not None:
        return status
    choosing.before_script()
    return run
