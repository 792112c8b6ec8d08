"""Log scalars to TensorBoard from one rank, without making the script wait for them.

A value is fetched like any other, so none is written that a failure on some rank has poisoned.
"""

from __future__ import annotations

import numbers
import os
import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import Self, SupportsFloat

import torch

from regent import _torch
from regent._common.future import Future
from regent._common.grid import as_integer
from regent._profiler.instruments import Instrument
from regent._session import captures
from regent._tensor import reads
from regent._tensor.mesh import Mesh
from regent._tensor.tensor import WrapperTensor, place_of, spec_of, storage_of


class Tensorboard:
    """Writes event files under `path` on the host of `coordinator`, a mesh of one rank.

    It is a context manager. Close it before the mesh, or the last values are lost.
    """

    __module__ = "regent.profiler"

    def __init__(self, coordinator: Mesh, path: str | os.PathLike[str]) -> None:
        if not isinstance(coordinator, Mesh):
            raise TypeError(f"the coordinator must be a Mesh, got {type(coordinator).__name__}")
        if coordinator.size() != 1:
            first = ", ".join(f"{name}=0" for name in coordinator.names)
            raise ValueError(
                f"the coordinator must be one rank, and {coordinator} has {coordinator.size()}. "
                f"Use mesh.slice({first})."
            )
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise TypeError(f"path must be the path of a directory, got {path!r}")
        captures.forbid_waiting("TensorBoard")
        self._place = place = coordinator._place
        self._board = Instrument("board", place.session, place.route)
        self._board.ask("open", os.fspath(path)).result()
        self._pending: deque[tuple[str, Future[float] | Future[torch.Tensor], int, float]] = deque()
        self._error: Exception | None = None
        self._lock = threading.Lock()
        self._is_closed = False

    def log(
        self, name: str | Mapping[str, object], value: object = None, step: object = None
    ) -> None:
        """``log("loss", loss, step)``, or ``log({"loss": loss, "lr": lr}, step=step)``.

        A value is a number, or a tensor of one element on any mesh. A per-rank tensor gives the
        coordinator's value, or the first rank's if it has none. If a value turns out to have
        failed, it is left out, and the next `flush` or `close` raises its error.
        """
        if self._is_closed:
            raise RuntimeError("this Tensorboard is closed")
        if capture := captures.current():
            capture.refuse("logs to TensorBoard", "Return the value, and log it afterwards.")
        if isinstance(name, Mapping) and value is not None:
            raise TypeError("with a mapping of values, give the step as step=...")
        step = as_integer(step, "step")
        values = name if isinstance(name, Mapping) else {name: value}
        self._place.route.check()
        for tag, future in [(tag, self._fetch(tag, each)) for tag, each in values.items()]:
            self._pending.append((tag, future, step, time.time()))
            future.add_callback(lambda _: self._forward())

    def _fetch(self, name: object, value: object) -> Future[float] | Future[torch.Tensor]:
        if not isinstance(name, str):
            raise TypeError(f"a value's name must be a string, got {name!r}")
        if isinstance(value, torch.Tensor):
            if value.numel() != 1 or value.is_complex():
                raise ValueError(
                    f"{name!r} must be one real number, and is {value.dtype}{list(value.shape)}"
                )
        elif not isinstance(value, numbers.Real):
            raise TypeError(f"{name!r} must be a number or a tensor, got {type(value).__name__}")
        if not isinstance(value, WrapperTensor):
            future: Future[float] = Future()
            number = _number(value)
            future._complete(lambda: number)
            return future
        if spec_of(value).sharding is not None:
            return reads.whole_value(value)
        if storage_of(value).types.partial:
            raise ValueError(f"{name!r} is Partial, so each rank has only a term. Reduce it first.")
        place, worker = place_of(value), self._place.grid.workers[0]
        if place.session is not self._place.session or worker not in place.grid:
            worker = place.grid.workers[0]
        return reads.fetch(place, [worker], [value], lambda rows: rows[0][0])

    def _forward(self) -> None:
        """Send on the values that have arrived, in the order of their logging."""
        with self._lock:
            while self._pending and self._pending[0][1].done():
                name, future, step, when = self._pending.popleft()
                try:
                    self._board.tell("write", name, _number(future.result()), step, when)
                except Exception as error:
                    self._error = self._error or error

    def flush(self) -> None:
        """Wait until all that was logged is on disk."""
        if not self._is_closed:
            self._flush(close=False)

    def close(self) -> None:
        """`flush`, and close the file. Closing twice is harmless."""
        if not self._is_closed:
            self._flush(close=True)

    def _flush(self, close: bool) -> None:
        captures.forbid_waiting("TensorBoard")
        self._is_closed = close
        for _, future, _, _ in list(self._pending):
            future._settles(None)
        self._forward()
        self._board.ask("flush", close).result()
        error, self._error = self._error, None
        if error is not None:
            raise error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *rest: object) -> None:
        """After an exception it waits for nobody, so that Ctrl-C is prompt."""
        if kind is None:
            self.close()
        elif not self._is_closed and self._place.route.usable:
            self._is_closed = True
            self._forward()
            self._board.tell("flush", False)


def _number(value: SupportsFloat) -> float:
    with _torch.no_dispatch():
        return float(value.item() if isinstance(value, torch.Tensor) else value)
