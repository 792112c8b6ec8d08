"""Test an ``spmd_typecheck`` hook against its function's forward, in one process.

Full tensors are cut into the ranks' shards, and forward runs on each. The outputs, put together
as the hook's types say, have to be what forward gives on the full tensors.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from regent import _torch
from regent._common.errors import RegentError, SpmdTypeError
from regent._common.grid import Grid
from regent._ir.axis_types import EQUAL, Axis, I, P, R, V
from regent._ir.schemas import Args
from regent._ir.specs import contiguous_strides
from regent._sharding.placements import Placement, S
from regent._spmd import autograd_functions, type_annotations
from regent._spmd.adapters import PLAIN, tensors_in
from regent._spmd.autograd_functions import FunctionClass
from regent._spmd.checker.api import typecheck
from regent._spmd.context import unchecked
from regent._spmd.current_mesh import set_current_mesh
from regent._spmd.debug import full_tensor
from regent._spmd.type_annotations import SpmdType, spec_of
from regent._torch import tree_map_only
from regent._typecheck.axes import MeshAxis
from regent._typecheck.operands import Typed

T = TypeVar("T")
#: For each tensor argument, its type on each axis.
Placements: TypeAlias = dict[str, dict[str, Placement]]
#: By axis, a rank's process group and the ranks in it.
_Groups: TypeAlias = dict[str, tuple[dist.ProcessGroup, list[int]]]
#: How long a rank waits in a collective for one that has failed or gone elsewhere.
_TIMEOUT = datetime.timedelta(seconds=30)
#: Not one that a test is likely to have drawn its tensors with, or a term would be the sum.
_SEED = 0x9E3779B9


class RuleCheckError(RegentError, AssertionError):
    """A hook gives types that are not true of what its function computes."""

    __module__ = "regent.spmd.rulecheck"


class RuleCheckRejection(NamedTuple):
    """Types of the arguments that the hook refused, and the text of its error."""

    placement: Placements
    reason: str


@dataclass
class RuleCheckReport:
    """The types of the arguments that were tried: those that passed, and those refused."""

    checked: list[Placements] = field(default_factory=list)
    rejected: list[RuleCheckRejection] = field(default_factory=list)


def rulecheck(
    cls: FunctionClass,
    args: Sequence[object],
    placements: Mapping[str, SpmdType | Mapping[str, Placement]] | None = None,
    *,
    mesh: Mapping[str, int] | None = None,
    rtol: float = 1e-4,
    atol: float = 1e-5,
    local_tensor_mode: bool = False,
) -> RuleCheckReport | None:
    """Raise `RuleCheckError` unless the hook of `cls` is true of its forward, in global mode.

    Args:
        args: For ``cls.apply``, with full tensors. An axis's name stands for its process group.
        placements: The types of each tensor, by its name in forward, on every axis. If the hook
            refuses them, its `SpmdTypeError` is raised. By default, replicas, shards and partial
            sums are tried in turn, and a report is returned.
        mesh: The size of each axis. By default there is one of size 2, named by the string in
            `args`, or else ``"shard"``.
        rtol, atol: For the comparison with the full result. Replicas have to be exactly equal.
        local_tensor_mode: Give each rank a thread and process groups, so that forward can
            communicate. It is implied if an argument names an axis.
    """
    if not hasattr(cls, "spmd_typecheck"):
        raise TypeError(f"{cls.__name__} has no spmd_typecheck hook to test")
    if mesh is None:
        names = {arg for arg in args if isinstance(arg, str)}
        if placements is not None or len(names) > 1:
            raise ValueError("mesh is required beside placements, or beside several strings")
        mesh = dict.fromkeys(names or ["shard"], 2)
    communicates = local_tensor_mode or any(isinstance(arg, str) and arg in mesh for arg in args)
    with torch.no_grad(), unchecked():
        check = _RuleCheck(cls, args, _SimulatedRanks(mesh, communicates), rtol, atol)
        if placements is not None:
            check.compare(placements, *check.types(placements))
            return None
        report = RuleCheckReport()
        for placement in _candidates(check.tensors, mesh):
            stated = {n: _in_mesh_order(t, check.tensors[n].dim()) for n, t in placement.items()}
            try:
                types = check.types(stated)
            except SpmdTypeError as refusal:
                report.rejected.append(RuleCheckRejection(placement, str(refusal)))
            else:
                check.compare(placement, *types)
                report.checked.append(placement)
    if not report.checked:
        reason = report.rejected[0].reason
        raise RuleCheckError(f"the hook of {cls.__name__} refuses all types. The first:\n{reason}")
    return report


def _candidates(tensors: Mapping[str, Tensor], mesh: Mapping[str, int]) -> Iterator[Placements]:
    for choice in itertools.product(*(_along_one_axis(tensors, size) for size in mesh.values())):
        placement = {n: {a: c[n] for a, c in zip(mesh, choice, strict=True)} for n in tensors}
        if all(
            length % math.prod(mesh[a] for a, typ in placement[name].items() if typ == S(dim)) == 0
            for name, tensor in tensors.items()
            for dim, length in enumerate(tensor.shape)
        ):
            yield placement


def _along_one_axis(tensors: Mapping[str, Tensor], size: int) -> list[dict[str, Placement]]:
    replicated: dict[str, Placement] = dict.fromkeys(tensors, R)
    found = [replicated]
    for length in sorted({n for tensor in tensors.values() for n in tensor.shape if n >= size}):
        options: list[list[Placement]] = [
            [R, *(S(dim) for dim, n in enumerate(tensor.shape) if n == length)]
            for tensor in tensors.values()
        ]
        found += [dict(zip(tensors, types, strict=True)) for types in itertools.product(*options)]
    summable = [name for name, tensor in tensors.items() if tensor.is_floating_point()]
    for names in (*([name] for name in summable), summable):
        found.append(replicated | dict.fromkeys(names, P))
    found.append(dict.fromkeys(tensors, I))
    return list({tuple(choice.values()): choice for choice in found}.values())


def _in_mesh_order(types: Mapping[str, Placement], ndim: int) -> SpmdType:
    entries = [[axis for axis, typ in types.items() if typ == S(dim)] for dim in range(ndim)]
    return SpmdType({a: V if isinstance(k, S) else k for a, k in types.items()}, spec_of(entries))


class _SimulatedRanks:
    """The ranks of a mesh, in row-major order."""

    def __init__(self, mesh: Mapping[str, int], communicates: bool) -> None:
        strides = contiguous_strides(list(mesh.values()))
        self.axes = {n: MeshAxis.of(mesh[n], step) for n, step in zip(mesh, strides, strict=True)}
        self.grid, self.communicates = Grid.counting_from(0, mesh), communicates
        self._groups: list[_Groups] = []
        if communicates:
            self._groups = self._in_threads(functools.partial(self._connect, dist.HashStore()))

    def _connect(self, store: dist.Store, rank: int) -> _Groups:
        groups = {}
        for axis, (name, index) in enumerate(self.grid.coords(rank).items()):
            ranks = list(self.grid.group(rank, [axis]))
            own = dist.PrefixStore(f"{name}/{ranks[0]}", store)
            backend = _torch.gloo_backend(own, index, len(ranks), _TIMEOUT)
            groups[name] = _torch.process_group(index, len(ranks), {"cpu": backend}), ranks
        return groups

    def _in_threads(self, work: Callable[[int], T]) -> list[T]:
        with ThreadPoolExecutor(len(self.grid.workers)) as pool:
            futures = [pool.submit(work, rank) for rank in self.grid.workers]
            for future in as_completed(futures):  # The first failure is the cause of the others.
                future.result()
        return [future.result() for future in futures]

    @contextlib.contextmanager
    def as_rank(self, rank: int) -> Iterator[dict[str, dist.ProcessGroup]]:
        """Yields the rank's process groups, by name."""
        own = self._groups[rank] if self._groups else {}
        groups = {name: group for name, (group, _) in own.items()}
        known = _torch.registered(list(own.values()), rank, len(self.grid.workers))
        with known if own else contextlib.nullcontext(), set_current_mesh(groups or self.axes):
            yield groups

    def apply(self, cls: FunctionClass, arguments: Sequence[Sequence[object]]) -> list[object]:
        """What ``cls.apply`` returns on each rank."""

        def run(rank: int) -> object:
            with self.as_rank(rank) as groups, torch.no_grad():
                return cls.apply(*_prepared(arguments[rank], groups))

        return self._in_threads(run) if self._groups else list(map(run, range(len(arguments))))


