"""What has to be checked of a whole PyTorch call, which its operators alone do not show."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from regent._common.errors import SpmdTypeError
from regent._ir.types import AxisTypes, V, widest
from regent._spmd import labels, meta_trace, numbers, operators, registry, reports
from regent._spmd.ambient import changed, enforcing, here, unchecked
from regent._spmd.composites import CORRECTIONS
from regent._spmd.numbers import Scalar, live
from regent._spmd.plain import PLAIN
from regent._spmd.quoting import is_library
from regent._spmd.settings import setting_of
from regent._torch import tree_leaves
from regent._typecheck import partitions
from regent._typecheck.operands import Violation

_READS = {
    *(Tensor.item, Tensor.tolist, Tensor.__bool__, Tensor.__int__, Tensor.__index__),
    *(Tensor.__float__, Tensor.__complex__, Tensor.is_nonzero, torch.is_nonzero),
}
#: These compute nothing. A deep copy takes its label along as an attribute.
_UNCHECKED = {Tensor.__format__, Tensor.__deepcopy__}
_SET_DATA = vars(Tensor.__base__)["data"].__set__
#: These read the tensors in a list where no mode sees it.
_FROM_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_SPECIAL = {*_READS, *_UNCHECKED, *_FROM_LISTS, _SET_DATA}
_GLOBAL = {*CORRECTIONS, *meta_trace.FLATTENING}


class CallMode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            if func in _GLOBAL and here.is_global and here.checking and enforcing():
                result = _globally(func, args, kwargs or {})
            elif live.count or registry.unchecked_code or func in _SPECIAL:
                result = _carefully(func, args, kwargs or {})
            else:
                result = func(*args, **kwargs) if kwargs else func(*args)
            if operators.unsettled:
                _settle(func, (args, kwargs), result)
        except SpmdTypeError as failure:
            raise reports.without_frames(failure) if _is_ours(failure) else failure  # noqa: B904
        except numbers.ReadAsNumber as read:
            axis_types = widest([here.numbers, read.types])
        else:
            return result
        with changed(numbers=axis_types):
            return self.__torch_function__(func, types, args, kwargs)


numbers.catchers.add(CallMode.__torch_function__.__code__)


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Have this thread's calls and operators seen, if they are not already."""
    if PLAIN.tracks_backward():
        yield
    else:
        with CallMode(), operators.OperatorMode():
            yield


def _is_ours(failure: BaseException) -> bool:
    """Whether no frame of the script's lies below, as one of a backward hook would."""
    step = failure.__traceback__
    while step and is_library(step.tb_frame):
        step = step.tb_next
    return step is None


def _globally(func: Any, args: Any, kwargs: Any) -> Any:
    """For the calls about whose shards the operators say too little."""
    if registry.unchecked_code and _inside_unchecked_code():
        return _carefully(func, args, kwargs)
    if func in meta_trace.FLATTENING:
        return _carefully(functools.partial(meta_trace.call, func), args, kwargs)
    result = _carefully(func, args, kwargs)
    if setting_of(result).is_typed(result):
        CORRECTIONS[func](result, *args, **kwargs)
        _settle(func, (args, kwargs), result)
    return result


def _carefully(func: Any, args: Any, kwargs: Any) -> Any:
    if not (here.checking and enforcing()):
        return func(*args, **kwargs)
    if func == _SET_DATA and setting_of(args[0]) is PLAIN:
        return _set_data(*args)
    if func in _UNCHECKED or (registry.unchecked_code and _inside_unchecked_code()):
        with unchecked():
            return func(*args, **kwargs)
    if func in _READS and setting_of(args[0]) is PLAIN and (label := labels.existing(args[0])):
        asker = sys._getframe(2)
        if label.storage.types.partial or not is_library(asker):
            return numbers.read(func, args[0], label.storage.types)
    leaves = numbers.given((args, kwargs)) if live.count else ()
    typed = [leaf.types for leaf in leaves if isinstance(leaf, Scalar)]
    if func in _FROM_LISTS:
        lists = [value for value in (*args, *kwargs.values()) if isinstance(value, list | tuple)]
        typed += _listed(func, lists)
    if not typed:
        return func(*args, **kwargs)
    with changed(numbers=widest([here.numbers, *typed])):
        return func(*args, **kwargs)


def _listed(func: Any, items: Sequence[Any]) -> Iterator[AxisTypes]:
    """The types of the numbers that `func` reads from the tensors in its lists."""
    if set(map(type, items)) <= {int, float, bool}:  # Such a list may be long.
        return
    for item in items:
        if isinstance(item, list | tuple):
            yield from _listed(func, item)
        elif isinstance(item, Tensor) and setting_of(item) is PLAIN and PLAIN.is_typed(item):
            types = PLAIN.typed(item).types
            if types.partial:
                raise numbers.partial_read(item, types, func.__name__)
            if types.axes(V):
                yield numbers.varying(types)


def _set_data(tensor: Tensor, data: Tensor) -> None:
    """``tensor.data = data`` makes it another view of that memory."""
    _SET_DATA(tensor, data)
    if (label := labels.existing(data)) and label.storage.types.by_axis:
        labels.attach(tensor, label.storage, label.partition)


def _inside_unchecked_code() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code not in registry.unchecked_code:
        frame = frame.f_back
    return frame is not None


def _settle(func: Any, args: Any, result: Any) -> None:
    """A composite may flatten shards behind another dimension on its way, but not for good."""
    operators.unsettled.clear()
    for output in tree_leaves(result):
        if isinstance(output, Tensor) and setting_of(output).is_typed(output):
            label = setting_of(output).label(output)
            try:
                label.partition = partitions.settled(label.partition)
            except Violation as violation:
                tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
                raise reports.error(violation, getattr(func, "__name__", "call"), tensors) from None
