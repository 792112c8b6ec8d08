"""What a rule's per-rank functions know of the rank that they run on."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from regent._ir import layout
from regent._ir.layout import DimSharding, MeshShape, Point, Sharding
from regent._ir.schemas import Kwargs


@dataclass
class Shard:
    mesh: MeshShape
    point: Point
    cuts: Mapping[Hashable, DimSharding]
    inputs: Sequence[Sharding]
    outputs: Sequence[Sharding | None]
    #: ``kernel(args)`` calls the operator itself, in the variant that the script called.
    kernel: Callable[[Kwargs], Any]
    #: For a random operator, this call's seed. It is the same on every rank.
    seed: int = 0
    _indices: dict[tuple[DimSharding, torch.device], torch.Tensor] = field(default_factory=dict)

    def is_split(self, label: Hashable) -> bool:
        return bool(layout.axes_of(self.cuts.get(label, ())))

    def size(self, label: Hashable) -> int:
        """How much of `label` this rank holds."""
        return layout.local_size(self.cuts[label], self.mesh, self.point)

    def shape(self, output: int = 0) -> list[int]:
        """The shape of this rank's shard of an output."""
        sharding = self.outputs[output]
        assert sharding is not None
        return list(sharding.local_shape(self.point))

    def indices(self, label: Hashable, device: torch.device) -> torch.Tensor:
        """The global positions along `label` of this rank's elements, ascending."""
        return self.positions(self.cuts[label], device)

    def positions(self, cut: DimSharding, device: torch.device) -> torch.Tensor:
        if (cut, device) not in self._indices:
            self._indices[cut, device] = layout.owned_indices(cut, self.mesh, self.point).to(device)
        return self._indices[cut, device]

    def locate(self, label: Hashable, index: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """For global positions along `label`: valid local positions, and which are really here."""
        owned = self.indices(label, index.device)
        local = torch.searchsorted(owned, index.long().contiguous()).clamp_(max=len(owned) - 1)
        return local, owned[local] == index
