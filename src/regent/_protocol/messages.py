"""Everything that controller, agents and workers say to each other.

Tensors and user code travel as opaque bytes, so an agent relays them without importing
torch, and a payload that will not load fails one command instead of a batch.

Sets of workers are bit masks. Tensors and templates share one space of ids, never reused.
"""

from __future__ import annotations

import pickle
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from regent._common.boxes import Box
from regent._common.gpus import Allotment, Holder
from regent._common.grid import Grid

if TYPE_CHECKING:
    from regent._ir.calls import Signature


def encode(message: Any) -> bytes:
    """As a class number and a plain tuple, which pickles five times faster than the class."""
    return pickle.dumps((_NUMBERS[type(message)], *message), pickle.HIGHEST_PROTOCOL)


def decode(frame: bytes) -> Any:
    number, *fields = pickle.loads(frame)
    return tuple.__new__(_ENVELOPES[number], fields)


# Commands, which a worker runs in order. The commonest are not classes, which pickle slowly:
#
#   id                                                      free a tensor or template
#   [id, ...]                                               reply with these tensors' data
#   (template id, output id or ids, *tensor ids, *scalars)  run a template
Command: TypeAlias = int | list[int] | tuple[Any, ...]


class Define(NamedTuple):
    """Bind a template, so that running it later takes only ids and scalars."""

    id: int
    template: bytes


class Put(NamedTuple):
    """Create a tensor from the controller's data, or of zeros if the payload has none."""

    id: int
    payload: Any


class PutSlab(NamedTuple):
    """Write to a box of a tensor, as it is when viewed in `shape`."""

    id: int
    shape: tuple[int, ...]
    box: Box
    payload: Any


class FetchSlabs(NamedTuple):
    """Send the controller a `Slab` for each of these that lists this worker."""

    number: int
    #: ``(id, workers, shape, box)``
    slabs: Sequence[tuple[int, int, tuple[int, ...], Box]]
    #: Those from this position on each wait for a `SlabWanted`.
    unasked: int


class Drop(NamedTuple):
    """Free a tensor and all that share its storage."""

    id: int


class ResizeStorage(NamedTuple):
    """Change the size of a tensor's storage."""

    id: int
    nbytes: int


class CallFunction(NamedTuple):
    """Run a Python function."""

    id: Any
    #: The function and its arguments, with tensors, meshes and groups left as references.
    payload: bytes
    operands: tuple[int, ...]
    grid: Grid
    #: A `Settings`, whose seed in a recording is a `SeedSlot`.
    settings: Any
    #: What the controller predicted, or None to hold the results under `id` and describe them.
    expected: Signature | None
    outputs: tuple[int, ...] = ()
    #: Reply with the result itself, once the controller has sent an `OperandVerdict`.
    reply: bool = False
    #: The id, grid and axes of each process group among the arguments.
    groups: tuple[tuple[int, Grid, tuple[int, ...]], ...] = ()


class CallJointly(NamedTuple):
    """Run functions that slices of a mesh call with its process groups. Each rank runs its own."""

    id: int
    calls: tuple[CallFunction, ...]
    #: The whole mesh's.
    grid: Grid
    #: The first call's.
    settings: Any

    def members(self) -> list[tuple[int, tuple[int, ...]]]:
        """Of each group that has a caller, with its handle's id, in the order of connecting."""
        handles = {(group, call.grid) for call in self.calls for group in call.groups}
        return sorted(
            {
                (id_, grid.group(worker, axes))
                for (id_, grid, axes), callers in handles
                for worker in callers.workers
            }
        )


class Adopt(NamedTuple):
    """Give ids to the results held under `call`."""

    call: int
    operands: tuple[int, ...]
    expected: Signature
    outputs: tuple[int, ...]
    grid: Grid


class Post(NamedTuple):
    """Leave a tensor for another of this worker's streams."""

    slot: int
    id: int


class Collect(NamedTuple):
    """Wait for a `Post`."""

    slot: int
    id: int
    #: Whether to make `id`, as an alias of the posted tensor.
    makes: bool
    #: Whether `id` is from now on as poisoned, or as clean, as the posted tensor.
    inherits: bool = True


class EndStream(NamedTuple):
    """Nothing more will come on this stream."""


class ReplayOptions(NamedTuple):
    """How workers may speed up a recording, or a batch that repeats."""

    backend: str | None = None
    cuda_graph: bool = False
    #: Pickled keywords for ``torch.compile``. If they hold a backend, `backend` only names it.
    keywords: bytes | None = None


