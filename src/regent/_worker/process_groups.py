"""Run a remote function that communicates, without letting its failure strand a peer.

The engine cannot join the user's collectives on a failed rank's behalf. So that rank drops
its groups and signals their members, which ends their waits. After every such call the
members agree on whether anyone failed, and if so all connect anew the next time. A GPU's
collectives return at once, so they also compare how many each has launched: one that was left
out would otherwise be paired with the next call's.
"""

from __future__ import annotations

import functools
import time
import traceback
import weakref
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist

from regent import _torch
from regent._comm import collectives
from regent._comm.groups import Groups, Members
from regent._protocol.messages import CallFunction, CallJointly, GroupBroken
from regent._rpc.interrupts import Interrupted, discard
from regent._worker.values import Values

T = TypeVar("T")

#: How long a function may carry on after a peer has failed before its thread is abandoned.
_GRACE_SECONDS = 1.0


def failed_at(error: BaseException) -> float:
    """When a communicating call raised. The first rank to raise is the cause."""
    return float("inf") if isinstance(error, Interrupted) else getattr(error, "_failed_at", 0.0)


class _Connected:
    """What the worker's table holds for a process group. Its kernels may outlast it."""

    def __init__(self, token: GroupBroken, groups: Groups) -> None:
        self.token, self._groups = token, groups
        self._group: dist.ProcessGroup | None = None
        weakref.finalize(self, groups.retire, token)

    def connect(self) -> dist.ProcessGroup:
        if self._group is None:
            groups, members = self._groups, self.token.members
            kinds = sorted({"cpu", groups.device_type})
            backends = {kind: groups.connect(self.token, kind) for kind in kinds}
            self._group = _torch.process_group(members.index(groups.worker), len(members), backends)
        return self._group

    def launched(self) -> int:
        return _torch.gpu_collectives_launched(self.connect()) if self._groups.on_gpu else 0


def run_with_groups(
    call: CallFunction | CallJointly,
    members_of: dict[int, Members],
    values: Values,
    groups: Groups,
    job: Callable[[list[dist.ProcessGroup]], T],
    is_stuck: Callable[[], bool] = bool,
) -> T:
    """`members_of` has this rank's group of each handle, by the handle's id."""
    worker, first = groups.worker, call.settings.first_worker
    held = {id_: values.by_id.pop(id_, None) for id_ in members_of}
    discard([held.pop(i) for i in members_of if held[i] and held[i].token in groups.announced])
    for id_, members in members_of.items():
        if held.get(id_) is None:
            held[id_] = _Connected(GroupBroken(members, (id_, call.id), groups.stream), groups)
    groups.process_group_ids = {*held, *filter(values.by_id.__contains__, groups.process_group_ids)}
    tokens = [each.token for each in held.values()]

    def connect_and_run() -> T:
        try:
            ranks = [
                (held[id_].connect(), [peer - first for peer in members])
                for id_, members in members_of.items()
            ]
            with _torch.registered(ranks, worker - first, max(call.grid.workers) - first + 1):
                return job([group for group, _ in ranks])
        except BaseException as error:
            error._failed_at = time.time()  # type: ignore[attr-defined]
            raise

    try:
        result = groups.launch(tokens, connect_and_run, grace=_GRACE_SECONDS, is_stuck=is_stuck)
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        groups.release_peers(tokens)
        discard([held.pop(id_) for id_ in list(held)])
        _agree(groups, members_of, None)
        raise
    broken, left_out = _agree(groups, members_of, {id_: held[id_].launched() for id_ in held})
    try:
        if left_out:
            raise RuntimeError(
                f"this rank did not join {sum(left_out.values())} of the collectives that its "
                "peers made in this call. Every rank of a process group has to make the same ones."
            )
    except RuntimeError:
        groups.release_peers([held[id_].token for id_ in left_out])
        raise
    finally:
        discard([held.pop(id_) for id_ in broken])
        values.by_id.update(held)
    return result


def _agree(
    groups: Groups, members_of: dict[int, Members], launched: dict[int, int] | None
) -> tuple[list[int], dict[int, int]]:
    """The groups that cannot be used again, and how many collectives this rank left out of each.

    `launched` counts each group's collectives. It is None if this rank has failed.
    """
    agreement = groups.agreement
    assert agreement is not None
    broken, left_out, groups.has_returned = [], {}, True
    for id_, members in members_of.items():
        if len(members) == 1:
            continue
        count = 0 if launched is None else launched[id_]
        own = torch.tensor([launched is None, count, -count])
        largest = functools.partial(collectives.all_reduce_, tensor=own, reduction="max")
        try:
            has_failed, most, negated_least = agreement.run([members], "cpu", largest).tolist()
        except RuntimeError:  # A member is dead, which the controller reports by itself.
            has_failed = True
        if has_failed or most != -negated_least:
            broken.append(id_)
        if not has_failed and count < most:
            left_out[id_] = most - count
    groups.has_returned = False
    return broken, left_out
