"""Run a script's function again, on copies, so that the script cannot tell.

A rerun is unchecked, draws the random numbers that the next call would, and is stopped before it
writes to memory that it did not make. Every rank reruns alike, and they share each verdict, since
a rank that went its own way would leave the others waiting in a collective.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from regent import _torch
from regent._ir.axis_types import Axis
from regent._ir.writes import schema_of
from regent._spmd import generator_types
from regent._spmd.adapters import adapter_of, is_remote, tensors_in
from regent._spmd.axis_groups import AxisGroup, LocalAxisGroup
from regent._torch import Op, storage_id, tree_leaves, tree_map_only
from regent._typecheck.axes import MeshAxis
from regent._typecheck.operands import Typed

T = TypeVar("T")


class Untestable(Exception):
    """A declared type can be neither confirmed nor refuted. The text says why."""


class Sample(NamedTuple):
    """A private copy of an argument or a result."""

    name: str
    data: Tensor
    typed: Typed
    requires_grad: bool


class RankSet:
    """All the ranks of a call."""

    def __init__(self, like: Tensor, groups: Mapping[Axis, AxisGroup]) -> None:
        self._like, self.groups = like, groups

    def size(self, axes: Sequence[Axis]) -> int:
        return math.prod(self.groups[axis].size for axis in axes)

    def position(self, axes: Sequence[Axis]) -> int | Tensor:
        position: int | Tensor = 0
        for axis in axes:
            position = position * self.groups[axis].size + self.groups[axis].rank(self._like)
        return position

    def rows(self, tensor: Tensor, axes: Sequence[Axis]) -> Tensor:
        for axis in reversed(axes):
            tensor = self.groups[axis].all_gather(tensor)
        return tensor

    def total(self, number: Tensor | float) -> float:
        """The sum over all ranks, to the same bit on each."""
        own = self._like.new_zeros((), dtype=torch.float64) + number
        return float(self.rows(own, list(self.groups)).sum())

    def anywhere(self, flag: Tensor | bool) -> bool:
        return self.total(flag) > 0


#: The axes along which the running rerun has the full tensors.
_unsharded_axes: ContextVar[Sequence[Axis]] = ContextVar("unsharded", default=())


def axis_group_of(tensor: Tensor, axis: object) -> AxisGroup:
    """The group for a typed collective, which in a rerun on full tensors is this rank alone."""
    adapter = adapter_of(tensor)
    if unsharded := _unsharded_axes.get():
        inside = {part in unsharded for part in adapter.resolve(tensor, axis)}
        if inside == {True}:
            return LocalAxisGroup(1)
        if True in inside:
            raise Untestable("one of its collectives also spans an axis that has no full tensor")
    return adapter.group(tensor, axis)


class _RerunMode(_torch.DispatchMode):
    def __init__(self, own: Sequence[Tensor], restore: contextlib.ExitStack) -> None:
        super().__init__()
        #: The memory that the rerun may write to. Holding the tensors keeps the keys unique.
        self._own = {storage_id(tensor): tensor for tensor in own}
        self._restore = restore

    def __torch_dispatch__(
        self, op: Op, types: object, args: Sequence[object] = (), kwargs: Any = None
    ) -> object:
        schema, kwargs, unsharded = schema_of(op), kwargs or {}, _unsharded_axes.get()
        named = schema.named(args, kwargs)
        written = [named.get(name) for name in schema.written(args, kwargs)]
        if "process_group" in named or "group_name" in named:
            axis = MeshAxis.of(_torch.group_and_reduction(named)[0])
            if any(isinstance(a, MeshAxis) and not axis.isorthogonal(a) for a in unsharded):
                raise Untestable("it communicates through torch.distributed itself")
            written += args[:1] if op.namespace == "c10d" and "barrier" not in schema.name else ()
        if any(storage_id(tensor) not in self._own for tensor in _strided(written)):
            raise Untestable("it writes to a tensor that is not among its arguments")
        if schema.random and schema.draws(args, kwargs):
            if unsharded:
                raise Untestable("it draws random numbers")
            if named.get("generator") is not None:
                self._restore.enter_context(_rewound(named["generator"]))
        if not (unsharded or schema.is_view or op.namespace == "c10d"):
            args, kwargs = _in_one_dtype((args, kwargs), _strided(written))
        result = op(*args, **kwargs)
        is_literal = op is torch.ops.aten.lift_fresh.default
        known = () if is_literal else set(map(storage_id, _strided((args, kwargs))))
        self._own.update({storage_id(t): t for t in _strided(result) if storage_id(t) not in known})
        return result


def _in_one_dtype(arguments: T, written: Sequence[Tensor]) -> T:
    """Arguments may have been widened, and the tensors that the function captures have not."""
    floats = [tensor for tensor in _strided(arguments) if tensor.is_floating_point()]
    if len({tensor.dtype for tensor in floats}) < 2:
        return arguments
    leaders = [tensor for tensor in written if tensor.is_floating_point()] or floats
    dtype = max((tensor.dtype for tensor in leaders), key=lambda dtype: dtype.itemsize)
    read = set(map(id, floats)) - set(map(id, written))
    return tree_map_only(Tensor, lambda t: t.to(dtype) if id(t) in read else t, arguments)


def _strided(tree: object) -> list[Tensor]:
    return [tensor for tensor in tensors_in(tree) if tensor.layout == torch.strided]


@contextlib.contextmanager
def _rewound(generator: torch.Generator) -> Iterator[None]:
    with _torch.no_dispatch():
        state = generator.get_state()
    try:
        yield
    finally:
        with _torch.no_dispatch():
            generator.set_state(state)


class SavedCall(NamedTuple):
    """A call that has been made, with what it takes to make it again."""

    name: str
    ranks: RankSet
    function: Callable[..., object]
    arguments: tuple[Sequence[object], Mapping[str, object]]
    #: By the id of each tensor among the arguments.
    inputs: Mapping[int, Sample]
    #: By position among the leaves of the result.
    outputs: Mapping[int, Sample]

    def rerun(
        self,
        inputs: Sequence[Tensor],
        then: Callable[[list[Tensor]], T],
        unsharded_axes: Sequence[Axis] = (),
    ) -> T:
        """Run it on copies of `inputs`, and return what `then` makes of the outputs."""
        copies = {key: tensor.clone() for key, tensor in zip(self.inputs, inputs, strict=True)}
        args, kwargs = tree_map_only(Tensor, lambda t: copies.get(id(t), t), self.arguments)
        problem = None
        with contextlib.ExitStack() as stack:
            stack.callback(_unsharded_axes.reset, _unsharded_axes.set(unsharded_axes))
            for device in {torch.device("cpu"), *(t.device for t in inputs if not is_remote(t))}:
                stack.enter_context(_rewound(generator_types.default_for(device)))
            # Activation checkpointing counts what is saved.
            stack.enter_context(saved_tensors_hooks(Tensor.detach, lambda tensor: tensor))
            try:
                with _RerunMode(list(copies.values()), stack):
                    leaves = tree_leaves(self.function(*args, **kwargs))
                    result = then([leaves[at] for at in self.outputs])
                for tensor in filter(is_remote, _strided(result)):  # A worker may have failed.
                    adapter_of(tensor).any_rank(tensor.detach().any())
            except Untestable as reason:
                problem = str(reason)
            except Exception as failure:
                summary = str(failure).partition("\n")[0]
                problem = f"on other tensors it raises {type(failure).__name__}: {summary}"
        if self.ranks.anywhere(problem is not None):
            raise Untestable(problem or "on other tensors it fails on another rank")
        return result
