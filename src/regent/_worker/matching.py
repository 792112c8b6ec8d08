"""Tell when a send, a receive or a collective of a joint call can never be matched.

Each rank counts what it starts. Once its functions have returned it signals its counts to its
peers. A peer that has started more than those would wait for ever, and raises instead.

A rank that makes a blocking call can start nothing more until that is matched. So its counts at
that moment are as good as final if its peers are stuck too, and it signals them after a while.
"""

from __future__ import annotations

import inspect
import itertools
import threading
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from regent import _torch
from regent._comm.groups import Groups, Members
from regent._common.grid import format_coords, mask_of
from regent._ir.schemas import Args
from regent._ir.writes import schema_of
from regent._protocol.messages import Blocked, CallJointly, Died, Returned, Signal
from regent._torch import Op, tree_leaves

_NAMESPACES = ("c10d", *_torch.FUNCTIONAL_COLLECTIVES)
_SEND, _RECEIVE, _COLLECTIVE = "send", "receive", "collective"
_KINDS = {"send": _SEND, "isend": _SEND, "recv": _RECEIVE, "irecv": _RECEIVE}
_MISSING = {_SEND: "receives it", _RECEIVE: "sends it", _COLLECTIVE: "joins it"}
_BLOCKING = {inspect.unwrap(function).__code__ for function in (dist.send, dist.recv)}
#: How long a call may wait before the rank tells its peers.
_PATIENCE_SECONDS = 1.0


class _Operation(NamedTuple):
    group: int
    kind: str
    #: A worker. None for a collective, and for a receive from anybody.
    peer: int | None = None
    tag: int = 0


#: For each worker that will start nothing more, how often it has started each operation.
_Counts = Mapping[int, Counter[_Operation]]


class Matcher(_torch.DispatchMode):
    def __init__(self, call: CallJointly, members: Mapping[int, Members], groups: Groups) -> None:
        """`members` are those of this rank's groups, by id."""
        super().__init__()
        self._call, self._members, self._groups = call, members, groups
        self._all_members = call.members()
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
        #: Of each rank, this one included, its counts and its latest blocking call.
        self._blocked: dict[int, tuple[Counter[_Operation], _Operation]] = {}
        self._heard: Counter[int] = Counter()
        self._hearing, self._has_returned = threading.Lock(), threading.Event()
        self.is_over = False

    def watch(self, by_id: Mapping[int, dist.ProcessGroup]) -> Matcher:
        self._ids = {group.group_name: id_ for id_, group in by_id.items()}
        threading.Thread(target=self._tell_waits, name="regent-matcher", daemon=True).start()
        return self

    def _tell_waits(self) -> None:
        me, told, serials = self._groups.worker, None, itertools.count()
        while not self._has_returned.wait(_PATIENCE_SECONDS):
            if (latest := self._blocked.get(me)) is not told:
                token, told = Blocked(self._call.id, me, next(serials), latest), latest
                self._groups.send(Signal(mask_of(self._peers), token))
                self._groups.interrupts.notify()

    def __torch_dispatch__(
        self, func: Op, types: Iterable[type], args: Args = (), kwargs: Any = None
    ) -> object:
        if any(map(_torch.is_dtensor_class, types)):
            return NotImplemented  # DTensor goes first, and its collectives come here.
        kwargs = kwargs or {}
        if isinstance(func, Op) and func.namespace in _NAMESPACES:
            named = schema_of(func).named(args, kwargs)
            for operation in self._operations(func, named):
                self._steps[operation] = self.step
                self._started[operation] += 1
                if _blocks(named):
                    self._blocked[self._groups.worker] = self._started.copy(), operation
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
        has_tags = _is_on_cpu(named)  # NCCL has none.
        for name, rank, tag in transfers:
            yield _Operation(id_, _KINDS[name], self._members[id_][rank], tag * has_tags)

    def announce(self, has_failed: bool) -> None:
        """This rank will start nothing more."""
        self._has_returned.set()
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
        self._has_returned.set()
        self._hear_waits()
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
            "or results is next used. Make all that match before then, with the same group handle, "
            "and in an order in which no two ranks wait for each other."
        ) from None

    def _unmatched(self) -> tuple[_Operation, Sequence[int]] | None:
        """One that this rank has started too often, and the peers that should have matched it."""
        me, started, returned = self._groups.worker, self._started.copy(), self._peers_counts()
        for operation in started:
            if absent := self._absent(me, operation, {**returned, me: started}):
                return operation, absent
        return self._deadlocked(returned)

    def _deadlocked(self, returned: _Counts) -> tuple[_Operation, Sequence[int]] | None:
        """Drop each rank whose call may yet be matched. Those that are left wait for each other."""
        self._hear_waits()
        me = self._groups.worker
        stuck = {rank: wait for rank, wait in self._blocked.copy().items() if rank not in returned}
        while me in stuck and len(stuck) > 1:
            counts = {**returned, **{rank: started for rank, (started, _) in stuck.items()}}
            absent = {rank: self._absent(rank, wait[1], counts) for rank, wait in stuck.items()}
            if all(absent.values()):
                return stuck[me][1], absent[me]
            stuck = {rank: wait for rank, wait in stuck.items() if absent[rank]}
        return None

    def _absent(self, rank: int, operation: _Operation, final: _Counts) -> Sequence[int]:
        """The peers that leave the last such `operation` of `rank` unmatched, if any do."""
        group, kind, peer, tag = operation
        members = next(each for id_, each in self._all_members if id_ == group and rank in each)
        others = [each for each in members if each != rank]
        idle = (each for each in others if not self._callers[group] >> each & 1)
        counts = {**{each: Counter[_Operation]() for each in idle}, **final}
        started = counts[rank]
        sent, received = (_Operation(group, each, rank, tag) for each in (_SEND, _RECEIVE))
        if kind == _COLLECTIVE:
            return [p for p in others if p in counts and counts[p][operation] < started[operation]]
        candidates = others if peer is None else [peer]
        if not counts.keys() >= set(candidates):
            return []
        if peer is None:
            matches = sum(counts[p][sent] - started[operation._replace(peer=p)] for p in others)
        else:
            kinds = [sent] if kind == _RECEIVE else [received, received._replace(peer=None)]
            matches = sum(counts[peer][each] for each in kinds)
        return candidates if started[operation] > matches else []

    def _hear_waits(self) -> None:
        interrupts, id_ = self._groups.interrupts, self._call.id
        with self._hearing:
            for peer in self._peers:
                while token := interrupts.raised(Blocked(id_, peer, self._heard[peer])):
                    assert isinstance(token, Blocked)
                    interrupts.forget(token)
                    self._blocked[peer] = token.wait
                    self._heard[peer] += 1

    def _peers_counts(self) -> dict[int, Counter[Any]]:
        """Of those whose functions have returned."""
        interrupts, id_ = self._groups.interrupts, self._call.id
        tokens: list[Any] = [interrupts.raised(Returned(id_, peer)) for peer in self._peers]
        return {t.worker: Counter(t.counts) for t in tokens if t and t.counts is not None}


def _is_on_cpu(named: Mapping[str, Any]) -> bool:
    return all(getattr(leaf, "is_cpu", True) for leaf in tree_leaves(named))


def _blocks(named: Mapping[str, Any]) -> bool:
    """Whether the caller of this operator waits for it at once. One on a GPU does not."""
    if not _is_on_cpu(named):
        return False
    callers = itertools.islice(traceback.walk_stack(inspect.currentframe()), 16)
    return named.get("async_op") is False or any(frame.f_code in _BLOCKING for frame, _ in callers)
