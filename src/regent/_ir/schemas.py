"""What an operator does to its arguments, read from its schema and a few corrections."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from regent import _torch
from regent._torch import Op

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
_FILLS = {
    *("fill", "fill_", "full", "full_like", "new_full", "scalar_tensor"),
    *("masked_fill", "masked_fill_", "index_fill", "index_fill_"),
}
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
        self.returns: list[Any] = schema.returns
        #: Whether it returns nothing but the arguments that it writes.
        self.returns_operands = all(r.alias_info and r.alias_info.is_write for r in self.returns)
        self.may_write = self.name in _UPDATES_STATISTICS or any(
            argument.alias_info and argument.alias_info.is_write for argument in self.arguments
        )
        self.composite = _torch.is_composite(op)
        self.random = torch.Tag.nondeterministic_seeded in op.tags
        #: Whether its tensor argument serves only as a pattern of shape and dtype.
        self.ignores_values = self.name.endswith("_like") or self.name.startswith("new_")
        self.leaves_empty = self.is_aten and "empty" in self.name.split("_")
        #: Whether its result is zeros or uninitialised.
        self.makes_blank = self.leaves_empty or (
            self.is_aten and not {"zero", "zeros"}.isdisjoint(self.name.split("_"))
        )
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

    def _is_pointwise(self) -> bool:
        """Some in-place and ``out=`` variants lack the tag that their plain form has."""
        packet = getattr(torch.ops.aten, self.name.removesuffix("_"), None)
        if not self.is_aten or packet is None:
            return False
        return any(torch.Tag.pointwise in getattr(packet, o).tags for o in packet.overloads())

    def _is_runtime(self, argument: Any) -> bool:
        if self.pointwise or self.name in _FILLS or self.name.startswith(_OPTIMIZERS):
            return str(argument.type) in _NUMBER_TYPES
        return argument.name in _OFFSET_ARGUMENTS.get(self.name, ())

    def named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The given arguments by name, in the order of the call."""
        return dict(zip(self.runtime_names, args, strict=False)) | dict(kwargs)

    def operands(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Each tensor of a call, in order, with the name of its argument."""
        for name, value in self.named(args, kwargs).items():
            for item in value if isinstance(value, list | tuple) else (value,):
                if isinstance(item, torch.Tensor):
                    yield name, item

    def written(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> set[str]:
        """The names of the arguments that this call writes."""
        names = {a.name for a in self.arguments if a.alias_info and a.alias_info.is_write}
        if self.name in _UPDATES_STATISTICS:
            flag = _UPDATES_STATISTICS[self.name]
            if flag is None or self.named(args, kwargs)[flag]:
                names |= {"running_mean", "running_var"}
        return names

    def overwrites(self, name: str) -> bool:
        """Whether a written argument's old values are irrelevant."""
        is_out = any(a.name == name and a.is_out for a in self.arguments)
        return is_out or (name == "self" and self.name in _OVERWRITES)

    def draws(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether this call consumes randomness. Attention without dropout does not."""
        if not self.random:
            return False
        named = self.named(args, kwargs)
        if "dropout_p" in self.runtime_names:
            return bool(named.get("dropout_p"))
        return named.get("training", True) is not False and named.get("train") is not False


def substitute(
    kind: type, function: Callable[[Any], Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """An operator's arguments with `function` applied, in order, to each that is a `kind`.

    They nest one level at most, so this does without pytrees, at a tenth of their cost.
    """

    def one(value: Any) -> Any:
        if isinstance(value, kind):  # First, because a `kind` can be a named tuple.
            return function(value)
        if isinstance(value, list | tuple):
            return [function(item) if isinstance(item, kind) else item for item in value]
        return value

    return tuple(map(one, args)), {name: one(value) for name, value in kwargs.items()}
