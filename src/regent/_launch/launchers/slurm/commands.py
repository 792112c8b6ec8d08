"""Slurm's own commands: what to ask them for, and what they answer. No shell is involved."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from regent._common.grid import as_integer

#: One task on each node, which outlives the others.
STEP_FLAGS = (
    "--ntasks-per-node=1",
    "--cpu-bind=none",
    "--kill-on-bad-exit=0",
    "--wait=0",
    "--no-kill",
    "--mpi=none",
    "--export=ALL",
)
_SIZES_NODES = ("-c", "--cpus-per-", "--mincpus", "--exclusive", "--oversubscribe")
_OVER = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "TIMEOUT"}
_OVER |= {"OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "ENDED"}
_LINE_BREAKS = {"\n": ("nl", "'\n'"), "\r": ("cr", "$(printf '\\r')")}


@dataclass
class Resources:
    """What each host of an allocation should have."""

    partition: str | None = None
    gpus: int | None = None
    time: str | int | None = None
    options: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.gpus is not None:
            as_integer(self.gpus, "gpus", least=0)
        if isinstance(self.options, str):
            raise TypeError(f"options must be a list, as in [{self.options!r}]")
        self.options = tuple(self.options)
        for option in self.options:
            # Slurm would take any other word for the program to run.
            if not (isinstance(option, str) and re.match(r"--?\w", option)):
                raise ValueError(
                    f"each Slurm option is one word, as in '--account=lab'; got {option!r}"
                )

    def allocation_flags(self, hosts: int) -> list[str]:
        """Slurm's default is one core, so this asks for whole nodes unless told their size."""
        values = {"partition": self.partition, "time": self.time}
        flags = [f"--{name}={value}" for name, value in values.items() if value is not None]
        if not any(option.startswith(_SIZES_NODES) for option in self.options):
            flags.append("--exclusive")
        return [f"--nodes={hosts}", *flags, *self._gpu_flags(), *self.options]

    def step_flags(self) -> list[str]:
        """For a step that shares an existing allocation with any others."""
        shareable = [option for option in self.options if not option.startswith("--exclusive")]
        return ["--overlap", *self._gpu_flags(), *shareable]

    def _gpu_flags(self) -> list[str]:
        return [f"--gpus-per-node={self.gpus}"] if self.gpus else []


class JobStatus(NamedTuple):
    state: str
    reason: str = ""

    @property
    def is_over(self) -> bool:
        return self.state in _OVER

    def __str__(self) -> str:
        words = self.state.lower().replace("_", " ")
        return f"{words} ({self.reason})" if self.reason not in ("", "None") else words


def allocated_hosts() -> int | None:
    """The size of the allocation that this process is in, if it is in one."""
    if not os.environ.get("SLURM_JOB_ID"):
        return None
    return int(os.environ.get("SLURM_JOB_NUM_NODES") or 1)


def find(program: str) -> str:
    if (path := shutil.which(program)) is None:
        raise FileNotFoundError(
            f"Slurm's {program} is not on the PATH. Run this on a node of a Slurm cluster."
        )
    return path


def call(program: str, *arguments: str, text: str = "") -> str:
    """What the program prints, given `text` to read. If it fails, the error has its words."""
    # A user's defaults for listing jobs could hide ours, which would then seem to be over.
    env = {k: value for k, value in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    command = [find(program), *arguments]
    done = subprocess.run(command, input=os.fsencode(text), capture_output=True, env=env)
    if done.returncode:
        raise RuntimeError(f"{program} failed:\n{done.stderr.decode(errors='replace').strip()}")
    return os.fsdecode(done.stdout)


def status(job: str, name: str) -> JobStatus:
    """Slurm forgets a job soon after it ends, and may give its id to one of another name."""
    try:
        row = call("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T|%r|%j")
    except RuntimeError as error:
        if "Invalid job id" not in str(error):
            raise
        row = ""
    if not row.endswith(f"|{name}\n"):
        return JobStatus("ENDED")
    return JobStatus(*row.split("|")[:2])


def exit_status(job: str) -> int:
    """That of a job which has just ended, as a shell would give it."""
    report = call("scontrol", "show", "job", job)
    found = re.search(r"^ +Requeue=.* ExitCode=(\d+):(\d+)", report, re.MULTILINE)
    code, signal = map(int, found.groups()) if found else (1, 0)
    return 128 + signal if signal else code


def _job_script(command: Sequence[str]) -> str:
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
    """One command for ``sbatch``, in which whatever a user typed stays text.

    Options go in sbatch's own arguments and never in ``#SBATCH`` lines, which have no sound
    quoting. The command is a single line of the script, so no part of it can pass for a directive.
    """

    name: str
    hosts: int
    request: Resources
    command: Sequence[str]
    log: Path

    def _flags(self) -> list[str]:
        """The name and the log come last, and so prevail: the job is found again by them."""
        fixed = ["--parsable", "--ntasks-per-node=1", "--no-kill", "--no-requeue", "--export=ALL"]
        own = [f"--job-name={self.name}", f"--output={_literal(self.log)}"]
        return [*fixed, *self.request.allocation_flags(self.hosts), *own]

    def __str__(self) -> str:
        """A shell command that does what `submit` does."""
        return f"{shlex.join(['sbatch', *self._flags()])} <<'END'\n{_job_script(self.command)}END"

    def submit(self) -> str:
        """Returns the job's id."""
        answer = call("sbatch", *self._flags(), text=_job_script(self.command))
        if not (found := re.search(r"^(\d+)(;.*)?$", answer, re.MULTILINE)):
            raise RuntimeError(f"sbatch gave no job id: {answer!r}")
        return found[1]
