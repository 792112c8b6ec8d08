"""Merge the acknowledgements of one host's workers, so the controller hears one per batch."""

from __future__ import annotations

from regent._protocol.messages import Done


class Tally:
    def __init__(self) -> None:
        self.alive = 0
        self._open: dict[int, tuple[int, Done]] = {}

    def started(self, worker: int) -> None:
        self.alive |= 1 << worker

    def sent(self, seq: int, workers: int) -> list[Done]:
        """Expect `seq` from those of `workers` that are alive."""
        self._open[seq] = (workers, Done(seq, workers, [], []))
        return self._strike(seq, ~self.alive)

    def done(self, part: Done) -> list[Done]:
        if part.seq not in self._open:  # It was sent just before its sender died.
            return []
        whole = self._open[part.seq][1]
        whole.failures.extend(part.failures)
        whole.replies.extend(part.replies)
        return self._strike(part.seq, part.workers)

    def exited(self, worker: int) -> list[Done]:
        self.alive &= ~(1 << worker)
        return [done for seq in list(self._open) for done in self._strike(seq, 1 << worker)]

    def _strike(self, seq: int, workers: int) -> list[Done]:
        waiting, whole = self._open[seq]
        if waiting & ~workers:
            self._open[seq] = (waiting & ~workers, whole)
            return []
        del self._open[seq]
        return [whole]
