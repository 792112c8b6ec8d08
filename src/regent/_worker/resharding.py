"""Copy a global tensor to another mesh, worker to worker.

Each receiver gets each of its elements once, from one replica. Transfers go in an order that all
ranks share and in bounded chunks, so no rank waits in a cycle or holds much besides its shards.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from regent._comm import collectives
from regent._common.boxes import Run, Runs, block_shape, intersect
from regent._sharding.templates import ReshardTemplate
from regent._worker.binding import Command
from regent._worker.communication import BoundCommunication
from regent._worker.redistribution import localized

_CHUNK_ELEMENTS = 1 << 21

#: Ascending positions along a dimension. A range takes no memory, however long it is.
Positions = range | torch.Tensor


def _positions(runs: Sequence[Run], side: int) -> Positions:
    """Where the result of `intersect` lies in its first part, or with a `side` of 1 its second."""
    starts, lengths = [run[side] for run in runs], [run[2] for run in runs]
    if starts[-1] + lengths[-1] - starts[0] == (count := sum(lengths)):
        return range(starts[0], starts[0] + count)
    repeats = torch.tensor(lengths)
    shifts = torch.tensor(starts) - repeats.cumsum(0) + repeats
    return torch.arange(count) + shifts.repeat_interleave(repeats)


def _listed(positions: Positions) -> torch.Tensor:
    if isinstance(positions, range):
        return torch.arange(positions.start, positions.stop)
    return positions


def _senders(template: ReshardTemplate, receiver: int) -> Sequence[int]:
    """One holder of each shard: the receiver's own replica if it has one, else spread evenly."""
    source, turn = template.source, template.grid.workers.index(receiver)
    replica = receiver if receiver in source else source.workers[turn % len(source.workers)]
    return source.group(replica, sorted(template.before.split_axes))


def _chunks(shared: Runs, side: int) -> Iterator[tuple[slice | torch.Tensor, ...]]:
    """Indices that pick one side's `shared` elements, a bounded number at a time."""
    parts, selection = [], [_positions(runs, side) for runs in shared]
    steps = block_shape([*map(len, selection)], _CHUNK_ELEMENTS)
    for positions, step in zip(selection, steps, strict=True):
        parts.append([positions[at : at + step] for at in range(0, len(positions), step)])
    for chunk in itertools.product(*parts):
        if all(int(p[-1] - p[0]) + 1 == len(p) for p in chunk):
            yield tuple(slice(int(p[0]), int(p[-1]) + 1) for p in chunk)
        else:
            last = len(chunk) - 1
            yield tuple(_listed(p).view(-1, *[1] * (last - dim)) for dim, p in enumerate(chunk))


class BoundReshard(BoundCommunication):
    template: ReshardTemplate
    spans_meshes = True

    def _bind(self) -> None:
        template, me = self.template, self.worker
        self._spec, self._receives = template.outputs[0].spec, me in template.grid
        if self._receives:
            self.template = localized(template, me)
        else:
            self.template = dataclasses.replace(template, outputs=())
        self._members = tuple(sorted({*template.source.workers, *template.grid.workers}))
        pairs = [(s, r) for r in template.grid.workers for s in _senders(template, r)]
        self.peer_groups = [self._members] if any(s != r for s, r in pairs) else []
        self._pairs = [pair for pair in pairs if me in pair]
        #: Of the pairs that share one box at most. Strided overlaps can be too long to keep.
        self._overlaps: dict[tuple[int, int], Runs] = {}

    def operands(self, command: Command) -> list[torch.Tensor]:
        return super().operands(command) if self.worker in self.template.source else []

    def make_placeholders(self, command: Command) -> None:
        if self._receives:
            self.values.make_placeholders([command[1]], self.template.outputs, [])

    def _overlap(self, sender: int, receiver: int) -> Runs:
        if (shared := self._overlaps.get((sender, receiver))) is not None:
            return shared
        template = self.template
        held = template.before.shard_runs(template.source.point(sender))
        wanted = template.after.shard_runs(template.grid.point(receiver))
        shared = list(map(intersect, held, wanted))
        if all(len(runs) <= 1 for runs in shared):
            self._overlaps[sender, receiver] = shared
        return shared

    def exchange(self, command: Command, operands: list[torch.Tensor]) -> None:
        result: Any = self.template.outputs[0].spec.empty() if self._receives else None
        # One for all chunks: allocating each anew would leave holes in the heap.
        scratch = torch.empty(0, dtype=self._spec.dtype, device=self._spec.device)

        def copy(backend: Any = None) -> None:
            for sender, receiver in self._pairs:
                if not all(shared := self._overlap(sender, receiver)):
                    continue
                for source, target in zip(_chunks(shared, 0), _chunks(shared, 1), strict=True):
                    if sender == receiver:
                        result[target] = operands[0][source]
                    elif sender == self.worker:
                        chunk = operands[0][source]
                        scratch.resize_(chunk.shape).copy_(chunk)
                        collectives.send(backend, scratch, self._members.index(receiver))
                    else:
                        scratch.resize_(result[target].shape)
                        peer = self._members.index(sender)
                        result[target] = collectives.receive(backend, scratch, peer)

        self.groups.run(self.peer_groups, scratch.device.type, copy) if self.peer_groups else copy()
        if self._receives:
            self.store(command, result)
