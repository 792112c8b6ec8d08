"""Axes and collectives of an ordinary ``torch.distributed`` program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed
from torch import Tensor
from torch.distributed import ProcessGroup

from regent import _torch
from regent._common.errors import SpmdTypeError
from regent._sharding.placements import nearest
from regent._spmd.ambient import here
from regent._typecheck.axes import MeshAxis, flattened, offsets_of

dist: Any = torch.distributed


def set_dist(module: Any) -> None:
    """Communicate through `module` in place of ``torch.distributed``. None restores that."""
    global dist
    dist = torch.distributed if module is None else module


def normalize_axis(axis: Any) -> MeshAxis:
    """The `MeshAxis` of a process group, a name in the current mesh, or a tuple of those."""
    if isinstance(axis, MeshAxis):
        return axis
    if isinstance(axis, ProcessGroup):
        return MeshAxis.of(axis)
    if isinstance(axis, tuple) and axis:
        return flattened([normalize_axis(part) for part in axis])
    if not isinstance(axis, str):
        raise TypeError(
            f"an axis is a name, a process group, a MeshAxis or a tuple of them; got {axis!r}"
        )
    names = here.mesh.by_name
    if axis not in names:
        known = f"It has {tuple(names)}.{nearest(axis, names)}"
        raise SpmdTypeError(
            f"the current mesh has no axis {axis!r}. "
            + (known if names else "Set one with set_current_mesh, or pass a process group.")
        )
    return names[axis]


def group_of(axis: Any) -> ProcessGroup:
    if isinstance(axis, ProcessGroup):
        return axis
    groups = here.mesh.groups
    if isinstance(axis, str) and axis in groups:
        return groups[axis]
    wanted = normalize_axis(axis)
    for key, group in groups.items():  # Under torch.compile a layout may be symbolic, and no key.
        if key == wanted.layout:
            return group
    for group, ranks in _torch.known_groups():
        if [rank - ranks[0] for rank in ranks] == offsets_of(wanted):
            return group
    raise ValueError(f"this rank is in no process group along {wanted}. Create one, and pass it.")


class GroupTeam:
    """Every call is one that ``torch.compile`` can trace."""

    def __init__(self, group: ProcessGroup) -> None:
        self.group = group
        self.size: int = dist.get_world_size(group)

    @property
    def is_real(self) -> bool:
        return bool(dist.get_backend(self.group) != "fake")

    def sum(self, tensor: Tensor, in_place: bool = False) -> Tensor:
        direct = in_place and tensor.is_contiguous()
        total = tensor if direct else tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        if direct and not torch.compiler.is_compiling():
            torch.autograd.graph.increment_version(tensor)
        return tensor.copy_(total) if in_place and not direct else total

    def gather(self, tensor: Tensor) -> Tensor:
        rows = tensor.new_empty(self.size * tensor.numel())
        _torch.all_gather_single(dist)(rows, _flat(tensor), group=self.group)
        return rows.view(self.size, *tensor.shape)

    def scatter(self, rows: Tensor) -> Tensor:
        piece = rows.new_empty(rows.numel() // self.size)
        _torch.reduce_scatter_single(dist)(piece, _flat(rows), group=self.group)
        return piece.view(rows.shape[1:])

    def exchange(self, rows: Tensor) -> Tensor:
        return self.exchange_uneven(rows, [1] * self.size, [1] * self.size)

    def index(self, like: Tensor) -> int:
        return dist.get_rank(self.group)

    def exchange_uneven(
        self, tensor: Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> Tensor:
        result = tensor.new_empty(sum(received), *tensor.shape[1:])
        sizes = list(received), list(sent)
        dist.all_to_all_single(result, tensor.contiguous(), *sizes, group=self.group)
        return result


class DatalessTeam:
    """For meta tensors, of which only the shapes matter."""

    is_real = False

    def __init__(self, size: int) -> None:
        self.size = size

    def sum(self, tensor: Tensor, in_place: bool = False) -> Tensor:
        return tensor if in_place else torch.empty_like(tensor)

    def gather(self, tensor: Tensor) -> Tensor:
        return tensor.new_empty(self.size, *tensor.shape)

    def scatter(self, rows: Tensor) -> Tensor:
        return rows.new_empty(rows.shape[1:])

    def exchange(self, rows: Tensor) -> Tensor:
        return rows.new_empty(rows.shape)

    def index(self, like: Tensor) -> int:
        return 0

    def exchange_uneven(
        self, tensor: Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> Tensor:
        return tensor.new_empty(sum(received), *tensor.shape[1:])


def _flat(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1)
