"""What an operator does to its arguments, read from its schema and a few corrections."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import torch

from regent import _torch
from regent._torch import Op

T = TypeVar("T")
#: An operator's arguments, as the dispatcher passes them.
Args: TypeAlias = Sequence[object]
Kwargs: TypeAlias = Mapping[str, object]
#: All of them by name, for code that knows the operator and so their types.
NamedArgs: TypeAlias = dict[str, Any]

#: Operators that update running statistics without saying so, and the flag that makes them.
_UPDATES_STATISTICS = {
    "native_batch_norm": "training",
    "cudnn_batch_norm": "training",
    "miopen_batch_norm": "training",
    "batch_norm_update_stats": None,
    "batch_norm_gather_stats": None,
    "batch_norm_gather_stats_with_counts": None,
}

#: In-place operators whose result does not depend on what the target held.
_OVERWRITES = {
    *("copy_", "zero_", "fill_", "_foreach_copy_", "_foreach_zero_"),
    *("normal_", "uniform_", "random_", "bernoulli_", "exponential_"),
    *("cauchy_", "log_normal_", "geometric_"),
}

#: With pointwise and foreach operators, those whose scalars never decide a shape or dtype.
_PARTIAL_FILLS = {"masked_fill", "masked_fill_", "index_fill", "index_fill_"}
_FILLS = {"fill", "fill_", "full", "full_like", "new_full", "scalar_tensor", *_PARTIAL_FILLS}
_OPTIMIZERS = ("_fused_adam", "_fused_sgd", "_fused_adagrad")
_NUMBER_TYPES = {"Tensor", "number", "Optional[number]", "List[number]", "float"}

#: Indices that only move a view's storage offset. The dispatcher checks their bounds.
_OFFSET_ARGUMENTS = {
    "select": {"index"},
    "slice": {"start", "end"},
    "as_strided": {"storage_offset"},
    "select_backward": {"index"},
}


def functional_name(name: str) -> str:
    return name if name.endswith("__") else name.removesuffix("_")


class Schema:
    """The facts about one operator that do not depend on a call's arguments."""

    def __init__(self, op: Op) -> None:
        schema = _torch.schema(op)
        self.op, self._title = op, str(op)
        self.name: str = schema.name.removeprefix("aten::")
        #: Without the trailing underscore of an in-place operator.
        self.functional_name = functional_name(self.name)
        self.is_aten = op.namespace == "aten"
        self.arguments: list[Any] = schema.arguments
        self.returns: list[torch.Argument] = schema.returns
        #: The names of its ``out=`` arguments.
        self.out_names: list[str] = [a.name for a in self.arguments if a.is_out]
        #: Whether it returns nothing but the arguments that it writes.
        self.returns_operands = all(r.alias_info and r.alias_info.is_write for r in self.returns)
        self._mutable = [a.name for a in self.arguments if a.alias_info and a.alias_info.is_write]
        self.may_write = self.name in _UPDATES_STATISTICS or bool(self._mutable)
        self.takes_tensors = any("Tensor" in str(argument.type) for argument in self.arguments)
        self.composite = _torch.is_composite(op)
        self.random = torch.Tag.nondeterministic_seeded in op.tags
        #: Whether its tensor argument serves only as a pattern of shape and dtype.
        self.ignores_values = self.name.endswith("_like") or self.name.startswith("new_")
        words = set(self.name.split("_") if self.is_aten else ())
        self.leaves_empty = "empty" in words
        #: Whether its result is zeros or uninitialised.
        self.makes_blank = not words.isdisjoint(("empty", "zero", "zeros"))
        #: Whether it replaces some elements by its ``value``, which is linear if that is zero.
        self.fills_part = self.name in _PARTIAL_FILLS
        #: Whether it changes the shape or the storage of its first argument, and no value.
        self.changes_view = torch.Tag.inplace_view in op.tags
        self.is_view = op.is_view or self.changes_view
        #: Whether each position of its lists is a call of its own.
        self.by_position = self.name.startswith(("_foreach_", *_OPTIMIZERS))
        self.pointwise = self.name.startswith("_foreach_") or self._is_pointwise()
        #: By name and by position: whether a number given there travels with each call
        #: instead of being part of the plan.
        self.runtime_names = {arg.name: self._is_runtime(arg) for arg in self.arguments}
        self.runtime = tuple(self.runtime_names.values())

    def __repr__(self) -> str:
        return self._title

    def __reduce__(self) -> tuple[object, ...]:
        return _schema_named, (self._title,)

    def _is_pointwise(self) -> bool:
        """Some in-place and ``out=`` variants lack the tag that their plain form has."""
        packet = getattr(torch.ops.aten, self.name.removesuffix("_"), None)
        if not self.is_aten or packet is None:
            return False
        return any(torch.Tag.pointwise in getattr(packet, o).tags for o in packet.overloads())

    def _is_runtime(self, argument: torch.Argument) -> bool:
        if self.pointwise or self.name in _FILLS or self.name.startswith(_OPTIMIZERS):
            return str(argument.type) in _NUMBER_TYPES
        return argument.name in _OFFSET_ARGUMENTS.get(self.name, ())

    def named(self, args: Args, kwargs: Kwargs) -> NamedArgs:
        """The given arguments by name, in the order of the call."""
        return dict(zip(self.runtime_names, args, strict=False)) | dict(kwargs)

    def with_defaults(self, named: Kwargs) -> NamedArgs:
        """Every argument but the ``out=`` ones, in the schema's order."""
        return {a.name: named.get(a.name, a.default_value) for a in self.arguments if not a.is_out}

    def unnamed(self, named: Kwargs) -> tuple[Args, Kwargs]:
        """The inverse of `named`."""
        given = [a for a in self.arguments if a.name in named]
        kwargs = {a.name: named[a.name] for a in given if a.kwarg_only}
        return [named[a.name] for a in given if not a.kwarg_only], kwargs

    def operands(self, args: Args, kwargs: Kwargs) -> Iterator[tuple[str, torch.Tensor]]:
        return instances(torch.Tensor, self.named(args, kwargs))

    def call_with(self, kind: type, operands: Sequence[object], args: Args, kwargs: Kwargs) -> Any:
        """Call the operator with `operands`, in order, in place of the arguments of that `kind`."""
        feed = iter(operands)
        args, kwargs = substitute(kind, lambda _: next(feed), args, kwargs)
        return self.op(*args, **kwargs)

    def written(self, args: Args, kwargs: Kwargs) -> set[str]:
        """The names of the arguments that this call writes."""
        names = set(self._mutable)
        if self.name in _UPDATES_STATISTICS:
            flag = _UPDATES_STATISTICS[self.name]
            if flag is None or self.named(args, kwargs)[flag]:
                names |= {"running_mean", "running_var"}
        return names

    def fills_with_zero(self, args: Args, kwargs: Kwargs) -> bool:
        """Whether the ``value`` of a call that `fills_part` is the number zero."""
        value = self.named(args, kwargs)["value"]
        return isinstance(value, int | float | complex) and value == 0

    def overwrites(self, name: str) -> bool:
        """Whether a written argument's old values are irrelevant."""
        return name in self.out_names or (name == "self" and self.name in _OVERWRITES)

    def draws(self, args: Args, kwargs: Kwargs) -> bool:
        """Whether this call consumes randomness. Attention without dropout does not."""
        if not self.random:
            return False
        named = self.named(args, kwargs)
        if "dropout_p" in self.runtime_names:
            return bool(named.get("dropout_p"))
        return named.get("training", True) is not False and named.get("train") is not False


def instances(kind: type[T], named: Kwargs) -> Iterator[tuple[str, T]]:
    """Each `kind` among a call's arguments, in order, with the name of its argument."""
    for name, value in named.items():
        for item in value if isinstance(value, list | tuple) else (value,):
            if isinstance(item, kind):
                yield name, item


def substitute(
    kind: type[T], function: Callable[[T], object], args: Args, kwargs: Kwargs
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """An operator's arguments with `function` applied, in order, to each that is a `kind`.

    They nest one level at most, so this does without pytrees, at a tenth of their cost.
    """

    def one(value: object) -> object:
        if isinstance(value, kind):  # First, because a `kind` can be a named tuple.
            return function(value)
        if isinstance(value, list | tuple):
            return [function(item) if isinstance(item, kind) else item for item in value]
        return value

    return tuple(map(one, args)), {name: one(value) for name, value in kwargs.items()}


def _schema_named(title: str) -> Schema:
    return Schema(operator.attrgetter(title)(torch.ops))
