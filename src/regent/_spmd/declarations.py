"""Say what types a tensor has, and ask."""

from __future__ import annotations

import contextvars
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from regent import _torch
from regent._common.errors import SpmdTypeError
from regent._ir.types import EQUAL, Axis, AxisType, AxisTypes, P, V
from regent._sharding.placements import Placement, S
from regent._spmd import generators, replicas, reports
from regent._spmd.ambient import enforcing, here
from regent._spmd.groups import normalize_axis
from regent._spmd.settings import Setting, setting_of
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

    def __new__(cls, *entries: Any) -> PartitionSpec:
        return super().__new__(cls, (tuple(e) if isinstance(e, list) else e for e in entries))

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(self)

    def __repr__(self) -> str:
        return f"PartitionSpec({', '.join(map(repr, self))})"

    def axes_with_partition_spec(self) -> set[Any]:
        """The axes that split some dimension."""
        return {axis for entry in self for axis in axes_of(entry)}


def axes_of(entry: Any) -> tuple[Any, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def spec_of(entries: Sequence[Sequence[Any]]) -> PartitionSpec:
    return PartitionSpec(*(e[0] if len(e) == 1 else tuple(e) or None for e in entries))


@dataclass(frozen=True)
class SpmdType:
    """A whole type: ``{axis: type}``, and perhaps a `PartitionSpec`."""

    __module__ = "regent.spmd"

    local_type: Mapping[Any, Placement]
    partition_spec: PartitionSpec | None = None


def _merged(types: Sequence[Any]) -> tuple[SpmdType, AxisType | None]:
    """Also returns the bare type among them, which stands for all other axes."""
    by_axis: dict[Any, Placement] = {}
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
            for axis, kind in given.items():
                if not isinstance(kind, AxisType | S):
                    raise TypeError(f"a type is R, I, V, P or S(dim); got {kind!r} for {axis!r}")
                if by_axis.setdefault(axis, kind) != kind:
                    raise SpmdTypeError(f"axis {axis!r} is given as {by_axis[axis]} and as {kind}")
        elif isinstance(given, S):
            raise TypeError(f"{given} needs the axis that shards it, as in {{'tp': {given}}}")
        elif given is not None and not isinstance(given, AxisType):
            raise TypeError(f"expected {{axis: type}}, a type or a PartitionSpec; got {given!r}")
    if len(specs := specs - {None}) > 1:
        raise SpmdTypeError(f"two partition specs were given: {' and '.join(map(repr, specs))}")
    return SpmdType(by_axis, next(iter(specs), None)), next(iter(bare), None)


def merge_types(*types: Any) -> SpmdType:
    """Combine dicts, `SpmdType` objects and a spec. A bare type fills the mesh's other axes."""
    merged, bare = _merged(types)
    if bare is None:
        return merged
    spec = merged.partition_spec or PartitionSpec()
    named = {normalize_axis(a) for a in (*merged.local_type, *spec.axes_with_partition_spec())}
    rest = {axis: bare for axis in _require_mesh(here.mesh.axes, bare) if axis not in named}
    return SpmdType({**merged.local_type, **rest}, merged.partition_spec)


def _require_mesh(axes: tuple[Axis, ...], bare: AxisType) -> tuple[Axis, ...]:
    if not axes and not here.mesh.by_name:
        raise SpmdTypeError(f"a bare {bare} means every axis of the current mesh, and none is set")
    return axes


def read_types(
    types: Sequence[Any], resolve: Any, mesh: tuple[Axis, ...] | None, ndim: int
) -> tuple[dict[Axis, AxisType], list[tuple[Axis, ...]]]:
    """The local types, and each dimension's axes. `resolve` gives the axes of a key."""
    merged, bare = _merged(types)
    axis_types: dict[Axis, AxisType] = {}
    entries: list[tuple[Axis, ...]] = [()] * ndim

    def put(key: Any, kind: AxisType) -> tuple[Axis, ...]:
        axes: tuple[Axis, ...] = resolve(key)
        for axis in axes:
            if axis_types.setdefault(axis, kind) is not kind:
                raise SpmdTypeError(f'axis "{axis}" is given as {axis_types[axis]} and as {kind}')
        return axes

    spec = merged.partition_spec
    for key, kind in merged.local_type.items():
        axes = put(key, local_type(kind))
        if isinstance(kind, S):
            if spec is not None:
                raise SpmdTypeError(
                    f"{kind} was given beside a PartitionSpec. Write V, or drop it."
                )
            if not -ndim <= kind.dim < ndim or kind.groups != 1:
                raise SpmdTypeError(f"{kind} does not fit a tensor of {ndim} dimensions")
            if axes and entries[kind.dim] not in ((), axes):
                raise SpmdTypeError(
                    f"two axes shard dimension {kind.dim}, in no stated order. Use a PartitionSpec."
                )
            entries[kind.dim] = axes or entries[kind.dim]
    if spec is not None:
        if len(spec) != ndim:
            raise SpmdTypeError(f"{spec} does not fit a tensor of {ndim} dimensions")
        entries = [tuple(axis for key in axes_of(entry) for axis in put(key, V)) for entry in spec]
    placed = [axis for entry in entries for axis in entry]
    if len(set(placed)) < len(placed):
        raise SpmdTypeError(f"an axis can shard only one dimension, once; got {spec_of(entries)}")
    if bare is not None:
        axis_types = (
            dict.fromkeys(_require_mesh((), bare) if mesh is None else mesh, bare) | axis_types
        )
    return axis_types, entries


def stated(tensor: Tensor, types: Sequence[Any]) -> Typed:
    """What `types` say of `tensor`."""
    setting = _annotatable(holder := _holder(tensor))
    mesh = setting.axes(holder) if setting.gradual else here.mesh.axes or None
    axis_types, entries = read_types(
        types, lambda k: setting.resolve(holder, k), mesh, tensor.dim()
    )
    return Typed(AxisTypes(axis_types), partition_of(entries) if holder is tensor else None)


def _holder(tensor: Tensor) -> Tensor:
    """Inside ``vmap``, the types of a remote example are those of its whole batch."""
    batch = _torch.unwrapped(tensor) if isinstance(tensor, Tensor) else tensor
    return batch if setting_of(batch).gradual else tensor


def _annotatable(tensor: object) -> Setting:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"only tensors have SPMD types, and this is a {type(tensor).__name__}")
    if _torch.is_dtensor(tensor):
        raise SpmdTypeError("a DTensor has placements, not SPMD types. Annotate its to_local().")
    if _holder(tensor) is not tensor:
        raise SpmdTypeError("inside vmap, only assert_type can declare a remote tensor")
    return setting_of(tensor)


