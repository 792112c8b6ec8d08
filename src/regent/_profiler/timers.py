"""Time regions of the script where they run, which is on the workers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from regent._common.future import Future
from regent._profiler.instruments import Instrument
from regent._session import captures
from regent._tensor.mesh import Mesh, get_active_mesh
from regent._tensor.places import Place, new_id


class Timing(NamedTuple):
    """Of one name, in milliseconds."""

    count: int  # type: ignore[assignment]
    mean: float
    total: float
    minimum: float
    maximum: float
    latest: float


class ExecutionTimer:
    """Times named regions on each rank of `mesh`, by default the active one. It never waits.

    Args:
        clock: ``"device"`` uses CUDA events on a GPU mesh, and so times the kernels.
            ``"cpu"``, and any CPU mesh, uses the worker's clock.
    """

    __module__ = "regent.profiler"

    def __init__(
        self, mesh: Mesh | None = None, clock: Literal["device", "cpu"] = "device"
    ) -> None:
        if not isinstance(mesh, Mesh | None):
            raise TypeError(f"mesh must be a Mesh, got {type(mesh).__name__}")
        if clock not in ("device", "cpu"):
            raise ValueError(f"clock must be 'device' or 'cpu', got {clock!r}")
        self._mesh = get_active_mesh() if mesh is None else mesh
        self._on_gpu = clock == "device" and self._mesh._place.has_gpus
        #: One for each stream.
        self._stopwatches: dict[Place, Instrument] = {}

    @contextlib.contextmanager
    def time(self, name: str) -> Iterator[None]:
        """Time a block on the active stream. In a compiled function, each replay counts."""
        if not isinstance(name, str):
            raise TypeError(f"a region's name must be a string, got {name!r}")
        place, region = self._mesh._active_place, new_id()
        if place not in self._stopwatches:
            self._stopwatches[place] = Instrument("stopwatch", place.session, place.route)
        self._stopwatches[place].tell("start", region, self._on_gpu)
        try:
            yield
        finally:
            if place.route.usable:
                self._stopwatches[place].tell("stop", region, name)

    def summary(self, **coords: int) -> Future[dict[str, Timing]]:
        """A future for one rank's ``count``, ``mean``, ``total``, ``minimum``, ``maximum`` and
        ``latest`` of each name, as of now. Give all its coordinates, or none for the first rank.
        """
        captures.forbid_waiting("a timer's summary")
        worker = self._mesh._grid.worker_at(coords)
        watches = list(self._stopwatches.values())
        parts = [each.ask("summary", route=each.route.to(1 << worker)) for each in watches]
        whole: Future[dict[str, Timing]] = Future()

        def follow(index: int) -> None:
            if index < len(parts):
                return parts[index]._listen(lambda: follow(index + 1))
            whole._complete(lambda: _merge([part.result().get(worker, {}) for part in parts]))

        follow(0)
        return whole

    def reset(self) -> None:
        """Forget the regions that have ended."""
        for stopwatch in self._stopwatches.values():
            stopwatch.tell("reset")


def _merge(streams: Sequence[Mapping[str, object]]) -> dict[str, Timing]:
    timings = {}
    for name in dict.fromkeys(name for stream in streams for name in stream):
        rows = [stream[name] for stream in streams if name in stream]
        counts, totals, minima, maxima, latests, ends = zip(*rows, strict=True)
        count, total, latest = sum(counts), sum(totals), latests[ends.index(max(ends))]
        timings[name] = Timing(count, total / count, total, min(minima), max(maxima), latest)
    return timings
