"""`assert_type` and its relatives, which declare a tensor's types, and the queries for them."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from regent import _torch
from regent._common.errors import SpmdTypeError
from regent._common.lazy import exported_by
from regent._ir.axis_types import EQUAL, UNTYPED, Axis, AxisType, AxisTypes, P, R, V
from regent._sharding.placements import Placement, S
from regent._spmd import generator_types, plain_types, type_errors
from regent._spmd.adapters import TensorAdapter, adapter_of, holder_of, is_remote, operand_of
from regent._spmd.axis_groups import normalize_axis
from regent._spmd.context import checker
from regent._spmd.debug import replicas
from regent._spmd.generator_types import types_of
from regent._typecheck import axes as mesh_axes
from regent._typecheck.conversions import local_type
from regent._typecheck.operands import Operand, Typed, Violation, partition_of

T = TypeVar("T")
#: While a function's hook runs: the ids of the tensors that it has accounted for.
accounted: contextvars.ContextVar[set[int] | None] = contextvars.ContextVar("seen", default=None)


def account_for(*tensors: object) -> None:
    if (seen := accounted.get()) is not None:
        seen.update(map(id, tensors))


class PartitionSpec(tuple[Any, ...]):
    """For each dimension: None, the axis that shards it, or several axes, outermost first."""

    __module__ = "regent.spmd"

    def __new__(cls, *entries: object) -> PartitionSpec:
        return super().__new__(cls, (tuple(e) if isinstance(e, list) else e for e in entries))

    def __getnewargs__(self) -> tuple[object, ...]:
        return tuple(self)

    def __repr__(self) -> str:
        return f"PartitionSpec({', '.join(map(repr, self))})"

    def axes_with_partition_spec(self) -> set[object]:
        """The axes that split some dimension."""
        return {axis for entry in self for axis in axes_of(entry)}


def axes_of(entry: object) -> tuple[object, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def spec_of(entries: Sequence[Sequence[object]]) -> PartitionSpec:
    return PartitionSpec(*(e[0] if len(e) == 1 else tuple(e) or None for e in entries))


@exported_by("regent.spmd")
@dataclass(frozen=True)
class SpmdType:
    """A tensor's type: ``{axis: type}``, and perhaps a `PartitionSpec`."""

    local_type: Mapping[Any, Placement]
    partition_spec: PartitionSpec | None = None


def _merged(types: Sequence[object]) -> tuple[SpmdType, AxisType | None]:
    """Also returns the bare type among them, which stands for all other axes."""
    by_axis: dict[object, Placement] = {}
    specs: set[PartitionSpec | None] = {None}
    bare = [given for given in types if isinstance(given, AxisType)]
    if len(bare) > 1:
        raise TypeError(f"at most one type can stand for all remaining axes, got {bare}")
    for given in types:
        if isinstance(given, SpmdType):
            specs.add(given.partition_spec)
            given = given.local_type
        if isinstance(given, PartitionSpec):
            specs.add(given)
        elif isinstance(given, Mapping):
            for axis, typ in given.items():
                if not isinstance(typ, AxisType | S):
                    raise TypeError(f"a type is R, I, V, P or S(dim); got {typ!r} for {axis!r}")
                if by_axis.setdefault(axis, typ) != typ:
                    raise SpmdTypeError(f"axis {axis!r} is given as {by_axis[axis]} and as {typ}")
        elif isinstance(given, S):
            raise TypeError(f"{given} needs the axis that shards it, as in {{'tp': {given}}}")
        elif given is not None and not isinstance(given, AxisType):
            raise TypeError(f"expected {{axis: type}}, a type or a PartitionSpec; got {given!r}")
    if len(specs := specs - {None}) > 1:
        raise SpmdTypeError(f"two partition specs were given: {' and '.join(map(repr, specs))}")
    return SpmdType(by_axis, next(iter(specs), None)), next(iter(bare), None)


