"""A `TorchFunctionMode` for what a call's operators do not show: scalars, reads, composites."""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Collection, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from regent._common.errors import SpmdTypeError
from regent._ir.axis_types import AxisTypes, V, widest
from regent._ir.schemas import Args, Kwargs
from regent._spmd import plain_types, registry, type_errors, typed_scalars
from regent._spmd.adapters import PLAIN, adapter_of, is_typed, tensors_in
from regent._spmd.checker.composite_ops import CORRECTIONS, FLATTENING, call_flattening
from regent._spmd.checker.operator_call import Function
from regent._spmd.context import checker, enforcing, override, unchecked
from regent._spmd.error_messages import is_library
from regent._spmd.typed_scalars import Scalar, live
from regent._torch import tree_leaves
from regent._typecheck import partitions
from regent._typecheck.operands import Violation

_READS = {
    *(Tensor.item, Tensor.tolist, Tensor.__bool__, Tensor.__int__, Tensor.__index__),
    *(Tensor.__float__, Tensor.__complex__, Tensor.is_nonzero, torch.is_nonzero),
    *(Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.__contains__),
    *(Tensor.equal, torch.equal, Tensor.allclose, torch.allclose),
}
#: These compute nothing. A deep copy takes its types along as an attribute.
_UNCHECKED = {Tensor.__format__, Tensor.__deepcopy__}
_SET_DATA = vars(Tensor.__base__)["data"].__set__
#: These read the tensors in a list where no mode sees it.
_FROM_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
#: These do so with the tensor that says where to cut.
_SPLITS = {torch.tensor_split, Tensor.tensor_split}
_SPECIAL = {*_READS, *_UNCHECKED, *_FROM_LISTS, *_SPLITS, _SET_DATA}
_GLOBAL = {*CORRECTIONS, *FLATTENING}


def _argument_leaves(arguments: object) -> Iterator[object]:
    """The leaves of a call's arguments, with slices taken apart."""
    for leaf in tree_leaves(arguments):
        yield from (leaf.start, leaf.stop, leaf.step) if type(leaf) is slice else (leaf,)


class ReadAsNumber(Exception):
    """PyTorch wants a number of a V argument, as in ``x[rank]``, so the call has to start again.

    It reads such arguments before it computes anything. Searching every call for them beforehand
    would slow all the others down.
    """

    def __init__(self, types: AxisTypes) -> None:
        self.types = types


class CheckerFunctionMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        try:
            if func in _GLOBAL and checker.is_global and checker.checking and enforcing():
                result = _call_composite(func, args, kwargs or {})
            elif live.count or registry.unchecked_code or func in _SPECIAL:
                result = _call_checked(func, args, kwargs or {})
            else:
                result = func(*args, **kwargs) if kwargs else func(*args)
            if checker.unsettled:
                _settle(func, (args, kwargs), result)
        except SpmdTypeError as failure:
            raise type_errors.without_frames(failure) if _is_ours(failure) else failure  # noqa: B904
        except ReadAsNumber as read:
            axis_types = widest([checker.numbers, read.types])
        else:
            return result
        with override(numbers=axis_types):
            return self.__torch_function__(func, types, args, kwargs)


def notice_read(tensor: Tensor, types: AxisTypes) -> None:
    """Raise `ReadAsNumber` if `tensor` varies, and is an argument of the call that is running."""
    if set(types.axes(V)) <= set(checker.numbers.axes(V)) or not (checker.checking and enforcing()):
        return
    # The stack has the arguments already, and recording them would slow every call down.
    frame = _innermost_frame([CheckerFunctionMode.__torch_function__.__code__])
    call = (frame.f_locals["args"], frame.f_locals["kwargs"]) if frame else ()
    if any(argument is tensor for argument in _argument_leaves(call)):
        raise ReadAsNumber(typed_scalars.varying(types))


def _is_ours(failure: BaseException) -> bool:
    """Whether no frame of the script's lies below, as one of a backward hook would."""
    return all(is_library(frame) for frame, _ in traceback.walk_tb(failure.__traceback__))


