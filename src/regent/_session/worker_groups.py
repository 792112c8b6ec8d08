"""A session's record of the workers that one call of `proc_mesh` or `Mesh.grow` started."""

from __future__ import annotations

import contextlib
import itertools
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from regent._actors.node import Address, here
from regent._common.errors import DeviceAssertError, RegentError, WorkerLostError
from regent._common.future import Future
from regent._common.grid import Grid, format_coords
from regent._protocol.device_asserts import Assertion
from regent._protocol.messages import Launch, Printed

_UNASKED = "This is from a background save, whose result was never asked for."


class BackgroundSave(Future[None]):
    """Background work that needs workers. A failure that nobody has asked for is raised later."""

    #: Whether the script has been given the outcome.
    is_settled = False
    #: Those that it needs.
    worker_groups: Sequence[WorkerGroup] = ()

    def _wait(self, timeout: float | None) -> None:
        super()._wait(timeout)
        self.is_settled = True

    def unseen_failure(self, settle: bool = True) -> BaseException | None:
        """Wait. With `settle`, the caller is to report what this returns."""
        if self.is_settled:
            return None
        error = self.exception()
        self.is_settled = settle or error is None
        if error is not None and _UNASKED not in getattr(error, "__notes__", ()):
            error.add_note(_UNASKED)
        return error

    def abandon(self) -> None:
        """Its workers are about to be killed. If it then fails, that is still raised later."""

    def is_recovered_from(self) -> bool:
        """Whether it failed for the loss of workers that the script has since gone on without."""
        losses = [(g, w) for g in self.worker_groups for w in g.losses.keys() - g.spared]
        return bool(losses) and all(
            group.closing
            or group.current[slot := group.slots[worker]] != worker
            or any(slot in each for each in group.family.left_out)
            for group, worker in losses
        )


def finish_background(
    groups: Iterable[WorkerGroup], wait: bool = True, but: Container[object] = ()
) -> list[BaseException]:
    """Wait for the work that needs these workers, and return its unseen failures. Or abandon it."""
    saves = dict.fromkeys(
        save for group in groups for save in group.background_saves if save not in but
    )
    if wait:
        return [*filter(None, [save.unseen_failure() for save in saves])]
    for save in saves:
        save.abandon()
    return []


class Family:
    """The group that a `proc_mesh` call started, and those that it grew by. They close together."""

    def __init__(self, first: WorkerGroup) -> None:
        self.groups = [first]
        #: The slots of each mesh that has stood for all of them, and so may close them.
        self.wholes = {frozenset(first.grid.workers)}
        #: The latest such mesh that growing or shrinking made, of slots.
        self.latest = first.grid
        #: The slices that a mesh has gone on without, of slots.
        self.left_out: list[Grid] = []
        #: What messages call the slots of a mesh that has grown.
        self.coords: dict[int, dict[str, int]] = {}

    def admit(self, group: WorkerGroup) -> None:
        first = self.groups[0]
        group.counters, group.collectives = first.counters, first.collectives
        group.family, group.replays = self, first.replays
        self.groups = [*self.groups, group]

    def is_whole(self, slots: Grid) -> bool:
        return any(whole.issubset(slots.workers) for whole in self.wholes)

    def resize(self, slots: Grid) -> None:
        """A whole mesh has become `slots`, which may have other families' too."""
        own = {slot for group in self.groups for slot in group.current}
        if whole := frozenset(own.intersection(slots.workers)):
            self.wholes.add(whole)
            self.latest = slots


