"""Run this rank's share of the remote functions that slices call with their parent's group.

They all run within one use of the groups, so members that have no call still connect and agree on
the outcome, as they do for a function that the whole mesh runs.
"""

from __future__ import annotations

import copy
import itertools
from collections import ChainMap
from collections.abc import Sequence

import torch
import torch.distributed as dist

from regent import _torch
from regent._comm.groups import Groups
from regent._common.logs import WorkerLog
from regent._protocol.messages import CallJointly
from regent._rpc.interrupts import Interrupted
from regent._worker.functions import Invocation
from regent._worker.matching import Matcher
from regent._worker.process_groups import run_with_groups
from regent._worker.values import Values


class JointInvocation:
    def __init__(
        self, call: CallJointly, values: Values, groups: Groups, owns_process: bool, log: WorkerLog
    ) -> None:
        self._call, self._values, self._groups = call, values, groups
        self._context = groups, owns_process, log
        worker = groups.worker
        self._own = {step: part for step, part in enumerate(call.calls) if worker in part.grid}
        self._members = {id_: members for id_, members in call.members() if worker in members}
        self._matcher = Matcher(call, self._members, groups)
        self._begun: dict[int, Invocation] = {}
        #: The functions' thread may be abandoned, so their results wait here.
        self._results: dict[int, torch.Tensor] = {}

    @property
    def step(self) -> int | None:
        """The position of the call to blame for a failure."""
        return self._matcher.step

    @property
    def written(self) -> tuple[int, ...]:
        """Positions among the operands of all the calls."""
        starts = [0, *itertools.accumulate(len(part.operands) for part in self._call.calls)]
        begun = self._begun.copy().items()
        return tuple(starts[step] + at for step, each in begun for at in each.written)

    def run(self) -> None:
        call, matcher = self._call, self._matcher
        try:
            run_with_groups(
                call, self._members, self._values, self._groups, self._job, matcher.is_stuck
            )
        except Interrupted:
            matcher.require_matches()
            raise
        finally:
            matcher.close()
        self._values.by_id.update(self._results)

    def _job(self, groups: Sequence[dist.ProcessGroup]) -> None:
        by_id, values = dict(zip(self._members, groups, strict=True)), copy.copy(self._values)
        values.by_id = ChainMap(self._results, values.by_id)  # type: ignore[assignment]
        matcher, has_failed = self._matcher, True
        try:
            for group in groups if self._groups.on_gpu else ():
                # NCCL connects at first use, where a batch of sends would wait for every member.
                if not _torch.gpu_collectives_launched(group):
                    dist.all_reduce(torch.zeros(1, device=self._groups.device_type), group=group)
            with matcher.watch(by_id):
                for step, part in self._own.items():
                    if matcher.is_over:
                        return
                    matcher.step = step
                    invocation = self._begun[step] = Invocation(part, values, *self._context)
                    invocation.run([by_id[id_] for id_, _, _ in part.groups])
            has_failed = False
        finally:
            matcher.announce(has_failed)
        matcher.await_peers()

    def make_placeholders(self) -> None:
        for invocation in self._begun.copy().values():
            invocation.poison_written()
        for part in self._own.values():
            Invocation(part, self._values, *self._context).make_placeholders()
