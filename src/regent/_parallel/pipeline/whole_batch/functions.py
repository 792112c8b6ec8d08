"""Intercept torch functions, custom autograd functions and gradient hooks.

Autograd's formulas are linear in the incoming gradient, which is the microbatch's part already. The
script's may add a gradient from nowhere, which must count once, or may mix the rows of one.
"""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from regent import _torch
from regent._common.call_sites import call_site
from regent._parallel.pipeline.whole_batch import calls
from regent._parallel.pipeline.whole_batch.arguments import leaves
from regent._parallel.pipeline.whole_batch.contributions import Contributions
from regent._parallel.pipeline.whole_batch.dependence import (
    REDUCED,
    Dependence,
    Formula,
    Mixed,
    Rows,
    Term,
    mixed,
    worst,
)
from regent._parallel.pipeline.whole_batch.shapes import measure
from regent._tensor.tensor import is_global
from regent._torch.custom_backward import around_node

_MEASURES = {"shape", "size", "numel", "nelement", "__len__"}
#: They read no data.
_METADATA = {
    *("__get__", "dim", "ndimension", "element_size", "stride", "storage_offset", *_MEASURES),
    *("is_contiguous", "is_conj", "is_neg", "is_inference", "is_floating_point", "is_complex"),
}
_VIEW_PROPERTIES = {"T", "mT", "H", "mH", "real", "imag", "data"}


class Calls(TorchFunctionMode):
    """Passes each torch function to `calls`, with the arguments that `prepare` returns."""

    def __init__(self, contributions: Contributions, prepare: Callable[[Any], Any]) -> None:
        super().__init__()
        self._contributions, self._prepare = contributions, prepare

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        attribute = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        if self._contributions.tracker.is_paused:
            return func(*args, **kwargs)
        if name in _METADATA and attribute not in _VIEW_PROPERTIES:
            result = func(*args, **kwargs)
            if attribute not in _MEASURES or not args or _torch.is_transforming():
                return result
            dim = args[1] if len(args) > 1 else kwargs.get("dim")
            return measure(self._contributions, attribute, args[0], result, dim)
        if func is F.l1_loss and "weight" not in kwargs:  # PyTorch leaves it out of an override.
            kwargs["weight"] = sys._getframe(2).f_locals.get("weight")
        args, kwargs = self._prepare((args, kwargs))
        if _torch.is_transforming():  # Only the operators see what vmap has wrapped.
            return func(*args, **kwargs)
        if name in ("register_hook", "register_post_accumulate_grad_hook") and len(args) == 2:
            return _register(self._contributions, func, *args)
        return calls.run(self._contributions, func, args, kwargs)


