"""Write a differentiable function as a forward that returns its backward."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from regent._tensor.gradients.once import once_differentiable
from regent._torch import tree_flatten, tree_leaves, tree_unflatten


def grad_function(
    function: Callable[..., tuple[object, Callable[..., object]]],
) -> Callable[..., Any]:
    """Make a function that returns ``(result, backward)`` differentiable, once.

    `backward` takes a gradient for each result, and returns one for each positional argument.
    The tensors that it closes over become saved tensors: they are freed after backward, checked
    for writes, and seen by checkpointing and other saved-tensor hooks.
    """
    name = getattr(function, "__name__", type(function).__name__)

    def forward(ctx: Any, keywords: dict[str, object], *args: object) -> object:
        match function(*args, **keywords):
            case (result, closure) if callable(closure):
                tensors, ctx.rebuild = _take_apart(closure)
                ctx.save_for_backward(*tensors)
                return tuple(result) if isinstance(result, list) else result
        raise TypeError(f"{name} is a grad_function, so it must return (result, backward)")

    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[object, ...]:
        given = ctx.rebuild(ctx.saved_tensors)(*grads)
        results = tuple(given) if isinstance(given, tuple | list) else (given,)
        if len(results) != (count := len(ctx.needs_input_grad) - 1):
            raise RuntimeError(
                f"{name} took {count} positional arguments, but its backward returned "
                f"{len(results)} gradients. Return None for an argument that has none."
            )
        return None, *results

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    node: type[torch.autograd.Function] = type(name, (torch.autograd.Function,), methods)

    @functools.wraps(function)
    def differentiable(*args: object, **keywords: object) -> object:
        hidden = tree_leaves(([arg for arg in args if not isinstance(arg, Tensor)], keywords))
        if torch.is_grad_enabled() and any(getattr(t, "requires_grad", False) for t in hidden):
            raise TypeError(
                f"{name} would lose the gradient of a tensor that is passed by keyword or in a "
                "container. Pass it as a positional argument of its own."
            )
        return node.apply(keywords, *args)

    return differentiable


def _take_apart(
    closure: Callable[..., object],
) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Callable[..., object]]]:
    """A function's tensors, and a way to make it again around others that does not hold them."""
    if not isinstance(closure, types.FunctionType):
        return [], lambda tensors: closure
    code, scope = closure.__code__, closure.__globals__
    cells = closure.__closure__ or ()
    contents = {at: cell.cell_contents for at, cell in enumerate(cells) if _holds_tensor(cell)}
    leaves, structure = tree_flatten((contents, closure.__defaults__, closure.__kwdefaults__))
    found = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    positions = list(found)
    leaves = [None if at in found else leaf for at, leaf in enumerate(leaves)]
    kept = [None if at in contents else cell for at, cell in enumerate(cells)]

    def rebuild(tensors: Sequence[Tensor]) -> Callable[..., object]:
        saved = dict(zip(positions, tensors, strict=True))
        filled = [saved.get(at, leaf) for at, leaf in enumerate(leaves)]
        values, defaults, keyword_defaults = tree_unflatten(filled, structure)
        own = [types.CellType(values[at]) if cell is None else cell for at, cell in enumerate(kept)]
        twin = types.FunctionType(code, scope, None, defaults, tuple(own))
        twin.__kwdefaults__ = keyword_defaults
        return twin

    return list(found.values()), rebuild


def _holds_tensor(cell: types.CellType) -> bool:
    try:
        return any(isinstance(leaf, Tensor) for leaf in tree_leaves(cell.cell_contents))
    except ValueError:  # The variable was never assigned.
        return False
