"""Decide which batches of other streams have to run before another may.

NCCL can deadlock if two ranks launch collectives in different orders, even on different
communicators. So on GPUs a batch that communicates waits for the earlier ones of other streams.
PyTorch's flags belong to a process, so a batch also waits for the earlier ones with other flags.
"""

from __future__ import annotations

from collections.abc import Container, Hashable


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


class FlagTurns:
    def __init__(self) -> None:
        #: By flags, stream and set of workers, the last batch.
        self._latest: dict[tuple[Hashable, int, int], int] = {}

    def take(
        self, seq: int, stream: int, workers: int, flags: Hashable, unfinished: Container[int]
    ) -> tuple[tuple[int, int, int], ...]:
        """The `Batch.after` of a batch that runs under `flags`."""
        self._latest = {key: at for key, at in self._latest.items() if at in unfinished}
        earlier = tuple(
            (other, at, theirs)
            for (their_flags, other, theirs), at in self._latest.items()
            if their_flags != flags and other != stream and theirs & workers
        )
        self._latest[flags, stream, workers] = seq
        return earlier

    def latest(self) -> list[int]:
        """Once these batches have run, so have all that need flags."""
        return list(self._latest.values())
