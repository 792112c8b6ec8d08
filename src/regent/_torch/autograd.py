"""The autograd engine, its nodes and its custom functions."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import traceback
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, Node
from torch.utils.hooks import RemovableHandle

#: The number of the backward pass that this thread is running, or -1.
graph_task: Callable[[], int] = torch._C._current_graph_task_id


def in_backward() -> bool:
    return graph_task() >= 0


def in_forward_mode() -> bool:
    """Whether tensors may have tangents."""
    return bool(torch.autograd.forward_ad._current_level >= 0)


def _is_called_from(*modules: str) -> bool:
    """PyTorch keeps no state that says so. Only the names of public modules are relied on."""
    frames = traceback.walk_stack(sys._getframe(1))
    return any(frame.f_globals.get("__name__") in modules for frame, _ in frames)


def in_functional_call() -> bool:
    """Whether some module's parameters have been swapped for a caller's tensors."""
    return _is_called_from("torch.nn.utils.stateless")


def may_stand_for_a_graph() -> bool:
    """Whether PyTorch may have made a leaf by itself, to differentiate with respect to it."""
    return in_backward() or _is_called_from("torch.autograd.functional", "torch.autograd.gradcheck")


#: The autograd node whose hooks, or whose own backward, this thread is running.
running_node: Callable[[], Any] = torch._C._current_autograd_node


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass, have `callback` run when it has finished."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


#: Nodes are numbered in the order in which their thread made them. Leaves' come after all.
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr


node_number: Callable[[Node], int] = operator.methodcaller("_sequence_nr")
AccumulateGrad: type = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined, unused-ignore]
CopySlices: type = torch._C._functions.CopySlices  # type: ignore[attr-defined, unused-ignore]


def is_built_in_node(kind: type) -> bool:
    """Whether a class of nodes is a formula of PyTorch's own, and no extension's."""
    return getattr(torch._C._functions, kind.__name__, None) is kind  # type: ignore[attr-defined, unused-ignore]


def saves_tensors(node: object) -> bool:
    return any(name.startswith("_raw_saved_") for name in dir(type(node)))


def function_of(node: object) -> type | None:
    """The custom autograd function that made `node`, if one did."""
    return getattr(node, "_forward_cls", None)


def set_node_number(node: Any, number: int) -> None:
    node._set_sequence_nr(number)


def make_grad_outputs(
    roots: Sequence[torch.Tensor], grad_outputs: Sequence[torch.Tensor | None]
) -> Sequence[Any]:
    """The first half of ``autograd.grad``: check `grad_outputs`, and make those that are None."""
    return torch.autograd._make_grads(tuple(roots), tuple(grad_outputs), is_grads_batched=False)


def run_grad(roots: Sequence[object], grads: Sequence[object], inputs: Sequence[object]) -> Any:
    """The second half, with unused inputs allowed."""
    run = vars(torch.autograd)["_engine_run_backward"]
    return run(tuple(roots), tuple(grads), False, False, tuple(inputs), True, accumulate_grad=False)


@contextlib.contextmanager
def without_hooks(tensor: torch.Tensor) -> Iterator[None]:
    """The hooks come back behind any that were registered meanwhile."""
    hooks = tensor._backward_hooks or {}
    kept = dict(hooks)
    for key in kept:
        del hooks[key]
    try:
        yield
    finally:
        hooks.update(kept)


@contextlib.contextmanager
def muted_hooks(leaf: torch.Tensor, ids: Collection[int]) -> Iterator[None]:
    """The hooks with these `ids` do nothing meanwhile. They stay in order and removable."""
    tables = (leaf._backward_hooks or {}, leaf._post_accumulate_grad_hooks or {})
    muted = [(table, key, table[key]) for table in tables for key in table if key in ids]
    for table, key, _ in muted:
        table[key] = lambda _: None
    try:
        yield
    finally:
        for table, key, hook in muted:
            if key in table:
                table[key] = hook


def rebind_hooks(tensor: torch.Tensor) -> None:
    """After `swap_tensors`, a tensor still lists its hooks, and autograd no longer runs them."""
    for name in "_backward_hooks", "_post_accumulate_grad_hooks":
        if (table := getattr(tensor, name)) is not None:
            setattr(tensor, name, table)


def gradient_hooks(tensor: torch.Tensor) -> dict[int, Callable[..., object]]:
    return {**(tensor._backward_hooks or {}), **(tensor._post_accumulate_grad_hooks or {})}


def gradient_hook_ids(tensor: torch.Tensor) -> set[int]:
    return {*(tensor._backward_hooks or ()), *(tensor._post_accumulate_grad_hooks or ())}


def gradient_hook_count(leaf: torch.Tensor) -> int:
    return len(leaf._backward_hooks or ()) + len(leaf._post_accumulate_grad_hooks or ())


_own_hooks = 0


def own_hook(handle: RemovableHandle) -> RemovableHandle:
    """Leave a hook that Regent has just registered out of `script_hook_count`."""
    global _own_hooks
    _own_hooks += 1
    return handle


def note_hidden_hook() -> None:
    """Count a hook that has no handle."""
    global _own_hooks
    _own_hooks -= 1


def script_hook_count() -> int:
    """How many hooks of any kind have ever been registered, on anything."""
    return RemovableHandle.next_id - _own_hooks


def has_accumulator_hooks(leaf: Any) -> bool:
    """A leaf's node lasts only while something holds it, and then it holds the leaf."""
    if not (leaf.requires_grad and leaf.is_leaf and leaf._use_count() > 1):
        return False
    with torch._C._DisableTorchDispatch(), torch.inference_mode(False), torch.enable_grad():
        return has_node_hooks(torch.autograd.graph.get_gradient_edge(leaf).node)


