"""Decide which batches of other streams have to run before another may.

NCCL can deadlock if two ranks launch collectives in different orders, even on different
communicators. So on GPUs a batch that communicates waits for the earlier ones of other streams.
PyTorch's flags belong to a process, so a batch also waits for the earlier ones with other flags.
"""

from __future__ import annotations

from collections.abc import Container, Hashable


class Turns:
    """Batches on different streams and shared workers run in order, unless their keys are equal."""

    def __init__(self) -> None:
        #: By key, stream and set of workers, the last batch.
        self._latest: dict[tuple[Hashable, int, int], int] = {}

    def take(
        self, seq: int, stream: int, workers: int, key: Hashable, unfinished: Container[int]
    ) -> tuple[tuple[int, int, int], ...]:
        """The batch's `Batch.after`."""
        self._latest = {each: at for each, at in self._latest.items() if at in unfinished}
        earlier = tuple(
            (other, at, theirs)
            for (their_key, other, theirs), at in self._latest.items()
            if their_key != key and other != stream and theirs & workers
        )
        self._latest[key, stream, workers] = seq
        return earlier

    def latest(self) -> list[int]:
        """Once these batches have run, so have all that took a turn."""
        return list(self._latest.values())
