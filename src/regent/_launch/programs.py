"""A worker program: the user's command that starts Python on a host, as in a container.

It starts the host's agent, so the workers, which that forks, run inside whatever it sets up.
"""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Sequence
from typing import IO, Any, TypeAlias

from regent._common.interpreters import command_line

Program: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

ADVICE = (
    "A worker program has to run Python with the arguments that follow it, as "
    "'apptainer exec image.sif python' does, and to pass on its standard input and environment."
)
_ADDRESS = re.compile(r"\d+(\.\d+){3}:\d+")


def words_of(program: Program | None) -> tuple[str, ...]:
    """A string is split at spaces and quotes as a shell would split it, and nothing is expanded."""
    if program is None:
        return ()
    if isinstance(program, str):
        try:
            program = shlex.split(text := program)
        except ValueError as error:
            raise ValueError(f"the program {text!r} cannot be split into words: {error}") from None
    listed: Sequence[Any] = program if isinstance(program, list | tuple) else [program]
    words = tuple(os.fspath(word) if isinstance(word, os.PathLike) else word for word in listed)
    if not all(isinstance(word, str) for word in words):
        raise TypeError(
            f"program must be a command, as a string or a list of them; got {program!r}"
        )
    if not (words and words[0]) or words[0].startswith("-") or any("\0" in each for each in words):
        raise ValueError(f"the program {list(words)} is not a command. {ADVICE}")
    return words


def command(program: Sequence[str], module: str, *arguments: object) -> list[str]:
    """Runs ``module.main(*arguments)``. A program's Python keeps its own import path."""
    if not program:
        return command_line(module, *arguments)
    code = f"import sys; from {module} import main; main(*sys.argv[1:])"
    return [*program, "-P", "-c", code, *map(str, arguments)]


def read_address(output: IO[bytes]) -> str:
    """That which an agent prints, or nothing if it ends first. A program may print before it."""
    for raw in iter(output.readline, b""):
        if _ADDRESS.fullmatch(line := raw.decode(errors="replace").strip()):
            return line
        print(line, file=sys.stderr, flush=True)
    return ""