def refined(operand: Operand, claim: Typed, is_global: Any) -> Typed:
    """The types of `operand` with `claim` added. Raises if they contradict each other."""
    types, shards, claimed = operand.types, operand.typed.shards(), claim.shards()
    for axis, kind in claim.types.by_axis.items():
        found = types.declared(axis)
        if kind is P and found is V and axis in shards and is_global(axis):
            problem = f"{{0}} is said to be Partial on axis {{axis}}, but it is S({shards[axis]})."
        elif found not in (None, kind) and not (kind is P and (found is V or types.blank)):
            problem = f"{{0}} is said to be {kind.value} on axis {{axis}}, but it is {found.value}."
        elif axis in shards and claimed.get(axis, shards[axis]) != shards[axis]:
            problem = f"{{0}} is said to be S({claimed[axis]}) on {{axis}}, not S({shards[axis]})."
        else:
            continue
        raise Violation(
            axis,
            [0],
            problem,
            "assert_type only states what holds already.",
            "To change a type, use a collective or a cast, such as redistribute.",
        )
    after = types.declare(claim.types.by_axis).but(blank=False, means=types.means - set(claimed))
    mesh_axes.require_orthogonal(after.by_axis)
    ndim = len(operand.spec.shape)
    entries = Typed(after, operand.partition).entries(ndim)
    for dim, entry in enumerate(claim.entries(ndim)):
        if entry and tuple(axis for axis in entry if axis in entries[dim]) == entries[dim]:
            entries[dim] = entry
        elif entry and entry != tuple(axis for axis in entries[dim] if axis in entry):
            raise Violation(
                entry[0],
                [0],
                f"dimension {dim} of {{0}} is said to be sharded over {entry}, but it is over "
                f"{entries[dim]}.",
                "The order of the axes decides which piece each rank holds.",
            )
    return Typed(after.but(pinned=after.pinned or operand.requires_grad), partition_of(entries))


