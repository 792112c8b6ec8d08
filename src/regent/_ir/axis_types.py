"""What a tensor's data means along each mesh axis."""

from __future__ import annotations

import enum
import functools
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, ClassVar, TypeAlias


class View(enum.Enum):
    """What a tensor's shape describes."""

    #: Made from factories and plain tensors alone, so it belongs to both views.
    CONSTANT = "constant"
    PER_RANK = "per-rank"
    GLOBAL = "global"


class AxisType(enum.Enum):
    """How a tensor's shards relate along one mesh axis.

    Attributes:
        R: Replicate. Equal data, which each rank uses in its own way. Its gradient is P.
        I: Invariant. Equal data, in a computation that every rank repeats. Its gradient is I.
        V: Varying. One value for each rank. Its gradient is V.
        P: Partial. The terms of a sum that has not been taken yet. Its gradient is R.
    """

    R = "Replicate"
    I = "Invariant"  # noqa: E741
    P = "Partial"
    V = "Varying"

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__
    __hash__ = object.__hash__  # That of an enum is a Python call.

    def backward_type(self) -> AxisType:
        """The type of the gradient."""
        return P if self is R else R if self is P else self


R, I, V, P = AxisType.R, AxisType.I, AxisType.V, AxisType.P  # noqa: E741
#: The types whose data is the same on every rank of the axis.
EQUAL = (R, I)

#: A dimension's name on remote tensors, and a `MeshAxis` on plain ones. Never of size 1.
Axis: TypeAlias = Hashable


class AxisTypes:
    """A type for each axis, and what else a tensor shares with its views. Interned."""

    __slots__ = ("blank", "by_axis", "constant", "loose", "means", "partial", "pinned", "severed")
    by_axis: Mapping[Axis, AxisType]
    #: Axes on which nothing was declared. R and V there only say whether the data may differ.
    loose: frozenset[Axis]
    #: V axes on which each rank holds the mean of its own shard.
    means: frozenset[Axis]
    #: It is zeros or uninitialised, which suits any type.
    blank: bool
    #: It is R on the axes that it does not list.
    constant: bool
    #: Autograd has used it, so the type of a gradient depends on these types.
    pinned: bool
    #: An in-place collective retyped it after autograd had used it.
    severed: bool
    #: Whether it is P on some axis.
    partial: bool

    _interned: ClassVar[dict[object, AxisTypes]] = {}

    def __new__(
        cls,
        by_axis: Mapping[Any, AxisType],
        loose: Iterable[Axis] = (),
        means: Iterable[Axis] = (),
        blank: bool = False,
        constant: bool = False,
        pinned: bool = False,
        severed: bool = False,
    ) -> AxisTypes:
        means = frozenset(axis for axis in means if by_axis.get(axis) is V)
        fields = (frozenset(loose), means, blank, constant, pinned, severed)
        key = (frozenset(by_axis.items()), *fields)
        if (self := cls._interned.get(key)) is None:
            self = super().__new__(cls)
            self.by_axis, self.partial = dict(by_axis), P in by_axis.values()
            self.loose, self.means, self.blank, self.constant, self.pinned, self.severed = fields
            self = cls._interned.setdefault(key, self)
        return self

    def __repr__(self) -> str:
        return f"{{{', '.join(f'{axis}: {typ}' for axis, typ in self.by_axis.items())}}}"

    def on(self, axis: Axis) -> AxisType | None:
        return self.by_axis.get(axis, R if self.constant else None)

    def declared(self, axis: Axis) -> AxisType | None:
        return None if axis in self.loose else self.by_axis.get(axis)

    def axes(self, *types: AxisType) -> list[Axis]:
        return [axis for axis, typ in self.by_axis.items() if typ in types]

    def but(self, **changes: Any) -> AxisTypes:
        fields = {name: getattr(self, name) for name in self.__slots__ if name != "partial"}
        is_same = all(fields[name] == value for name, value in changes.items())
        return self if is_same else AxisTypes(**(fields | changes))

    def declare(self, types: Mapping[Any, AxisType]) -> AxisTypes:
        return self.but(by_axis={**self.by_axis, **types}, loose=self.loose.difference(types))

    @functools.cache  # noqa: B019
    def used(self) -> AxisTypes:
        """After a differentiable use. Where nothing was declared, each rank owns its copy."""
        return self.declare(dict.fromkeys(self.loose, V)).but(blank=False, pinned=True)

    def loosened(self) -> AxisTypes:
        """Only what is known of the data."""
        by_axis = {axis: R if typ in EQUAL else V for axis, typ in self.by_axis.items()}
        return AxisTypes(by_axis, loose=by_axis, blank=self.blank)

    @functools.cache  # noqa: B019
    def gradient(self) -> AxisTypes:
        return AxisTypes({axis: typ.backward_type() for axis, typ in self.used().by_axis.items()})


UNTYPED = AxisTypes({})
#: Of a Python number.
CONSTANT = AxisTypes({}, constant=True)
#: Of the number zero, where it may count as a term of a sum.
ZERO = CONSTANT.but(blank=True)


def widest(operands: Iterable[AxisTypes]) -> AxisTypes:
    """The types of what is computed from `operands`, where nothing is checked.

    So it is in backward, whose operators break the forward rules. The result is equal on the
    ranks only if every operand is, and a pending sum stays visible until it meets V.
    """
    operands = list(operands)
    by_axis, loose = {}, set()
    for axis in dict.fromkeys(axis for types in operands for axis in types.by_axis):
        column = [types.on(axis) for types in operands]
        if typ := next(typ for typ in (V, None, P, I, R) if typ in column):
            by_axis[axis] = typ
            sources = (types for types in operands if typ in EQUAL or types.on(axis) is typ)
            if all(axis in types.loose or types in (CONSTANT, ZERO) for types in sources):
                loose.add(axis)
    return AxisTypes(by_axis, loose, constant=all(types.constant for types in operands))
