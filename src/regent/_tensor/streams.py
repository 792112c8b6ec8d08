"""Streams: ordered queues of work that run beside each other on every worker."""

from __future__ import annotations

import abc
import contextvars
import itertools
from typing import TYPE_CHECKING, NoReturn, Self

from regent._protocol.messages import EndStream
from regent._session.routes import END_OF_STREAM, Route

if TYPE_CHECKING:
    import torch

_numbers = itertools.count()


class Stream:
    """An ordered queue of work on every worker: a thread on a CPU, and a CUDA stream on a GPU.

    A tensor belongs to the stream that was active when it was made. Other streams borrow it.
    """

    __module__ = "regent"

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a stream's name must be a string, got {name!r}")
        self.name = name
        self._number = next(_numbers)
        #: The places on this stream, with their routes. Their plans last as long as it does.
        self._places: dict[object, Route] = {}

    def __repr__(self) -> str:
        return f"Stream({self.name!r})"

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self} has meaning only in this process, so it cannot be pickled")

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __del__(self) -> None:
        for route in set(vars(self).get("_places", {}).values()):
            route.release((route, EndStream(), END_OF_STREAM, (), None))

    def _keep(self, place: object, route: Route) -> None:
        """Note a new place on this stream, and let go of those whose mesh has closed."""
        self._places = {
            old: old_route
            for old, old_route in self._places.items()
            if not all(group.killed for group in old_route.worker_groups)
        } | {place: route}

    def activate(self) -> _StreamActivation:
        """Run operators on this stream, from now on or for a ``with`` block."""
        return _StreamActivation(self)

    def borrow(self, tensor: torch.Tensor, mutable: bool = False) -> tuple[torch.Tensor, Borrow]:
        """An alias of `tensor` for this stream, without a copy, and the `Borrow` that ends it.

        Until then nobody writes the memory. With `mutable` this stream alone reads and writes it.
        The alias's first use waits for the work that its owner was given before this call.
        """
        if (lend := getattr(tensor, "_lend", None)) is None:
            raise TypeError(f"only a remote tensor can be borrowed, got {type(tensor).__name__}")
        return lend(self, bool(mutable))


class Borrow(abc.ABC):
    """A loan in progress. End it with `drop`, or by leaving ``with borrow:``."""

    __module__ = "regent"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.drop()

    @abc.abstractmethod
    def drop(self) -> None:
        """Make the owner wait for what the borrower has been given so far, and drop the alias.

        Loans that were made from the alias end with it. Dropping twice is harmless.
        """


class _StreamActivation:
    def __init__(self, stream: Stream) -> None:
        self._outer = active.get()
        active.set(stream)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        active.set(self._outer)


MAIN = Stream("main")
active: contextvars.ContextVar[Stream] = contextvars.ContextVar("regent_stream", default=MAIN)


def get_active_stream() -> Stream:
    """The stream that operators run on. At first it is the one named ``main``."""
    return active.get()