def declare(tensor: Tensor, claim: Typed, op: str = "assert_type") -> None:
    account_for(tensor)
    setting = _annotatable(tensor := _holder(tensor))
    operand = setting.operand(tensor, "the tensor")
    try:
        typed = refined(operand, claim, setting.setup(tensor).checks_shards)
    except Violation as violation:
        if not _torch.in_backward():
            raise reports.error(violation, op, [tensor], [operand]) from None
        return overwrite(tensor, claim, "declares it")  # Types in backward are only estimates.
    if typed != operand.typed:
        is_news = any(operand.types.declared(a) is not k for a, k in claim.types.by_axis.items())
        if is_news and not operand.covers:  # It says nothing about the rest of the storage.
            setting.separate(tensor)
        setting.assign(tensor, typed, "declares it")
    if here.debug and enforcing():
        replicas.check(tensor, op)


def overwrite(tensor: Tensor, claim: Typed, note: str, alone: bool = True) -> None:
    """Give `tensor` the claimed types, whatever it had. Without `alone`, its views too."""
    setting = setting_of(tensor)
    operand = setting.operand(tensor)
    if alone or not operand.covers:
        setting.separate(tensor)
    axes, ndim = claim.types.by_axis, tensor.dim()
    pairs = zip(operand.typed.entries(ndim), claim.entries(ndim), strict=True)
    entries = [(*(axis for axis in old if axis not in axes), *new) for old, new in pairs]
    types = operand.types.declare(axes).but(blank=False, means=claim.types.means, severed=False)
    setting.assign(tensor, Typed(types, partition_of(entries)), note)


@reports.boundary
def assert_type(tensor: T, *types: Any, partition_spec: PartitionSpec | None = None) -> T:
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
        generators.declare(tensor, _generator_types(types), overwrite=False)
    else:
        declare(tensor, stated(tensor, (*types, partition_spec)))  # type: ignore[arg-type]
    return tensor


def _generator_types(types: Sequence[Any]) -> dict[Axis, AxisType]:
    def resolve(key: Any) -> tuple[Axis, ...]:
        return mesh_axes.components(normalize_axis(key), here.mesh.axes)

    return read_types(types, resolve, here.mesh.axes or None, 0)[0]


def assert_local_type(tensor: T, type: Any) -> T:
    """An older name of `assert_type`."""
    return assert_type(tensor, type)


def _like(tensor: Tensor, source: Tensor, overrides: Any, with_shards: bool) -> Tensor:
    if torch.compiler.is_compiling():
        return tensor
    account_for(source)
    model, changes = _annotatable(source).operand(source).typed, stated(tensor, [overrides])
    kept = {a: k for a, k in model.types.by_axis.items() if a not in model.types.loose}
    entries = changes.entries(tensor.dim())
    shards = [a for a in model.shards() if a not in changes.types.by_axis] * with_shards
    if shards and source.dim() != tensor.dim():
        raise SpmdTypeError(
            f"a spec for {source.dim()} dimensions cannot describe {tensor.dim()}. "
            "Use assert_local_type_like."
        )
    for dim, entry in enumerate(model.entries(source.dim()) if shards else ()):
        entries[dim] = (*(axis for axis in entry if axis in shards), *entries[dim])
    declare(tensor, Typed(AxisTypes({**kept, **changes.types.by_axis}), partition_of(entries)))
    return tensor


@reports.boundary
def assert_type_like(tensor: Tensor, source: Tensor, overrides: Any = None) -> Tensor:
    """`assert_type` with the types and spec of `source`, but for the axes in `overrides`."""
    return _like(tensor, source, overrides, with_shards=True)


@reports.boundary
def assert_local_type_like(tensor: Tensor, source: Tensor, overrides: Any = None) -> Tensor:
    """`assert_type_like`, without the spec."""
    return _like(tensor, source, overrides, with_shards=False)


