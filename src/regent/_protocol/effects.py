"""What the controller queues for each command: the command, and what that does to storages."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from regent._common.call_sites import Site
from regent._common.grid import Grid
from regent._protocol.messages import Command, Failure

if TYPE_CHECKING:
    from regent._ir.specs import Spec
    from regent._ir.templates import Template


@dataclass(eq=False)
class Cause:
    """Why a value is poisoned: a command raised, or a worker was lost."""

    order: tuple[int, int]
    failure: Failure | None = None
    name: str = ""
    grid: Grid | None = None
    site: Site = None
    lost_worker: int | None = None
    #: Whether the script has been shown it.
    reported: bool = False


#: Told the cause of a failure, or else each worker's pickled reply.
Answer: TypeAlias = Callable[[Cause | None, dict[int, bytes]], None]


@dataclass(eq=False, frozen=True, slots=True)
class Flags:
    """The value of every PyTorch flag. Equal ones are the same object."""

    values: dict[str, Any]
    encoded: bytes


@dataclass(eq=False, slots=True)
class Effects:
    """What a command does to the storages listed beside it, by position in that list."""

    name: str
    grid: Grid | None = None
    reads: Sequence[int] = ()
    #: Includes new storages. One that is written and not read is wholly overwritten.
    writes: Sequence[int] = ()
    #: The change in the number of live tensors.
    creates: int = 0
    collectives: Iterable[str] = ()
    #: Told the outcome, and each worker's reply, once nothing it depends on is in doubt.
    answer: Answer | None = None
    #: Whether it may make collectives of the script's own.
    uses_groups: bool = False
    #: Whether it runs the script's code, which may turn out to have written what it reads.
    is_function: bool = False
    #: Whether another stream goes on from here, and so must not wait for the rest of its batch.
    ends_batch: bool = False
    #: Whether it takes over a storage from another stream.
    collects: bool = False
    #: The workers that it waits for although they are not sent it, as a transfer's other end.
    peers: int = 0
    #: For an upload of one rank's shard, the global tensor's spec.
    whole: Spec | None = None
    #: Of a replay or a joint call, the commands that it runs.
    steps: Sequence[Entry] = ()
    #: How many of those are operators.
    replays: int = 0
    #: The PyTorch flags that it has to run under. None if any will do.
    flags: Flags | None = None

    # The rest is for the command's node in a `Graph`.

    #: Of `writes`, those whose values it changes. None for all.
    mutates: Sequence[int] | None = None
    template: Template | None = None
    #: A hash of the template.
    digest: int = 0
    #: Whatever has to stay on the workers for the command to run again.
    keeps: object = None


#: ``(route, command, effects, storages, site)``. A plain tuple, since the hit path makes one for
#: each operator. Routes and storages are of layers above this one. A `Graph` has them typed.
Entry: TypeAlias = tuple[Any, Command, Effects, Sequence[Any], Site]


def sites(entries: Iterable[Entry]) -> Iterator[Site]:
    """The lines that issued `entries`. Housekeeping has none."""
    return (site for _, _, _, _, site in entries if site)


def first_issued(entries: Iterable[Entry], step: int = -1) -> Entry | None:
    """The first that the script issued. If that is a replay, its first from `step` on."""
    for entry in entries:
        _, _, effects, _, site = entry
        if site:
            return (step >= 0 and first_issued(effects.steps[step:])) or entry
    return None


def waits_in_collective(effects: Effects) -> bool:
    """Whether a rank that waits at such a command is in one of the engine's own collectives."""
    return effects.template is not None and not effects.is_function


def by_flags(entries: Iterable[Entry]) -> Iterator[tuple[Flags | None, list[Entry]]]:
    """Cut `entries` wherever the flags change."""
    flags, run = None, list[Entry]()
    for entry in entries:
        _, _, effects, _, _ = entry
        if flags is not None and effects.flags not in (None, flags):
            yield flags, run
            run = []
        flags = effects.flags or flags
        run.append(entry)
    yield flags, run
