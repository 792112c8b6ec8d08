"""Python numbers that carry SPMD types, and the reads that make them.

A number is presumed equal on every rank. So one that is read from a V tensor has to say that it
is not, and what could not say so, such as a bool or a branch, is refused.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar, NoReturn

from torch import Tensor

from regent._common.call_sites import full_site
from regent._common.errors import SpmdTypeError
from regent._ir.axis_types import EQUAL, Axis, AxisType, AxisTypes, P, V, widest
from regent._ir.schemas import Args, Kwargs
from regent._spmd import type_errors
from regent._spmd.adapters import adapter_of, operand_of, typed_of
from regent._spmd.axis_groups import normalize_axis
from regent._spmd.context import checker, enforcing, override
from regent._spmd.error_messages import is_library, line
from regent._typecheck.operands import Operand, Violation

#: How many `Scalar` objects exist. While there is none, no call has to be searched for one.
live = SimpleNamespace(count=0)


class Scalar:
    """``Scalar(value, {axis: type})``: an int, float or complex that may differ between ranks."""

    __module__ = "regent.spmd"

    _live = live  # A module's names may be gone when its last instances are.
    _plain: ClassVar[Any]
    types: AxisTypes

    def __new__(cls, value: complex, spmd_type: Mapping[Any, AxisType]) -> Any:
        if isinstance(value, bool) or not isinstance(value, int | float | complex):
            raise TypeError(f"a Scalar holds an int, a float or a complex, got {value!r}")
        if not all(isinstance(typ, AxisType) for typ in spmd_type.values()):
            raise TypeError(f"a number is R, I, V or P on each axis, got {spmd_type!r}")
        by_axis = {normalize_axis(axis): typ for axis, typ in spmd_type.items()}
        return typed_number(value, AxisTypes({a: k for a, k in by_axis.items() if a.size() > 1}))

    def __init__(self, *arguments: object) -> None:
        pass

    def __del__(self) -> None:
        self._live.count -= 1

    def __reduce__(self) -> tuple[object, ...]:
        return self._plain, (self.value,)

    def __copy__(self) -> Scalar:
        return self

    def __deepcopy__(self, memo: object) -> Scalar:
        return self

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    @property
    def value(self) -> Any:
        """The plain number, without its types."""
        return self._plain.__pos__(self)

    @property
    def local_type(self) -> dict[Axis, AxisType]:
        """The type on each axis."""
        return dict(self.types.by_axis)


def typed_number(value: object, types: AxisTypes) -> Scalar:
    plain: Any = next(cls for cls in _CLASSES if isinstance(value, cls))
    number = plain.__new__(_CLASSES[plain], value)
    number.types = types.but(constant=True, blank=False, pinned=False, means=())
    live.count += 1
    return number


def _refuse(what: str, types: AxisTypes, why: str) -> NoReturn:
    raise SpmdTypeError(f"{what} a number that is {types}.\n  {line(full_site())}\n{why}")


def _untyped(plain: type, name: str, number: Scalar, *others: object) -> object:
    """An int leaves a float to the float's own method, which would know nothing of types."""
    result = getattr(plain, name)(number, *others)
    if result is NotImplemented and isinstance(others[0], float | complex):
        wider = float if isinstance(others[0], float) else complex
        if plain is not complex and hasattr(wider, name):
            return getattr(wider, name)(wider(number.value), *others)
    return result


def _arithmetic(plain: type, name: str) -> Callable[..., object]:
    def operator(self: Scalar, *others: object) -> object:
        result = _untyped(plain, name, self, *others)
        if result is NotImplemented:
            return result
        typed = [number.types for number in (self, *others) if isinstance(number, Scalar)]
        types = widest(typed)
        if any(each.partial for each in typed) and checker.checking and enforcing():
            scales = name in _SCALINGS and len(typed) == 1
            adds = name in ("__add__", "__sub__") and typed == [types, types]
            if not (scales or adds):
                _refuse(f"{name} is not linear in", types, "Each rank holds one term of a sum.")
        if type(result) is tuple:
            return tuple(typed_number(part, types) for part in result)
        return typed_number(result, types)

    return operator


