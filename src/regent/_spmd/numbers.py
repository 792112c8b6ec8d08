"""Python numbers that carry SPMD types, and the reads that make them.

A number is presumed equal on every rank. So one that is read from a V tensor has to say that it
is not, and what could not say so, such as a bool or a branch, is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NoReturn

from torch import Tensor

from regent._base.errors import SpmdTypeError
from regent._base.source import full_site, user_line
from regent._rules.checking.operands import Violation
from regent._rules.types import AxisType, Kinds, P, V, widest
from regent._spmd import reports
from regent._spmd.ambient import enforcing, here
from regent._spmd.groups import normalize_axis
from regent._spmd.settings import setting_of


class Scalar:
    """``Scalar(value, {axis: type})``: an int, float or complex that may differ between ranks."""

    __module__ = "regent.spmd"

    #: While there is none, no call needs its arguments searched for one.
    alive: ClassVar[int] = 0
    _plain: ClassVar[Any]
    kinds: Kinds

    def __new__(cls, value: complex, spmd_type: Mapping[Any, AxisType]) -> Any:
        if isinstance(value, bool) or not isinstance(value, int | float | complex):
            raise TypeError(f"a Scalar holds an int, a float or a complex, got {value!r}")
        if not all(isinstance(kind, AxisType) for kind in spmd_type.values()):
            raise TypeError(f"a number is R, I, V or P on each axis, got {spmd_type!r}")
        by_axis = {normalize_axis(axis): kind for axis, kind in spmd_type.items()}
        return typed_number(value, Kinds({a: k for a, k in by_axis.items() if a.size() > 1}))

    def __init__(self, *arguments: Any) -> None:
        pass

    def __del__(self) -> None:
        type(self).count(-1)

    @staticmethod
    def count(change: int) -> None:
        Scalar.alive += change

    def __reduce__(self) -> tuple[Any, ...]:
        return self._plain, (self.value,)

    @property
    def value(self) -> Any:
        return self._plain.__pos__(self)

    @property
    def local_type(self) -> dict[Any, AxisType]:
        return dict(self.kinds.by_axis)


def typed_number(value: Any, kinds: Kinds) -> Any:
    plain: Any = next(kind for kind in _CLASSES if isinstance(value, kind))
    number = plain.__new__(_CLASSES[plain], value)
    number.kinds = kinds.but(constant=True, blank=False, pinned=False, means=())
    Scalar.count(1)
    return number


def _is_checked() -> bool:
    return here.checking and enforcing()


def _refuse(what: str, kinds: Kinds, why: str) -> NoReturn:
    raise SpmdTypeError(f"{what} a number that is {kinds}.\n  {user_line(full_site())}\n{why}")


def _arithmetic(plain: type, name: str) -> Callable[..., Any]:
    def operator(*numbers: Any) -> Any:
        result = getattr(plain, name)(*numbers)
        if type(result) not in _CLASSES:
            return result
        typed = [number.kinds for number in numbers if isinstance(number, Scalar)]
        kinds = widest(typed)
        if any(each.partial for each in typed) and _is_checked():
            scales = name in ("__mul__", "__rmul__", "__truediv__", "__neg__") and len(typed) == 1
            adds = name in ("__add__", "__sub__") and typed == [kinds, kinds]
            if not (scales or adds):
                _refuse(f"{name} is not linear in", kinds, "Each rank holds one term of a sum.")
        return typed_number(result, kinds)

    return operator


def _comparison(plain: type, name: str) -> Callable[..., Any]:
    def operator(self: Scalar, *other: Any) -> Any:
        result = getattr(plain, name)(self, *other)
        if result is not NotImplemented and self.kinds.axes(V, P) and _is_checked():
            _refuse("this line branches on", self.kinds, _DIVERGES + " " + _ESCAPE)
        return result

    return operator


_DIVERGES = "The ranks could take different paths, and what they compute would pass for equal."
_ESCAPE = "Use torch.where, reduce it first, or do this under no_typecheck()."
_STEMS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "lshift", "rshift")


def _subclass(plain: type) -> type:
    names = [f"__{side}{stem}__" for stem in _STEMS for side in ("", "r")]
    names += ["__neg__", "__abs__", "__round__", "__floor__", "__ceil__"]
    tests = [f"__{stem}__" for stem in ("lt", "le", "gt", "ge", "eq", "ne", "bool")]
    members: dict[str, Any] = {n: _arithmetic(plain, n) for n in names if hasattr(plain, n)}
    members |= {name: _comparison(plain, name) for name in tests}
    return type("Scalar", (Scalar, plain), members | {"_plain": plain, "__hash__": plain.__hash__})


_CLASSES = {plain: _subclass(plain) for plain in (int, float, complex)}


def partial_read(tensor: Tensor, kinds: Kinds, op: str) -> SpmdTypeError:
    def retry(operands: Any) -> None:
        if operands[0].kinds.on(violation.axis) is P:
            raise violation

    violation = Violation(
        kinds.axes(P)[0],
        [0],
        "{call} reads {0}, which is Partial on axis {axis}.",
        "Each rank holds one term of a sum, and none of them is its value.",
    )
    setting = setting_of(tensor)
    operands = [setting.operand(tensor, "input")]
    return reports.error(violation, op, [tensor], operands, retry, setting.setup(tensor))


def read(function: Callable[..., Any], tensor: Tensor, kinds: Kinds) -> Any:
    """``function(tensor)``, for one of the methods that bring its values into Python."""
    name = function.__name__.strip("_")
    if kinds.partial:
        raise partial_read(tensor, kinds, name)
    varying = Kinds(dict.fromkeys(kinds.axes(V), V))
    if not varying.by_axis:
        return function(tensor)

    def typed(value: Any) -> Any:
        if type(value) is list:
            return [typed(item) for item in value]
        if name in ("item", "tolist") and type(value) in _CLASSES:
            return typed_number(value, varying)
        violation = Violation(
            next(iter(varying.by_axis)),
            [0],
            "{call} turns {0}, which is Varying on axis {axis}, into a value that has no type.",
            _DIVERGES,
            "item() keeps the type of a number. " + _ESCAPE,
        )
        raise reports.error(violation, name, [tensor])

    return typed(function(tensor))
