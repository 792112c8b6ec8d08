"""Decide where the queue is cut into batches.

Ordinarily all that is queued leaves at once. But workers compile only a batch that they have seen
before, so while a backend is in force the cuts depend on the commands alone and not on the clock.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from operator import itemgetter

from regent._common.limits import BATCH_COMMANDS
from regent._protocol.effects import Effects, Entry
from regent._protocol.messages import ReplayOptions
from regent._session.routes import Route

#: How long the script may issue nothing before an unfinished batch leaves all the same.
_STALL_SECONDS = 0.5
_SHORTEST_BATCH = BATCH_COMMANDS // 4

# An entry with no route is not sent. It ends a batch.
_SWITCH = Effects("a change of backend")
CUT: Entry = (None, 0, Effects("the end of a batch"), (), None)


def switch_to(options: ReplayOptions | None) -> Entry:
    return None, 0, _SWITCH, (options,), None


class Batcher:
    """Only the pump calls it."""

    def __init__(self) -> None:
        #: For the entries that `ready` gave last.
        self.options: ReplayOptions | None = None
        self._last_held: int | None = None
        self._held_since = 0.0

    def ready(self, queue: list[Entry], may_hold: bool) -> Iterator[tuple[Route, list[Entry]]]:
        """The entries at the head of `queue` that can leave. The caller removes them."""
        left = len(queued := queue[:])
        for route, run in itertools.groupby(queued, itemgetter(0)):
            left -= len(entries := list(run))
            if route is None:
                for _, _, effects, options, _ in entries:
                    if effects is _SWITCH:
                        (self.options,) = options
                del queue[: len(entries)]
                continue
            if self.options is not None:
                while len(entries) >= BATCH_COMMANDS:
                    yield route, entries[: (cut := _cut(entries))]
                    del entries[:cut]
                if may_hold and not left and not self._has_stalled(entries[-1]):
                    return
            self._last_held = None
            yield route, entries

    def _has_stalled(self, last: Entry) -> bool:
        if id(last) != self._last_held:
            self._last_held, self._held_since = id(last), time.monotonic()
        return time.monotonic() - self._held_since > _STALL_SECONDS


def _cut(entries: Sequence[Entry]) -> int:
    """Before the oldest template in reach.

    Unlike a fixed count, that is the same point in each of a model's identical layers, and it is
    found again after a stray command.
    """

    def template(at: int) -> float:
        _, command, _, _, _ = entries[at]
        return command[0] if type(command) is tuple else math.inf

    return min(range(_SHORTEST_BATCH, BATCH_COMMANDS), key=template)
