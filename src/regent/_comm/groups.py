"""Create communicators on first use, among their members only, and replace broken ones.

A member that cannot join a collective signals the others. Their collectives on that group fail
until a batch announces the break, which starts the group's next epoch at the same command on all.
Other groups are left alone.
"""

from __future__ import annotations

import dataclasses
import datetime
import functools
import hashlib
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, TypeVar

import torch
import torch.distributed as dist

from regent import _torch
from regent._comm import shared_memory
from regent._comm.aborts import GpuCommunicator, signals_for
from regent._comm.collectives import Communicator
from regent._comm.gpu_progress import GpuProgress
from regent._common.grid import mask_of
from regent._protocol.messages import Died, GroupBroken, Signal
from regent._rpc.interrupts import Interrupted, Interrupts, discard
from regent._torch.device import device_module

T = TypeVar("T")
Members: TypeAlias = tuple[int, ...]
#: How often each group has broken, if it has.
Epochs: TypeAlias = Mapping[Members, int]
#: Opens the rendezvous store of a given name.
Stores: TypeAlias = Callable[[str], dist.Store]

# Agents report death, so a collective never needs to time out.
_FOREVER = datetime.timedelta(days=20)
#: How long a member that fails lets the GPU finish the collectives that it did join.
_FINISH_SECONDS = 10.0
#: How long after a process has hung up its agent may take to report the loss.
_REPORT_SECONDS = 5.0


def file_stores(directory: str) -> Stores:
    """Rendezvous through files, which needs no listening port."""
    return lambda name: dist.FileStore(os.path.join(directory, f"store-{name}"), -1)


def memory_stores() -> Stores:
    shared = dist.HashStore()
    return lambda name: dist.PrefixStore(name, shared)


