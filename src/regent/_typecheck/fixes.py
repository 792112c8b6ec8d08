"""Find the one-line fixes that the rules themselves accept."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from regent._ir.axis_types import EQUAL, Axis, I, P, R, V
from regent._sharding.placements import Placement, S
from regent._typecheck import conversions
from regent._typecheck.conversions import COMMUNICATES, SCATTER, SUM, Conversion
from regent._typecheck.operands import Operand, Setup, Typed, Violation

_RESULTS: dict[tuple[str, Placement], str] = {
    ("all_reduce", R): "every rank gets all of it",
    ("all_reduce", I): "every rank gets all of it",
    ("reduce_scatter", V): "each rank gets its rows",
    ("all_gather", R): "every rank gets the whole",
    ("all_gather", I): "every rank gets the whole",
    ("convert", R): "ranks may then use it differently",
    ("convert", P): "the first rank alone keeps it",
    ("reinterpret", P): "it then stands for the sum over the ranks",
}
_USES: dict[Placement, str] = {R: ", to use in its own way", I: ", and all use it alike"}


class Fix(NamedTuple):
    position: int
    conversion: Conversion
    axes: Sequence[Axis]
    #: Whether a gradient will flow back through it.
    differentiable: bool
    is_narrow: bool

    def code(self, operand: str, spell: Callable[[Axis], str]) -> str:
        function, src, dst, row = self.conversion[:4]
        arguments = [*[f"src={src}"] * (src is not P), f"dst={dst}"]
        if self.differentiable and self.is_narrow and row.backward in (SUM, SCATTER):
            arguments.append('backward_options={"op_dtype": torch.float32}')
        for axis in self.axes:
            operand = f"{function}({operand}, {spell(axis)}, {', '.join(arguments)})"
        return operand

    def effect(self) -> str:
        function, _, dst, row = self.conversion[:4]
        forward, backward = (step if step in COMMUNICATES else "nothing" for step in row[:2])
        result = _RESULTS[function, conversions.local_type(dst)]
        if not self.differentiable:
            return result
        use = _USES.get(dst, "") if function != "convert" else ""
        return f"{result}{use} (forward: {forward}, backward: {backward})"


def accepted(
    violation: Violation,
    operands: Sequence[Operand],
    identities: Sequence[int],
    setup: Setup,
    retry: Callable[[Sequence[Operand]], object],
    ranks: int,
    written: Collection[int],
) -> list[Fix]:
    """`retry` types the call on other operands, and raises `Violation` if it is still wrong.

    Operands of one identity are one tensor, which a fix changes everywhere. The axis has
    `ranks` ranks, and the call writes to the operands at the positions `written`.
    """
    fixes, axis = [], violation.axis
    culprits = {identities[at]: at for at in violation.culprits if at < len(operands)}
    beside_terms = any(operand.types.on(axis) is P for operand in operands)
    for identity, at in culprits.items():
        operand = operands[at]
        if at in written and operand.types.on(axis) is not P:
            continue  # The write would go to the new tensor, and miss the one that it is for.

        def attempt(typed: Typed, identity: int = identity) -> None:
            pairs = zip(operands, identities, strict=True)
            retry([o._replace(**typed._asdict()) if i == identity else o for o, i in pairs])

        differentiable, alone = setup.needs_grad(operand), len(set(identities)) == 1
        for function, src, dst in _candidates(operand, axis, alone * ranks, beside_terms):
            if dst is I and not differentiable:
                continue  # It is the same as R then.
            conversion = Conversion.of(function, src, dst)
            if axes := _axes_to_fix(conversion, operand, axis, setup, attempt):
                is_narrow = operand.spec.dtype.itemsize < 4
                fixes.append(Fix(at, conversion, axes, differentiable, is_narrow))
    return fixes


def _axes_to_fix(
    conversion: Conversion,
    operand: Operand,
    axis: Axis,
    setup: Setup,
    attempt: Callable[[Typed], None],
) -> list[Axis]:
    """`axis`, and any others on which the call has the same fault. Empty if it stays wrong."""
    axes = [axis]
    while True:
        try:
            attempt(conversions.type_conversion(conversion, operand, axes, setup)[1])
        except Violation as again:
            is_alike = operand.types.on(again.axis) is conversion.src and conversion.keeps_shape
            if again.axis in axes or not is_alike:
                return []
            axes.append(again.axis)
        else:
            return axes


def _candidates(
    operand: Operand, axis: Axis, ranks: int, beside_terms: bool
) -> Iterator[tuple[str, Placement, Placement]]:
    """If `ranks` is 0, other operands have to fit this one, so its shape must stay."""
    typ, dim = operand.types.on(axis), operand.typed.shards().get(axis)
    if typ is P:
        yield from (("all_reduce", P, dst) for dst in EQUAL)
        if ranks and operand.spec.shape and operand.spec.shape[0] % ranks == 0:
            yield "reduce_scatter", P, S(0)
    elif typ is V and dim is None and (beside_terms or operand.spec.numel == 1):
        yield "reinterpret", V, P
    elif typ is V and dim is not None and ranks:
        yield from (("all_gather", S(dim), dst) for dst in EQUAL)
    elif typ is I:
        yield "convert", I, R
    elif typ is R:
        yield "convert", R, P
