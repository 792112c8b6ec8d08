"""The launcher whose agents last as long as the script's meshes."""

from __future__ import annotations

import os
from collections.abc import Sequence

from regent._common.limits import timeouts
from regent._launch import programs
from regent._launch.launchers.base import Launcher
from regent._launch.launchers.slurm import commands
from regent._launch.launchers.slurm.steps import PlacedTask, SrunStep


class Slurm(Launcher):
    """One agent on each node of a Slurm allocation, placed by ``srun``.

    Inside an allocation it uses that one, and any nodes beyond `hosts` are spares. Otherwise it
    waits in the queue for one of its own, which ends with its meshes or with the script.

    Args:
        hosts: How many nodes. By default all of the allocation, or else one.
        partition: Where to make the allocation.
        gpus: How many on each node.
        time: The allocation's limit, in minutes or as in ``"2:00:00"``.
        options: More flags for ``srun``, each one word, as in ``["--account=lab"]``.
        program: The command that starts Python on a node, as in ``"apptainer exec a.sif python"``.
    """

    __module__ = "regent.launchers"

    def __init__(
        self,
        hosts: int | None = None,
        *,
        partition: str | None = None,
        gpus: int | None = None,
        time: str | int | None = None,
        options: Sequence[str] = (),
        program: programs.Program | None = None,
    ) -> None:
        super().__init__(hosts)
        self._request = commands.Resources(partition, gpus, time, options)
        self._program = programs.words_of(program)
        self._steps: list[SrunStep] = []
        self._placed: dict[str, PlacedTask] = {}

    def start(self) -> Sequence[str]:
        if (allocated := commands.allocated_hosts()) is None:
            return self._allocate(self.hosts or 1)
        if allocated < (self.hosts or 1):
            raise ValueError(
                f"{self.hosts} hosts are wanted, and this Slurm allocation has {allocated}"
            )
        return self._place(os.environ["SLURM_JOB_ID"], [f"--nodes={allocated}"])

    def replace(self, address: str) -> str:
        job, node, _ = self._placed[address]
        where = ["--nodes=1", "--ntasks=1", f"--nodelist={node}"]
        # Slurm waits without end for a node that does not answer.
        return self._place(job, where, min(timeouts.link, 600) + 10)[0]

    def add(self, count: int) -> Sequence[str]:
        """It waits for another allocation, unless the script runs inside one."""
        return self._allocate(count) if commands.allocated_hosts() is None else ()

    def _allocate(self, count: int) -> list[str]:
        # Agents cannot be this first step: with --exclusive, Slurm gives its tasks one core.
        nodes = self._run(self._request.allocation_flags(count), None, None)
        return self._place(nodes[0].job, [f"--nodes={len(nodes)}"])

    def _place(self, job: str, where: list[str], seconds: float | None = None) -> list[str]:
        agents = self._run([*self._request.step_flags(job), *where], self.key, seconds)
        self._placed |= {agent.address: agent for agent in agents}
        return [agent.address for agent in agents]

    def _run(self, flags: list[str], key: bytes | None, seconds: float | None) -> list[PlacedTask]:
        self._steps.append(step := SrunStep(flags, key, self._program))
        try:
            return step.tasks(seconds)
        except BaseException:
            step.close()
            raise

    def close(self) -> None:
        while self._steps:  # The first goes last, as it may hold the allocation.
            self._steps.pop().close()
        self._placed.clear()