def merge_types(*types: object) -> SpmdType:
    """Combine dicts, `SpmdType` objects and a spec. A bare type fills the mesh's other axes."""
    merged, bare = _merged(types)
    if bare is None:
        return merged
    spec = merged.partition_spec or PartitionSpec()
    named = {normalize_axis(a) for a in (*merged.local_type, *spec.axes_with_partition_spec())}
    rest = {axis: bare for axis in _require_mesh(checker.mesh.axes, bare) if axis not in named}
    return SpmdType({**merged.local_type, **rest}, merged.partition_spec)


def _require_mesh(axes: tuple[Axis, ...], bare: AxisType) -> tuple[Axis, ...]:
    if not axes and not checker.mesh.by_name:
        raise SpmdTypeError(f"a bare {bare} means every axis of the current mesh, and none is set")
    return axes


def read_types(
    types: Sequence[object],
    resolve: Callable[[object], tuple[Axis, ...]],
    mesh: tuple[Axis, ...] | None,
    ndim: int,
) -> tuple[dict[Axis, AxisType], list[tuple[Axis, ...]]]:
    """The local types, and each dimension's axes. `resolve` gives the axes of a key."""
    merged, bare = _merged(types)
    axis_types: dict[Axis, AxisType] = {}
    entries: list[tuple[Axis, ...]] = [()] * ndim

    def put(key: object, typ: AxisType) -> tuple[Axis, ...]:
        axes = resolve(key)
        for axis in axes:
            if axis_types.setdefault(axis, typ) is not typ:
                raise SpmdTypeError(f'axis "{axis}" is given as {axis_types[axis]} and as {typ}')
        return axes

    spec = merged.partition_spec
    for key, typ in merged.local_type.items():
        axes = put(key, local_type(typ))
        if isinstance(typ, S):
            if spec is not None:
                raise SpmdTypeError(f"{typ} was given beside a PartitionSpec. Write V, or drop it.")
            if not -ndim <= typ.dim < ndim or typ.groups != 1:
                raise SpmdTypeError(f"{typ} does not fit a tensor of {ndim} dimensions")
            if axes and entries[typ.dim] not in ((), axes):
                raise SpmdTypeError(
                    f"two axes shard dimension {typ.dim}, in no stated order. Use a PartitionSpec."
                )
            entries[typ.dim] = axes or entries[typ.dim]
    if spec is not None:
        if len(spec) != ndim:
            raise SpmdTypeError(f"{spec} does not fit a tensor of {ndim} dimensions")
        entries = [tuple(axis for key in axes_of(entry) for axis in put(key, V)) for entry in spec]
    placed = [axis for entry in entries for axis in entry]
    if len(set(placed)) < len(placed):
        raise SpmdTypeError(f"an axis can shard only one dimension, once; got {spec_of(entries)}")
    if bare is not None:
        others = _require_mesh((), bare) if mesh is None else mesh
        axis_types = dict.fromkeys(others, bare) | axis_types
    return axis_types, entries


def stated(tensor: Tensor, types: Sequence[object]) -> Typed:
    """What `types` say of `tensor`."""
    adapter = _annotatable(holder := holder_of(tensor))
    mesh = adapter.axes(holder) if adapter.is_remote else checker.mesh.axes or None
    resolve = functools.partial(adapter.resolve, holder)
    by_axis, entries = read_types(types, resolve, mesh, tensor.dim())
    return Typed(AxisTypes(by_axis), partition_of(entries) if holder is tensor else None)


def _annotatable(tensor: object) -> TensorAdapter:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"only tensors have SPMD types, and this is a {type(tensor).__name__}")
    if _torch.is_dtensor(tensor):
        raise SpmdTypeError("a DTensor has placements, not SPMD types. Annotate its to_local().")
    if holder_of(tensor) is not tensor:
        raise SpmdTypeError("inside vmap, only assert_type can declare a remote tensor")
    return adapter_of(tensor)


