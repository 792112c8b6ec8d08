"""Streams: ordered queues of work that run beside each other on every worker."""

from __future__ import annotations

import contextvars
import itertools
from typing import Any, NoReturn, Self

from regent._protocol.messages import EndStream
from regent._session.routes import END_OF_STREAM, Route

_numbers = itertools.count()


class BaseStream:
    """The engine's side of a stream. `regent.Stream` adds borrowing to it."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a stream's name must be a string, got {name!r}")
        self.name = name
        self._number = next(_numbers)
        self._routes: set[Route] = set()
        #: The places on this stream. Their plans last as long as it does.
        self._places: list[Any] = []

    def __repr__(self) -> str:
        return f"Stream({self.name!r})"

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self} has meaning only in this process, so it cannot be pickled")

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __del__(self) -> None:
        for route in vars(self).get("_routes", ()):
            route.release((route, EndStream(), END_OF_STREAM, (), None))

    def _keep(self, place: Any) -> None:
        """Note a new place on this stream, and let go of those whose mesh has closed."""

        def is_open(route: Route) -> bool:
            return not all(worker_group.killed for worker_group in route.worker_groups)

        self._places = [*(old for old in self._places if is_open(old.route)), place]
        self._routes = {*filter(is_open, self._routes), place.route}

    def activate(self) -> _StreamActivation:
        """Run operators on this stream, from now on or for a ``with`` block."""
        return _StreamActivation(self)


class _StreamActivation:
    def __init__(self, stream: BaseStream) -> None:
        self._outer = active.get()
        active.set(stream)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        active.set(self._outer)


MAIN = BaseStream("main")
active: contextvars.ContextVar[BaseStream] = contextvars.ContextVar("regent_stream", default=MAIN)
