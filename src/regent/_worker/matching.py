"""Tell when a send, a receive or a collective of a joint call can never be matched.

Each rank counts what it starts. Once its functions have returned it signals its counts to its
peers. A peer that has started more than those would wait for ever, and raises instead.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from regent import _torch
from regent._comm.groups import Groups, Members
from regent._common.grid import format_coords, mask_of
from regent._ir.schemas import Args
from regent._ir.writes import schema_of
from regent._protocol.messages import CallJointly, Died, Returned, Signal
from regent._torch import Op, tree_leaves

_NAMESPACES = ("c10d", *_torch.FUNCTIONAL_COLLECTIVES)
_SEND, _RECEIVE, _COLLECTIVE = "send", "receive", "collective"
_KINDS = {"send": _SEND, "isend": _SEND, "recv": _RECEIVE, "irecv": _RECEIVE}
_MISSING = {_SEND: "receives it", _RECEIVE: "sends it", _COLLECTIVE: "joins it"}


class _Operation(NamedTuple):
    group: int
    kind: str
    #: A worker. None for a collective, and for a receive from anybody.
    peer: int | None = None
    tag: int = 0


class Matcher(_torch.DispatchMode):
    def __init__(self, call: CallJointly, members: Mapping[int, Members], groups: Groups) -> None:
        """`members` are those of this rank's groups, by id."""
        super().__init__()
        self._call, self._members, self._groups = call, members, groups
        self._peers = {peer for each in members.values() for peer in each} - {groups.worker}
        #: By a group's id, the mask of the ranks that have a call with it.
        self._callers: defaultdict[int, int] = defaultdict(int)
        for part in call.calls:
            for id_, _, _ in part.groups:
                self._callers[id_] |= mask_of(part.grid.workers)
        self._ids: dict[str, int] = {}
        self._started: Counter[_Operation] = Counter()
        #: The position of the call that last started each, and of the one that is running.
        self._steps: dict[_Operation, int | None] = {}
        self.step: int | None = None
        self.is_over = False

    def watch(self, by_id: Mapping[int, dist.ProcessGroup]) -> Matcher:
        self._ids = {group.group_name: id_ for id_, group in by_id.items()}
        return self

    def __torch_dispatch__(
        self, func: Op, types: Iterable[type], args: Args = (), kwargs: Any = None
    ) -> object:
        if any(map(_torch.is_dtensor_class, types)):
            return NotImplemented  # DTensor goes first, and its collectives come here.
        kwargs = kwargs or {}
        if isinstance(func, Op) and func.namespace in _NAMESPACES:
            for operation in self._operations(func, schema_of(func).named(args, kwargs)):
                self._steps[operation] = self.step
                self._started[operation] += 1
            self.require_matches()
        return func(*args, **kwargs)

    def _operations(self, op: Op, named: dict[str, Any]) -> Iterator[_Operation]:
        if "process_group" not in named and "group_name" not in named:
            return
        if (id_ := self._ids.get(_torch.group_and_reduction(named)[0].group_name)) is None:
            return
        name, tag = op.overloadpacket.__name__.strip("_"), named.get("tag", 0)
        transfers: Iterable[tuple[str, Any, int]] = ()
        if name == "recv_any_source":
            yield _Operation(id_, _RECEIVE, None, tag)
        elif name == "batch_p2p_ops":
            transfers = zip(named["op_list"], named["peer_list"], named["tag_list"], strict=True)
        elif name in _KINDS:
            transfers = [(name, named.get("dst", named.get("src")), tag)]
        else:
            yield _Operation(id_, _COLLECTIVE)
        has_tags = all(getattr(leaf, "is_cpu", True) for leaf in tree_leaves(named))  # Not in NCCL.
        for name, rank, tag in transfers:
            yield _Operation(id_, _KINDS[name], self._members[id_][rank], tag * has_tags)

    def announce(self, has_failed: bool) -> None:
        """This rank will start nothing more."""
        counts = None if has_failed else dict(self._started)
        token = Returned(self._call.id, self._groups.worker, counts)
        self._groups.send(Signal(mask_of(self._peers), token))

    def await_peers(self) -> None:
        """A GPU's sends return at once, so only the peers' counts can say that they will end."""
        for peer in self._peers:
            signals = Returned(self._call.id, peer), Died(peer)
            self._groups.interrupts.wait(signals, lambda: self.is_over or self.is_stuck())
            self.require_matches()

    def close(self) -> None:
        self.is_over = True
        for peer in self._peers:
            self._groups.interrupts.forget(Returned(self._call.id, peer))
        self._groups.interrupts.notify()

    def is_stuck(self) -> bool:
        return self._unmatched() is not None

    def require_matches(self) -> None:
        if (found := self._unmatched()) is None:
            return
        operation, peers = found
        self.step = self._steps[operation]
        where = "; ".join(format_coords(self._call.grid.coords(peer)) for peer in peers)
        raise RuntimeError(
            f"this {operation.kind} would never end, because no call on {where} "
            f"{_MISSING[operation.kind]}. Calls on slices run together when one of their arguments "
            "or results is next used. Make all that match before then, with the same group handle."
        ) from None

    def _unmatched(self) -> tuple[_Operation, Sequence[int]] | None:
        """One that this rank has started too often, and the peers that should have matched it."""
        me, started, returned = self._groups.worker, self._started.copy(), self._peers_counts()
        for operation, times in started.items():
            group, kind, peer, tag = operation
            others = [each for each in self._members[group] if each != me]
            idle = (each for each in others if not self._callers[group] >> each & 1)
            counts = {each: Counter[Any]() for each in idle} | returned
            sent, received = (_Operation(group, each, me, tag) for each in (_SEND, _RECEIVE))
            if kind == _COLLECTIVE:
                if absent := [p for p in others if p in counts and counts[p][operation] < times]:
                    return operation, absent
            elif peer is None:
                if counts.keys() >= set(others) and times > sum(
                    counts[p][sent] - started[operation._replace(peer=p)] for p in others
                ):
                    return operation, others
            elif peer in counts:
                matches = [sent] if kind == _RECEIVE else [received, received._replace(peer=None)]
                if times > sum(counts[peer][match] for match in matches):
                    return operation, [peer]
        return None

    def _peers_counts(self) -> dict[int, Counter[Any]]:
        """Of those whose functions have returned."""
        interrupts, id_ = self._groups.interrupts, self._call.id
        tokens: list[Any] = [interrupts.raised(Returned(id_, peer)) for peer in self._peers]
        return {t.worker: Counter(t.counts) for t in tokens if t and t.counts is not None}
