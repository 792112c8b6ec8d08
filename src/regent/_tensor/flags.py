"""Follow the script's PyTorch flags, so that each command runs under those it was issued under.

They are part of a plan's key and of a command's effects, and each batch names those of its
commands. A local mesh's workers cannot have flags of their own, being threads of this process. So
here a flag changes only once they have run what they were given.
"""

from __future__ import annotations

import contextlib
import pickle
import threading
from collections.abc import Iterator, Sequence

from regent._common.roles import role
from regent._protocol.effects import Entry, Flags, by_flags
from regent._session.session import open_sessions
from regent._torch import patches
from regent._torch.flags import FLAGS, read_all

_interned: list[Flags] = []
_lock = threading.RLock()


def _intern(values: dict[str, object]) -> Flags:
    for flags in _interned:
        if flags.values == values:
            return flags
    _interned.append(Flags(values, pickle.dumps(values)))
    return _interned[-1]


#: The script's flags now. Read it as ``flags.current``, because it is rebound.
current = _intern(read_all())


@contextlib.contextmanager
def _changing(name: str) -> Iterator[None]:
    global current
    if role.is_worker and not type(role).is_worker:  # A local worker's change is not the script's.
        yield
        return
    for session in open_sessions():
        if session.link.is_local:
            session.drain()
    with _lock:
        yield
        current = _intern(current.values | {name: FLAGS[name].read()})


def install() -> None:
    global current
    current = _intern(read_all())
    patches.around_flag_changes(_changing)


def enqueue(entries: Sequence[Entry]) -> None:
    """Queue commands that were held back, during which the flags may have changed."""
    (route, *_), now = entries[0], current
    runs = list(by_flags(entries)) if route.session.link.is_local else []
    if all(flags in (None, now) for flags, _ in runs):
        route.queue.extend(entries)
        return route.wake()
    route.session.drain()
    for flags, run in runs:
        assert flags is not None
        wanted = {name: value for name, value in flags.values.items() if value != now.values[name]}
        try:
            for name, value in wanted.items():
                FLAGS[name].write(value)
            route.queue.extend(run)
            route.session.drain()
        finally:
            for name in wanted:
                FLAGS[name].write(now.values[name])
