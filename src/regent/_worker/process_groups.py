"""Run a remote function that communicates, without letting its failure strand a peer.

The engine cannot join the user's collectives on a failed rank's behalf. So that rank drops
its groups and signals their members, which ends their waits. After every such call the
members agree on whether anyone failed, and if so all connect anew the next time.
"""

from __future__ import annotations

import time
import traceback
from collections.abc import Callable, Hashable
from typing import TypeVar

import torch
import torch.distributed as dist

from regent import _torch
from regent._comm import collectives
from regent._comm.groups import Groups, Members
from regent._common.grid import mask_of
from regent._protocol.messages import CallFailed, CallFunction, Died, Signal
from regent._rpc.interrupts import Interrupted, discard
from regent._worker.values import Values

T = TypeVar("T")

#: How long a function may carry on after a peer has failed before its thread is abandoned.
_GRACE_SECONDS = 1.0


def failed_at(error: BaseException) -> float:
    """When a communicating call raised. The first rank to raise is the cause."""
    return float("inf") if isinstance(error, Interrupted) else getattr(error, "_failed_at", 0.0)


def run_with_groups(
    call: CallFunction, values: Values, groups: Groups, job: Callable[[list[dist.ProcessGroup]], T]
) -> T:
    worker, first = groups.worker, call.settings.first_worker
    members_of = {id_: grid.group(worker, axes) for id_, grid, axes in call.groups}
    peers = {peer for members in members_of.values() for peer in members}
    tokens: set[Hashable] = {CallFailed(call.id), *map(Died, peers)}
    held = {id_: values.by_id.pop(id_, None) for id_ in members_of}
    groups.process_group_ids = {*held, *filter(values.by_id.__contains__, groups.process_group_ids)}

    def connect_and_run() -> T:
        try:
            for id_, members in members_of.items():
                held[id_] = held[id_] or _connect(groups, members, (id_, call.id))
                if groups.on_gpu:
                    groups.abort_on(id_, held[id_], tokens)
            ranks = [(held[id_], [peer - first for peer in members_of[id_]]) for id_ in members_of]
            world_size = max(call.grid.workers) - first + 1
            with _torch.registered(ranks, worker - first, world_size):
                return job([held[id_] for id_ in members_of])
        except BaseException as error:
            error._failed_at = time.time()  # type: ignore[attr-defined]
            raise

    try:
        result = groups.interrupts.run(connect_and_run, tokens, _GRACE_SECONDS)
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        groups.signal(CallFailed(call.id))
        groups.send_signal(Signal(mask_of(peers - {worker}), CallFailed(call.id)))
        discard([held.pop(id_) for id_ in list(held)])
        _agree(groups, members_of, failed=True)
        raise
    broken = _agree(groups, members_of, failed=False)
    for id_ in members_of:
        groups.stop_aborting(id_)
    discard([held.pop(id_) for id_ in broken])
    values.by_id.update(held)
    return result


def _connect(groups: Groups, members: Members, generation: Hashable) -> dist.ProcessGroup:
    kinds = sorted({"cpu", groups.device_type})
    backends = {kind: groups.connect(members, kind, generation) for kind in kinds}
    return _torch.process_group(members.index(groups.worker), len(members), backends)


def _agree(groups: Groups, members_of: dict[int, Members], failed: bool) -> list[int]:
    """The groups in which some member failed."""

    def count(backend: collectives.Communicator) -> bool:
        return bool(collectives.all_reduce_(backend, torch.tensor([int(failed)]), "sum"))

    broken = []
    for id_, members in members_of.items():
        try:
            if len(members) > 1 and groups.run([members], "cpu", count):
                broken.append(id_)
        except RuntimeError:  # A member is dead, which the controller reports by itself.
            broken.append(id_)
    return broken
