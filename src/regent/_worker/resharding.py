"""Copy a global tensor to another mesh, worker to worker.

Each receiver gets each of its elements once, from one replica. Pieces go in an order that all
ranks share and in bounded chunks, so no rank waits in a cycle or holds much besides its shards.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from regent._comm import collectives
from regent._comm.groups import Groups
from regent._common.grid import Grid
from regent._ir.layout import Cut, MeshShape, Point, Sharding, axes_of, owned_indices
from regent._sharding.templates import ReshardTemplate
from regent._worker.binding import Command
from regent._worker.communication import BoundCommunication
from regent._worker.redistribution import localized
from regent._worker.values import Values

_CHUNK_ELEMENTS = 1 << 21

#: Ascending positions along a dimension. A range takes no memory, however long it is.
Positions = range | torch.Tensor
Selection = list[Positions]


def _owned(cut: Cut, mesh: MeshShape, point: Point) -> Positions:
    if axes_of(cut[1:]):
        return owned_indices(cut, mesh, point)
    outer, inner = cut[0].owned(mesh, point), math.prod(factor.size for factor in cut[1:])
    return range(outer.start * inner, outer.stop * inner)


def _listed(positions: Positions) -> torch.Tensor:
    if isinstance(positions, range):
        return torch.arange(positions.start, positions.stop)
    return positions


def _shared(mine: Positions, theirs: Positions) -> Positions:
    """Where among `mine` the positions stand that `theirs` has too."""
    if isinstance(mine, range) and isinstance(theirs, range):
        start, stop = max(mine.start, theirs.start), min(mine.stop, theirs.stop)
        return range(start - mine.start, stop - mine.start)
    return torch.isin(_listed(mine), _listed(theirs)).nonzero().flatten()


def _indices(sharding: Sharding, grid: Grid, worker: int) -> Selection:
    return [_owned(cut, sharding.mesh, grid.point(worker)) for cut in sharding.cuts]


def _senders(template: ReshardTemplate, receiver: int) -> Sequence[int]:
    """One holder of each piece: the receiver's own replica if it has one, else spread evenly."""
    source, turn = template.source, template.grid.workers.index(receiver)
    replica = receiver if receiver in source else source.workers[turn % len(source.workers)]
    return source.group(replica, sorted(template.before.split_axes))


def _chunks(selection: Selection) -> Iterator[tuple[Any, ...]]:
    """Indices that pick `selection` a bounded number of elements at a time."""
    parts, inner = [], math.prod(map(len, selection))
    for positions in selection:
        inner //= len(positions)
        step = max(_CHUNK_ELEMENTS // inner, 1)
        parts.append([positions[at : at + step] for at in range(0, len(positions), step)])
    for chunk in itertools.product(*parts):
        if all(int(p[-1] - p[0]) + 1 == len(p) for p in chunk):
            yield tuple(slice(int(p[0]), int(p[-1]) + 1) for p in chunk)
        else:
            last = len(chunk) - 1
            yield tuple(_listed(p).view(-1, *[1] * (last - dim)) for dim, p in enumerate(chunk))


class BoundReshard(BoundCommunication):
    template: ReshardTemplate

    def __init__(self, template: ReshardTemplate, values: Values, groups: Groups) -> None:
        me = groups.worker
        self._dtype, self._device = template.outputs[0].spec.dtype, template.outputs[0].spec.device
        self._receives = me in template.grid
        mine = (
            localized(template, me) if self._receives else dataclasses.replace(template, outputs=())
        )
        super().__init__(mine, values, groups)
        self._members = tuple(sorted({*template.source.workers, *template.grid.workers}))
        pairs = [(s, r) for r in template.grid.workers for s in _senders(template, r)]
        self.teams = [self._members] if any(s != r for s, r in pairs) else []
        self._pairs = [pair for pair in pairs if me in pair]

    def operands(self, command: Command) -> list[torch.Tensor]:
        return super().operands(command) if self.worker in self.template.source else []

    def stand_in(self, command: Command) -> None:
        if self._receives:
            self.values.stand_in([command[1]], self.template.outputs, [])

    def _overlap(self, sender: int, receiver: int) -> tuple[Selection, Selection]:
        template = self.template
        held = _indices(template.before, template.source, sender)
        wanted = _indices(template.after, template.grid, receiver)
        return list(map(_shared, held, wanted)), list(map(_shared, wanted, held))

    def exchange(self, command: Command, operands: list[torch.Tensor]) -> None:
        result: Any = self.template.outputs[0].spec.empty() if self._receives else None

        scratch = torch.empty(0, dtype=self._dtype, device=self._device)

        def buffer(shape: Sequence[int]) -> torch.Tensor:
            """One for all chunks: allocating each anew would leave holes in the heap."""
            return scratch.resize_(shape)

        def copy(backend: Any = None) -> None:
            for sender, receiver in self._pairs:
                sent, received = self._overlap(sender, receiver)
                if not all(map(len, sent)):
                    continue
                for source, target in zip(_chunks(sent), _chunks(received), strict=True):
                    if sender == receiver:
                        result[target] = operands[0][source]
                    elif sender == self.worker:
                        piece = operands[0][source]
                        piece = buffer(piece.shape).copy_(piece)
                        collectives.send(backend, piece, self._members.index(receiver))
                    else:
                        piece, peer = buffer(result[target].shape), self._members.index(sender)
                        result[target] = collectives.receive(backend, piece, peer)

        self.groups.run(self.teams, self._device.type, copy) if self.teams else copy()
        if self._receives:
            self.values.by_id[command[1]] = result
