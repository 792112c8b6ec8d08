"""Run a custom autograd function's forward and backward on the workers.

The graph stays on the controller. What forward leaves on its ``ctx`` comes back as part of
its result, and goes out again as an argument of backward.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from regent._comm.dtensors import AsDTensor
from regent._ir.schemas import Args, Kwargs
from regent._remote.functions import run
from regent._tensor.containers import map_tensors
from regent._tensor.function_calls import Request
from regent._tensor.gradients.once import once_differentiable
from regent._tensor.sharded.dtensors import as_dtensor
from regent._tensor.sharded.global_tensors import as_global
from regent._tensor.tensor import WrapperTensor, is_global, place_of, ref_of

#: ``{(attribute, argument index): None}``. Sets are spelled as dicts of None, because only
#: results that hold nothing but tensors and None can be cached.
Marks = dict[tuple[str, object], None]
FunctionClass = type[torch.autograd.Function]


class _Context:
    """A worker's stand-in for autograd's ``ctx``."""

    def __init__(self, needs_input_grad: Sequence[bool]) -> None:
        self.needs_input_grad = tuple(needs_input_grad)
        self.saved_tensors: tuple[torch.Tensor | None, ...] = ()
        self._marked: dict[str, tuple[torch.Tensor, ...]] = {}

    def save_for_backward(self, *tensors: torch.Tensor | None) -> None:
        self.saved_tensors = tensors

    def mark_dirty(self, *tensors: torch.Tensor) -> None:
        self._marked["dirty"] = tensors

    def mark_non_differentiable(self, *tensors: torch.Tensor) -> None:
        self._marked["non_differentiable"] = tensors

    def set_materialize_grads(self, value: bool) -> None:
        if not value:
            self._marked["lazy_grads"] = ()


def _position(value: object, among: Sequence[object]) -> int | None:
    return next((index for index, item in enumerate(among) if item is value), None)


def _takes_ctx(cls: FunctionClass) -> bool:
    return cls.setup_context is torch.autograd.Function.setup_context


class _WithGradFlags(tuple[object, ...]):
    """Values whose tensors keep ``requires_grad`` on a worker, since functions branch on it."""

    def __reduce__(self) -> tuple[object, ...]:
        flags = [isinstance(v, torch.Tensor) and v.requires_grad for v in map(_unmarked, self)]
        return _restore_requires_grad, (tuple(self), flags)


def _unmarked(value: object) -> object:
    return value.tensor if isinstance(value, AsDTensor) else value


def _marked(values: Sequence[object], positions: Collection[int]) -> _WithGradFlags:
    return _WithGradFlags(as_dtensor(v) if at in positions else v for at, v in enumerate(values))


def _restore_requires_grad(values: tuple[Any, ...], flags: Sequence[bool]) -> tuple[object, ...]:
    for value in itertools.compress(values, flags):
        value.requires_grad_()
    return values


def _forward(
    cls: FunctionClass, needs_input_grad: Sequence[bool], args: tuple[object, ...]
) -> object:
    ctx = _Context(needs_input_grad)
    with torch.no_grad():
        if _takes_ctx(cls):
            result = cls.forward(ctx, *args)
        else:
            result = cls.forward(*args)
            cls.setup_context(ctx, args, result)
    outputs = result if isinstance(result, tuple) else (result,)
    attributes = {k: v for k, v in vars(ctx).items() if k not in vars(_Context(()))}
    marks: Marks = {("lazy_grads", None): None} if "lazy_grads" in ctx._marked else {}
    for name, value in list(attributes.items()):
        # Process groups and meshes cannot travel back, and the controller has them anyway.
        if (index := _position(value, args)) is not None:
            marks["argument", (name, index)] = None
            del attributes[name]
    for tensor in ctx._marked.get("non_differentiable", ()):
        marks["non_differentiable", _position(tensor, outputs)] = None
    for tensor in ctx._marked.get("dirty", ()):
        marks["dirty", (_position(tensor, args), _position(tensor, outputs))] = None
    return result, ctx.saved_tensors, attributes, marks


def _backward(
    cls: FunctionClass,
    needs_input_grad: Sequence[bool],
    saved: Args,
    attributes: Kwargs,
    grads: Args,
) -> object:
    ctx = _Context(needs_input_grad)
    vars(ctx).update(attributes, saved_tensors=saved)
    with torch.no_grad():
        return cls.backward(ctx, *grads)


def remote_autograd_function(cls: FunctionClass) -> FunctionClass:
    """A version of the custom function `cls` whose forward and backward run on the workers.

    Use it as ``remote_autograd_function(cls).apply(...)``. It can be differentiated once.
    An argument may be marked with `as_dtensor`, and backward then works on DTensors too.
    """
    if not (isinstance(cls, type) and issubclass(cls, torch.autograd.Function)):
        raise TypeError(f"expected a subclass of torch.autograd.Function, got {cls!r}")
    return _remote_class(cls, ())


def _remote_class(cls: FunctionClass, dtensors: tuple[int, ...]) -> FunctionClass:
    """Autograd has to see bare tensors, so the class remembers which arguments were marked."""
    variant = functools.cache(functools.partial(_remote_class, cls))

    def call(method: str, function: Callable[..., object], *args: object) -> Any:
        request = Request(f"{cls.__name__}.{method}", function, (cls, *args), {})
        return run(request, "cached", optional_tensors=True)

    def forward(ctx: Any, *args: object) -> object:
        result, saved, ctx.attributes, marks = call(
            "forward", _forward, ctx.needs_input_grad, _marked(args, dtensors)
        )
        outputs = list(result) if isinstance(result, tuple) else [result]
        marked: dict[str, list[Any]] = {}
        for kind, what in marks:
            marked.setdefault(kind, []).append(what)
        ctx.attributes.update({name: args[index] for name, index in marked.get("argument", ())})
        for argument, output in marked.get("dirty", ()):
            outputs[output] = args[argument]
        ctx.mark_dirty(*(args[argument] for argument, _ in marked.get("dirty", ())))
        ctx.mark_non_differentiable(*(outputs[i] for i in marked.get("non_differentiable", ())))
        ctx.set_materialize_grads("lazy_grads" not in marked)
        # Saving the very inputs and outputs lets autograd notice if they are overwritten.
        tensors = [t for t in (*args, *outputs) if isinstance(t, torch.Tensor)]
        saved = [_original(tensor, tensors) for tensor in saved]
        ctx.save_for_backward(*saved)
        given = [args[at] for at in dtensors]
        ctx.saved_dtensors = [
            at for at, t in enumerate(saved) if is_global(t) or _position(t, given) is not None
        ]
        ctx.global_outputs = {at: place_of(t) for at, t in enumerate(outputs) if is_global(t)}
        return tuple(outputs) if isinstance(result, tuple) else outputs[0]

    @once_differentiable
    def backward(ctx: Any, *grads: Any) -> object:
        saved = _marked(ctx.saved_tensors, ctx.saved_dtensors)
        attributes, given = ctx.attributes, list(grads)
        if dtensors:
            attributes = map_tensors(lambda t: as_dtensor(t) if is_global(t) else t, attributes)
        for at, place in ctx.global_outputs.items():
            if given[at] is not None:
                given[at] = as_dtensor(as_global(given[at], place, f"{cls.__name__}.backward"))
        return call("backward", _backward, ctx.needs_input_grad, saved, attributes, given)

    def apply(remote_cls: Any, /, *args: object, **kwargs: object) -> object:
        if not _takes_ctx(cls):  # PyTorch gives such a function keywords and defaults.
            bound = inspect.signature(cls.forward).bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        if marked := tuple(at for at, arg in enumerate(args) if isinstance(arg, AsDTensor)):
            remote_cls, args = variant(marked), tuple(map(_unmarked, args))
        return super(remote_cls, remote_cls).apply(*args, **kwargs)

    members = {
        "forward": staticmethod(forward),
        "backward": staticmethod(backward),
        "apply": classmethod(apply),
    }
    return type(f"Remote{cls.__name__}", (torch.autograd.Function,), members)


def _original(saved: object, tensors: Sequence[object]) -> object:
    """The one of `tensors` that is the same view of the same storage, or else `saved`."""
    return next((t for t in tensors if saved is not None and _key(t) == _key(saved)), saved)


def _key(tensor: object) -> object:
    ref = ref_of(tensor) if isinstance(tensor, WrapperTensor) else None
    return ref and (ref.storage, ref.spec, ref.offset)