def refined(operand: Operand, asserted: Typed, is_global: Callable[[Axis], bool]) -> Typed:
    """The types of `operand` with `asserted` added. Raises if they contradict each other."""
    types, shards, dims = operand.types, operand.typed.shards(), asserted.shards()
    # What factories alone made is equal on the ranks, which any type but P allows.
    is_open = types.constant and not types.pinned and {*types.by_axis.values()} <= {R}
    for axis, typ in asserted.types.by_axis.items():
        found = None if is_open and typ is not P else types.declared(axis)
        if typ is P and found is V and axis in shards and is_global(axis):
            problem = f"{{0}} is said to be Partial on axis {{axis}}, but it is S({shards[axis]})."
        elif found not in (None, typ) and not (typ is P and (found is V or types.blank)):
            problem = f"{{0}} is said to be {typ.value} on axis {{axis}}, but it is {found.value}."
        elif axis in shards and dims.get(axis, shards[axis]) != shards[axis]:
            problem = f"{{0}} is said to be S({dims[axis]}) on {{axis}}, not S({shards[axis]})."
        else:
            continue
        raise Violation(
            axis,
            problem,
            "assert_type only states what holds already.",
            "To change a type, use a collective or a cast, such as redistribute.",
        )
    after = types.declare(asserted.types.by_axis)
    after = after.but(blank=False, constant=False, means=types.means - set(dims))
    mesh_axes.require_orthogonal(after.by_axis)
    ndim = len(operand.spec.shape)
    entries = Typed(after, operand.partition).entries(ndim)
    for dim, entry in enumerate(asserted.entries(ndim)):
        if entry and tuple(axis for axis in entry if axis in entries[dim]) == entries[dim]:
            entries[dim] = entry
        elif entry and entry != tuple(axis for axis in entries[dim] if axis in entry):
            raise Violation(
                entry[0],
                f"dimension {dim} of {{0}} is said to be sharded over {entry}, but it is over "
                f"{entries[dim]}.",
                "The order of the axes decides which shard each rank holds.",
            )
    return Typed(after.but(pinned=after.pinned or operand.requires_grad), partition_of(entries))


def declare(tensor: Tensor, asserted: Typed, op: str = "assert_type") -> None:
    account_for(tensor)
    adapter = _annotatable(tensor := holder_of(tensor))
    operand = adapter.operand(tensor, "the tensor")
    try:
        typed = refined(operand, asserted, adapter.setup(tensor).checks_shards)
    except Violation as violation:
        if not _torch.in_backward():
            raise type_errors.error(violation, op, [tensor], [operand]) from None
        return overwrite(tensor, asserted, "declares it")  # Types in backward are only estimates.
    if typed != operand.typed:
        is_new = any(operand.types.declared(a) is not k for a, k in asserted.types.by_axis.items())
        if is_new and not operand.covers:  # It says nothing about the rest of the storage.
            adapter.separate(tensor)
        adapter.assign(tensor, typed, "declares it")
    replicas.check(tensor, op)


def overwrite(tensor: Tensor, asserted: Typed, note: str, alone: bool = True) -> None:
    """Give `tensor` the asserted types, whatever it had. Without `alone`, its views too."""
    adapter = adapter_of(tensor)
    operand = adapter.operand(tensor)
    if alone or not operand.covers:
        adapter.separate(tensor)
    axes, ndim = asserted.types.by_axis, tensor.dim()
    pairs = zip(operand.typed.entries(ndim), asserted.entries(ndim), strict=True)
    entries = [(*(axis for axis in old if axis not in axes), *new) for old, new in pairs]
    types = operand.types.declare(axes).but(blank=False, means=asserted.types.means, severed=False)
    adapter.assign(tensor, Typed(types, partition_of(entries)), note)


