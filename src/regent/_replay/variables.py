"""A snapshot of Python values, and the check that they are as they were.

The snapshot is of the structure: types, constants and which references lead to one object. So a
new batch or a new lambda can fit it, and it keeps no tensor or module alive. A check derives each
level of objects from the one before, with ``map`` and `operator`'s functions, so it runs in C.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, compress, count
from operator import is_, is_not
from typing import Any, NamedTuple, TypeAlias

import numpy

from regent._replay.frames import Footprint

Picker: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]


def picker(positions: Sequence[int]) -> Picker:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class Getter(NamedTuple):
    """One way to get at what objects hold."""

    function: Callable[[Any], Any]
    #: Whether it gives an iterable of values.
    is_many: bool = False
    #: How the value is spelled after its owner.
    label: str = ""
    #: Or, if it gives some of an object's attributes, their names.
    names: Sequence[str] = ()


class Origin(NamedTuple):
    """How a value was reached. It is only for explanations."""

    parent: Origin | None
    label: str
    #: Whether it was reached through a module, a class or a function.
    is_fixed: bool = True

    def then(self, label: str, is_fixed: bool = False) -> Origin:
        return Origin(self, label, self.is_fixed or is_fixed)

    def labels(self) -> list[str]:
        return [*(self.parent.labels() if self.parent else ()), self.label]

    def __str__(self) -> str:
        return "".join(self.labels())


class SnapshotLevel(NamedTuple):
    """The values at one distance from the roots, and how to get those at the next."""

    origins: list[Origin]
    constants_at: list[int]
    pick_constants: Picker
    constants: Sequence[object]
    holders_at: list[int]
    pick_holders: Picker
    types: list[type]
    #: Of the holders, those that have an identity.
    pick_objects: Picker
    repeats_at: list[int]
    pick_repeats: Picker
    pick_firsts: Picker
    reads: list[tuple[Getter, Picker]]
    #: Functions, each with columns of arguments: modules' and classes' tables, and keys.
    lookups: list[tuple[Callable[..., object], list[list[Any]]]]


def _same(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    return repr(a) == repr(b) if isinstance(a, float | complex | numpy.generic) else bool(a == b)


def _first_true(flags: Iterable[bool]) -> int:
    return next(compress(count(), flags))


class Variables:
    """`objects` are the mutable ones that it found, and `match` gives those in their place."""

    def __init__(
        self, levels: list[SnapshotLevel], footprint: Footprint, objects: Sequence[object]
    ) -> None:
        self._levels, self.footprint = levels, footprint
        #: The numbers that may be an ``id``. A table with such keys tells like objects apart.
        numbers = (each for level in levels for each in level.constants if type(each) is int)
        self._addresses = {n: n for n in numbers if 1 << 24 < n < 1 << 57 and n % 8 == 0}
        self._addressed = self._addresses_among(objects)

    def _addresses_among(self, objects: Sequence[object]) -> list[int | None]:
        return [*map(self._addresses.get, map(id, objects))] if self._addresses else []

    def match(self, roots: Sequence[object]) -> list[Any] | Origin:
        """The objects, or else the first value that is not as it was."""
        values: list[Any] = list(roots)
        objects: list[Any] = []
        for level in self._levels:
            if len(values) != len(level.origins):
                return self._resized(level, values)
            constants = level.pick_constants(values)
            if not all(map(is_, constants, level.constants)):
                for at in compress(count(), map(is_not, constants, level.constants)):
                    if not _same(constants[at], level.constants[at]):
                        return level.origins[level.constants_at[at]]
            holders = level.pick_holders(values)
            if not all(map(is_, map(type, holders), level.types)):
                at = _first_true(map(is_not, map(type, holders), level.types))
                return level.origins[level.holders_at[at]]
            objects += level.pick_objects(holders)
            repeats, firsts = level.pick_repeats(values), level.pick_firsts(objects)
            if not all(map(is_, repeats, firsts)):
                at = _first_true(map(is_not, repeats, firsts))
                return level.origins[level.repeats_at[at]]
            values = []
            try:
                for function, columns in level.lookups:
                    values += map(function, *columns)
                for (function, is_many, _, _), pick in level.reads:
                    found = map(function, pick(holders))
                    values += chain.from_iterable(found) if is_many else found
            except Exception:  # A name is gone, or another thread is at work.
                pass
        if len(set(map(id, objects))) < len(objects):
            return Origin(None, "which variables hold the same object")
        if self._addresses_among(objects) != self._addressed:
            return Origin(None, "the id of an object")
        return objects

    @staticmethod
    def _resized(level: SnapshotLevel, values: Sequence[object]) -> Origin:
        """Lengths come before contents, so the first constant that differs is the one."""
        for at, constant in zip(level.constants_at, level.constants, strict=True):
            if at >= len(values) or not _same(values[at], constant):
                return level.origins[at]
        return level.origins[min(len(values), len(level.origins) - 1)]
