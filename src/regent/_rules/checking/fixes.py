"""Find the one-line fixes that the rules themselves accept."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from regent._rules.checking import conversions
from regent._rules.checking.conversions import COMMUNICATES, Conversion
from regent._rules.checking.operands import Operand, Setup, Violation
from regent._rules.sharding.placements import Placement, S
from regent._rules.types import I, P, R, V

_RESULTS: dict[tuple[str, Placement], str] = {
    ("all_reduce", R): "every rank gets all of it, to use in its own way",
    ("all_reduce", I): "every rank gets all of it, and all use it alike",
    ("reduce_scatter", V): "each rank gets its rows",
    ("all_gather", R): "every rank gets the whole, to use in its own way",
    ("all_gather", I): "every rank gets the whole, and all use it alike",
    ("convert", R): "ranks may then use it differently",
    ("convert", P): "the first rank alone keeps it",
    ("reinterpret", P): "it then stands for the sum over the ranks",
}


class Fix(NamedTuple):
    position: int
    conversion: Conversion

    def code(self, name: str, axis: str) -> str:
        function, src, dst = self.conversion[:3]
        source = "" if src is P else f"src={src}, "
        return f"{name} = {function}({name}, {axis}, {source}dst={dst})"

    def effect(self) -> str:
        function, _, dst, row = self.conversion[:4]
        forward, backward = (step if step in COMMUNICATES else "nothing" for step in row[:2])
        result = _RESULTS[function, conversions.local_type(dst)]
        return f"{result} (forward: {forward}, backward: {backward})"


def accepted(
    violation: Violation,
    operands: Sequence[Operand],
    identities: Sequence[int],
    setup: Setup,
    retry: Callable[[Sequence[Operand]], object],
) -> list[Fix]:
    """`retry` types the call on other operands, and raises `Violation` if it is still wrong.

    Operands of one identity are one tensor, which a fix changes everywhere.
    """
    fixes = []
    culprits = {identities[at]: at for at in violation.culprits if at < len(operands)}
    for identity, at in culprits.items():
        for conversion in _candidates(operands[at], violation, len(set(identities)) == 1):
            try:
                axes = [violation.axis]
                _, typed = conversions.type_conversion(conversion, operands[at], axes, setup)
                pairs = zip(operands, identities, strict=True)
                retry([o._replace(**typed._asdict()) if i == identity else o for o, i in pairs])
            except Violation:
                continue
            fixes.append(Fix(at, conversion))
    return fixes


def _candidates(operand: Operand, violation: Violation, alone: bool) -> Iterator[Conversion]:
    """Those that change the shape are offered only where no other operand has to fit it."""
    dim = operand.typed.shards().get(violation.axis)
    kind = operand.kinds.on(violation.axis)
    options: list[tuple[str, Placement, Placement]] = []
    if kind is P:
        options = [("all_reduce", P, R), ("all_reduce", P, I)]
        options += [("reduce_scatter", P, S(0))] * (alone and bool(operand.spec.shape))
    elif kind is V:
        options = [("reinterpret", V, P)]
        if alone and dim is not None:
            options += [("all_gather", S(dim), R), ("all_gather", S(dim), I)]
    elif kind is not None:
        options = [("convert", I, R) if kind is I else ("convert", R, P)]
    for function, src, dst in options:
        yield Conversion(function, src, dst, conversions.find(function, src, dst))
