"""Create communicators on first use, among their members only, and replace broken ones."""

from __future__ import annotations

import dataclasses
import datetime
import functools
import hashlib
import os
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias, TypeVar

import torch.distributed as dist

from regent import _torch
from regent._comm import shared_memory
from regent._comm.collectives import Communicator
from regent._common.grid import mask_of
from regent._protocol.messages import Died, GroupBroken, Signal
from regent._rpc.interrupts import Interrupts, discard
from regent._torch.device import synchronize

T = TypeVar("T")
Members: TypeAlias = tuple[int, ...]
#: Opens the rendezvous store of a given name.
Stores: TypeAlias = Callable[[str], dist.Store]

# Agents report death, so a collective never needs to time out.
_FOREVER = datetime.timedelta(days=20)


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
    send_signal: Callable[[Signal], None]
    stream: int = 0

    def __post_init__(self) -> None:
        self.on_gpu = self.device_type != "cpu"
        self.epoch = 0
        self._backends: dict[tuple[Members, str], Communicator] = {}
        #: The ids of the script's process groups, which live in the worker's table.
        self.process_group_ids: set[int] = set()
        #: GPU communicators, each with the signals that must abort it.
        self._abortable: dict[Hashable, tuple[Any, set[Hashable]]] = {}

    def for_stream(self, stream: int) -> Groups:
        return dataclasses.replace(self, interrupts=Interrupts(self.interrupts), stream=stream)

    def _signals_for(self, groups: Sequence[Members], epoch: Any) -> set[Hashable]:
        """The signals that end a wait on `groups`."""
        tokens: set[Hashable] = {GroupBroken(members, epoch, self.stream) for members in groups}
        return tokens | {Died(worker) for members in groups for worker in members}

    def enter_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self._drain()
            self.epoch = epoch
            self.close()

    def _drain(self) -> None:
        """Dropping or aborting a GPU communicator cuts short the collectives that it has queued.

        Each of those ends by itself: its peers join it, or send the signal that aborts it.
        """
        if any(device_type != "cpu" for _, device_type in self._backends):
            synchronize()

    def close(self) -> None:
        for key in self._backends:
            self.stop_aborting(key)
        self._discard(lambda members: True)

    def _discard(self, is_meant: Callable[[Members], bool]) -> None:
        discard([self._backends.pop(key) for key in list(self._backends) if is_meant(key[0])])

    def signal(self, token: Hashable) -> None:
        """End the waits that `token` concerns. Called from the worker's listening thread."""
        self.interrupts.signal(token)
        # A GPU's collectives return at once and block it instead, which only an abort releases.
        for key, (backend, tokens) in list(self._abortable.items()):
            if token in tokens and self._abortable.pop(key, None) is not None:
                backend.abort()

    def abort_on(self, key: Hashable, backend: object, tokens: set[Hashable]) -> None:
        self._abortable[key] = (backend, tokens)

    def stop_aborting(self, key: Hashable) -> None:
        self._abortable.pop(key, None)

    def connect(
        self, members: Members, device_type: str, generation: Hashable, may_share: bool = False
    ) -> Communicator:
        """A new backend. This blocks until every member has called it."""
        identity = (members, device_type, generation, self.stream)
        name = hashlib.blake2b(repr(identity).encode(), digest_size=12)
        store = self.stores(name.hexdigest())
        store.set_timeout(_FOREVER)
        if may_share and (
            group := shared_memory.connect(store, members.index(self.worker), len(members))
        ):
            tokens = self._signals_for([members], generation)
            group.check_interrupts = functools.partial(self.interrupts.check_interrupts, tokens)
            return group
        make = _torch.gloo_backend if device_type == "cpu" else _torch.gpu_backend
        return make(store, members.index(self.worker), len(members), _FOREVER)

    def run(self, groups: Sequence[Members], device_type: str, job: Callable[..., T]) -> T:
        """Call ``job(*backends)`` interruptibly. What it leaves running needs a `wait`.

        If it fails, the groups are broken until the next epoch, and their members are told.
        """
        epoch, backends = self.epoch, self._backends
        held = {members: backends.get((members, device_type)) for members in groups}
        if {shared_memory.SharedGroup}.issuperset(map(type, held.values())):
            try:  # Their own waits can be interrupted, so they need no other thread.
                return job(*held.values())
            except BaseException as error:
                self._fail(groups, epoch, error)
                raise
        tokens = self._signals_for(groups, epoch)
        if any(backend is None for backend in held.values()):
            # A member that dies between collectives starts no epoch, which would free its groups.
            self._discard(lambda members: self.interrupts.is_raised([*map(Died, members)]))

        def connect_and_run() -> T:
            for members, backend in held.items():
                if backend is None:
                    held[members] = self.connect(members, device_type, epoch, device_type == "cpu")
                    if device_type != "cpu":
                        self.abort_on((members, device_type), held[members], tokens)
            return job(*(held[members] for members in groups))

        result = self.wait(groups, epoch, connect_and_run)
        backends.update({(members, device_type): b for members, b in held.items() if b is not None})
        return result

    def wait(self, groups: Sequence[Members], epoch: int, job: Callable[[], T]) -> T:
        """Call `job`, which waits on `groups` as they were in `epoch`, interruptibly."""
        try:
            return self.interrupts.run(job, self._signals_for(groups, epoch))
        except BaseException as error:
            self._fail(groups, epoch, error)
            raise

    def _fail(self, groups: Sequence[Members], epoch: int, error: BaseException) -> None:
        # A peer that drops its side makes this rank raise too, but later.
        error._failed_at = time.time()  # type: ignore[attr-defined]
        self.abandon(groups, epoch)

    def abandon(self, groups: Sequence[Members], epoch: int | None = None) -> None:
        """Release the peers of a collective that this rank cannot join."""
        self._drain()
        for members in groups:
            token = GroupBroken(members, self.epoch if epoch is None else epoch, self.stream)
            self.signal(token)
            self.send_signal(Signal(mask_of(members), token))
            if token.epoch == self.epoch:
                self._discard(members.__eq__)