@dataclasses.dataclass(eq=False, repr=False)
class Groups:
    """The communicators of one stream of one worker."""

    worker: int
    device_type: str
    stores: Stores
    interrupts: Interrupts
    send: Callable[[object], None]
    stream: int = 0
    is_for_agreement: bool = False

    def __post_init__(self) -> None:
        self.on_gpu = self.device_type != "cpu"
        self.gpu = GpuProgress(self.worker, self.stream, self.send) if self.on_gpu else None
        #: It is replaced and never changed, so a collective that is under way can keep it.
        self.epochs: Epochs = {}
        #: The breaks that batches have announced. Unlike signals, all members see the same ones.
        self.announced: set[GroupBroken] = set()
        #: The ids of the script's process groups, which live in the worker's table.
        self.process_group_ids: set[int] = set()
        #: Whether a function has returned here, and its peers' have yet to. For stall reports.
        self.has_returned = False
        #: Connections that no collective's failure breaks. If one did so while the members agreed
        #: on something, some of them would have the answer and others would not.
        self.agreement: Groups | None = None
        if not self.is_for_agreement:
            self.agreement = dataclasses.replace(self, device_type="cpu", is_for_agreement=True)
        self._backends: dict[tuple[Members, str], Communicator] = {}
        self._gpu_communicators: dict[GroupBroken, GpuCommunicator] = {}
        #: Once for each thread that is launching on it, abandoned ones included.
        self._in_use: list[GroupBroken] = []

    def for_stream(self, stream: int) -> Groups:
        return dataclasses.replace(self, interrupts=Interrupts(self.interrupts), stream=stream)

    def _token(self, members: Members, epochs: Epochs) -> GroupBroken:
        return GroupBroken(members, epochs.get(members, 0), self.stream, self.is_for_agreement)

    def start_epochs(self, broken: Sequence[GroupBroken]) -> None:
        if self.agreement is not None:
            self.agreement.start_epochs(broken)
        for token in broken:
            self.interrupts.signal(token)  # The batch may have overtaken it.
            self.announced.add(token)
            if token == self._token(members := token.members, self.epochs):
                self._discard(members.__eq__)
                self.epochs = {**self.epochs, members: self.epochs.get(members, 0) + 1}

    def close(self) -> None:
        self._discard(lambda members: True)
        for part in (self.gpu, self.agreement):
            if part is not None:
                part.close()

    def _discard(self, is_meant: Callable[[Members], bool]) -> None:
        for token in list(self._gpu_communicators):
            if type(token.epoch) is int and is_meant(token.members):
                self.retire(token)
        discard([self._backends.pop(key) for key in list(self._backends) if is_meant(key[0])])

    def retire(self, token: GroupBroken) -> None:
        """Let a connection end once its collectives have. A finalizer may call this."""
        if communicator := self._gpu_communicators.pop(token, None):
            communicator.is_retired = True

    def connect(
        self, token: GroupBroken, device_type: str, may_share: bool = False
    ) -> Communicator:
        """A new backend. This blocks until every member has called it."""
        identity = (token.members, device_type, token.epoch, self.stream, token.is_for_agreement)
        name = hashlib.blake2b(repr(identity).encode(), digest_size=12)
        store = self.stores(name.hexdigest())
        store.set_timeout(_FOREVER)
        rank, size = token.members.index(self.worker), len(token.members)
        if device_type != "cpu":
            backend = _torch.gpu_backend(store, rank, size, _FOREVER)
            self._gpu_communicators[token] = GpuCommunicator(
                backend, token, self.interrupts, self._announce, lambda: token in self._in_use
            )
            return backend
        if may_share and (group := shared_memory.connect(store, rank, size)):
            check = self.interrupts.check_interrupts
            group.check_interrupts = functools.partial(check, signals_for(token))
            return group
        return _torch.gloo_backend(store, rank, size, _FOREVER)

    def run(self, groups: Sequence[Members], device_type: str, job: Callable[..., T]) -> T:
        """Call ``job(*backends)`` interruptibly. What it leaves running needs a `wait`.

        If it fails, the groups are broken until their next epoch, and their members are told.
        """
        epochs, backends = self.epochs, self._backends
        held = {members: backends.get((members, device_type)) for members in groups}
        if {shared_memory.SharedGroup}.issuperset(map(type, held.values())):
            try:  # Their own waits can be interrupted, so they need no other thread.
                return job(*held.values())
            except BaseException as error:
                self._fail(groups, epochs, error)
                raise
        if any(backend is None for backend in held.values()):
            # A member that dies between collectives starts no epoch, which would free its groups.
            self._discard(lambda members: self.interrupts.is_raised([*map(Died, members)]))

        def connect_and_run() -> T:
            for members, backend in held.items():
                if backend is None:
                    token = self._token(members, epochs)
                    held[members] = self.connect(token, device_type, may_share=True)
            return job(*(held[members] for members in groups))

        try:
            tokens = [self._token(members, epochs) for members in groups]
            result = self.launch(tokens, connect_and_run, device_type)
        except BaseException as error:
            self._fail(groups, epochs, error)
            raise
        backends.update({(members, device_type): b for members, b in held.items() if b is not None})
        return result

    def wait(self, groups: Sequence[Members], epochs: Epochs, job: Callable[[], T]) -> T:
        """Call `job`, which waits on `groups` as they were in `epochs`, interruptibly."""
        tokens = [self._token(members, epochs) for members in groups]
        try:
            return self.launch(tokens, job)
        except BaseException as error:
            # A dead peer's sockets close before its agent reports it. If it had acknowledged its
            # start, only an interruption has the controller blame its loss.
            may_be_echo = not (self.on_gpu or isinstance(error, Interrupted))
            signal = may_be_echo and self.interrupts.next_signal(
                signals_for(*tokens), _REPORT_SECONDS
            )
            self._fail(groups, epochs, error)
            if signal:
                raise Interrupted("another rank failed during this communication") from error
            raise

    def wait_aside(self, groups: Sequence[Members], job: Callable[[], object]) -> None:
        """As `wait`, but it holds up only the command's acknowledgement, and no later kernel."""
        with device_module.stream(self._side_stream):
            self.wait(groups, self.epochs, job)

    @functools.cached_property
    def _side_stream(self) -> torch.Stream:
        return device_module.Stream()

    def launch(
        self,
        tokens: Sequence[GroupBroken],
        job: Callable[[], T],
        device_type: str | None = None,
        grace: float = 0.0,
        is_stuck: Callable[[], bool] = bool,
    ) -> T:
        """Call `job` interruptibly. Its command fails if an abort cuts short what it has queued."""
        signals = signals_for(*tokens)
        if self.gpu is None or device_type == "cpu":
            return self.interrupts.run(job, signals, grace, is_stuck)

        def use() -> T:
            self._in_use.extend(tokens)
            try:
                if self.interrupts.is_raised(signals):
                    raise Interrupted("another rank failed before this communication began")
                return job()
            finally:
                for token in tokens:
                    self._in_use.remove(token)

        self.gpu.before_collective()
        result = self.interrupts.run(use, signals, grace, is_stuck)
        self.gpu.after_collective([*filter(None, map(self._gpu_communicators.get, tokens))])
        return result

    def _fail(self, groups: Sequence[Members], epochs: Epochs, error: BaseException) -> None:
        # A peer that drops its side makes this rank raise too, but later.
        error._failed_at = time.time()  # type: ignore[attr-defined]
        self.abandon(groups, epochs)

    def abandon(self, groups: Sequence[Members], epochs: Epochs | None = None) -> None:
        """Release the peers of a collective that this rank cannot join."""
        tokens = [self._token(m, self.epochs if epochs is None else epochs) for m in groups]
        self.release_peers(tokens)
        for token in tokens:
            if token == self._token(token.members, self.epochs):
                self._discard(token.members.__eq__)

    def release_peers(self, tokens: Sequence[GroupBroken]) -> None:
        """Break these connections, because of the exception that is being handled."""
        at, error = None, sys.exception()
        if self.gpu is not None:
            self.gpu.require_context()
            at, deadline = self.gpu.launching(), time.monotonic() + _FINISH_SECONDS
            for communicator in filter(None, map(self._gpu_communicators.get, tokens)):
                communicator.wait_for_earlier(at, deadline)
        text = str(error).strip().partition("\n")[0]
        reason = f"a rank of its group raised {type(error).__name__}: {text}"
        for token in tokens:
            if not self.interrupts.is_raised([token]):
                self._announce(dataclasses.replace(token, reason=reason, at=at))

    def _announce(self, token: GroupBroken) -> None:
        # The controller has to hear of it before it hears of the failures that it causes.
        self.send(Signal(mask_of(token.members), token))
        self.interrupts.signal(token)
