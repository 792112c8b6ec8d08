"""Bind an operator's template to a function of one command.

The first run is checked against the prediction. Metadata decides the outcome, so if that run
conforms, later ones are a single generated line: ``v[c[1]] = op(v[c[2]], v[c[3]])``.
"""

from __future__ import annotations

import contextlib
import functools
import keyword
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
from regent._worker.shortcuts import binding_for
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

    def rehearse(self, command: Command) -> None:
        """The first run of a recording is about to run `command`. Later runs should be quick."""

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
    #: Whether a run has shown that its results are as predicted.
    is_proven = False
    #: The quickest function that makes the call, once `rehearse` has looked for one.
    _direct: Callable[..., Any] | None = None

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
            self.is_proven = True
            self.run = self._compile(self._targets(_own_field) + "{}")  # type: ignore[method-assign, assignment]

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

    def _targets(self, field: Callable[[int, int | None], str]) -> str:
        single = len(self.template.outputs) == 1

        def target(node: Any) -> str:
            if isinstance(node, Slot):
                return (
                    "_" if node.is_operand else f"v[{field(1, None if single else node.position)}]"
                )
            if isinstance(node, list | tuple):
                return f"[{', '.join(map(target, node))}]"
            return "_"

        return f"{target(self.template.result)} = " if self.template.outputs else ""

    def _expression(
        self, function: Any, field: Callable[[int, int | None], str], constant: Callable[[Any], str]
    ) -> str:
        """The call as code. `field` gives that of a command's element, or of one inside it."""
        template = self.template

        def text(node: Any) -> str:
            if isinstance(node, Hole) and node.is_tensor:
                cast = f".to({constant(template.promote)})" if template.promote else ""
                return f"v[{field(2 + node.position, None)}]{cast}"
            if isinstance(node, Hole):
                return field(2 + template.operand_count + node.position, None)
            if isinstance(node, list | tuple) and any(isinstance(item, Hole) for item in node):
                return f"[{', '.join(map(text, node))}]"
            return constant(node)

        arguments = [field(-1, None)] if template.seeding is not None else []
        arguments += map(text, template.args)
        for name, value in template.kwargs.items():
            is_word = name.isidentifier() and not keyword.iskeyword(name)
            arguments.append(
                f"{name}={text(value)}" if is_word else f"**{{{name!r}: {text(value)}}}"
            )
        return f"{constant(function)}({', '.join(arguments)})"

    def _compile(self, statement: str, function: Any = None) -> Callable[[Command], Any]:
        """Constants are passed by name, so only positions and argument names become code."""
        scope: dict[str, Any] = {"v": self.values.by_id}

        def constant(value: Any) -> str:
            scope[name := f"k{len(scope)}"] = value
            return name

        call = self._expression(function or self._function(), _own_field, constant)
        exec(_code(f"def run(c): {statement.format(call)}"), scope)
        return scope.pop("run")

    def rehearse(self, command: Command) -> None:
        if self._direct is None:
            with contextlib.suppress(Exception):  # The run itself is about to say what is wrong.
                _ = self._call
                self._direct = function = self._function()
                op = resolve_op(self.template.name)
                if function is torch_private.fast_callable(op):
                    find = self._compile("return {}", lambda *a, **k: binding_for(op, a, k))
                    self._direct = find(command)

    def statement(
        self, command: Command, scalar: Callable[[Any], str], constant: Callable[[Any], str]
    ) -> str:
        """One line of code that runs `command`, without looking at it again."""

        def field(index: int, inner: int | None) -> str:
            return scalar(command[index] if inner is None else command[index][inner])

        function = self._direct or self._function()
        return self._targets(field) + self._expression(function, field, constant)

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


def _own_field(index: int, inner: int | None) -> str:
    return f"c[{index}]" if inner is None else f"c[{index}][{inner}]"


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
