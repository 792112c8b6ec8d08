"""Test an ``spmd_typecheck`` hook against its function's forward, in one process.

Whole tensors are cut into the ranks' pieces, and forward runs on each. The outputs, put together
as the hook's types say, have to be what forward gives on the whole tensors.
"""

from __future__ import annotations

import contextlib
import datetime
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from regent import _torch
from regent._common.errors import RegentError, SpmdTypeError
from regent._ir.specs import contiguous_strides
from regent._ir.types import EQUAL, Axis, I, P, R, V
from regent._sharding.placements import Placement, S
from regent._spmd import declarations, full_tensor, functions
from regent._spmd.ambient import unchecked
from regent._spmd.declarations import SpmdType, spec_of
from regent._spmd.meshes import set_current_mesh
from regent._spmd.modes import typecheck
from regent._spmd.plain import PLAIN
from regent._torch import tree_leaves, tree_map_only
from regent._typecheck.axes import MeshAxis, offsets_of
from regent._typecheck.operands import Typed

#: For each tensor argument, its type on each axis.
Placements: TypeAlias = dict[str, dict[str, Placement]]
#: How long a rank waits in a collective for one that has failed or gone elsewhere.
_PATIENCE = datetime.timedelta(seconds=30)
#: Not one that a test is likely to have drawn its tensors with, or a term would be the whole.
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
    cls: type,
    args: Sequence[Any],
    placements: Mapping[str, SpmdType | Mapping[str, Placement]] | None = None,
    *,
    mesh: Mapping[str, int] | None = None,
    rtol: float = 1e-4,
    atol: float = 1e-5,
    local_tensor_mode: bool = False,
) -> RuleCheckReport | None:
    """Raise `RuleCheckError` unless the hook of `cls` is true of its forward, in global mode.

    Args:
        args: For ``cls.apply``, with whole tensors. An axis's name stands for its process group.
        placements: The types of each tensor, by its name in forward, on every axis. If the hook
            refuses them, its `SpmdTypeError` is raised. By default, replicas, shards and partial
            sums are tried in turn, and a report is returned.
        mesh: The size of each axis. By default there is one of size 2, named by the string in
            `args`, or else ``"shard"``.
        rtol, atol: For the comparison with the whole result. Replicas have to be exactly equal.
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
        check = _RuleCheck(cls, args, mesh, communicates, rtol, atol)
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
            length % math.prod(mesh[a] for a, kind in placement[name].items() if kind == S(dim))
            == 0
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
    entries = [[axis for axis, kind in types.items() if kind == S(dim)] for dim in range(ndim)]
    return SpmdType({a: V if isinstance(k, S) else k for a, k in types.items()}, spec_of(entries))


class _SimulatedRanks:
    """The ranks of a mesh, in row-major order."""

    def __init__(self, mesh: Mapping[str, int], communicates: bool) -> None:
        strides = contiguous_strides(list(mesh.values()))
        self.axes = {n: MeshAxis.of(mesh[n], step) for n, step in zip(mesh, strides, strict=True)}
        self.coordinates = list(itertools.product(*map(range, mesh.values())))
        self._strides = strides
        self._groups: list[dict[str, tuple[dist.ProcessGroup, list[int]]]] = []
        if communicates:
            store = dist.HashStore()
            self._groups = self._in_threads(lambda rank: self._connect(store, rank))

    def _connect(self, store: dist.Store, rank: int) -> dict[str, tuple[Any, list[int]]]:
        groups = {}
        for at, (name, axis) in enumerate(self.axes.items()):
            index, size = self.coordinates[rank][at], axis.size()
            first = rank - index * self._strides[at]
            own = dist.PrefixStore(f"{name}/{first}", store)
            backend = _torch.gloo_backend(own, index, size, _PATIENCE)
            group = _torch.process_group(index, size, {"cpu": backend})
            groups[name] = group, [first + offset for offset in offsets_of(axis)]
        return groups

    def _in_threads(self, work: Callable[[int], Any]) -> list[Any]:
        with ThreadPoolExecutor(len(self.coordinates)) as pool:
            futures = [pool.submit(work, rank) for rank in range(len(self.coordinates))]
            for future in as_completed(futures):  # The first failure is the cause of the others.
                future.result()
        return [future.result() for future in futures]

    @contextlib.contextmanager
    def as_rank(self, rank: int) -> Iterator[dict[str, Any]]:
        """Yields the rank's process groups, by name."""
        own = self._groups[rank] if self._groups else {}
        groups = {name: group for name, (group, _) in own.items()}
        known = _torch.registered(list(own.values()), rank, len(self.coordinates))
        with known if own else contextlib.nullcontext(), set_current_mesh(groups or self.axes):
            yield groups

    def apply(self, cls: Any, arguments: Sequence[Sequence[Any]]) -> list[Any]:
        """What ``cls.apply`` returns on each rank."""

        def run(rank: int) -> Any:
            with self.as_rank(rank) as groups, torch.no_grad():
                return cls.apply(*_prepared(arguments[rank], groups))

        return self._in_threads(run) if self._groups else list(map(run, range(len(arguments))))


def _prepared(args: Sequence[Any], groups: Mapping[str, Any]) -> list[Any]:
    named = [groups.get(arg, arg) if isinstance(arg, str) else arg for arg in args]
    return list(tree_map_only(Tensor, _untyped_copy, named))


