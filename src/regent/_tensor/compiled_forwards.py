"""Remember which autograd nodes a compiled call made, so that their backward is compiled too."""

from __future__ import annotations

import bisect
import contextlib
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from regent._common.autograd_graphs import nodes_behind
from regent._protocol.messages import ReplayOptions
from regent._session.backends import handing_to, options_in_force
from regent._torch import next_node_number, node_number


class _CompiledForward(NamedTuple):
    start: int
    stop: int
    options: ReplayOptions


class _Latest(threading.local):
    """Each thread numbers its own nodes."""

    def __init__(self) -> None:
        self.forwards: deque[_CompiledForward] = deque(maxlen=1024)


_latest = _Latest()


@contextlib.contextmanager
def compiled_forward(options: ReplayOptions) -> Iterator[None]:
    start = next_node_number()
    with handing_to(options):
        yield
    if (stop := next_node_number()) > start:
        _latest.forwards.append(_CompiledForward(start, stop, options))


def options_for_backward(roots: Sequence[object]) -> ReplayOptions | None:
    """Those in force, or else those of the nearest compiled call behind `roots`."""
    if (options := options_in_force()) or not (forwards := _latest.forwards):
        return options
    for number in map(node_number, nodes_behind(roots)):
        at = bisect.bisect(forwards, number, key=attrgetter("stop"))
        if at < len(forwards) and forwards[at].start <= number:
            return forwards[at].options
    forwards.popleft()  # So that a script which has stopped compiling stops paying for the search.
    return None
