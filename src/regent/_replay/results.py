"""Make, for each replay, results and gradients that are like the recorded ones.

A tensor that shares memory with another is made by the view operators that made it then, so
autograd knows it as the same view. All around the tensors is unpickled anew.
"""

from __future__ import annotations

import io
import pickle
import types
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy
import torch

from regent import _torch
from regent._replay import purity
from regent._replay.guards import Admission, memory_of
from regent._replay.recorder import Recorder, UnrepeatableError, ViewCall
from regent._spmd.adapters import SelfTypedFunction
from regent._tensor.tensor import StorageMeta, WrapperTensor, place_of, wrap


class ReplayState:
    """What one replay has so far."""

    def __init__(self, admission: Admission) -> None:
        self.objects, self.given, self.refs = admission
        self.futures: list[object] = []
        self._made: dict[int, Any] = {}

    def get(self, recipe: Recipe) -> Any:
        if (key := id(recipe)) not in self._made:
            self._made[key] = recipe(self)
        return self._made[key]


#: Makes one object. Each runs at most once in a replay, so that what was one object stays one.
Recipe: TypeAlias = Callable[[ReplayState], Any]


def _among(attribute: str, at: int) -> Recipe:
    return lambda state: getattr(state, attribute)[at]


def _from(function: Callable[[Any], object], source: Recipe) -> Recipe:
    return lambda state: function(state.get(source))


def _output(id_: int, is_inference: bool) -> Recipe:
    def make(state: ReplayState) -> WrapperTensor:
        if is_inference == torch.is_inference_mode_enabled():
            return wrap(state.refs[id_])
        with torch.inference_mode(is_inference):
            return wrap(state.refs[id_])

    return make


def _views(call: ViewCall, source: Recipe) -> Recipe:
    def make(state: ReplayState) -> Sequence[torch.Tensor]:
        tensor = state.get(source)
        with torch.set_grad_enabled(call.is_grad_enabled), place_of(tensor).stream.activate():
            return _torch.tree_leaves(call.op(tensor, *call.args, **call.kwargs))

    return make


class _Spent(SelfTypedFunction):
    """Detaching the result instead would leave its term out of a later backward, silently."""

    @staticmethod
    def forward(ctx: object, result: list[WrapperTensor], anchor: torch.Tensor) -> WrapperTensor:
        return result[0]

    @staticmethod
    def backward(ctx: object, grad: object) -> NoReturn:
        raise RuntimeError(
            "Trying to backward through the graph a second time. A compiled function has run "
            "backward from this result, which freed its graph. Pass retain_graph=True there."
        )


def _spent(tensor: WrapperTensor) -> WrapperTensor:
    with _torch.no_dispatch():
        anchor = torch.empty((), device="cpu", requires_grad=True)
    with torch.enable_grad():
        return _Spent.apply([tensor], anchor)


def _is_spent(tensor: torch.Tensor, spent: set[object]) -> bool:
    """Whether another backward from it would raise, having nowhere to go but a freed graph."""
    nodes, seen, raises = [(tensor.grad_fn, False)], set(), False
    for node, is_behind in nodes:
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable") and not is_behind:
            return False
        raises |= node in spent and _torch.saves_tensors(node)
        if not (raises and node in spent):
            nodes += [(earlier, node in spent) for earlier, _ in node.next_functions]
    return raises


class _ResultPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, recorder: Recorder) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._recorder = recorder
        fetches = [part.fetch for part in recorder.parts if part.fetch]
        self._futures = {id(future): at for at, (_, _, future) in enumerate(fetches)}
        #: What it has left out: a remote tensor, or the recipe for anything else.
        self.parts: list[Any] = []
        self._numbers: dict[int, tuple[int, object]] = {}

    def persistent_id(self, value: Any) -> int | None:
        if id(value) not in self._numbers:
            if (part := self._part(value)) is None:
                return None
            self._numbers[id(value)] = len(self.parts), value
            self.parts.append(part)
        return self._numbers[id(value)][0]

    def _part(self, value: Any) -> object:
        recorder = self._recorder
        cls: Any = type(value)
        assert recorder.walk is not None
        if value is None or cls in (bool, int, float, str, bytes, tuple):
            return None
        if (at := recorder.positions.get(id(value))) is not None:
            return _among("objects", at)
        if (at := self._futures.get(id(value))) is not None:
            return _among("futures", at)
        if issubclass(cls, WrapperTensor):
            return value
        if cls is torch.Tensor and recorder.owns(value):
            if not (value.requires_grad or _torch.shares_storage(value)):
                with _torch.no_dispatch():
                    return _from(_plain_copy, _constant(value.clone()))
        elif id(value) in recorder.walk.constants or issubclass(cls, _KEPT):
            return _constant(value)
        elif cls is types.FunctionType or cls.__module__.partition(".")[0] == "regent":
            if cls is types.FunctionType and "<" not in value.__qualname__:
                return _constant(value)  # Pickle's own helpers.
            if cls.__eq__ is not object.__eq__:
                return _constant(value)
        elif _pickles_faithfully(value):
            return None
        raise UnrepeatableError(f"returns a {cls.__name__} that a replay could not make again")


_KEPT = (type, torch.dtype, torch.device)
_PICKLING = ("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")


def _pickles_faithfully(value: object) -> bool:
    """A view would lose its base, and the script's own pickling may leave out a cache."""
    cls = type(value)
    if issubclass(cls, torch.Tensor) or (type(value) is numpy.ndarray and value.base is not None):
        return False
    codes = (getattr(getattr(cls, name, None), "__code__", None) for name in _PICKLING)
    return all(code is None or purity.is_installed(code.co_filename) for code in codes)


