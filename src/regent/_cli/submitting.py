"""The part of ``regent run`` that submits the script to Slurm."""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
import signal
import sys
import time
from pathlib import Path

from regent._common import notices
from regent._launch.launchers import choosing
from regent._launch.launchers.slurm import commands

_POLL_SECONDS = 2.0


def add_slurm_arguments(parser: argparse.ArgumentParser, wait: str | None = None) -> None:
    """`wait` is the help of ``--wait``, for the commands that submit something."""
    parser.add_argument(
        "--program",
        metavar="COMMAND",
        help="what starts Python on each host, as in 'apptainer exec --nv image.sif python'",
    )
    group = parser.add_argument_group("Slurm")
    group.add_argument("--partition", help="where to allocate the hosts")
    group.add_argument("--gpus", type=int, help="GPUs on each host")
    group.add_argument("--time", help="the time limit, in minutes or as in 2:00:00")
    group.add_argument(
        "--slurm",
        action="append",
        metavar="FLAG",
        help="one more flag for Slurm, as in --slurm=--account=lab",
    )
    if wait is None:
        return
    group.add_argument("--wait", action="store_true", default=None, help=wait)
    group.add_argument(
        "--dry-run", action="store_true", default=None, help="print what would be submitted"
    )


def resources_of(arguments: argparse.Namespace) -> commands.Resources:
    return commands.Resources(
        arguments.partition, arguments.gpus, arguments.time, arguments.slurm or ()
    )


def is_for_slurm(arguments: argparse.Namespace) -> bool:
    """If it is not, Slurm's flags are refused."""
    if choosing.normalise(None) == "slurm":
        return True
    for name in ("partition", "gpus", "time", "slurm", "wait", "dry_run"):
        if getattr(arguments, name, None) is not None:
            raise ValueError(f"--{name.replace('_', '-')} needs --launcher slurm")
    return False


def submit(arguments: argparse.Namespace) -> int | None:
    """The command's exit status, or None if the script is to run in this process."""
    if not is_for_slurm(arguments):
        return None
    hosts, script = choosing.hosts_asked() or 1, Path(arguments.script).absolute()
    command = [sys.executable, "-u", "-m", "regent", "run", "--launcher=slurm"]
    command += [f"--program={program}"] if (program := choosing.program_asked()) else []
    command += [str(script), *arguments.args]
    if commands.allocated_hosts():
        if not arguments.dry_run:
            notices.watch([signal.SIGUSR1])  # The time limit's warning must not end any script.
            return None
        print(f"# Inside an allocation nothing is submitted.\n{shlex.join(command)}")
        return 0
    log = Path(f"regent-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log").absolute()
    batch = commands.BatchScript(
        script.name, hosts, resources_of(arguments), command, log, can_requeue=True
    )
    if arguments.dry_run:
        print(batch)
        return 0
    if not os.access(log.parent, os.W_OK):  # Slurm would fail the job, with nowhere to say why.
        raise PermissionError(f"the job's log goes in {log.parent}, which you cannot write to")
    job = batch.submit()
    print(f"Submitted Slurm job {job}. Its log is {log}", flush=True)
    try:
        return _follow(job, batch) if arguments.wait else 0
    except KeyboardInterrupt:
        print(f"\nregent: job {job} carries on. To end it: scancel {job}", file=sys.stderr)
        return 130


def _follow(job: str, batch: commands.BatchScript) -> int:
    """Show the log as it grows. ``sbatch --wait`` would show nothing, and polls too."""
    shown, before = 0, None
    while True:
        now = commands.status(job, batch.name)
        with contextlib.suppress(FileNotFoundError), batch.log.open("rb") as log:
            log.seek(shown)
            shown += sys.stdout.buffer.write(log.read())
            sys.stdout.buffer.flush()
        if now != before:
            print(f"regent: job {job}: {now}", file=sys.stderr, flush=True)
        if now.is_over:
            return 0 if now.state == "COMPLETED" else commands.exit_status(job) or 1
        before = now
        time.sleep(_POLL_SECONDS)
