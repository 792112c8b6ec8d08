"""Bind an operator's template to a function of one command.

The first run is checked against the prediction. Metadata decides the outcome, so if that run
conforms, later ones are a single generated line: ``v[c[1]] = op(v[c[2]], v[c[3]])``.
"""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch

from regent._base import torch_private
from regent._base.torch_private import Op, tree_leaves
from regent._rules.inference import Slot
from regent._rules.outputs import byte_offset
from regent._rules.templates import Hole, OpTemplate, Template
from regent._worker.conform import conform
from regent._worker.seeding import draw
from regent._worker.values import Values

Command = tuple[Any, ...]


class Bound:
    """A template, ready to run."""

    #: Whether peers wait for this rank to run it, even on placeholders.
    communicates = False

    def __init__(self, template: Template, values: Values, worker: int) -> None:
        self.template = template
        self.values = values
        self.worker = worker

    def run(self, command: Command) -> None:
        raise NotImplementedError

    def operands(self, command: Command) -> list[torch.Tensor]:
        return self.values.get(command[2 : 2 + self.template.operand_count])

    def output_ids(self, command: Command) -> Sequence[int]:
        return (command[1],) if len(self.template.outputs) == 1 else command[1]

    def stand_in(self, command: Command) -> None:
        """Leave placeholders where running the command would have left results."""
        operands = self.operands(command)
        self.values.stand_in(self.output_ids(command), self.template.outputs, operands)
        self.values.poison(operands[index] for index in self.template.writes)


class BoundOp(Bound):
    template: OpTemplate

    def run(self, command: Command) -> None:
        """The checked run, which replaces itself once the results are known to conform."""
        result = self._call(command)
        template, operands = self.template, self.operands(command)
        tensors, expected = [], list(template.outputs)
        if expected:
            pairs = zip(tree_leaves(template.result), tree_leaves(result), strict=True)
            tensors = [t for slot, t in pairs if isinstance(slot, Slot) and not slot.is_operand]
        absent = [index for index, tensor in enumerate(tensors) if tensor is None]
        for index in absent:  # Some kernels skip an output that their shape function reports.
            tensors[index] = expected[index].spec.empty().zero_()
        results, conformed = self._conform(tensors, operands)
        self.values.store(self.output_ids(command), results)
        if conformed and not absent:
            self.run = self._compile(f"{self._targets()}{{}}")  # type: ignore[method-assign, assignment]

    def _conform(
        self, tensors: list[torch.Tensor], operands: Sequence[torch.Tensor]
    ) -> tuple[Sequence[torch.Tensor], bool]:
        expected = list(self.template.outputs)
        for index, output in enumerate(expected):
            if output.storage < len(operands):  # A runtime index may have moved the view.
                offset = byte_offset(tensors[index]) - byte_offset(operands[output.storage])
                expected[index] = output._replace(offset=offset)
        return conform(tensors, expected, operands)

    def _prepare(self) -> None:
        """Adapt the template to this rank."""

    @functools.cached_property
    def _call(self) -> Callable[[Command], Any]:
        self._prepare()
        return self._compile("return {}")

    def _targets(self) -> str:
        single = len(self.template.outputs) == 1

        def target(node: Any) -> str:
            if isinstance(node, Slot):
                if node.is_operand:
                    return "_"
                return "v[c[1]]" if single else f"v[c[1][{node.position}]]"
            if isinstance(node, list | tuple):
                return f"[{', '.join(map(target, node))}]"
            return "_"

        return f"{target(self.template.result)} = " if self.template.outputs else ""

    def _compile(self, statement: str) -> Callable[[Command], Any]:
        """Constants are passed by name, so only positions and argument names become code."""
        template = self.template
        scope: dict[str, Any] = {"v": self.values.by_id, "op": self._function()}

        def text(node: Any) -> str:
            if isinstance(node, Hole) and node.is_tensor:
                return f"v[c[{2 + node.position}]]" + (cast if template.promote else "")
            if isinstance(node, Hole):
                return f"c[{2 + template.operand_count + node.position}]"
            if isinstance(node, list | tuple) and any(isinstance(item, Hole) for item in node):
                return f"[{', '.join(map(text, node))}]"
            scope[name := f"k{len(scope)}"] = node
            return name

        cast = f".to({text(template.promote)})"
        arguments = ["c[-1]"] * (template.seeding is not None)
        arguments += map(text, template.args)
        if template.kwargs:
            pairs = (f"{name!r}: {text(value)}" for name, value in template.kwargs.items())
            arguments.append(f"**{{{', '.join(pairs)}}}")
        call = f"op({', '.join(arguments)})"
        exec(_code(f"def run(c): {statement.format(call)}"), scope)
        return scope.pop("run")

    def _function(self) -> Callable[..., Any]:
        template = self.template
        if template.body is not None:
            return pickle.loads(template.body)
        op = resolve_op(template.name)
        if template.seeding is None:
            return torch_private.fast_callable(op)
        offset = template.seeding.offset(self.worker)
        generators: dict[torch.device, torch.Generator] = {}

        def seeded(seed: int, *args: Any, **kwargs: Any) -> Any:
            device = template.outputs[0].spec.device if template.outputs else _device(args, kwargs)
            if device not in generators:
                generators[device] = torch.Generator(device)
            return draw(op, args, kwargs, generators[device].manual_seed(seed ^ offset))

        return seeded


def _device(args: Sequence[Any], kwargs: dict[str, Any]) -> torch.device:
    return next(a.device for a in (*args, *kwargs.values()) if isinstance(a, torch.Tensor))


@functools.lru_cache(maxsize=4096)
def _code(source: str) -> Any:
    return compile(source, "<operator>", "exec")


def resolve_op(name: str) -> Op:
    try:
        return functools.reduce(getattr, name.split("."), torch.ops)  # type: ignore[arg-type]
    except AttributeError:
        raise LookupError(
            f"this worker has no operator {name}. Import the module that defines it on the "
            "workers first, from a remote function."
        ) from None
