"""Submit one command with ``sbatch``, so that whatever a user typed stays text.

Options go in sbatch's own arguments and never in ``#SBATCH`` lines, which have no sound quoting.
The command is a single line of the script, so no part of it can pass for a directive.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from regent._launch.launchers.slurm import commands

_LINE_BREAKS = {"\n": ("nl", "'\n'"), "\r": ("cr", "$(printf '\\r')")}


def job_script(command: Sequence[str]) -> str:
    line, definitions = shlex.join(command), ""
    for character, (name, value) in _LINE_BREAKS.items():
        if character in line:
            definitions += f"{name}={value}\n"
            line = line.replace(character, f"'\"${name}\"'")
    return f"#!/bin/sh\n{definitions}exec {line}\n"


def _literal(path: Path) -> str:
    """Slurm fills in a file name's ``%j``, unless it has a backslash, which is then an escape."""
    text = str(path)
    return text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%")


@dataclass
class BatchScript:
    name: str
    hosts: int
    request: commands.Resources
    command: Sequence[str]
    log: Path

    def _flags(self) -> list[str]:
        """The name and the log come last, and so prevail: the job is found again by them."""
        fixed = ["--parsable", "--ntasks-per-node=1", "--no-kill", "--no-requeue", "--export=ALL"]
        own = [f"--job-name={self.name}", f"--output={_literal(self.log)}"]
        return [*fixed, *self.request.allocation_flags(self.hosts), *own]

    def __str__(self) -> str:
        """A shell command that does what `submit` does."""
        return f"{shlex.join(['sbatch', *self._flags()])} <<'END'\n{job_script(self.command)}END"

    def submit(self) -> str:
        """Returns the job's id."""
        answer = commands.call("sbatch", *self._flags(), text=job_script(self.command))
        if not (found := re.search(r"^(\d+)(;.*)?$", answer, re.MULTILINE)):
            raise RuntimeError(f"sbatch gave no job id: {answer!r}")
        return found[1]
