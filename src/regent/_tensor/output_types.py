"""The states that an operator leaves per-rank tensors in. This runs when no plan is cached."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from regent._ir.axis_types import CONSTANT, V, View
from regent._ir.inference import Prediction, output_specs
from regent._ir.schemas import Args, Kwargs, Schema
from regent._spmd.adapters import adapter_of
from regent._spmd.checker.operator_call import alias_groups, check_operator
from regent._spmd.context import checker
from regent._spmd.metadata import Provenance
from regent._tensor.places import Place, State
from regent._tensor.tensor import WrapperTensor, spec_of, storage_of
from regent._typecheck.operands import CheckMode


class ResultStates(NamedTuple):
    #: New storage ``i`` has the state at ``i % len(states)``.
    states: Sequence[State]
    #: The states that operands are left in, by position, where that is a change.
    retypes: dict[int, State]
    provenance: Provenance | None = None


def replaces(schema: Schema) -> bool:
    """Whether the types after a write depend on whether it covers the whole storage."""
    return schema.may_write and (schema.makes_blank or schema.name == "copy_")


def type_per_rank(
    schema: Schema,
    args: Args,
    kwargs: Kwargs,
    place: Place,
    prediction: Prediction | None,
    varying: Sequence[int],
) -> ResultStates:
    """`varying` are the axes along which the call's own draws differ."""
    tensors = [t for _, t in schema.operands(args, kwargs) if isinstance(t, WrapperTensor)]
    storages, specs = [storage_of(t) for t in tensors], [spec_of(t) for t in tensors]
    adapter = adapter_of(tensors[0])
    setup = adapter.setup(tensors[0])._replace(is_global=False, strict=False)
    outputs = functools.partial(output_specs, schema, prediction, specs)
    drawn = CONSTANT.declare(dict.fromkeys(place.names_of(varying), V))
    checked = check_operator(
        schema, args, kwargs, adapter, setup, outputs, numbers=drawn, uses_coverage=replaces(schema)
    )
    (results, changes), written = checked.verdict, set(checked.call.written)
    is_constant = not varying and all(storage.state.view is View.CONSTANT for storage in storages)
    view = View.CONSTANT if is_constant else View.PER_RANK
    targets = {storages[at] for at in written} if alias_groups(schema, tensors) else ()
    retypes = {}
    for at, storage in enumerate(storages):
        state, types = storage.state, changes[at].types if at in changes else storage.types
        if at in written or storage in targets:
            retypes[at] = state.but(view=view, types=types, known=False)
        elif types is not state.types:
            retypes[at] = state.but(types=types, known=False)
    is_paused, provenance = checker.check_mode is CheckMode.UNCHECKED, checked.provenance(0)
    return ResultStates(
        [place.state(view, types.loosened() if is_paused else types) for types, _ in results],
        {at: state for at, state in retypes.items() if state is not storages[at].state},
        provenance if provenance.sources and not is_paused else None,
    )