@type_errors.boundary
def assert_type(tensor: T, *types: object, partition_spec: PartitionSpec | None = None) -> T:
    """Set the axes that have no type yet, verify the others, and return `tensor`.

    It may be a list of tensors, or a `torch.Generator`: R says that the ranks seeded it alike,
    and V that they did not. Asserting P on V retypes it. Only debug mode looks at the data.

    Args:
        *types: ``{axis: type}``, an `SpmdType`, a `PartitionSpec`, or a bare type for the mesh's
            remaining axes.
    """
    if not types and partition_spec is None:
        raise TypeError("assert_type needs a type, as in assert_type(x, {'tp': R})")
    if torch.compiler.is_compiling():
        return tensor
    if isinstance(tensor, list | tuple):
        for item in tensor:
            assert_type(item, *types, partition_spec=partition_spec)
    elif isinstance(tensor, torch.Generator):
        generator_types.declare(tensor, _generator_types(types), overwrite=False)
    else:
        declare(tensor, stated(tensor, (*types, partition_spec)))  # type: ignore[arg-type]
    return tensor


def _generator_types(types: Sequence[object]) -> dict[Axis, AxisType]:
    def resolve(key: object) -> tuple[Axis, ...]:
        return mesh_axes.components(normalize_axis(key), checker.mesh.axes)

    return read_types(types, resolve, checker.mesh.axes or None, 0)[0]


def assert_local_type(tensor: T, type: object) -> T:
    """An older name of `assert_type`."""
    return assert_type(tensor, type)


def _like(tensor: Tensor, source: Tensor, overrides: object, with_shards: bool) -> Tensor:
    if torch.compiler.is_compiling():
        return tensor
    account_for(source)
    pattern, changes = _annotatable(source).operand(source).typed, stated(tensor, [overrides])
    kept = {a: k for a, k in pattern.types.by_axis.items() if a not in pattern.types.loose}
    entries = changes.entries(tensor.dim())
    shards = [a for a in pattern.shards() if a not in changes.types.by_axis] * with_shards
    if shards and source.dim() != tensor.dim():
        raise SpmdTypeError(
            f"a spec for {source.dim()} dimensions cannot describe {tensor.dim()}. "
            "Use assert_local_type_like."
        )
    for dim, entry in enumerate(pattern.entries(source.dim()) if shards else ()):
        entries[dim] = (*(axis for axis in entry if axis in shards), *entries[dim])
    declare(tensor, Typed(AxisTypes({**kept, **changes.types.by_axis}), partition_of(entries)))
    return tensor


@type_errors.boundary
def assert_type_like(tensor: Tensor, source: Tensor, overrides: object = None) -> Tensor:
    """`assert_type` with the types and spec of `source`, but for the axes in `overrides`."""
    return _like(tensor, source, overrides, with_shards=True)


@type_errors.boundary
def assert_local_type_like(tensor: Tensor, source: Tensor, overrides: object = None) -> Tensor:
    """`assert_type_like`, without the spec."""
    return _like(tensor, source, overrides, with_shards=False)


@type_errors.boundary
def mutate_type(tensor: T, axis: object = None, *, src: Any, dst: Any) -> T:
    """Verify that the type is `src`, and overwrite it with `dst`. Autograd is not told.

    Without `axis`, either may be ``{axis: type}``, and two bare types mean every typed axis.
    """
    if torch.compiler.is_compiling():
        return tensor
    keyed = [given for given in (src, dst) if isinstance(given, Mapping)]
    if (keyed and axis is not None) or (len(keyed) == 2 and src.keys() != dst.keys()):
        raise ValueError("name the axes once: as axis, or as the same keys of src and dst")
    target: Any = tensor
    is_generator = isinstance(target, torch.Generator)
    types = types_of(target) if is_generator else _annotatable(target).operand(target).types
    keys = [axis] if axis is not None else list(keyed[0] if keyed else types.by_axis)
    before, after = ({k: t[k] if isinstance(t, Mapping) else t for k in keys} for t in (src, dst))
    if is_generator:
        generator_types.declare(target, _generator_types([before]), overwrite=False)
        generator_types.declare(target, _generator_types([after]), overwrite=True)
        return tensor
    asserted, operand = stated(target, [before]), operand_of(target, "the tensor")
    for name, typ in asserted.types.by_axis.items():
        found, dim = types.on(name), operand.typed.shards().get(name)
        agrees = found is typ and (dim is None or asserted.shards().get(name, dim) == dim)
        if not agrees and name not in types.loose and not _torch.in_backward():
            wanted, held = _escaped(asserted), _escaped(operand.typed)
            problem = f"{{call}} expects {wanted}, but {{0}} is {held}."
            violation = Violation(name, problem, "The new type would be a guess.")
            raise type_errors.error(violation, "mutate_type", [target], [operand])
    account_for(target)
    overwrite(target, stated(target, [after]), "overwrites its type", alone=False)
    return tensor


