"""The engine's fixed limits and its adjustable timeouts."""

from __future__ import annotations

from dataclasses import dataclass

#: The releases of PyTorch that Regent is tested with.
OLDEST_TORCH, NEWEST_TORCH = (2, 11), (2, 15)
#: In a list of agents' addresses.
MAX_HOSTS = 4096
MAX_RANKS_PER_HOST = 128
MAX_SIMULATED_RANKS = 1 << 15
#: The most that a pickled function with its arguments, or one rank's result of it, may hold.
MAX_MESSAGE_BYTES = 2 << 30
#: The most source code of the script's own that is sent to other hosts.
MAX_MODULE_BYTES = 64 << 20
#: Commands are handed to the sending thread when this many are queued.
BATCH_COMMANDS = 512
#: The controller waits while a mesh has more than this sent and unacknowledged.
MAX_BACKLOG_COMMANDS = 16_384
MAX_BACKLOG_BYTES = 64 << 20
#: A larger tensor travels in slabs of this size, of which a download asks for several at once.
SLAB_BYTES = 1 << 20
SLABS_IN_FLIGHT = 16
#: Plans kept per mesh. Beyond this the older half is forgotten.
MAX_PLANS = 16_384
#: Recordings kept per compiled function. Beyond this the least recently used are forgotten.
MAX_RECORDINGS = 64
#: A compiled function runs its Python if it reads more values, or a larger array or plain tensor.
MAX_GUARDED_VALUES = 500_000
MAX_GUARDED_BYTES = 1 << 20
#: Stretches of operators that a worker remembers, on each stream, to compile those that repeat.
MAX_STRETCHES = 1024
#: Those that differ only in their shapes are compiled for this many. The rest run as they are.
MAX_COMPILED_SHAPES = 16
#: Traces of backward kept per mesh, and the commands beyond which no further one is made.
MAX_TRACES = 16
MAX_TRACED_COMMANDS = 1 << 17
#: The longest forward whose backward can be replayed.
MAX_TAPED_CALLS = 1 << 15
#: A plain tensor larger than this draws a warning when an operator copies it to the workers.
LARGE_CONSTANT_BYTES = 1 << 20
#: The largest integer or boolean tensor whose value the controller keeps, and the most for all.
MAX_KNOWN_BYTES = 4 << 20
MAX_KNOWN_TOTAL_BYTES = 64 << 20
#: A value is no longer known after this many calls in a row with no read, as in a decoding loop.
MAX_KNOWN_DEPTH = 64
#: A process waits while one actor has this many of its calls, or bytes of them, unfinished.
MAILBOX_CALLS = 10_000
MAILBOX_BYTES = 256 << 20
#: How long a stopping actor waits for its suspended async endpoints before it cancels them.
CANCEL_SECONDS = 5.0
#: How long the ranks of an actor mesh's process group wait for each other, by default.
PROCESS_GROUP_SECONDS = 600.0

START_SECONDS = 300.0
#: How long closing a mesh waits to hear that the workers it killed are gone.
STOP_SECONDS = 30.0
#: An idle agent or fork server stays this long, so a mesh that follows need not import torch.
LINGER_SECONDS = 2.0
HEARTBEAT_SECONDS = 0.25


def torch_release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


def check_message_size(nbytes: int, what: str, remedy: str) -> None:
    if nbytes > MAX_MESSAGE_BYTES:
        raise ValueError(
            f"{what} takes {nbytes:,} bytes, and one message holds at most "
            f"{MAX_MESSAGE_BYTES:,}. {remedy}"
        )


@dataclass
class Timeouts:
    stall_warning: float = 60.0
    stall_error: float = float("inf")
    heartbeat: float = 300.0
    link: float = 30.0
    restart: float = 10.0


timeouts = Timeouts()


def set_timeouts(
    *,
    stall_warning: float | None = None,
    stall_error: float | None = None,
    heartbeat: float | None = None,
    link: float | None = None,
    restart: float | None = None,
) -> dict[str, float]:
    """Set how long every mesh may go without progress, in seconds. ``math.inf`` means never.

    Args:
        stall_warning: Issue a `StallWarning` that names the lagging ranks. Default 60.
        stall_error: Give the lagging ranks up as lost. Default never.
        heartbeat: Give up a worker that shows no sign of life, busy or idle. Default 300.
        link: Give up another host that does not answer on the network. Default 30. It applies to
            the connections that are made afterwards.
        restart: Replace the process of an actor that `ActorMesh.restart` cannot stop. Default 10.

    Returns:
        The previous settings, which can be passed back to restore them.
    """
    given = {"stall_warning": stall_warning, "stall_error": stall_error, "heartbeat": heartbeat}
    given |= {"link": link, "restart": restart}
    changes = {name: seconds for name, seconds in given.items() if seconds is not None}
    for name, seconds in changes.items():
        if not isinstance(seconds, int | float) or not seconds >= 4 * HEARTBEAT_SECONDS:
            raise ValueError(
                f"{name} must be a number of seconds, at least {4 * HEARTBEAT_SECONDS:g}; "
                f"got {seconds!r}"
            )
    previous = dict(vars(timeouts))
    vars(timeouts).update(changes)
    return previous