def apply_own(
    contributions: Contributions, real: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Run one of Regent's functions, which move tensors and leave their meaning alone."""
    tracker = contributions.tracker
    if tracker.is_paused:
        return real(*args, **kwargs)
    with tracker.paused():
        # Types are assigned by the caller, to the one result that it sees.
        args = [
            contributions.of(a)
            if torch.is_tensor(a) and not is_global(a) and _is_affine(tracker.of(a))
            else a
            for a in args
        ]
        result = real(*args, **kwargs)
        sources, outputs = leaves((args, kwargs)), leaves([result])
        values = [tracker.of(source) for source in sources]
        first = next((at for at, value in enumerate(values) if value), 0)
        for output in outputs if sources else ():
            value, source = worst(values) or values[first], sources[first]
            is_copy = len(sources) == 1 and output.shape == source.shape
            if is_copy and is_global(source) and is_global(output):
                tracker.copied(source, output)
                continue
            if isinstance(value, Rows) and output.dim() != source.dim():
                value = Rows() if output.dim() else mixed("its reduction is not known", True)
            elif isinstance(value, Formula):
                value = value.unrecorded()
            order = tracker.value(source).storage.order
            tracker.add(output, tracker.tolerated(value)).storage.order = order
    return result


def _is_affine(value: Dependence) -> bool:
    return isinstance(value, Formula) and value.step is not None and not value.nonlinear


def apply_custom(
    contributions: Contributions, real: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    tracker = contributions.tracker
    with _torch.no_overrides():
        values = [tracker.of(a) if isinstance(a, torch.Tensor) else None for a in args]
        args, step = list(args), None
        if any(isinstance(value, Rows) for value in values):
            # A gradient that is injected into an auxiliary loss is meant for the whole batch's.
            for at, value in enumerate(values):
                if isinstance(value, REDUCED) and args[at].requires_grad:
                    args[at] = _contribution(
                        contributions, args[at], "a custom function's argument"
                    )
        elif any(values) and not (
            worst(values) or contributions.is_opaque or tracker.per_microbatch
        ):
            step = calls.TrackedCall(contributions, real, tuple(args), kwargs).step()
    was, contributions.is_opaque = contributions.is_opaque, True
    try:
        result = real(*args, **kwargs)
    finally:
        contributions.is_opaque = was
    with _torch.no_overrides():
        outputs = result if isinstance(result, tuple) else (result,)
        for at, output in enumerate(leaves(outputs) if step else ()):
            why = mixed("a custom function takes a reduction over the rows", lacks_count=True)
            tracker.assign(output, Formula(why, step=step, output=at))
        found = [tracker.of(item) if isinstance(item, torch.Tensor) else None for item in outputs]
        node = next((t.grad_fn for t in leaves(outputs) if t.grad_fn is not None), None)
        is_reduction = any(isinstance(value, REDUCED) for value in found)
        if node is not None and _torch.function_of(node) and not is_reduction:
            around_node(node, _UserBackward(contributions, found, values).run)
    return result


def _contribution(contributions: Contributions, tensor: torch.Tensor, what: str) -> torch.Tensor:
    """For what cannot wait until the other microbatches have run."""
    found = contributions.tracker.of(tensor)
    if isinstance(found, Formula) and not _is_affine(found):
        found = found.unrecorded()
    if not isinstance(found, Mixed):
        return contributions.of(tensor)
    if contributions.tracker.tolerated(found) is found:
        raise found.error(what)
    return tensor


class _UserBackward:
    """Runs the script's code on the gradients of `outputs`, to get those of `inputs`."""

    def __init__(
        self,
        contributions: Contributions,
        outputs: Sequence[Dependence],
        inputs: Sequence[Dependence],
    ) -> None:
        self._contributions, self._site = weakref.ref(contributions), call_site()
        self._outputs = [value if isinstance(value, Rows) else Term() for value in outputs]
        self._is_shared = [value is None for value in inputs]

    def run(self, backward: Callable[..., Any], *grads: Any) -> Any:
        contributions = self._contributions()
        if contributions is None or contributions.is_closed or contributions.tracker.is_in_backward:
            return backward(*grads)
        tracker = contributions.tracker
        for grad, value in zip(grads, self._outputs, strict=False):
            if isinstance(grad, torch.Tensor):
                tracker.add(grad, value)
        with tracker.in_backward(), Calls(contributions, lambda arguments: arguments):
            result = backward(*grads)
        if tracker.is_lost:
            return result
        each = list(result) if isinstance(result, tuple) else [result]
        for at, (grad, is_shared) in enumerate(zip(each, self._is_shared, strict=False)):
            found = tracker.of(grad) if isinstance(grad, torch.Tensor) else Rows()
            if isinstance(found, Mixed) or (is_shared and not isinstance(found, Rows)):
                each[at] = _contribution(contributions, grad, "a gradient")
        return tuple(each) if isinstance(result, tuple) else each[0]


def _register(contributions: Contributions, register: Any, tensor: Any, hook: Any) -> Any:
    tracker = contributions.tracker
    if _is_regents(hook):
        return register(tensor, hook)
    if tensor.is_leaf and tracker.value(tensor).tensor is not None:
        raise RuntimeError(
            "a gradient hook that forward registers on a parameter would be added again by every "
            "microbatch. Register it once, before the step."
        )
    value = tracker.of(tensor)
    if isinstance(value, REDUCED):
        if not tracker.per_microbatch:
            raise mixed("a hook is registered on a reduction over the rows").error("its gradient")
        return register(tensor, hook)
    run = functools.partial(_UserBackward(contributions, [value], [value]).run, hook)
    return register(tensor, functools.update_wrapper(run, hook))


def _is_regents(hook: Any) -> bool:
    function = inspect.unwrap(hook)
    function = getattr(function, "func", function)
    return str(getattr(function, "__module__", "")).startswith("regent.")