class Extend(NamedTuple):
    """Add steps to a recording, and create it if need be."""

    id: int
    #: A pickled list of ``(workers, command)``.
    steps: bytes
    options: ReplayOptions


class Replay(NamedTuple):
    id: int
    #: Tells this run from all others.
    number: int
    #: The tensors of its inputs and outputs, by slot.
    ids: Sequence[int]
    seeds: Sequence[int]


class Measure(NamedTuple):
    """Call a method of one of the worker's instruments, which is made at its first use."""

    id: int
    kind: str
    method: str
    args: tuple[object, ...] = ()


# What only the steps of a recording hold.


class Bind(NamedTuple):
    """Let `id` stand for the replay's tensor in `slot`."""

    id: int
    slot: int


class Export(NamedTuple):
    """Make `id` the replay's tensor in `slot`."""

    id: int
    slot: int


class SeedSlot(NamedTuple):
    """Stands for a seed, or for any other scalar that each replay supplies."""

    slot: int


# Controller to agent.


class Launch(NamedTuple):
    """What the workers of one `proc_mesh` call need to know to start."""

    #: Each worker, and its position among all of that call's.
    workers: dict[int, int]
    #: How many of those share a host.
    per_host: int
    #: Makes their addresses unique.
    job: str
    device: str
    threads: int
    #: Whether to import torch before forking them.
    preload: bool
    #: Applied before torch is imported.
    env: dict[str, str]
    #: The controller's own environment, import path and directory.
    environ: dict[str, str]
    path: list[str]
    cwd: str
    #: The `Address` where the controller takes calls. None if it is a fork of another controller.
    controller: Any = None
    #: The dimensions of that call's mesh.
    sizes: tuple[tuple[str, int], ...] = ()
    #: The script's own source files, for hosts that may lack them.
    modules: Any = ()
    #: Tells the controller's sessions apart, each of which numbers its workers from 0.
    session: str = ""
    #: On a cluster, the job's key and the address to listen on. The agent fills it in.
    network: Any = None
    #: Whether they may take GPUs that other workers have, and how to name the mesh to those.
    shares_gpus: bool = False
    owner: str = ""
    #: The mesh of a reserved job whose hosts they go to, if it has several.
    job_mesh: str | None = None
    #: Each worker's GPU. The agent fills it in.
    gpus: dict[int, Allotment] = {}


class Release(NamedTuple):
    """The mesh of this `Launch.job` has closed, so its GPUs are free."""

    job: str


class ObserveBatch(NamedTuple):
    """Asks a worker to observe a batch as it runs it."""

    #: For each command, a number that the controller knows its name and line by. 0 to ignore it.
    labels: list[int]
    #: Whether to reply, at the position `SPANS`, with when each command ran.
    times: bool
    #: The instrument to tell of new storages, or 0.
    memory_tracker: int


SPANS = -1


class CommandId(NamedTuple):
    """Those of one stream sort in the order in which they run."""

    seq: int
    position: int
    #: Within a replay, which of the recording's steps.
    step: int = -1


class Batch(NamedTuple):
    seq: int
    workers: int
    #: The groups of its workers that have broken since their last batch. From here on, every
    #: member connects those anew.
    broken: tuple[GroupBroken, ...]
    #: A pickled list of commands.
    commands: bytes
    #: 0 is the main one.
    stream: int = 0
    #: The ``(stream, seq, workers)`` of other streams' batches that have to run first.
    after: tuple[tuple[int, int, int], ...] = ()
    watch: ObserveBatch | None = None
    #: The PyTorch flags that its commands run under, pickled. None if any will do.
    flags: bytes | None = None
    #: How to run those stretches of it that have come before.
    options: ReplayOptions | None = None


class Signal(NamedTuple):
    """Overtakes the command stream, to end a wait. A worker may send one to its peers too."""

    workers: int
    token: Hashable


class Stop(NamedTuple):
    workers: int


# The tokens of signals. Each has a tag, because tuples compare without regard to class.


class Died(NamedTuple):
    worker: int
    tag: str = "died"