def _call_composite(func: Function, args: Args, kwargs: Kwargs) -> object:
    """In global mode, for a call whose operators lose track of its shards."""
    if _innermost_frame(registry.unchecked_code):
        return _call_checked(func, args, kwargs)
    if func in FLATTENING:
        return _call_checked(functools.partial(call_flattening, func), args, kwargs)
    result = _call_checked(func, args, kwargs)
    if is_typed(result):
        CORRECTIONS[func](result, *args, **kwargs)
        _settle(func, (args, kwargs), result)
    return result


def _call_checked(func: Function, args: Sequence[Any], kwargs: Kwargs) -> object:
    if not (checker.checking and enforcing()):
        return func(*args, **kwargs)
    if func == _SET_DATA and adapter_of(args[0]) is PLAIN:
        _set_data(*args)
        return None
    if func in _UNCHECKED or _innermost_frame(registry.unchecked_code):
        with unchecked():
            return func(*args, **kwargs)
    if func in _READS:
        plain = [t for t in tensors_in((args, kwargs)) if adapter_of(t) is PLAIN and is_typed(t)]
        is_scripts = not is_library(_caller(func))
        if is_scripts or any(PLAIN.typed(tensor).types.partial for tensor in plain):
            return typed_scalars.read(func, args, kwargs, plain)
    leaves = _argument_leaves((args, kwargs)) if live.count else ()
    typed = [leaf.types for leaf in leaves if isinstance(leaf, Scalar)]
    if func in _FROM_LISTS:
        lists = [value for value in (*args, *kwargs.values()) if isinstance(value, list | tuple)]
        typed += _listed(func, lists)
    elif func in _SPLITS:
        typed += _listed(func, [*args[1:], kwargs.get("tensor_indices_or_sections")])
    if not typed:
        return func(*args, **kwargs)
    with override(numbers=widest([checker.numbers, *typed])):
        return func(*args, **kwargs)


def _caller(func: Function) -> FrameType:
    """The frame that called `func`. One that is written in Python has frames of its own."""
    frame = _innermost_frame([func.__code__]) if hasattr(func, "__code__") else sys._getframe(2)
    assert frame is not None and frame.f_back is not None
    return frame.f_back


def _listed(func: Function, items: Sequence[object]) -> Iterator[AxisTypes]:
    """The types of the numbers that `func` reads from the tensors in its lists."""
    if set(map(type, items)) <= {int, float, bool}:  # Such a list may be long.
        return
    for item in items:
        if isinstance(item, list | tuple):
            yield from _listed(func, item)
        elif isinstance(item, Tensor) and adapter_of(item) is PLAIN and PLAIN.is_typed(item):
            types = PLAIN.typed(item).types
            if types.partial:
                raise typed_scalars.partial_read(item, types, func.__name__)
            if types.axes(V):
                yield typed_scalars.varying(types)


def _set_data(tensor: Tensor, data: Tensor) -> None:
    """``tensor.data = data`` makes it another view of that memory."""
    _SET_DATA(tensor, data)
    if (metadata := plain_types.existing(data)) and metadata.storage.types.by_axis:
        plain_types.attach(tensor, metadata.storage, metadata.partition)


def _innermost_frame(codes: Collection[CodeType]) -> FrameType | None:
    frame: FrameType | None = sys._getframe() if codes else None
    while frame is not None and frame.f_code not in codes:
        frame = frame.f_back
    return frame


def _settle(func: Function, args: object, result: object) -> None:
    """A composite may flatten shards behind another dimension on its way, but not for good."""
    checker.unsettled = False
    for output in filter(is_typed, tree_leaves(result)):
        metadata = adapter_of(output).metadata(output)
        try:
            metadata.partition = partitions.settled(metadata.partition)
        except Violation as violation:
            op = getattr(func, "__name__", "call")
            raise type_errors.error(violation, op, tensors_in(args)) from None