def _escaped(typed: Typed) -> str:
    return typed.show().replace("{", "{{").replace("}", "}}")


@type_errors.boundary
def reinterpret_no_grad(tensor: Tensor, axis: object, *, dst: AxisType) -> Tensor:
    """Turn R into I or I into R, in place, on a tensor that needs no gradient."""
    if dst not in EQUAL:
        raise ValueError(f"dst must be R or I, got {dst!r}")
    if torch.compiler.is_compiling():
        return tensor
    adapter, asserted = _annotatable(tensor), stated(tensor, [{axis: dst}])
    operand = adapter.operand(tensor, "the tensor")
    for name in asserted.types.by_axis:
        found = operand.types.on(name)
        if tensor.requires_grad or (found not in EQUAL and (found or checker.checking)):
            violation = Violation(
                name,
                "{call} needs {0} to be R or I on axis {axis}, and to need no gradient.",
                "Only then do R and I mean the same.",
                "Use convert, which has a backward.",
            )
            raise type_errors.error(violation, "reinterpret_no_grad", [tensor], [operand])
    overwrite(tensor, asserted, "reinterprets it")
    return tensor


def _traced(query: Callable[..., Any], if_untyped: object, value: object, *args: object) -> Any:
    """A query under ``torch.compile``, which has to leave its graph to read a value's types."""
    if is_remote(value) or hasattr(value, plain_types.ATTRIBUTE) or hasattr(value, "types"):
        return torch.compiler.disable(query)(value, *args)
    return if_untyped


def _typed(value: object) -> Typed:
    if torch.compiler.is_compiling():
        return _traced(_typed, Typed(UNTYPED), value)
    if not isinstance(value, Tensor):  # A `Scalar` has ``types``, and a rule's result ``kinds``.
        types = getattr(value, "types", getattr(value, "kinds", UNTYPED))
        return Typed(types, getattr(value, "partition", None))
    adapter = adapter_of(holder := holder_of(value))
    typed = adapter.typed(holder) if adapter.is_typed(holder) else Typed(UNTYPED)
    return typed if holder is value else Typed(typed.types)


def get_local_type(value: object) -> dict[Any, AxisType]:
    """``{axis: type}`` of a tensor or a `Scalar`, which is empty if it has none."""
    return dict(_typed(value).types.by_axis)


def has_local_type(tensor: object) -> bool:
    """Whether any axis of `tensor` has a type."""
    return bool(get_local_type(tensor))


def maybe_get_axis_local_type(tensor: Tensor, axis: object) -> AxisType | None:
    """The type on one axis, or None."""
    if torch.compiler.is_compiling():
        return _traced(maybe_get_axis_local_type, None, tensor, axis)
    adapter = adapter_of(tensor := holder_of(tensor))
    types = {adapter.operand(tensor).types.by_axis.get(a) for a in adapter.resolve(tensor, axis)}
    return types.pop() if len(types) == 1 else None


def get_axis_local_type(tensor: Tensor, axis: object) -> AxisType:
    """The type on one axis. Raises `ValueError` if there is none."""
    typ = maybe_get_axis_local_type(tensor, axis)
    if typ is None:
        raise ValueError(f"the tensor has no type on {axis!r}; it is {_typed(tensor).show()}")
    return typ


def get_partition_spec(tensor: object) -> PartitionSpec | None:
    """Which axes shard each dimension, or None if none is known to shard any."""
    typed = _typed(tensor)
    return spec_of(typed.entries(len(typed.partition or ()))) if typed.shards() else None