def _untyped_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _tensors(result: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]


class _RuleCheck:
    def __init__(
        self,
        cls: type,
        args: Sequence[Any],
        mesh: Mapping[str, int],
        communicates: bool,
        rtol: float,
        atol: float,
    ) -> None:
        self._cls, self._rtol, self._atol = cls, rtol, atol
        self._args = _prepared(args, {})  # A tensor that is passed twice becomes two.
        self.tensors = dict(functions.tensor_arguments(cls, self._args))
        self._world = _SimulatedRanks(mesh, communicates)
        self._axes: list[MeshAxis] = list(self._world.axes.values())
        [self._whole] = _SimulatedRanks(dict.fromkeys(mesh, 1), communicates).apply(
            cls, [self._args]
        )

    def types(self, placements: Mapping[str, Any]) -> tuple[dict[str, Typed], list[Typed]]:
        """Of the arguments and, by the hook, of the outputs. Forward does not run."""
        if placements.keys() != self.tensors.keys():
            raise ValueError(f"expected types for {tuple(self.tensors)}, got {tuple(placements)}")
        with self._world.as_rank(0) as groups:
            inputs = {n: declarations.stated(t, [placements[n]]) for n, t in self.tensors.items()}
            for (name, typed), axis in itertools.product(inputs.items(), self._axes):
                if axis.size() > 1 and not full_tensor.has_whole(typed, axis):
                    raise ValueError(f'{name} needs R, I, P or S(dim) on axis "{axis}"')
            args = _prepared(self._pieces(inputs)[0], groups)
            result = tree_map_only(Tensor, _untyped_copy, self._whole)
            with typecheck("strict", local=False, debug=False):
                for name, tensor in functions.tensor_arguments(self._cls, args):
                    declarations.declare(tensor, inputs[name])
                functions.run_hook(self._cls, args, result)
            return inputs, [PLAIN.operand(output).typed for output in _tensors(result)]

    def _pieces(self, types: Mapping[str, Typed]) -> list[list[Any]]:
        """Each rank's arguments."""
        generator = torch.Generator().manual_seed(_SEED)
        cut = {id(t): self._cut(t, types[name], generator) for name, t in self.tensors.items()}
        ranks = range(len(self._world.coordinates))
        return [[cut[id(a)][rank] if id(a) in cut else a for a in self._args] for rank in ranks]

    def _cut(self, whole: Tensor, typed: Typed, generator: torch.Generator) -> list[Tensor]:
        summed: list[Any] = typed.types.axes(P)
        indices = list(itertools.product(*(range(axis.size()) for axis in summed)))
        noise = [torch.randn(whole.shape, generator=generator).to(whole) for _ in indices[1:]]
        terms = dict(zip(indices, [whole - sum(noise) if noise else whole, *noise], strict=True))
        pieces = []
        for coordinate in self._world.coordinates:
            own: dict[Axis, int] = dict(zip(self._axes, coordinate, strict=True))
            piece = terms[tuple(own[axis] for axis in summed)]
            for dim, entry in enumerate(typed.entries(whole.dim())):
                for axis in (self._axes[self._axes.index(axis)] for axis in entry):  # type: ignore[arg-type]
                    if piece.shape[dim] % axis.size():
                        raise ValueError(
                            f"{list(whole.shape)} cannot be cut evenly as {typed.show()}"
                        )
                    piece = piece.tensor_split(axis.size(), dim)[own[axis]]
            pieces.append(piece)
        return pieces

    def compare(self, given: object, inputs: Mapping[str, Typed], outputs: Sequence[Typed]) -> None:
        results = [_tensors(r) for r in self._world.apply(self._cls, self._pieces(inputs))]
        for at, (typed, whole) in enumerate(zip(outputs, _tensors(self._whole), strict=True)):
            if fault := self._fault([result[at] for result in results], typed, whole):
                raise RuleCheckError(
                    f"given {given}, the hook of {self._cls.__name__} says that output {at} is "
                    f"{full_tensor.shown(typed, self._axes)}, but {fault}."
                )

    def _fault(self, pieces: Sequence[Tensor], typed: Typed, whole: Tensor) -> str | None:
        if len({piece.shape for piece in pieces}) > 1:
            return "its shape differs between the ranks"
        axes = [axis for axis in self._axes if axis.size() > 1]
        rows = torch.stack(list(pieces)).view([*(axis.size() for axis in axes), *pieces[0].shape])
        if vague := [axis for axis in axes if not full_tensor.has_whole(typed, axis)]:
            return f'that does not say how its pieces along "{vague[0]}" join'

        def fits(typed: Typed) -> bool:
            found = full_tensor.assembled(rows, axes, typed)
            equal = [at for at, axis in enumerate(axes) if typed.types.on(axis) in EQUAL]
            return (
                all(torch.allclose(rows, rows.narrow(at, 0, 1), 0, 0, True) for at in equal)
                and (found.shape, found.dtype) == (whole.shape, whole.dtype)
                and torch.allclose(found, whole, self._rtol, self._atol, equal_nan=True)
            )

        if fits(typed):
            return None
        if truth := next(filter(fits, full_tensor.layouts(axes, pieces[0].dim())), None):
            return f"it is {full_tensor.shown(truth, axes)}"
        return "its pieces do not make up what forward gives on whole tensors"
