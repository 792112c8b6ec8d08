"""Plain Python numbers that the script has read from a microbatch.

``len``, ``int`` and ``float`` cannot return a `Size`. Such a number is recognised when it is used
on the line that read it, or from the variable that it was assigned to. Any other number that could
have been made of it is doubted, which raises if it has scaled the loss.
"""

from __future__ import annotations

import dis
import functools
import math
import os
import sys
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from regent._base.source import is_internal
from regent._train.pipeline.whole_batch.sizes import sized

_TORCH = f"{os.sep}torch{os.sep}"
_LITERALS = ("LOAD_CONST", "LOAD_SMALL_INT")


def caller(through_regent: bool = True) -> FrameType | None:
    """The script's or a library's frame that is running. None if Regent's own code is asking."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        path = frame.f_code.co_filename
        if not is_internal(path) and _TORCH not in path:
            return frame
        if not through_regent and is_internal(path) and f"{os.sep}pipeline{os.sep}" not in path:
            return None
        frame = frame.f_back
    return None


class Read(NamedTuple):
    """A plain number that the script got from a microbatch."""

    value: float
    #: None if it is not known.
    whole: float | None
    code: CodeType
    line: int
    #: The id of the object whose method read it.
    reader: int


class Reads:
    """One microbatch's."""

    def __init__(self) -> None:
        self.all: list[Read] = []
        #: Those since the last operator, which an expression such as ``x / len(y)`` has just made.
        self.latest: list[Read] = []
        #: The functions that have been handed a `Size`, which ``1.0 / size`` turns into a float.
        self.sized: set[CodeType] = set()

    def size(self, value: Any, whole: Any) -> Any:
        return sized(value, whole, self.add)

    def add(self, value: float, whole: float | None) -> None:
        if value != whole and (frame := caller(through_regent=False)):
            reader = id(frame.f_locals.get("self", self))
            self.all.append(Read(value, whole, frame.f_code, frame.f_lineno, reader))
            self.latest.append(self.all[-1])

    def recognised(self, args: Any, is_arithmetic: bool) -> Any:
        """A call's arguments, with a `Size` for a number that its expression shows to be one."""
        frame = caller()
        return args if frame is None else self._first_recognised(args, frame, is_arithmetic)

    def _first_recognised(self, items: Any, frame: FrameType, is_arithmetic: bool) -> Any:
        for at, item in enumerate(items):
            found = item
            if type(item) in (tuple, list):
                found = self._first_recognised(item, frame, is_arithmetic)
            elif type(item) in (int, float):
                found = self._recognised(item, frame, is_arithmetic)
            if found is not item:
                return type(items)([*items[:at], found, *items[at + 1 :]])
        return items

    def _recognised(self, number: float, frame: FrameType, is_arithmetic: bool) -> Any:
        code, expression = frame.f_code, _expression(frame.f_code, frame.f_lasti)
        operands = (*expression[:1], *expression[-1:]) if is_arithmetic else expression
        names = _variables(operands, "LOAD")
        for read in reversed(self.all):
            is_same = number == read.value
            if is_same and not float(number).is_integer():
                return self.size(number, read.whole)
            if read.code is not code:
                continue
            is_multiple = is_same or (is_arithmetic and _divides(read.value, number))
            if is_multiple and read.line == frame.f_lineno and read in self.latest:
                return self.size(
                    number,
                    read.whole and read.whole * (round(number / read.value) if number else 1),
                )
            stored = names & _variables(_line(code, read.line), "STORE")
            if is_same and any(frame.f_locals.get(name) == number for name in stored):
                return self.size(number, read.whole)
        return number

    def doubts(self, number: float, scales_a_mean: bool) -> bool:
        """Whether a plain `number`, which scales a reduction, may come from a read."""
        frame = caller()
        if frame is None:
            return False
        code = frame.f_code
        if any(read.code is code and read.line == frame.f_lineno for read in self.latest):
            return True
        expression = _expression(code, frame.f_lasti)
        if any(each.opname.startswith(_LITERALS) and each.argval == number for each in expression):
            return False
        if type(number) is float and scales_a_mean:
            return False
        if type(number) is float and code in self.sized:
            return True
        near = [r for r in self.all if r.code is code or "-packages" not in r.code.co_filename]
        counts = [read.value for read in near if float(read.value).is_integer()]
        if not scales_a_mean:  # Any arithmetic could have made it of a count.
            return bool(counts)
        return any(_divides(count, number) for count in counts)

    def may_be_kept(self, owner: object, attribute: Any, number: Any) -> bool:
        """Whether a `number` that a method of `owner` has stored may come from a read."""
        return type(number) in (int, float) and any(
            (read.reader == id(owner) and read.value == number)
            or attribute in _variables(_line(read.code, read.line), "STORE_ATTR")
            for read in self.all
        )


def _divides(count: float, number: float) -> bool:
    times = number / count if count else math.nan
    return math.isfinite(times) and round(times) > 0 and math.isclose(times, round(times))


@functools.lru_cache(maxsize=256)
def _line(code: CodeType, line: int) -> tuple[dis.Instruction, ...]:
    return tuple(each for each in dis.get_instructions(code) if _span(each)[0][0] == line)


@functools.lru_cache(maxsize=256)
def _expression(code: CodeType, offset: int) -> tuple[dis.Instruction, ...]:
    """The instructions that compute the operands of the one at `offset`."""
    *earlier, last = (each for each in dis.get_instructions(code) if each.offset <= offset)
    start, end = _span(last)
    inside = (each for each in earlier if start <= _span(each)[0] and _span(each)[1] <= end)
    return tuple(each for each in inside if each.opname != "PRECALL")


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    line, end_line, column, end_column = (at or 0 for at in instruction.positions or (0,) * 4)
    return (line, column), (end_line, end_column)


def _variables(instructions: Sequence[dis.Instruction], access: str) -> set[str]:
    """The local variables that they load or store, or the attributes that they store."""
    kinds = ("FAST", "DEREF", "STORE_ATTR")
    each = [
        i.argval for i in instructions if access in i.opname and any(k in i.opname for k in kinds)
    ]
    return {name for names in each for name in ([names] if isinstance(names, str) else names)}
