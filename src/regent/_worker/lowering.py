"""Write a run of operators as one function of tensors, which ``torch.compile`` can trace.

No number that changes is built into it, or it would be compiled again and again:

- A random operator draws before the function is called, with its usual kernel and seed. So the
  values are those that it has without a compiler, and the function only takes them in.
- Changing scalars arrive in one tensor. Operators take numbers, so formulas stand in for them.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regent._ir.outputs import Output
from regent._ir.specs import Spec
from regent._ir.templates import Hole
from regent._ir.writes import schema_of
from regent._protocol.messages import SeedSlot
from regent._worker.binding import LOCAL, BoundOp, Command, Scope, bound_for, resolve_op
from regent._worker.python_api import Kernel
from regent._worker.values import Values

TensorFunction = Callable[..., Sequence[Tensor]]

#: Their results depend on where in its storage a tensor lies, which a compiler may change.
_READ_STORAGE = ("aten.as_strided", "aten._reshape_alias", "aten.set", "aten.resize")
_DROPOUT = "aten.native_dropout.default"
#: What optimizers and schedules do with their changing scalars.
_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "add": lambda x, y, alpha=1: x + y * alpha,
    "sub": lambda x, y, alpha=1: x - y * alpha,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "addcmul": lambda x, y, z, value=1: x + value * y * z,
    "addcdiv": lambda x, y, z, value=1: x + value * y / z,
    "lerp": torch.lerp,
}


class FusibleOperator(NamedTuple):
    bound: BoundOp
    command: Command
    operands: Sequence[int]
    outputs: Sequence[int]
    #: Of its operands and then its outputs.
    specs: Sequence[Spec]
    is_view: bool
    #: What the function calls. None for a draw.
    kernel: Kernel | None


def fusible(command: object, values: Values) -> FusibleOperator | None:
    """`command`, if a run can hold it."""
    if type(command) is not tuple:
        return None
    bound = bound_for(command, values)
    if not (isinstance(bound, BoundOp) and bound.is_proven):
        return None
    template, count = bound.template, bound.template.operand_count
    if not template.name.startswith("aten.") or template.name.startswith(_READ_STORAGE):
        return None
    schema = schema_of(resolve_op(template.name))
    if schema.out_names or schema.changes_view or not (template.outputs or template.writes):
        return None
    specs = [*bound.operand_specs, *(output.spec for output in template.outputs)]
    if len(bound.operand_specs) != count or any(spec.conj or spec.neg for spec in specs):
        return None
    is_view = not template.writes and all(output.storage < count for output in template.outputs)
    is_fresh = all(
        output == Output(output.spec, storage, 0, output.spec.nbytes) and output.spec.dense
        for storage, output in enumerate(template.outputs, count)
    )
    if not (is_view or is_fresh):
        return None
    kernel: Kernel | None = bound.op
    if template.seeding is not None:
        is_noise = not template.reads and len(template.outputs) + len(template.writes) == 1
        if not (is_noise or template.name == _DROPOUT):
            return None
    else:
        if kernel is not None and SeedSlot in map(type, command):
            kernel = _formula(bound, specs)
        if kernel is None:
            return None
    operands, outputs = bound.operand_ids(command), bound.output_ids(command)
    return FusibleOperator(bound, command, operands, outputs, specs, is_view, kernel)


def _formula(bound: BoundOp, specs: Sequence[Spec]) -> Kernel | None:
    """A function that does what `bound` does, and takes its scalars as tensors."""
    template, dtype, device = bound.template, specs[0].dtype, specs[0].device
    name = template.name.split(".")[1]
    formula = _FORMULAS.get(name.removeprefix("_foreach_").removesuffix("_"))
    if formula is None or "rounding_mode" in template.kwargs or not dtype.is_floating_point:
        return None
    if any((spec.dtype, spec.device) != (dtype, device) for spec in specs):
        return None
    if isinstance(first := template.args[0], Hole) and not first.is_tensor:
        return None
    in_place, precise = name.endswith("_"), torch.promote_types(dtype, torch.float32)

    def widened(value: object) -> object:
        return value.to(device, precise) if isinstance(value, Tensor) else value

    def one(x: Tensor, *args: object, **kwargs: object) -> Tensor:
        result = formula(*map(widened, (x, *args)), **{k: widened(v) for k, v in kwargs.items()})
        return x.copy_(result) if in_place else result.to(dtype)

    def each(*args: Any, **kwargs: Any) -> list[Tensor]:
        return [
            one(*[arg[at] if isinstance(arg, list) else arg for arg in args], **kwargs)
            for at in range(len(args[0]))
        ]

    return each if name.startswith("_foreach_") else one


class Lowered:
    """`function` takes the tensors `inputs`, then `extras`, and returns the tensors `results`."""

    def __init__(
        self, operators: Sequence[FusibleOperator], inputs: Sequence[int], results: Sequence[int]
    ) -> None:
        ids = [*inputs, *(id_ for operator in operators for id_ in operator.outputs)]
        self._numbers = {id_: number for number, id_ in enumerate(ids)}
        self._scope = Scope()
        self._draws: list[FusibleOperator] = []
        #: The slots of the scalars that formulas take, and where they are needed.
        self._slots: list[int] = []
        self._device: torch.device | None = None
        self._key: list[Hashable] = []
        statements = [*map(self._statement, operators)]

        lines, needed = [f"return ({self._names(results)})"], set(results)
        for operator, statement in zip(reversed(operators), reversed(statements), strict=True):
            mentioned = dict.fromkeys([*operator.operands, *operator.outputs])
            if finished := [id_ for id_ in mentioned if id_ not in needed]:
                lines.append(f"del {self._names(finished)}")
            needed.update(finished)
            lines.append(statement)
        extras = [f"drawn{at}" for at in range(len(self._draws))] + ["seeds"] * bool(self._slots)
        source = "\n ".join([f"def run({self._names(inputs)}{', '.join(extras)}):", *lines[::-1]])
        self.function: TensorFunction = self._scope.define(compile(source, "<recording>", "exec"))
        #: Equal for runs that differ only in their tensors, such as those of identical layers.
        self.key = (source, *self._key)

    def extras(self, scalars: Sequence[Any]) -> list[Tensor]:
        extras = [_draw(operator, scalars) for operator in self._draws]
        if self._slots:
            values = torch.tensor([scalars[slot] for slot in self._slots], dtype=torch.float64)
            extras.append(values.to(self._device, non_blocking=True))
        return extras

    def _names(self, ids: Sequence[int]) -> str:
        return "".join(LOCAL.format(self._numbers[id_]) + ", " for id_ in ids)

    def _statement(self, operator: FusibleOperator) -> str:
        self._key.append(bound := operator.bound)
        if operator.kernel is None:
            return self._take_draw(operator)
        scalars = list(operator.command[2 + len(operator.operands) :])
        for at, scalar in enumerate(scalars):
            if type(scalar) is SeedSlot:
                scalars[at], self._device = SeedSlot(len(self._slots)), operator.specs[0].device
                self._slots.append(scalar.slot)
        self._key.append(repr(scalars))
        command = bound.renamed(operator.command, self._numbers, scalars)
        return bound.local_statement(command, self._scope, operator.kernel)

    def _take_draw(self, operator: FusibleOperator) -> str:
        template, drawn = operator.bound.template, f"drawn{len(self._draws)}"
        self._draws.append(operator)
        ids = itertools.chain(operator.operands, operator.outputs)
        names = [LOCAL.format(self._numbers[id_]) for id_ in ids]
        if template.name == _DROPOUT:
            (x, output, mask), keep = names, 1 - template.args[1]
            scale = self._scope.constant(1 / keep if keep else 0.0)
            return f"{output}, {mask} = {x} * {drawn} * {scale}, {drawn}.clone()"
        if template.writes:
            return f"{names[template.writes[0]]}.copy_({drawn})"
        return f"{names[-1]} = {drawn}.clone()"


def _draw(operator: FusibleOperator, scalars: Sequence[Any]) -> Tensor:
    """The noise, or the mask. It depends on no operand's values, so blanks stand in for those."""
    bound, count = operator.bound, len(operator.operands)
    blanks = [spec.empty() for spec in operator.specs[:count]]
    own = [scalars[s.slot] if type(s) is SeedSlot else s for s in operator.command[2 + count :]]
    result = bound.evaluate(blanks, own)
    if bound.template.writes:
        return blanks[bound.template.writes[0]]
    return result[1] if bound.template.name == _DROPOUT else result