@dataclass(eq=False)
class WorkerGroup:
    """Its first workers' ids also name their slots, which pass to the workers that replace them."""

    #: Of slots.
    grid: Grid
    device: str
    launch: Launch | None = None
    #: The slot of every worker that it has had, and the latest worker in each slot.
    slots: dict[int, int] = field(default_factory=dict)
    current: dict[int, int] = field(default_factory=dict)
    addresses: dict[int, Address | None] = field(default_factory=dict)
    pids: dict[int, int] = field(default_factory=dict)
    #: Why each worker that is gone went.
    losses: dict[int, str] = field(default_factory=dict)
    #: The first assert that each worker's GPU printed.
    assertions: dict[int, Assertion] = field(default_factory=dict)
    #: For each worker that the program's own assert cost, the script's traceback if it is known.
    asserted_at: dict[int, str] = field(default_factory=dict)
    exited: set[int] = field(default_factory=set)
    counters: Counter[str] = field(default_factory=Counter)
    collectives: Counter[str] = field(default_factory=Counter)
    #: Whether steps that repeat are replayed.
    replays: bool = True
    #: For each worker: done when it has started or failed to, and when it is lost.
    started: dict[int, Future[None]] = field(default_factory=dict)
    lost: dict[int, Future[None]] = field(default_factory=dict)
    #: The workers that lasted until the mesh closed.
    spared: set[int] = field(default_factory=set)
    #: The script's background work that needs these workers. Closing waits for it.
    background_saves: set[BackgroundSave] = field(default_factory=set)
    #: Whatever keeps data in these workers, with its method that is given the groups that close.
    before_closing: weakref.WeakKeyDictionary[Any, Callable[[Any, list[WorkerGroup]], None]] = (
        field(default_factory=weakref.WeakKeyDictionary)
    )
    #: Each queues calls that have been held back for the script to make their counterparts.
    held_calls: set[Callable[[], None]] = field(default_factory=set)
    #: Completes with the errors that the script never saw.
    stopped: Future[list[RegentError]] = field(default_factory=Future)
    start_deadline: float = float("inf")
    #: For each worker that was killed, when to stop waiting for word of its exit.
    exit_deadlines: dict[int, float] = field(default_factory=dict)
    #: It takes no more commands, and stops once those it has are done.
    closing: bool = False
    killed: bool = False
    #: No `close` call waits for it to stop, so the errors that nobody saw are printed instead.
    unattended: bool = False
    #: This process is a fork of the one that started it.
    disowned: bool = False
    #: A worker whose loss the script has not been told of.
    unseen_loss: int | None = None
    _unfinished_lines: dict[tuple[int, str], str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.mask, self.family = 0, Family(self)
        for worker in self.grid.workers:
            self.enlist(worker, worker)

    @property
    def has_gpus(self) -> bool:
        return self.device != "cpu"

    def enlist(self, worker: int, slot: int) -> None:
        self.started[worker], self.lost[worker] = Future(), Future()
        self.slots[worker], self.current[slot] = slot, worker
        self.mask |= 1 << worker

    def stay_for(self, save: BackgroundSave) -> None:
        self.background_saves = {
            save,
            *(other for other in self.background_saves if not other.is_settled),
        }

    def coords(self, worker: int) -> dict[str, int]:
        slot = self.slots[worker]
        return self.family.coords.get(slot) or self.grid.coords(slot)

    def address(self, slot: int) -> Address:
        return self.addresses[slot] or here.address

    def latest_pid(self, slot: int) -> int:
        """Of the last process that started in `slot`."""
        if (pid := self.pids.get(self.current[slot])) is not None:
            return pid
        return self.pids[max(worker for worker in list(self.pids) if self.slots[worker] == slot)]

    def label(self, worker: int) -> str:
        pid = f" (pid {self.pids[worker]})" if worker in self.pids else ""
        return f"rank {format_coords(self.coords(worker))}{pid}"

    def loss(self, worker: int) -> WorkerLostError:
        self.unseen_loss = None
        message = f"{self.label(worker)} {self.losses[worker]}"
        if worker in self.pids and not self.killed:
            message += "\nIts tensors are gone. Use mesh.repair(), or a slice without it."
        if worker in self.asserted_at:
            return DeviceAssertError(message, None, self.coords(worker), self.asserted_at[worker])
        return WorkerLostError(message, self.coords(worker))

    def echo(self, printed: Printed) -> None:
        """Write a worker's finished lines to whatever this process's stream is now."""
        source = (printed.worker, printed.stream)
        text = self._unfinished_lines.pop(source, "") + printed.text
        *lines, rest = text.split("\n")
        if rest:
            self._unfinished_lines[source] = rest
        if self.has_gpus and printed.stream == "stderr" and printed.worker not in self.assertions:
            for assertion in itertools.islice(filter(None, map(Assertion.in_line, lines)), 1):
                self.assertions[printed.worker] = assertion
        label = format_coords(self.coords(printed.worker))
        with contextlib.suppress(Exception):  # The script may have closed or removed it.
            stream = getattr(sys, printed.stream)
            stream.write("".join(f"[{label}] {line}\n" for line in lines))
            stream.flush()

    def finish_lines(self, workers: int) -> None:
        for worker, stream in list(self._unfinished_lines):
            if workers >> worker & 1:
                self.echo(Printed(worker, stream, "\n"))
