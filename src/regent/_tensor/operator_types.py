"""Type an operator's call on per-rank tensors. This runs only when no plan is cached."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from regent._ir.inference import Prediction, output_specs
from regent._ir.schemas import Schema, substitute
from regent._ir.types import CONSTANT, AxisTypes, V, View
from regent._spmd import ambient, reports
from regent._spmd.settings import Lineage
from regent._tensor.places import Place, State
from regent._tensor.tensor import WrapperTensor, state_of
from regent._typecheck.operands import CheckMode, Operand, Violation, families
from regent._typecheck.operators import TypedCall, origin_note, type_call


class ResultStates(NamedTuple):
    #: New storage ``i`` has the state at ``i % len(states)``.
    states: Sequence[State]
    #: The states that operands are left in, by position, where that is a change.
    retypes: dict[int, State]
    lineage: Lineage | None = None


def replaces(schema: Schema) -> bool:
    """Whether the types after a write depend on whether it covers the whole storage."""
    return schema.may_write and (schema.makes_blank or schema.name == "copy_")


def type_per_rank(
    schema: Schema,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    place: Place,
    prediction: Prediction | None,
    varying: Sequence[int],
) -> ResultStates:
    """`varying` are the axes along which the call's own draws differ."""
    named: list[Any] = list(schema.operands(args, kwargs))
    tensors, names = [tensor for _, tensor in named], iter([name for name, _ in named])
    states = [state_of(tensor) for tensor in tensors]
    storages = [tensor._ref.storage for tensor in tensors]
    family_of = families(storages) if schema.by_position and schema.may_write else None
    shared = iter(family_of or ())

    def operand(tensor: WrapperTensor) -> Operand:
        ref, types = tensor._ref, tensor._ref.storage.types
        covers, family = replaces(schema) and ref.covers_extent, next(shared, None)
        return Operand(next(names), ref.spec, types, None, tensor.requires_grad, covers, family)

    drawn = (
        AxisTypes(dict.fromkeys(place.names_of(varying), V), constant=True) if varying else CONSTANT
    )
    described = schema.named(*substitute(WrapperTensor, operand, args, kwargs))
    specs = [tensor._ref.spec for tensor in tensors]
    call = TypedCall(schema, described, lambda: output_specs(schema, prediction, specs), drawn)
    setup = ambient.setup(place.axes, gradual=True)._replace(is_global=False, strict=False)
    try:
        verdict = type_call(call, setup)
    except Violation as violation:
        raise reports.refusal(violation, call, tensors, setup) from None

    def view_of(sources: Sequence[State]) -> View:
        is_constant = not varying and all(state.view is View.CONSTANT for state in sources)
        return View.CONSTANT if is_constant else View.PER_RANK

    is_paused = ambient.here.check_mode is CheckMode.UNCHECKED
    results = [typed.types.loosened() if is_paused else typed.types for typed in verdict.results]
    written = schema.written(args, kwargs)
    targets = {tensor._ref.storage for name, tensor in named if name in written}
    retypes = {}
    for at, ((name, _), state) in enumerate(zip(named, states, strict=True)):
        types = verdict.retypes[at].types if at in verdict.retypes else state.types
        if name in written or (family_of and storages[at] in targets):
            retypes[at] = state.but(view=view_of(states), types=types, known=False)
        elif types is not state.types:
            retypes[at] = state.but(types=types, known=False)
    lineage = Lineage.of(results[0], [state.types for state in states], origin_note(call, verdict))
    return ResultStates(
        [place.state(view_of(states), types) for types in results],
        {at: state for at, state in retypes.items() if state is not states[at]},
        lineage if lineage.sources else None,
    )
