"""``regent job``"""

from __future__ import annotations

import argparse
import contextlib
import shlex
from concurrent.futures import ThreadPoolExecutor

from regent._cli import submitting
from regent._cli.scripts import Subparsers
from regent._launch import handshake, keys
from regent._launch.launchers.slurm import job_specs, jobs, records
from regent._rpc.zeromq import Key


def add_to(commands: Subparsers) -> None:
    job = commands.add_parser("job", help="reserve Slurm hosts that scripts can connect to")
    actions = job.add_subparsers(title="actions", metavar="ACTION", required=True)

    create = actions.add_parser("create", help="reserve hosts, for launcher='job:NAME'")
    create.add_argument(
        "specs",
        nargs="+",
        metavar="NAME:HOSTS[:TYPE]",
        help="TYPE is a partition. With --mesh, there is only one job's NAME",
    )
    create.add_argument(
        "--mesh",
        action="append",
        default=[],
        metavar="NAME:HOSTS[:TYPE]",
        help="one of the job's meshes, for launcher='job:JOB/NAME'. It can be repeated",
    )
    submitting.add_slurm_arguments(create, wait="return once the agents are running")
    create.set_defaults(handler=_create)

    describe = actions.add_parser("describe", help="show a job and its agents, or all jobs")
    describe.add_argument("name", nargs="?")
    describe.set_defaults(handler=_describe)

    for name, handler, summary in (
        ("stop", _halt, "end the workers and disconnect their scripts, but keep the hosts"),
        ("bounce", _halt, "kill the workers, for their scripts to restart with mesh.repair()"),
        ("kill", _kill, "give up the hosts, and forget the job"),
    ):
        action = actions.add_parser(name, help=summary)
        action.add_argument("name")
        action.set_defaults(handler=handler, request=name)


def _label(record: records.JobRecord, mesh: records.MeshRecord) -> str:
    is_whole = [each.name for each in record.meshes] == [record.name]
    return record.name if is_whole else f"{record.name}/{mesh.name}"


def _create(arguments: argparse.Namespace) -> None:
    if arguments.mesh and len(arguments.specs) > 1:
        raise ValueError("--mesh describes one job, as in `create rl --mesh a:2:gpu --mesh b:1`")
    wanted, request = dict[str, job_specs.JobSpec](), submitting.resources_of(arguments)
    for spec in arguments.specs:
        job = job_specs.parse(spec, arguments.mesh, request, arguments.program)
        if wanted.setdefault(job.name, job) is not job:
            raise ValueError(f"the job {job.name!r} is listed twice")
    if arguments.dry_run:
        return print(*(batch for job in wanted.values() for batch in jobs.batches(job)), sep="\n")
    made = []
    with contextlib.ExitStack() as undo:  # All of them or none.
        for job in wanted.values():
            made.append(jobs.create(job))
            undo.callback(jobs.kill, made[-1])
        undo.pop_all()
    for record in made:
        for mesh in record.meshes:
            print(
                f"Submitted {(label := _label(record, mesh))} as Slurm job {mesh.slurm_id}. "
                f"Use it with --launcher {shlex.quote(f'job:{label}')}",
                flush=True,
            )
    for record in made if arguments.wait else ():
        jobs.agents(record, through_queue=True)


def _ask(record: records.JobRecord, addresses: list[str], request: str) -> dict[str, object]:
    """Each agent's answer, or its `ConnectionError`. One that is lost holds up no other."""
    key = Key(keys.read_key(record.folder / "key"))
    with ThreadPoolExecutor(64) as pool:
        asked = {each: pool.submit(handshake.ask, each, key, request) for each in addresses}
    return {address: answer.exception() or answer.result() for address, answer in asked.items()}


def _describe(arguments: argparse.Namespace) -> int:
    if arguments.name is not None:
        _show(records.load(arguments.name))
        return 0
    if not (names := records.names()):
        print("There are no jobs.")
    failures = 0
    for name in names:
        try:
            _show(records.load(name))
        except ValueError as error:
            print(f"{name}: {error}")
            failures += 1
    return min(failures, 1)


def _show(record: records.JobRecord) -> None:
    for mesh in record.meshes:
        _show_mesh(record, mesh)


def _show_mesh(record: records.JobRecord, mesh: records.MeshRecord) -> None:
    status, place = jobs.status(record, mesh), f" in {mesh.partition}" if mesh.partition else ""
    print(f"{_label(record, mesh)}: {status}, Slurm job {mesh.slurm_id}, {mesh.hosts} hosts{place}")
    print(f"  log: {records.log_of(record.name, mesh.name)}")
    if record.program:
        print(f"  program: {shlex.join(record.program)}")
    addresses = record.addresses(mesh) if status.state == "RUNNING" else []
    for address, answer in _ask(record, addresses, "describe").items():
        if isinstance(answer, dict):
            counts = (f"{answer[what]} {what}" for what in ("gpus", "controllers", "workers"))
            print(f"  {answer['name']} at {address}: {', '.join(counts)}")
        else:
            print(f"  {answer}")


def _halt(arguments: argparse.Namespace) -> None:
    record = records.load(arguments.name)
    addresses = [address for own in jobs.agents(record).values() for address in own]
    answers = _ask(record, addresses, arguments.request).values()
    if errors := [str(answer) for answer in answers if not isinstance(answer, dict)]:
        raise ConnectionError(f"not every host was reached: {'; '.join(errors)}")
    done = "Stopped" if arguments.request == "stop" else "Bounced"
    print(f"{done} the workers of {record.name}. Its hosts are still reserved.")


def _kill(arguments: argparse.Namespace) -> None:
    jobs.kill(record := records.load(arguments.name))
    print(f"Killed {record.name}, Slurm job {', '.join(m.slurm_id for m in record.meshes)}.")
