"""See the commands of a block: to hold them back and send them together, or to record them.

This sits beneath the routes, so it knows refs and storages only by their attributes.
"""

from __future__ import annotations

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from regent._common.call_sites import full_site, user_line
from regent._protocol.effects import Entry

if TYPE_CHECKING:
    import torch

    from regent._ir.specs import Spec

T = TypeVar("T")

#: Those of all threads. The hot path only asks whether there is any.
open_captures: list[Capture] = []
_current: contextvars.ContextVar[Capture | None] = contextvars.ContextVar("capture", default=None)


class Made(NamedTuple):
    """A tensor that the block made. It may be gone."""

    ref: weakref.ref[Any]
    spec: Spec
    storage: Any
    offset: int


class Before(NamedTuple):
    """A storage from outside, as the block found it."""

    state: Any
    prepare: Any
    origins: Any
    value: torch.Tensor | None


class Capture:
    #: What the script calls the block.
    name = "regent.coalescing()"
    #: Whether its commands wait for its end. If not, they leave as usual, and it only watches.
    holds = True

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.made: dict[int, Made] = {}
        self.storages: set[Any] = set()
        self.outer: dict[Any, Before] = {}
        #: Borrows that began in the block.
        self.borrows: list[Any] = []
        #: What has to wait for its end, because it might free what the block uses.
        self.postponed: list[Callable[[], object]] = []
        #: Each returns state that exists for one step at a time to rest.
        self.resets: dict[Callable[[], None], None] = {}
        #: Whether the block learned something that makes its next run issue other commands.
        self.is_provisional = False
        self.is_open = False
        self.runs_backward = 0
        self._survivors: list[object] = []

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        token = _current.set(self)
        self.is_open = True
        open_captures.append(self)
        try:
            yield
        finally:
            try:
                for reset in list(self.resets):
                    reset()
            finally:
                # None of them may be freed before it is known whether the workers will have it.
                self._survivors = [made.ref() for made in list(self.made.values())]
                self.is_open = False
                open_captures.remove(self)
                _current.reset(token)

    def uses(self, queue: list[Entry]) -> bool:
        """Whether its commands are for that session. The collector frees any session's tensors."""
        return any(route.queue is queue for route, *_ in self.entries[:1])

    def add(self, entry: Entry) -> None:
        route, *_ = entry
        if self.entries and not self.uses(route.queue):
            self.refuse("uses a local mesh and a process mesh", "Give each a block of its own.")
        self.entries.append(entry)

    def make(self, ref: Any) -> None:
        self.made[ref.id] = Made(weakref.ref(ref), ref.spec, ref.storage, ref.offset)
        if ref.storage.ref_count == 1 and ref.storage not in self.outer:
            self.storages.add(ref.storage)

    def see(self, tensors: Iterable[Any]) -> None:
        """`tensors` are about to be used."""
        for tensor in tensors:
            storage = tensor._ref.storage
            if storage not in self.storages and storage not in self.outer:
                value = storage.value.clone() if storage.state.known is True else None
                self.outer[storage] = Before(storage.state, storage.prepare, storage.origins, value)

    def see_value(self, tensor: Any, value: torch.Tensor) -> None:
        """The script is about to learn the `value` of `tensor`, which the controller knows."""

    def see_plain(self, tensor: torch.Tensor) -> None:
        """The values of a controller's tensor are about to be read."""

    def see_upload(self, tensor: torch.Tensor, copy: Any, repeat: Callable[..., Any]) -> None:
        """`copy` has been made of a controller's tensor, as ``repeat(tensor)`` would make one."""

    def see_gradient(self, tensor: Any) -> None:
        """The ``.grad`` of `tensor` is about to be read or set."""

    def before_backward(self, roots: Sequence[object], accumulates: bool, retains: bool) -> None:
        """Backward is about to start from `roots`."""

    def follow(self, function: Callable[[], T]) -> T:
        """Call `function`, which is part of the block, on a thread other than the block's."""
        return function()

    def fetch(self, start: Callable[..., T], tensors: Sequence[Any]) -> T:
        return start(tensors)

    def seed(self, generator: torch.Generator | None, draw: Callable[[], int]) -> int:
        return draw()

    def refuse(self, problem: str, remedy: str) -> None:
        """The running line does what cannot be held back. One that only watches takes note."""
        raise RuntimeError(
            f"this line {problem} inside {self.name}.\n  {user_line(full_site())}\n{remedy}"
        )

    def release(self) -> None:
        """Do what was postponed. The block's commands are in the queue by now, or never will be."""
        self._survivors = []
        while self.postponed:
            later(self.postponed.pop(0))


#: Stands for no capture on a thread that is known to be the script's. It is never open.
_NO_CAPTURE = Capture()


def current() -> Capture | None:
    if not open_captures:
        return None
    if (capture := _current.get()) is None:
        from regent._torch import in_backward

        if in_backward():  # One that this thread did not start, so it is autograd's, for a GPU.
            return next((each for each in open_captures if each.runs_backward), None)
    return capture if capture is not None and capture.is_open else None


@contextlib.contextmanager
def running_backward() -> Iterator[None]:
    capture = current() or _NO_CAPTURE
    token, capture.runs_backward = _current.set(capture), capture.runs_backward + 1
    try:
        yield
    finally:
        capture.runs_backward -= 1
        _current.reset(token)


def holding() -> Capture | None:
    """The current one, if it holds commands back."""
    capture = current()
    return capture if capture is not None and capture.holds else None


def later(action: Callable[[], object]) -> None:
    """Do `action` once no block holds commands back. Safe in a finalizer."""
    for capture in open_captures[::-1]:
        if capture.holds:
            return capture.postponed.append(action)
    action()


def fetching(start: Callable[[Sequence[Any]], T], tensors: Sequence[Any]) -> T:
    """``start(tensors)``, which only starts a fetch, and which each replay is to call again."""
    capture = current()
    return start(tensors) if capture is None else capture.fetch(start, tensors)


@contextlib.contextmanager
def uncaptured() -> Iterator[None]:
    """Commands in this block happen once, and at once."""
    capture = current() or Capture()
    runs_backward, token = capture.runs_backward, _current.set(_NO_CAPTURE)
    try:
        capture.is_open, capture.runs_backward = False, 0
        yield
    finally:
        _current.reset(token)
        capture.is_open, capture.runs_backward = True, runs_backward


def with_reset(reset: Callable[[], None]) -> None:
    """Have the method `reset` run around the enclosing block, and before each replay of it."""
    capture = current()
    if capture is not None and reset not in capture.resets:
        with uncaptured():
            reset()
        capture.resets[reset] = None


def forbid_waiting(what: str) -> None:
    if capture := current():
        capture.refuse(
            f"waits for {what}",
            "Its commands leave only when it ends. Return the tensor, or a future from "
            "regent.fetch_shard, and read it afterwards. For a branch, use torch.where.",
        )