@dataclass(frozen=True)
class GroupBroken:
    """It names one connection of a group, and so also stands for that before it breaks."""

    members: tuple[int, ...]
    #: How often the group has broken before. For a process group, its id and its first call's.
    epoch: Hashable
    stream: int = 0
    #: Whether it is the one over which they agree on the outcome of a remote function.
    is_for_agreement: bool = False
    #: What follows "because", and the command that a member failed at, if one did.
    reason: str = field(default="", compare=False)
    at: CommandId | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Returned:
    """A worker has run its share of a `CallJointly`."""

    call: int
    worker: int
    #: How often it started each send, receive and collective. None if it failed.
    counts: dict[Any, int] | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Blocked:
    """A worker has made a blocking call in its share of a `CallJointly`."""

    call: int
    worker: int
    #: How many of these it has sent before.
    serial: int
    #: Its counts at that moment, and the call.
    wait: Any = field(default=None, compare=False)


class OperandVerdict(NamedTuple):
    call: int
    clean: bool
    tag: str = "verdict"


class SlabWanted(NamedTuple):
    number: int
    #: None if no more are.
    position: int | None
    tag: str = "slab"


#: The controller has shown all that a worker printed before its `Flush`.
ECHOED = "echoed"


# Worker to agent, and on to the controller.


class Started(NamedTuple):
    """The first message on each of a worker's two channels."""

    worker: int
    pid: int
    #: Where it takes actors' calls. None for a worker in the controller's process.
    address: Any = None
    for_signals: bool = False


class Failure(NamedTuple):
    """A command raised."""

    worker: int
    position: int
    #: The fields of a `Raised`.
    summary: str
    frames: list[tuple[str, int, str]]
    context: str
    exception: bytes | None
    #: Orders the ranks that failed one command: the lowest is the cause, the rest are echoes.
    blame: float
    #: Operands that it wrote although the controller did not expect it to.
    written: tuple[int, ...] = ()
    #: False if it succeeded here, and only lists what is poisoned should it fail on another rank.
    raised: bool = True
    #: Which of a recording's steps it was.
    step: int | None = None
    #: The positions of the commands that were fused with it, and whose writes are as invalid.
    spoils: tuple[int, ...] = ()


class Done(NamedTuple):
    """These workers have finished a batch."""

    seq: int
    workers: int
    failures: list[Failure]
    #: ``(worker, position of the command, pickled value)``
    replies: list[tuple[int, int, bytes]]


#: Dense strides, and a tensor's values laid out by them.
Elements: TypeAlias = tuple[tuple[int, ...], bytes]


class Slab(NamedTuple):
    worker: int
    #: That of its `FetchSlabs`, and its position there.
    number: int
    position: int
    #: None if the tensor is not valid.
    elements: Elements | None


class Flush(NamedTuple):
    worker: int


class Activity(NamedTuple):
    """What one stream of a worker is at. On a GPU, that is the device's oldest unfinished work."""

    command: CommandId
    #: Grows while it moves within that command.
    ticks: int
    #: The members of the groups that it waits on. None if it works.
    peers: Sequence[int] | None
    #: Whether it has come to the end of a remote function, and waits for its peers to.
    has_returned: bool = False


class Beat(NamedTuple):
    worker: int
    #: The last batch it finished, how many commands of the next, and whatever else shows life.
    progress: tuple[int, ...]
    waits_for_peers: bool
    #: As in its `Activity`.
    step: int = -1
    has_returned: bool = False
    peers: int = 0


class DeviceFault(NamedTuple):
    """Its GPU has failed for good. It acknowledges nothing more, and waits to be killed."""

    worker: int
    error: str
    #: If the kernel at fault is of this stream, it is of a command from `first` to `last`.
    stream: int
    first: CommandId
    last: CommandId


# Agent to controller.


class Pulse(NamedTuple):
    """The beats heard since the last pulse."""

    beats: list[Beat]


class Printed(NamedTuple):
    worker: int
    stream: str
    text: str


class Exited(NamedTuple):
    worker: int
    reason: str


class Allotted(NamedTuple):
    """Who holds the host's GPUs now, among all the agent's controllers."""

    holders: list[Holder]


class Notice(NamedTuple):
    """The agent, or one of its workers, got a signal that warns of preemption."""


class Evicted(NamedTuple):
    """The agent has ended all of this controller's workers, and will hear no more from it."""

    reason: str


_ENVELOPES = (
    Launch,
    Batch,
    Signal,
    Stop,
    Started,
    Done,
    Beat,
    Pulse,
    Printed,
    Exited,
    Flush,
    Evicted,
    Release,
    Allotted,
    DeviceFault,
    Notice,
    Slab,
)
_NUMBERS: dict[type, int] = {kind: number for number, kind in enumerate(_ENVELOPES)}
