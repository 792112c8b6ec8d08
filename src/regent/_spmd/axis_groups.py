"""The group of ranks along a mesh axis, and how plain tensors find theirs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch
import torch.distributed
from torch import Tensor
from torch.distributed import ProcessGroup

from regent import _torch
from regent._common.errors import SpmdTypeError
from regent._sharding.placements import nearest
from regent._spmd.context import checker
from regent._typecheck.axes import MeshAxis, flattened, offsets_of, position_on

dist: Any = torch.distributed


def set_dist(module: object) -> None:
    """Communicate through `module` in place of ``torch.distributed``. None restores that."""
    global dist
    dist = torch.distributed if module is None else module


def normalize_axis(axis: object) -> MeshAxis:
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
    names = checker.mesh.by_name
    if axis not in names:
        known = f"It has {tuple(names)}.{nearest(axis, names)}"
        raise SpmdTypeError(
            f"the current mesh has no axis {axis!r}. "
            + (known if names else "Set one with set_current_mesh, or pass a process group.")
        )
    return names[axis]


def axes_in(mesh: object) -> list[MeshAxis]:
    """Of a device mesh, a mapping of names to axes, or a collection of axes or groups."""
    if hasattr(mesh, "get_all_groups"):
        mesh = mesh.get_all_groups()
    if not isinstance(mesh, Iterable) or isinstance(mesh, str):
        raise TypeError(f"expected a DeviceMesh, or a collection of axes or groups; got {mesh!r}")
    return [normalize_axis(axis) for axis in (mesh.values() if isinstance(mesh, Mapping) else mesh)]


def _process_group_of(axis: object) -> ProcessGroup:
    if isinstance(axis, ProcessGroup):
        return axis
    groups = checker.mesh.groups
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


class AxisGroup(Protocol):
    """The ranks along one axis. ``rows`` has one entry along its first dimension for each."""

    size: int

    @property
    def is_real(self) -> bool:
        """False if it only pretends to communicate."""

    def all_reduce(self, tensor: Tensor, in_place: bool = False) -> Tensor: ...

    def all_gather(self, tensor: Tensor) -> Tensor: ...

    def reduce_scatter(self, rows: Tensor) -> Tensor:
        """The sum of the rows that the ranks have for this one."""

    def rank(self, like: Tensor) -> int | Tensor:
        """This rank's position. Only where it is an int may ranks hold different shapes."""

    def all_to_all(self, tensor: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """`sent` and `received` count rows for each rank. On remote tensors they are all 1."""


class C10dAxisGroup:
    """A process group of ``torch.distributed``. ``torch.compile`` can trace every call."""

    def __init__(self, axis: object) -> None:
        self.group = _process_group_of(axis)
        self.size: int = dist.get_world_size(self.group)
        #: The collectives that it has started, if it does not wait for each.
        self._in_flight: list[Any] | None = None

    def asynchronous(self) -> C10dAxisGroup:
        """The same ranks. Its collectives' results hold nothing until `wait` returns."""
        twin = C10dAxisGroup(self.group)
        twin._in_flight = []
        return twin

    def wait(self) -> None:
        while self._in_flight:
            self._in_flight[-1].wait()  # If it raises, so does the next use.
            self._in_flight.pop()

    def _call(self, collective: Callable[..., object], *args: object) -> None:
        if self._in_flight is None:
            collective(*args, group=self.group)
        else:
            self._in_flight.append(collective(*args, group=self.group, async_op=True))

    @property
    def is_real(self) -> bool:
        return bool(dist.get_backend(self.group) != "fake")

    def all_reduce(self, tensor: Tensor, in_place: bool = False) -> Tensor:
        direct = in_place and tensor.is_contiguous()
        total = tensor if direct else tensor.clone(memory_format=torch.contiguous_format)
        self._call(dist.all_reduce, total)
        if direct and not torch.compiler.is_compiling():
            torch.autograd.graph.increment_version(tensor)
        return tensor.copy_(total) if in_place and not direct else total

    def all_gather(self, tensor: Tensor) -> Tensor:
        rows = tensor.new_empty(self.size * tensor.numel())
        self._call(_torch.all_gather_single(dist), rows, tensor.contiguous().view(-1))
        return rows.view(self.size, *tensor.shape)

    def reduce_scatter(self, rows: Tensor) -> Tensor:
        shard = rows.new_empty(rows.numel() // self.size)
        self._call(_torch.reduce_scatter_single(dist), shard, rows.contiguous().view(-1))
        return shard.view(rows.shape[1:])

    def rank(self, like: Tensor) -> int | Tensor:
        if not _torch.simulates_ranks():
            return dist.get_rank(self.group)
        axis, device = MeshAxis.of(self.group), like.device
        return _torch.on_each_rank(lambda k: torch.tensor(position_on(axis, k), device=device))

    def all_to_all(self, tensor: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        result = tensor.new_empty(sum(received), *tensor.shape[1:])
        self._call(dist.all_to_all_single, result, tensor.contiguous(), list(received), list(sent))
        return result


class LocalAxisGroup:
    """Communicates nothing. That is right for one rank, and gives the shapes for meta tensors."""

    is_real = False

    def __init__(self, size: int) -> None:
        self.size = size

    def all_reduce(self, tensor: Tensor, in_place: bool = False) -> Tensor:
        return tensor if in_place else tensor.clone()

    def all_gather(self, tensor: Tensor) -> Tensor:
        return tensor.expand(self.size, *tensor.shape).clone(memory_format=torch.contiguous_format)

    def reduce_scatter(self, rows: Tensor) -> Tensor:
        return rows[0].clone(memory_format=torch.contiguous_format)

    def rank(self, like: Tensor) -> int:
        return 0

    def all_to_all(self, tensor: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        shape = (sum(received), *tensor.shape[1:])
        return tensor.new_empty(shape) if tensor.is_meta else tensor.clone()
