"""Decide which batches have to launch their collectives before another may.

NCCL can deadlock if two ranks launch collectives in different orders, even on different
communicators. So on GPUs a batch that communicates waits for the earlier ones of other streams.
"""

from __future__ import annotations

from collections.abc import Container


class Turns:
    def __init__(self) -> None:
        #: By stream and set of workers, the last batch that communicates.
        self._latest: dict[tuple[int, int], int] = {}

    def take(
        self, seq: int, stream: int, workers: int, unfinished: Container[int]
    ) -> tuple[tuple[int, int, int], ...]:
        """The `Batch.after` of a batch that communicates."""
        self._latest = {key: at for key, at in self._latest.items() if at in unfinished}
        earlier = tuple(
            (other, at, theirs)
            for (other, theirs), at in self._latest.items()
            if other != stream and theirs & workers
        )
        self._latest[stream, workers] = seq
        return earlier