def _comparison(plain: type, name: str) -> Callable[..., object]:
    def operator(self: Scalar, *other: object) -> object:
        result = _untyped(plain, name, self, *other)
        if result is not NotImplemented:
            for number in (each for each in (self, *other) if isinstance(each, Scalar)):
                _require_equal(number, "this line branches on")
        return result

    return operator


def _conversion(target: type) -> Callable[..., object]:
    """PyTorch converts its own arguments, in calls whose results get their types."""

    def operator(self: Scalar) -> object:
        if not is_library(sys._getframe(1)):
            _require_equal(self, f"{target.__name__}() would drop the type of")
        return target(self.value)

    return operator


def _require_equal(number: Scalar, what: str) -> None:
    if number.types.axes(V, P) and checker.checking and enforcing():
        _refuse(what, number.types, _DIVERGES + " " + _ESCAPE)


_DIVERGES = "The ranks could take different paths, and what they compute would pass for equal."
_ESCAPE = "Use torch.where, reduce it first, or do this under no_typecheck()."
_BINARY = "add sub mul truediv floordiv mod divmod pow and or xor lshift rshift"
_UNARY = "pos neg abs invert round trunc floor ceil"
_SCALINGS = ("__mul__", "__rmul__", "__truediv__", "__neg__", "__pos__")


def _subclass(plain: type) -> type:
    names = [f"__{side}{stem}__" for stem in _BINARY.split() for side in ("", "r")]
    names += [f"__{stem}__" for stem in _UNARY.split()]
    tests = [f"__{stem}__" for stem in ("lt", "le", "gt", "ge", "eq", "ne", "bool")]
    members: dict[str, object] = {n: _arithmetic(plain, n) for n in names if hasattr(plain, n)}
    members |= {name: _comparison(plain, name) for name in tests}
    members |= {f"__{target.__name__}__": _conversion(target) for target in (int, float, complex)}
    return type("Scalar", (Scalar, plain), members | {"_plain": plain, "__hash__": plain.__hash__})


_CLASSES = {plain: _subclass(plain) for plain in (int, float, complex)}


def varying(types: AxisTypes) -> AxisTypes:
    """The types of a number that is read from a tensor of `types`."""
    return AxisTypes(dict.fromkeys(types.axes(V), V), constant=True)


def partial_read(tensor: Tensor, types: AxisTypes, op: str) -> SpmdTypeError:
    def retry(operands: Sequence[Operand]) -> None:
        for axis in (violation.axis, *operands[0].types.axes(P)):
            if operands[0].types.on(axis) not in EQUAL:
                raise Violation(axis, violation.problem, violation.why)

    violation = Violation(
        types.axes(P)[0],
        "{0} cannot be read, because it is Partial on axis {axis}.",
        "Each rank holds one term of a sum, and none of them is its value.",
    )
    setup = adapter_of(tensor).setup(tensor)._replace(grad_enabled=False)
    operand = operand_of(tensor, "the tensor")
    return type_errors.error(violation, op, [tensor], [operand], retry, setup)


def read(
    function: Callable[..., object], args: Args, kwargs: Kwargs, tensors: Sequence[Tensor]
) -> object:
    """Make a call that brings the values of `tensors`, or a verdict on them, into Python."""
    name = function.__name__.strip("_")
    for tensor in tensors:
        if (types := typed_of(tensor).types).partial:
            raise partial_read(tensor, types, name)
    for number in (value for value in args if isinstance(value, Scalar)):
        _require_equal(number, "this line branches on")
    tensors = [tensor for tensor in tensors if typed_of(tensor).types.axes(V)]
    if not tensors:
        return function(*args, **kwargs)
    differing = widest(varying(typed_of(tensor).types) for tensor in tensors)

    def typed(value: object) -> object:
        if type(value) is list:
            return [typed(item) for item in value]
        if name in ("item", "tolist") and type(value) in _CLASSES:
            return typed_number(value, differing)
        lost = type(value).__name__
        violation = Violation(
            typed_of(tensors[0]).types.axes(V)[0],
            f"{{0}} is Varying on axis {{axis}}, and a Python {lost} cannot say so.",
            _DIVERGES,
            "item() keeps the type of a number. " + _ESCAPE,
        )
        raise type_errors.error(
            violation, name, tensors[:1], [operand_of(tensors[0], "the tensor")]
        )

    with override(numbers=differing):
        values = function(*args, **kwargs)
    return typed(values)
