"""Have workers compile the commands that a block of Python issues anew each time."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator

from regent._protocol.messages import ReplayOptions
from regent._session.session import open_sessions

_options = contextvars.ContextVar[ReplayOptions | None]("regent_backend", default=None)


def options_in_force() -> ReplayOptions | None:
    """Those of this thread's innermost `handing_to`."""
    return _options.get()


@contextlib.contextmanager
def handing_to(options: ReplayOptions | None) -> Iterator[None]:
    """The block's batches carry `options`, or none. Nothing else about it changes.

    All threads share a queue, so the commands of others may be among them.
    """
    if options is None and _options.get() is None:
        yield
        return
    with contextlib.ExitStack() as stack:
        stack.callback(_options.reset, _options.set(options))
        for session in open_sessions():
            stack.enter_context(session.batching_for(options))
        yield
