"""``local_map``: a function that is checked locally, between declared types."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from regent._common.errors import SpmdTypeError
from regent._ir.axis_types import AxisType
from regent._spmd import type_annotations
from regent._spmd.adapters import is_remote, tensors_in
from regent._spmd.context import checker, enforcing, override
from regent._spmd.debug import declared_types, replicas
from regent._spmd.type_annotations import PartitionSpec, SpmdType
from regent._typecheck.operands import CheckMode

T = TypeVar("T")
Params = ParamSpec("Params")


class _Infer:
    """As ``in_types``: assert nothing about the arguments."""

    def __repr__(self) -> str:
        return "Infer"


Infer = _Infer()


def _as_leaf(spec: object) -> tuple[object, ...] | None:
    """The arguments for `assert_type`, if `spec` describes one tensor."""
    if isinstance(spec, PartitionSpec | SpmdType | AxisType):
        return (spec,)
    if isinstance(spec, Mapping) and all(hasattr(t, "backward_type") for t in spec.values()):
        return (spec,)
    if type(spec) is not tuple or len(spec) != 2 or not isinstance(spec[0], Mapping):
        return None
    return spec if isinstance(spec[1], PartitionSpec | None) else None


def _paired(value: object, spec: Any, path: str) -> Iterator[tuple[Tensor, tuple[object, ...]]]:
    """The value decides how to read a spec, since a pair can be one leaf or two."""
    if spec is Infer:
        raise SpmdTypeError(f"{path} is Infer, which can only stand for all of in_types")
    if isinstance(value, Tensor):
        if (leaf := _as_leaf(spec)) is None:
            raise SpmdTypeError(f"{path} is {spec!r}, which does not describe the tensor there")
        yield value, leaf
    elif isinstance(value, Mapping) and isinstance(spec, Mapping) and value.keys() == spec.keys():
        for key in value:
            yield from _paired(value[key], spec[key], f"{path}[{key!r}]")
    elif isinstance(value, list | tuple) and type(spec) in (list, tuple, type(value)):
        if len(spec) != len(value):
            raise SpmdTypeError(f"{path} has {len(spec)} entries, for {len(value)} values")
        for index, (item, entry) in enumerate(zip(value, spec, strict=True)):
            yield from _paired(item, entry, f"{path}[{index}]")
    elif spec is not None or tensors_in(value):
        raise SpmdTypeError(f"{path} is {spec!r}, which does not describe {type(value).__name__}")


def check_tree(value: object, spec: object, what: str, trusted: bool = False) -> None:
    """Assert `spec` of the tensors in `value`. If `trusted`, overwrite what they have."""
    is_checked = checker.checking or any(map(is_remote, tensors_in(value)))
    if spec is Infer or not is_checked or checker.check_mode is CheckMode.UNCHECKED:
        return
    for tensor, types in list(_paired(value, spec, what)):
        stated = type_annotations.stated(tensor, types)
        if trusted:
            type_annotations.overwrite(tensor, stated, "declares it")
            replicas.check(tensor, what)
        else:
            type_annotations.declare(tensor, stated, what)


def local_map(
    *, in_types: object = Infer, out_types: object
) -> Callable[[Callable[Params, T]], Callable[Params, T]]:
    """A decorator: assert the arguments' types, check the body locally, and assert the results'.

    Each of the two mirrors its values' structure. A tensor is described by ``{axis: type}``, a
    `PartitionSpec` or a pair of both, and anything else by None. Debug mode tests the types.
    """
    if out_types is Infer:
        raise SpmdTypeError("out_types must be given: local checking cannot infer a spec")

    def decorate(function: Callable[Params, T]) -> Callable[Params, T]:
        def locally(*args: Params.args, **kwargs: Params.kwargs) -> T:
            with override(is_global=False):
                result = function(*args, **kwargs)
                check_tree(result, out_types, "out_types")
            return result

        @functools.wraps(function)
        def mapped(*args: Params.args, **kwargs: Params.kwargs) -> T:
            if torch.compiler.is_compiling():
                return function(*args, **kwargs)
            check_tree(args, in_types, "in_types")
            if checker.debug and enforcing():
                name = getattr(function, "__name__", "local_map")
                names = {id(arg): f"argument {at}" for at, arg in enumerate(args)}
                names |= {id(arg): key for key, arg in kwargs.items()}
                return declared_types.verified(name, locally, function, args, kwargs, names)
            return locally(*args, **kwargs)

        return mapped

    return decorate