def _prepared(args: Sequence[object], groups: Mapping[str, object]) -> list[object]:
    named = [groups.get(arg, arg) if isinstance(arg, str) else arg for arg in args]
    return list(tree_map_only(Tensor, _untyped_copy, named))


def _untyped_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


class _RuleCheck:
    def __init__(
        self, cls: FunctionClass, args: Args, world: _SimulatedRanks, rtol: float, atol: float
    ) -> None:
        self._cls, self._world, self._rtol, self._atol = cls, world, rtol, atol
        self._args = _prepared(args, {})  # A tensor that is passed twice becomes two.
        self.tensors = dict(autograd_functions.tensor_arguments(cls, self._args))
        self._axes: list[MeshAxis] = list(self._world.axes.values())
        single_rank = _SimulatedRanks(dict.fromkeys(world.axes, 1), world.communicates)
        [self._full] = single_rank.apply(cls, [self._args])

    def types(self, placements: Mapping[str, object]) -> tuple[dict[str, Typed], list[Typed]]:
        """Of the arguments and, by the hook, of the outputs. Forward does not run."""
        if placements.keys() != self.tensors.keys():
            raise ValueError(f"expected types for {tuple(self.tensors)}, got {tuple(placements)}")
        with self._world.as_rank(0) as groups:
            inputs = {
                n: type_annotations.stated(t, [placements[n]]) for n, t in self.tensors.items()
            }
            for (name, typed), axis in itertools.product(inputs.items(), self._axes):
                if axis.size() > 1 and not full_tensor.is_defined(typed, axis):
                    raise ValueError(f'{name} needs R, I, P or S(dim) on axis "{axis}"')
            args = _prepared(self._shards(inputs)[0], groups)
            result = tree_map_only(Tensor, _untyped_copy, self._full)
            with typecheck("strict", local=False, debug=False):
                for name, tensor in autograd_functions.tensor_arguments(self._cls, args):
                    type_annotations.declare(tensor, inputs[name])
                autograd_functions.run_hook(self._cls, args, result)
            return inputs, [PLAIN.operand(output).typed for output in tensors_in(result)]

    def _shards(self, types: Mapping[str, Typed]) -> list[list[object]]:
        """Each rank's arguments."""
        generator = torch.Generator().manual_seed(_SEED)
        cut = {id(t): self._cut(t, types[name], generator) for name, t in self.tensors.items()}
        ranks = self._world.grid.workers
        return [[cut[id(a)][rank] if id(a) in cut else a for a in self._args] for rank in ranks]

    def _cut(self, full: Tensor, typed: Typed, generator: torch.Generator) -> list[Tensor]:
        sizes: dict[Axis, int] = {axis: axis.size() for axis in self._axes}
        summed = typed.types.axes(P)
        indices = list(itertools.product(*(range(sizes[axis]) for axis in summed)))
        noise = [torch.randn(full.shape, generator=generator).to(full) for _ in indices[1:]]
        terms = dict(zip(indices, [full - sum(noise) if noise else full, *noise], strict=True))
        shards = []
        for coordinate in map(self._world.grid.point, self._world.grid.workers):
            own: dict[Axis, int] = dict(zip(self._axes, coordinate, strict=True))
            shard = terms[tuple(own[axis] for axis in summed)]
            for dim, entry in enumerate(typed.entries(full.dim())):
                for axis in entry:
                    if shard.shape[dim] % sizes[axis]:
                        shape = list(full.shape)
                        raise ValueError(f"{shape} cannot be cut evenly as {typed.show()}")
                    shard = shard.tensor_split(sizes[axis], dim)[own[axis]]
            shards.append(shard)
        return shards

    def compare(self, given: object, inputs: Mapping[str, Typed], outputs: Sequence[Typed]) -> None:
        results = [tensors_in(r) for r in self._world.apply(self._cls, self._shards(inputs))]
        for at, (typed, full) in enumerate(zip(outputs, tensors_in(self._full), strict=True)):
            if fault := self._fault([result[at] for result in results], typed, full):
                raise RuleCheckError(
                    f"given {given}, the hook of {self._cls.__name__} says that output {at} is "
                    f"{full_tensor.shown(typed, self._axes)}, but {fault}."
                )

    def _fault(self, shards: Sequence[Tensor], typed: Typed, full: Tensor) -> str | None:
        if len({shard.shape for shard in shards}) > 1:
            return "its shape differs between the ranks"
        axes = [axis for axis in self._axes if axis.size() > 1]
        rows = torch.stack(list(shards)).view([*(axis.size() for axis in axes), *shards[0].shape])
        if vague := [axis for axis in axes if not full_tensor.is_defined(typed, axis)]:
            return f'that does not say how its shards along "{vague[0]}" join'

        def fits(typed: Typed) -> bool:
            found = full_tensor.assembled(rows, axes, typed)
            equal = [at for at, axis in enumerate(axes) if typed.types.on(axis) in EQUAL]
            return (
                all(torch.allclose(rows, rows.narrow(at, 0, 1), 0, 0, True) for at in equal)
                and (found.shape, found.dtype) == (full.shape, full.dtype)
                and torch.allclose(found, full, self._rtol, self._atol, equal_nan=True)
            )

        if fits(typed):
            return None
        if truth := next(filter(fits, full_tensor.layouts(axes, shards[0].dim())), None):
            return f"it is {full_tensor.shown(truth, axes)}"
        return "its shards do not make up what forward gives on full tensors"