def _constant(value: object) -> Recipe:
    return lambda state: value


def _plain_copy(tensor: torch.Tensor) -> torch.Tensor:
    with _torch.no_dispatch():
        return tensor.clone()


class Results:
    """`outputs` are the ids of the tensors that a replay has to leave on the workers."""

    def __init__(self, recorder: Recorder, result: object) -> None:
        pickler = _ResultPickler(file := io.BytesIO(), recorder)
        try:
            pickler.dump(result)
        except UnrepeatableError:
            raise
        except Exception as error:
            raise UnrepeatableError(f"returns what cannot be copied ({error})") from None
        self._pickled = file.getvalue()
        grads = [grad for each in recorder.parts for grad in each.gradients.values()]
        tensors = [t for t in (*pickler.parts, *grads) if isinstance(t, torch.Tensor)]
        planner = _TensorRecipes(recorder, tensors)
        self._parts: list[Recipe] = [
            planner.recipe(part) if isinstance(part, torch.Tensor) else part
            for part in pickler.parts
        ]
        #: For each part, the leaves' positions with their new gradients.
        self.gradients: list[list[tuple[int, Recipe | None]]] = [
            [(at, None if g is None else planner.recipe(g)) for at, g in each.gradients.items()]
            for each in recorder.parts
        ]
        self.outputs = list(planner.outputs)

    def make(self, state: ReplayState) -> object:
        unpickler = _ResultUnpickler(io.BytesIO(self._pickled))
        unpickler.parts = [*map(state.get, self._parts)]
        return unpickler.load()


class _ResultUnpickler(pickle.Unpickler):
    parts: list[object]

    def persistent_load(self, number: int) -> object:
        return self.parts[number]


class _TensorRecipes:
    def __init__(self, recorder: Recorder, tensors: Sequence[torch.Tensor]) -> None:
        if not all(isinstance(tensor, WrapperTensor) for tensor in tensors):
            raise UnrepeatableError("leaves a gradient that is plain or sparse")
        self._recorder, self._given = recorder, recorder.given
        self._recipes = {id(g.tensor): _among("given", at) for at, g in enumerate(self._given)}
        self._owners: dict[int, list[WrapperTensor]] = {}
        for given in self._given:
            self._owners.setdefault(given.ref.id, []).append(given.tensor)
        distinct: dict[int, Any] = {id(tensor): tensor for tensor in tensors}
        self._sharers = Counter(memory_of(t._ref.storage) for t in distinct.values())
        #: The recipe for each output, by id, and for memory that is shared, the output that has it.
        self.outputs: dict[int, Recipe] = {}
        self._roots: dict[StorageMeta, int] = {}
        #: By autograd's base and the id that it has or views.
        self._views: dict[tuple[int, object], Recipe] = {}

    def recipe(self, tensor: Any) -> Recipe:
        if id(tensor) not in self._recipes:
            storage = tensor._ref.storage
            memory = memory_of(storage)
            is_own = memory in self._recorder.storages
            if tensor.requires_grad and not _is_spent(tensor, self._recorder.spent):
                raise UnrepeatableError("returns a tensor that can be differentiated from outside")
            if storage.state.dropped_at or storage.state.read_only or tensor.retains_grad:
                raise UnrepeatableError("returns a tensor that is dropped, lent or read-only")
            if vars(tensor).keys() - {"_ref"}:
                raise UnrepeatableError("returns a tensor with attributes")
            if is_own and self._sharers[memory] == 1:
                recipe = self._output(tensor._ref.id, tensor)
            else:
                recipe = self._alias(tensor, memory if is_own else None)
            if tensor.requires_grad:
                if not is_own:
                    raise UnrepeatableError("returns a view that requires a gradient")
                recipe = _from(_spent, recipe)
            self._recipes[id(tensor)] = recipe
        return self._recipes[id(tensor)]

    def _output(self, id_: int, like: torch.Tensor) -> Recipe:
        if self._recorder.made[id_].storage.state.pending:
            raise UnrepeatableError("returns a tensor whose data is yet to be made")
        return self.outputs.setdefault(id_, _output(id_, like.is_inference()))

    def _alias(self, tensor: WrapperTensor, own_memory: StorageMeta | None) -> Recipe:
        id_, calls, base = tensor._ref.id, [], _torch.base_of(tensor)
        while id_ not in self._owners and id_ in self._recorder.views:
            calls.append(self._recorder.views[id_])
            id_ = calls[-1][0].source
        owners = self._owners.get(id_, [])
        if owner := [each for each in owners if _torch.base_of(each) is base]:
            recipe = self._recipes[id(owner[0])]
        elif owners or (own_memory and self._roots.setdefault(own_memory, id_) == id_):
            source = self._recipes[id(owners[0])] if owners else self._output(id_, tensor)
            recipe = self._views.setdefault((id(base), id_), _from(torch.Tensor.detach, source))
        else:
            raise UnrepeatableError("returns an alias that no view operator has made")
        for call, at in reversed(calls):
            if any(isinstance(arg, torch.Tensor) for arg in call.args):
                raise UnrepeatableError(f"returns a view that {call.op} has made")
            views = self._views.setdefault((id(base), id(call)), _views(call, recipe))
            recipe = self._views.setdefault((id(base), (id(call), at)), _item(views, at))
        if tensor is base:
            return _from(torch.Tensor.detach, recipe) if calls else recipe
        return recipe if calls else _from(torch.ops.aten.alias.default, recipe)


def _item(source: Recipe, at: int) -> Recipe:
    return lambda state: state.get(source)[at]