@reports.boundary
def mutate_type(tensor: T, axis: Any = None, *, src: Any, dst: Any) -> T:
    """Verify that the type is `src`, and overwrite it with `dst`. Autograd is not told.

    Without `axis`, either may be ``{axis: type}``, and two bare types mean every typed axis.
    """
    if torch.compiler.is_compiling():
        return tensor
    keyed = [given for given in (src, dst) if isinstance(given, Mapping)]
    if (keyed and axis is not None) or (len(keyed) == 2 and src.keys() != dst.keys()):
        raise ValueError("name the axes once: as axis, or as the same keys of src and dst")
    is_generator = isinstance(tensor, torch.Generator)
    target: Any = tensor
    types = (
        generators.kinds_of(target) if is_generator else _annotatable(target).operand(target).types
    )
    keys = [axis] if axis is not None else list(keyed[0] if keyed else types.by_axis)
    before, after = ({k: t[k] if isinstance(t, Mapping) else t for k in keys} for t in (src, dst))
    if is_generator:
        generators.declare(target, _generator_types([before]), overwrite=False)
        generators.declare(target, _generator_types([after]), overwrite=True)
        return tensor
    claim, operand = stated(target, [before]), setting_of(target).operand(target, "the tensor")
    for name, kind in claim.types.by_axis.items():
        found, dim = types.on(name), operand.typed.shards().get(name)
        agrees = found is kind and (dim is None or claim.shards().get(name, dim) == dim)
        if not agrees and name not in types.loose and not _torch.in_backward():
            problem = f"{{call}} expects {_escaped(claim)}, but {{0}} is {_escaped(operand.typed)}."
            violation = Violation(name, [0], problem, "The new type would be a guess.")
            raise reports.error(violation, "mutate_type", [target], [operand])
    account_for(target)
    overwrite(target, stated(target, [after]), "overwrites its type", alone=False)
    return tensor


def _escaped(typed: Typed) -> str:
    return typed.show().replace("{", "{{").replace("}", "}}")


@reports.boundary
def reinterpret_no_grad(tensor: Tensor, axis: Any, *, dst: AxisType) -> Tensor:
    """Turn R into I or I into R, in place, on a tensor that needs no gradient."""
    if dst not in EQUAL:
        raise ValueError(f"dst must be R or I, got {dst!r}")
    if torch.compiler.is_compiling():
        return tensor
    setting, claim = _annotatable(tensor), stated(tensor, [{axis: dst}])
    operand = setting.operand(tensor, "the tensor")
    for name in claim.types.by_axis:
        found = operand.types.on(name)
        if tensor.requires_grad or (found not in EQUAL and (found or here.checking)):
            violation = Violation(
                name,
                [0],
                "{call} needs {0} to be R or I on axis {axis}, and to need no gradient.",
                "Only then do R and I mean the same.",
                "Use convert, which has a backward.",
            )
            raise reports.error(violation, "reinterpret_no_grad", [tensor], [operand])
    overwrite(tensor, claim, "reinterprets it")
    return tensor


def _typed(value: Any) -> Typed:
    if not isinstance(value, Tensor):
        return Typed(getattr(value, "types", AxisTypes({})), getattr(value, "partition", None))
    setting = setting_of(holder := _holder(value))
    typed = setting.typed(holder) if setting.is_typed(holder) else Typed(AxisTypes({}))
    return typed if holder is value else Typed(typed.types)


def get_local_type(value: Any) -> dict[Any, AxisType]:
    """``{axis: type}`` of a tensor or a `Scalar`, which is empty if it has none."""
    return dict(_typed(value).types.by_axis)


def has_local_type(tensor: Any) -> bool:
    """Whether any axis of `tensor` has a type."""
    return bool(get_local_type(tensor))


def maybe_get_axis_local_type(tensor: Tensor, axis: Any) -> AxisType | None:
    """The type on one axis, or None."""
    setting = setting_of(tensor := _holder(tensor))
    types = {setting.operand(tensor).types.by_axis.get(a) for a in setting.resolve(tensor, axis)}
    return types.pop() if len(types) == 1 else None


def get_axis_local_type(tensor: Tensor, axis: Any) -> AxisType:
    """The type on one axis. Raises `ValueError` if there is none."""
    kind = maybe_get_axis_local_type(tensor, axis)
    if kind is None:
        raise ValueError(f"the tensor has no type on {axis!r}; it is {_typed(tensor).show()}")
    return kind


def get_partition_spec(tensor: Any) -> PartitionSpec | None:
    """Which axes shard each dimension, or None if none is known to shard any."""
    typed = _typed(tensor)
    return spec_of(typed.entries(len(typed.partition or ()))) if typed.shards() else None