def has_node_hooks(node: Node) -> bool:
    """Only the handle of a new hook leads to the table of the others."""
    counts = []
    for register in node.register_prehook, node.register_hook:
        with own_hook(register(print)) as handle:
            counts.append(len(handle.hooks_dict_ref() or ()))
    return max(counts) > 1


def grad_dtype(leaf: torch.Tensor) -> torch.dtype | None:
    return getattr(leaf, "grad_dtype", None)


def only_saves(function: type) -> bool:
    """Whether `function` is activation checkpointing's way to keep its inputs."""
    return function.__name__ == "_NoopSaveInputs"


def gradient_shape(edge: GradientEdge) -> Sequence[int]:
    """The shape to which the engine sums what flows along `edge`."""
    return edge.node._input_metadata[edge.output_nr].shape


def base_of(tensor: torch.Tensor) -> Any:
    return tensor if tensor._base is None else tensor._base


def is_held(tensor: Any) -> bool:
    """Whether a view or an autograd graph holds it, apart from a leaf's own node."""
    holders = tensor._use_count() - 1
    if holders == 1 and tensor.is_leaf and tensor.requires_grad:
        node = torch.autograd.graph.get_gradient_edge(tensor).node  # Made now, if there is none.
        return node is not None and tensor._use_count() > 2
    return bool(holders)


def exchange_tensors(a: torch.Tensor, b: torch.Tensor) -> None:
    """Exchange what two objects stand for. Views and graphs keep the tensor that they had."""
    torch._C._swap_tensor_impl(a, b)


def around_node(node: Any, wrapper: Callable[..., object]) -> None:
    """Have the engine call ``wrapper(backward, *grads)`` for one custom function's `node`."""
    real, weak = type(node).apply, weakref.ref(node)
    earlier = vars(node).get("apply")

    def backward(*grads: object) -> object:
        return earlier(*grads) if earlier else real(weak(), *grads)

    node.apply = lambda *grads: wrapper(backward, *grads)


#: The innermost pair of this thread's, such as a checkpoint's. None if there is none.
saved_tensor_hooks: Callable[[], tuple[Callable[..., object], Callable[..., torch.Tensor]] | None]
saved_tensor_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, False)  # type: ignore[attr-defined, unused-ignore]
