"""Type one call of an operator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from regent._ir.axis_types import (
    CONSTANT,
    EQUAL,
    UNTYPED,
    ZERO,
    Axis,
    AxisType,
    AxisTypes,
    P,
    R,
    V,
    widest,
)
from regent._ir.schemas import Schema, substitute
from regent._ir.specs import CPU, Spec
from regent._sharding import rule
from regent._typecheck import empty_shards, local
from regent._typecheck.facts import Facts, LazyFacts, look_up
from regent._typecheck.operands import CheckMode, Operand, Setup, Typed, Violation, severed
from regent._typecheck.partitions import ShardPropagator

_NUMBER, _INTEGER = (Spec((), (), dtype, CPU) for dtype in (torch.float64, torch.int64))
Outputs = Callable[[], Sequence[Spec | None] | None]


class Verdict(NamedTuple):
    #: Output ``i`` has the types at ``i % len(results)``. A view keeps its operand's `AxisTypes`.
    results: tuple[Typed, ...]
    #: What the call changes about its operands, by position.
    retypes: dict[int, Typed]


class TypedCall(NamedTuple):
    """A call whose arguments, by name, have an `Operand` for each tensor."""

    schema: Schema
    named: Mapping[str, object]
    #: Predicts the outputs. Few verdicts need them.
    outputs: Outputs
    #: The types of the numbers among the arguments.
    numbers: AxisTypes = CONSTANT
    #: The types of the generator, if the call draws and ranks are not seeded by their types.
    generator: AxisTypes | None = None

    @property
    def operands(self) -> list[Operand]:
        """The tensors in order, and then the numbers. Violations count these."""
        return [*self.tensors, *self._numbers()]

    @property
    def tensors(self) -> list[Operand]:
        listed = (v if type(v) is list else [v] for v in self.named.values())
        return [item for items in listed for item in items if isinstance(item, Operand)]

    @property
    def written(self) -> list[int]:
        names = self.schema.written((), self.named)
        return [at for at, operand in enumerate(self.tensors) if operand.name in names]

    def _numbers(self) -> list[Operand]:
        """One that stands where a tensor could is an operand to the rule table too."""
        schema, types = self.schema, self.numbers
        term = "value" if schema.fills_part else "other" if schema.name == "rsub" else None
        slots = [a.name for a in schema.arguments if str(a.type) == "Tensor" or a.name == term]
        names = [name for name in slots if isinstance(self.named.get(name), int | float | complex)]
        if types is not CONSTANT:
            names = names or [""]
        elif schema.fills_part and schema.fills_with_zero((), self.named):
            return [Operand("value", _INTEGER, ZERO)]
        return [Operand(name, _NUMBER, types) for name in names]

    def with_tensors(self, tensors: Sequence[object]) -> TypedCall:
        feed = iter(tensors)
        return self._replace(named=substitute(Operand, lambda _: next(feed), (), self.named)[1])

    def facts(self) -> Facts | None:
        numbers = {operand.name: operand.spec for operand in self._numbers() if operand.name}
        named = {**self.with_tensors([t.spec for t in self.tensors]).named, **numbers}
        return look_up(self.schema, named, [o.name for o in self.operands], self.outputs())


def type_call(call: TypedCall, setup: Setup) -> Verdict:
    """Raises `Violation`, except where the check mode is unchecked."""
    lengths = {len(v) for v in call.named.values() if type(v) is list and v}
    if not call.schema.by_position or len(lengths) != 1:
        return _type_single(call, setup)
    return _type_foreach(call, lengths.pop(), setup)


def _type_single(call: TypedCall, setup: Setup) -> Verdict:
    if setup.is_global and any(not t.spec.numel and t.typed.shards() for t in call.tensors):
        call = _lengthened(call)
    return _CallChecker(call, setup).verdict()


def _lengthened(call: TypedCall) -> TypedCall:
    tensors, outputs = call.tensors, call.outputs() or ()
    given = [*(tensor.spec for tensor in tensors), *filter(None, outputs)]
    is_reshape = len(given) == 2 and rule.find(call.schema) is rule.RULES["aten._unsafe_view"]
    specs = iter(empty_shards.lengthened(given, is_reshape))
    longer = call.with_tensors([tensor._replace(spec=next(specs)) for tensor in tensors])
    longer_outputs = [spec and next(specs) for spec in outputs]
    longer = longer._replace(outputs=lambda: longer_outputs)
    if call.named.get("N") == 0:  # Group norm is told the length of its batch.
        longer = longer._replace(named={**longer.named, "N": longer.tensors[0].spec.shape[0]})
    operands = [operand.spec for operand in call.operands]
    fits = call.schema.is_view or empty_shards.explains(longer.facts(), operands, outputs)
    return longer if fits else call


def _type_foreach(call: TypedCall, length: int, setup: Setup) -> Verdict:
    """The positions of an optimizer's lists are separate calls, and need not be typed alike.

    Each sees what the earlier ones did to the views that it shares with them.
    """
    given, results = call.tensors, []
    tensors = list(given)
    numbered = call.with_tensors([t._replace(name=str(at)) for at, t in enumerate(given)])
    for index in range(length):
        at = [int(operand.name) for operand in _position(numbered, index).tensors]
        single = _position(call, index).with_tensors([tensors[i] for i in at])
        try:
            verdict = _type_single(single, setup)
        except Violation as violation:
            at += range(len(given), len(call.operands))
            violation.culprits = tuple(at[culprit] for culprit in violation.culprits)
            raise
        results.append(verdict.results[0])
        for position, typed in verdict.retypes.items():
            changed = tensors[at[position]] = tensors[at[position]]._replace(**typed._asdict())
            for other, operand in enumerate(tensors if changed.alias_group is not None else ()):
                if operand.alias_group == changed.alias_group:
                    tensors[other] = operand._replace(types=typed.types)
    retypes = {at: new.typed for at, new in enumerate(tensors) if new.typed != given[at].typed}
    return Verdict(tuple(results), retypes)


def _position(call: TypedCall, index: int) -> TypedCall:
    def outputs() -> Sequence[Spec | None] | None:
        specs = call.outputs()
        return specs and specs[index:][:1]

    named = {k: v[index:][:1] if type(v) is list else v for k, v in call.named.items()}
    return call._replace(named=named, outputs=outputs)


def origin_note(call: TypedCall, verdict: Verdict) -> str:
    """What the call did, for an error that is about one of the types it made."""
    before = {axis for operand in call.operands for axis in operand.types.axes(P)}
    if summed := [axis for axis in verdict.results[0].types.axes(P) if axis not in before]:
        return f'sums over a dimension sharded over "{summed[0]}"'
    return "computes it" if call.tensors else "makes it"


def type_values(operands: Sequence[Operand], facts: Facts | None, setup: Setup) -> Typed:
    """The type of one value that is computed from `operands` as `facts` describe."""
    if setup.check_mode is CheckMode.UNCHECKED:
        return Typed(widest(operand.types for operand in operands))
    operands, read = _after_use(operands, setup), range(len(operands))
    axis_types = _computed_types(operands, read, lambda: facts, setup)
    if not setup.is_global:
        return Typed(axis_types)
    shards = ShardPropagator(operands, read, setup)
    shards.require_affine(lambda: facts)
    if not facts:
        return Typed(axis_types)
    shards.require_placed()
    return shards.outputs(facts, axis_types)[0]


def require_uniform_use(operands: Sequence[Operand], setup: Setup) -> None:
    """What can be asked of any function: that no differentiable I meets another type in it."""
    operands = _after_use(operands, setup)
    for axis in _axes(operands, setup):
        column = {at: typ for at, o in enumerate(operands) if (typ := o.types.on(axis))}
        local.require_uniform(axis, column, [at for at in column if setup.needs_grad(operands[at])])


def _computed_types(
    operands: Sequence[Operand], read: Sequence[int], facts: LazyFacts, setup: Setup
) -> AxisTypes:
    types = {a: local.result_on(a, operands, read, facts, setup) for a in _axes(operands, setup)}
    return _result_types(types, [operands[at] for at in read], setup)


def _axes(operands: Sequence[Operand], setup: Setup) -> list[Axis]:
    return list(dict.fromkeys([*setup.axes, *(a for o in operands for a in o.types.by_axis)]))


def _after_use(operands: Sequence[Operand], setup: Setup) -> list[Operand]:
    for at, operand in enumerate(operands):
        if operand.types.severed and setup.needs_grad(operand):
            raise severed(at)
    return [o._replace(types=o.types.used()) if setup.needs_grad(o) else o for o in operands]


def _result_types(
    types: Mapping[Axis, AxisType | None], sources: Sequence[Operand], setup: Setup
) -> AxisTypes:
    everything = [source.types for source in sources]
    by_axis = {axis: typ for axis, typ in types.items() if typ}
    return AxisTypes(
        by_axis,
        loose=[a for a in widest(everything).loose if by_axis.get(a) in (R, V)],
        means=[axis for axis_types in everything for axis in axis_types.means],
        constant=all(axis_types.constant for axis_types in everything),
        pinned=any(map(setup.needs_grad, sources)),
    )


class _CallChecker:
    def __init__(self, call: TypedCall, setup: Setup) -> None:
        self._call, self._schema, self._setup = call, call.schema, setup
        self._given = self._operands = call.operands
        # Fused Adagrad says that it writes its step counts, and only reads them.
        written = () if call.schema.changes_view else call.written
        self._written = [at for at in written if self._given[at].name != "state_steps"]
        self._erased = [at for at in self._written if call.schema.overwrites(self._given[at].name)]
        self._read = [at for at in range(len(self._given)) if at not in self._erased]
        self._facts = functools.cache(call.facts)

    def verdict(self) -> Verdict:
        if self._setup.check_mode is CheckMode.UNCHECKED:
            return self._unchecked()
        if self._schema.ignores_values or not self._call.tensors:
            return self._created()
        self._operands = _after_use(self._given, self._setup)
        results = self._with_partitions(self._view() if self._schema.is_view else self._computed())
        retypes = {at: self._operands[at].typed for at in range(len(self._call.tensors))}
        for at in self._written:
            retypes[at] = self._write(at, results[0])
        if self._schema.changes_view:
            retypes[0] = retypes[0]._replace(partition=results[0].partition)
        return self._verdict(results, retypes)

    def _verdict(self, results: Sequence[Typed], retypes: Mapping[int, Typed]) -> Verdict:
        changed = {at: new for at, new in retypes.items() if new != self._given[at].typed}
        return Verdict(tuple(results), changed)

    def _unchecked(self) -> Verdict:
        schema, operands = self._schema, self._operands
        sources = [operands[at].types for at in self._read]
        types = widest(sources)
        if not self._call.tensors and (schema.random or schema.leaves_empty):
            types = self._call.generator or UNTYPED
        elif schema.ignores_values and not schema.makes_blank:
            types = types.declare(dict.fromkeys(types.axes(P), R))
        retypes = {}
        for at in self._written:
            target = operands[at]
            after = widest([target.types, *sources]).but(pinned=target.types.pinned)
            after = after.but(blank=schema.makes_blank and (target.covers or target.types.blank))
            retypes[at] = Typed(after, target.partition)
        return self._verdict([Typed(types.but(blank=schema.makes_blank))], retypes)

    def _created(self) -> Verdict:
        """Factories, including ``*_like`` and ``new_*``."""
        schema, setup, tensors = self._schema, self._setup, self._call.tensors
        numbers = self._call.numbers
        inherits = bool(tensors) and (setup.gradual or not schema.name.startswith("new_"))
        if inherits:
            types = tensors[0].types.but(blank=False, pinned=False, severed=False)
            if not schema.makes_blank:  # Ones on every rank are not terms that add up to one.
                types = types.declare(dict.fromkeys(types.axes(P), R))
        elif schema.leaves_empty or schema.random:
            types = UNTYPED
        else:
            types = AxisTypes(dict.fromkeys(_axes(tensors, setup), R), constant=True)
        types = self._with_rng(types.declare(dict.fromkeys(numbers.axes(V, P), V)), not inherits)
        partition = tensors[0].partition if inherits else None
        result = Typed(types.but(blank=schema.makes_blank), partition)
        return self._verdict([result], dict.fromkeys(self._written, result))

    def _view(self) -> AxisTypes:
        """Any selection of elements is linear. Reading their bits as another dtype is not."""
        if self._schema.op is torch.ops.aten.view.dtype or self._call.numbers is not CONSTANT:
            return self._computed()
        return self._operands[0].types

    def _computed(self) -> AxisTypes:
        if self._read:
            types = _computed_types(self._operands, self._read, self._facts, self._setup)
        else:  # It fills its target, which only zeros leave a valid sum.
            target, keeps = self._operands[self._written[0]], self._schema.makes_blank
            filled = {a: R if k is P and not keeps else k for a, k in target.types.by_axis.items()}
            types = _result_types(filled, [target], self._setup)
        return self._with_rng(types, adopts=False)

    def _with_rng(self, types: AxisTypes, adopts: bool) -> AxisTypes:
        """Draws are equal only from a generator that the ranks share, and differ only otherwise."""
        generator = self._call.generator
        if generator is None:
            return types
        for axis in dict.fromkeys([*types.by_axis, *generator.by_axis]):
            drawn, typ = generator.on(axis), types.on(axis)
            if drawn is V:
                column = {at: k for at, o in enumerate(self._operands) if (k := o.types.on(axis))}
                wanted = [at for at in column if self._setup.needs_grad(self._operands[at])]
                if typ is P or any(column[at] is not R and column[at] is not V for at in wanted):
                    raise _unshared(axis, typ or R)
            elif drawn and typ is V:
                raise Violation(
                    axis,
                    "{call} is Varying on axis {axis}, but draws from a generator shared along it.",
                    "Every rank would draw the same numbers for different elements.",
                    "Use a generator that is seeded by rank, and declare it V.",
                )
            elif not drawn and typ in EQUAL and self._setup.strict:
                raise _unshared(axis, typ)
            if drawn is V or (drawn and adopts):
                types = types.declare({axis: V if drawn is V else R})
        return types.but(constant=False)

    def _with_partitions(self, types: AxisTypes) -> list[Typed]:
        if not self._setup.is_global:
            return [Typed(types)]
        blank = [at for at in self._written if self._operands[at].types.blank]
        read = [at for at in self._read if at not in blank]
        shards = ShardPropagator(self._operands, read, self._setup)
        if not self._schema.is_view:
            shards.require_affine(self._facts)
            shards.require_placed()
        if shards.matters and self._read:
            return shards.outputs(self._facts(), types)
        return [Typed(types)]

    def _write(self, at: int, result: Typed) -> Typed:
        target, setup = self._operands[at], self._setup
        value = result.types
        sources = [index for index in self._read if setup.needs_grad(self._operands[index])]
        erased = at in self._erased and target.covers
        by_axis = {}
        for axis in dict.fromkeys([*target.types.by_axis, *value.by_axis]):
            if target.types.on(axis) is V:
                column = {i: k for i in [*sources, at] if (k := self._operands[i].types.on(axis))}
                local.require_uniform(axis, column, [i for i in sources if i in column])
            typ = local.written_on(
                axis, at, target, value.on(axis), setup, erased=erased, differentiable=bool(sources)
            )
            if typ:
                by_axis[axis] = typ
        after = target.types.but(
            by_axis=by_axis,
            loose=target.types.loose & value.loose,
            means=value.means,
            blank=self._schema.makes_blank and (target.covers or target.types.blank),
            constant=target.types.constant and value.constant,
            pinned=target.types.pinned or bool(sources),
        )
        if target.requires_grad:  # Initialising a parameter declares nothing about it.
            loose = [axis for axis in target.types.loose if by_axis[axis] in (R, V)]
            after = after.but(loose=loose, blank=False)
        adopts = len(self._written) == 1 and result.partition and not target.typed.shards()
        return Typed(after, result.partition if adopts else target.partition)


def _unshared(axis: Axis, typ: AxisType) -> Violation:
    return Violation(
        axis,
        f"{{call}} has to be {typ.value} on axis {{axis}}, but its generator is not declared "
        "shared along it.",
        "Ranks that were seeded differently would draw different values.",
        "Seed the ranks alike, and say so: assert_type(torch.default_generator, {{{axis}: R}}).",
    )
