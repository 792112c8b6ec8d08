"""Hosts reserved under a name, whose agents outlive the scripts that use them."""

from __future__ import annotations

import json
import os
import shutil
import sys
import time
from collections.abc import Sequence

from regent._common import notices
from regent._common.interpreters import command_line
from regent._common.limits import START_SECONDS
from regent._launch import keys, programs
from regent._launch.launchers.base import Launcher, check_mesh_name
from regent._launch.launchers.slurm import commands, job_specs, records
from regent._launch.launchers.slurm.records import JobRecord, MeshRecord
from regent._launch.launchers.slurm.steps import start_srun
from regent._launch.spawn import log_tail

_POLL_SECONDS = 1.0


def batches(job: job_specs.JobSpec) -> list[commands.BatchScript]:
    """One for each mesh."""
    folder, first, scripts = records.folder_of(job.name), 0, []
    for name, hosts, request in job.meshes:
        command = command_line(__name__, folder, hosts, first, json.dumps(job.program))
        label, log = records.slurm_name(job.name, name), records.log_of(job.name, name)
        scripts.append(commands.BatchScript(label, hosts, request, command, log))
        first += hosts
    return scripts


def main(folder: str, hosts: str, *for_nodes: str) -> None:
    """The batch script. Only now can it be known what the nodes have."""
    flags = [*commands.STEP_FLAGS, *commands.Resources().step_flags(os.environ["SLURM_JOB_ID"])]
    srun = [commands.find("srun"), f"--nodes={hosts}", f"--ntasks={hosts}", *flags]
    notices.outlive()
    wrapper = start_srun(*srun, *command_line(f"{__package__}.node", folder, *for_nodes))
    for line in wrapper.stdout or ():
        os.write(1, line)
    sys.exit(0 if notices.has_come() else "The job's agents have ended.")


def status(record: JobRecord, mesh: MeshRecord) -> commands.JobStatus:
    return commands.status(mesh.slurm_id, records.slurm_name(record.name, mesh.name))


def create(job: job_specs.JobSpec) -> JobRecord:
    """It submits all of its meshes or none. A job that has ended gives up its name."""
    folder = records.folder_of(job.name)
    if folder.exists():
        for mesh in (old := records.load(job.name)).meshes:
            if not (now := status(old, mesh)).is_over:
                raise FileExistsError(
                    f"the job {job.name!r} exists, as Slurm's job {mesh.slurm_id}, and is {now}. "
                    "Choose another name, or end it with `regent job kill`."
                )
        shutil.rmtree(folder)
    for parent in (folder.parent.parent, folder.parent):
        parent.mkdir(0o700, exist_ok=True)
    folder.mkdir(0o700)
    record = JobRecord(job.name, [], job.program)
    try:
        keys.write_key(folder / "key")
        for (name, hosts, request), batch in zip(job.meshes, batches(job), strict=True):
            record.meshes.append(MeshRecord(name, batch.submit(), hosts, request.partition))
        record.save()
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)  # An earlier mesh may be writing to it.
        if record.meshes:
            commands.call("scancel", *(mesh.slurm_id for mesh in record.meshes))
        raise
    return record


def kill(record: JobRecord) -> None:
    if live := [mesh.slurm_id for mesh in record.meshes if not status(record, mesh).is_over]:
        commands.call("scancel", *live)
    shutil.rmtree(record.folder, ignore_errors=True)  # Over NFS, an open log cannot be removed.


def agents(record: JobRecord, through_queue: bool = False) -> dict[str, list[str]]:
    """The addresses of a running job, by mesh. This waits for agents that are still starting."""
    return {mesh.name: _agents_of(record, mesh, through_queue) for mesh in record.meshes}


def _agents_of(record: JobRecord, mesh: MeshRecord, through_queue: bool) -> list[str]:
    job, log = f"the job {record.name!r}", str(records.log_of(record.name, mesh.name))
    job = job if len(record.meshes) == 1 else f"the mesh {mesh.name!r} of {job}"
    deadline = time.monotonic() + START_SECONDS
    while True:
        now = status(record, mesh)
        if now.is_over or now.state == "COMPLETING":
            raise ConnectionError(
                f"{job} is over: {now}. Make it again with `regent job create`{log_tail(log)}"
            )
        if now.state != "RUNNING":
            if not through_queue:
                raise ConnectionError(
                    f"{job} is {now}. Try again once `regent job describe` says that it is running."
                )
            deadline = time.monotonic() + START_SECONDS
        elif len(addresses := record.addresses(mesh)) == mesh.hosts:
            return addresses
        elif time.monotonic() > deadline:
            raise ConnectionError(
                f"{job} has only {len(addresses)} of its {mesh.hosts} agents{log_tail(log)}"
            )
        time.sleep(_POLL_SECONDS)  # Neither Slurm nor a shared file system has an event for this.


class Job(Launcher):
    """Hosts that `create` or ``regent job create`` reserved. They outlast the script.

    Args:
        name: The job's.
        hosts: How many of its hosts to use, if it has one mesh. The rest stand by, to replace any
            that are lost.
    """

    __module__ = "regent.launchers"

    def __init__(self, name: str, hosts: int | None = None) -> None:
        super().__init__(hosts)
        self.name = (record := records.load(name)).name
        if hosts is not None and len(record.meshes) > 1:
            raise ValueError(
                f"the job {name!r} has several meshes, each with its own number of hosts. To use "
                "fewer, give proc_mesh a first dimension `hosts`."
            )

    def __repr__(self) -> str:
        return f"Job({self.name!r})"

    @classmethod
    def create(
        cls,
        name: str,
        meshes: Sequence[str] = (),
        *,
        partition: str | None = None,
        gpus: int | None = None,
        time: str | int | None = None,
        options: Sequence[str] = (),
        program: programs.Program | None = None,
        wait: bool = True,
    ) -> Job:
        """Reserve hosts, as ``regent job create`` does. Other arguments are as for `Slurm`.

        Args:
            name: The job's. With no `meshes`, it is written as one of them, and is the only one.
            meshes: Each is ``"name:hosts"`` or ``"name:hosts:type"``. The type is a partition.
            wait: Return only once the agents run. An error or Ctrl-C meanwhile kills the job.
        """
        request = commands.Resources(partition, gpus, time, options)
        record = create(job_specs.parse(name, meshes, request, program))
        if wait:
            try:
                agents(record, through_queue=True)
            except BaseException:
                kill(record)
                raise
        return cls(record.name)

    @property
    def meshes(self) -> dict[str, int]:
        """How many hosts each of its meshes has, by name."""
        return {mesh.name: mesh.hosts for mesh in records.load(self.name).meshes}

    def mesh(self, name: str) -> str:
        """The ``launcher=`` for that mesh's hosts: ``"job:JOB/NAME"``."""
        check_mesh_name(self, name, list(self.meshes))
        return f"job:{self.name}/{name}"

    def kill(self) -> None:
        """Give up the hosts and forget the job, as ``regent job kill`` does."""
        kill(records.load(self.name))

    def start(self) -> Sequence[str]:
        self._named_hosts = agents(record := records.load(self.name))
        self.key = keys.read_key(record.folder / "key")
        return [address for addresses in self._named_hosts.values() for address in addresses]
