"""Parse the command line, and report what is wrong with it in one line."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from regent._cli import agents, doctor, jobs, scripts, simulating, status
from regent._common.version import VERSION


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="regent", description="Run and inspect Regent jobs.")
    parser.add_argument("--version", action="version", version=f"regent {VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (scripts, simulating, agents, jobs, status, doctor):
        module.add_to(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    try:
        outcome = arguments.handler(arguments)
    except (ValueError, OSError, RuntimeError) as error:
        print(f"regent: error: {error}", file=sys.stderr)
        return 1
    # A handler returns the user's script to be run here, so that its errors keep their tracebacks.
    return int((outcome() if callable(outcome) else outcome) or 0)
