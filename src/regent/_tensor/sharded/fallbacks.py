"""Plans that reach an operator's result by way of other calls."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from regent._ir.inference import Prediction, Slot
from regent._ir.layout import Sharding
from regent._ir.schemas import Schema, substitute
from regent._ir.specs import Spec
from regent._tensor.activation import Activation
from regent._tensor.plans import assemble
from regent._tensor.sharded import explain
from regent._tensor.sharded.redistributed_views import mirror
from regent._tensor.sharded.redistribution import assign, moved
from regent._tensor.tensor import WrapperTensor, place_of, settle
from regent._torch import tree_leaves, tree_map_only

#: The operators whose pieces are running. One of them that comes round again must not recur.
expanding: contextvars.ContextVar[tuple[Schema, ...]] = contextvars.ContextVar(
    "expanding", default=()
)


@dataclass
class Fallback:
    schema: Schema

    def run(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], tensors: Sequence[WrapperTensor]
    ) -> Any:
        raise NotImplementedError


@dataclass
class Convert(Fallback):
    """Redistribute some operands, call again, and copy back what was written."""

    targets: dict[int, Sharding]
    written: Sequence[int]
    #: The operands that outputs are views of.
    viewed: Sequence[int]
    #: What to write instead in strict mode, for each operand that takes communication.
    remedies: Callable[[], list[str]]
    #: Bytes gathered, if this is for want of a rule.
    fallback: int | None = None

    def run(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], tensors: Sequence[WrapperTensor]
    ) -> Any:
        name = str(self.schema)
        if explain.is_strict() and (remedies := self.remedies()):
            lacks = "has no sharding rule" if self.fallback else "cannot run on these shards"
            explain.permit(f"communication here: {name} {lacks}", remedies)
        if self.fallback:
            explain.record_fallback(name, self.fallback)
        operands, copies = list(tensors), {}
        for index, target in self.targets.items():
            key = (id(tensors[index]), target)
            if key not in copies:
                copies[key] = (mirror if index in self.viewed else moved)(
                    tensors[index], target, name
                )
            operands[index] = copies[key]
        feed = iter(operands)
        args, kwargs = substitute(WrapperTensor, lambda _: next(feed), args, kwargs)
        result = self.schema.op(*args, **kwargs)
        originals = {}
        for index in self.written:
            if index in self.targets:
                _copy_back(tensors[index], operands[index], name)
                originals[id(operands[index])] = tensors[index]
        if not originals:
            return result
        return tree_map_only(WrapperTensor, lambda t: originals.get(id(t), t), result)


def _copy_back(target: WrapperTensor, copy: WrapperTensor, name: str) -> None:
    if copy.shape != target.shape:
        raise RuntimeError(f"{name} would resize a sharded out= tensor. Leave out= away.")
    settle(target)  # Another of the call's writes may have outdated it.
    assign(target, copy, name)


@dataclass
class Expand(Fallback):
    """Run a function of other operators in this one's place."""

    function: Callable[[dict[str, Any]], Any]
    prediction: Prediction

    def run(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], tensors: Sequence[WrapperTensor]
    ) -> Any:
        schema, given = self.schema, self.schema.named(args, kwargs)
        named = {
            a.name: given.get(a.name, a.default_value) for a in schema.arguments if not a.is_out
        }
        token = expanding.set((*expanding.get(), schema))
        try:
            with Activation(place_of(tensors[0])):
                return self._fit(self.function(named), tensors)
        finally:
            expanding.reset(token)

    def _fit(self, result: Any, tensors: Sequence[WrapperTensor]) -> Any:
        """Give the results the dtypes, strides and aliasing that the kernel's would have."""
        slots = tree_leaves(self.prediction.result)
        values, outputs = tree_leaves(result), {}
        taken = {tensor._ref.storage for tensor in tensors}
        for slot, value in zip(slots, values, strict=self.prediction.result is not None):
            if not isinstance(slot, Slot):
                continue
            if slot.is_operand:
                if value is not tensors[slot.position]:
                    tensors[slot.position].copy_(value)
                continue
            outputs[slot.position] = _as_predicted(
                value, self.prediction.outputs[slot.position].spec, taken
            )
        return assemble(self.prediction.result, outputs, tensors)  # type: ignore[arg-type]


def _as_predicted(value: Any, spec: Spec, taken: set[Any]) -> Any:
    if value is None:
        return torch.zeros(spec.shape, dtype=spec.dtype, device=spec.device)
    if tuple(value.shape) != spec.shape:
        raise RuntimeError(f"a sharding rule gave {list(value.shape)} where {spec} was due")
    value = value.to(spec.dtype)
    ref = value._ref
    if ref.storage in taken or not (ref.spec.same_layout(spec) and ref.covers_storage):
        strides = spec.strides if spec.dense else None
        goal = Spec(spec.shape, strides, spec.dtype, spec.device).with_sharding(ref.spec.sharding)
        value = moved(value, goal, None)
    taken.add(value._ref.storage)
    return value


@dataclass
class OneByOne(Fallback):
    """Run a foreach operator on each position of its lists alone."""

    length: int

    def run(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], tensors: Sequence[WrapperTensor]
    ) -> Any:
        results = []
        for at in range(self.length):
            named = {name: position(value, at) for name, value in kwargs.items()}
            results.append(self.schema.op(*(position(value, at) for value in args), **named))
        if isinstance(results[0], tuple):
            return tuple([item for (item,) in column] for column in zip(*results, strict=True))
        return None if results[0] is None else [item for (item,) in results]


def takes_lists(schema: Schema) -> bool:
    return schema.name.startswith(("_foreach_", "_fused_"))


def write_in_turn(
    schema: Schema,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    targets: Sequence[WrapperTensor],
) -> Any:
    """Run a call that writes several tensors, some of them in mirrors.

    Passing one write on outdates the base's other mirrors, so each must be passed on before the
    next is made.
    """
    if isinstance(args[0], list | tuple) and len(args[0]) > 1 and takes_lists(schema):
        return OneByOne(schema, len(args[0])).run(args, kwargs, targets)
    copies = {id(target): target.clone() for target in targets}
    originals = {id(copies[id(target)]): target for target in targets}
    args, kwargs = tree_map_only(
        WrapperTensor, lambda t: copies.get(id(t), t), (args, dict(kwargs))
    )
    result = schema.op(*args, **kwargs)
    for target in originals.values():
        _copy_back(target, copies[id(target)], str(schema))  # type: ignore[arg-type]
    return tree_map_only(WrapperTensor, lambda t: originals.get(id(t), t), result)


def position(value: Any, at: int) -> Any:
    return value[at : at + 1] if isinstance(value, list | tuple) else value
