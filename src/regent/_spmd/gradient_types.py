"""Type the boundaries of backward: ``grad_outputs``, custom functions' results, and leaves.

Forward rules cannot type backward's operators, so inside it a type only says whether the ranks
may differ. At each boundary the true type is known, as the dual of a forward type. What arrives
there is checked against it, and then given it.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge

from regent import _torch
from regent._common.autograd_graphs import leaves_behind
from regent._common.call_sites import Site, call_site, user_line
from regent._common.errors import SpmdTypeError
from regent._ir.axis_types import CONSTANT, EQUAL, Axis, AxisType, AxisTypes, I, P, R, V
from regent._spmd import gradient_sources, type_errors
from regent._spmd.adapters import adapter_of, holder_of, is_remote, is_typed, operand_of, typed_of
from regent._spmd.context import checker, enforcing, unchecked
from regent._spmd.debug import replicas
from regent._spmd.gradient_sources import Source, leaf_behind, retaining, source_of
from regent._torch import patches
from regent._typecheck import local, partitions
from regent._typecheck.operands import CheckMode, Operand, Setup, Typed, Violation, severed, untyped

Grads = Sequence[Tensor | None]
#: Live autograd nodes behind which typed leaves may lie, although the loss is not typed.
gateways: weakref.WeakSet[object] = weakref.WeakSet()


def _mismatch(wanted: AxisTypes, found: AxisTypes) -> tuple[Axis, AxisType, AxisType] | None:
    """The first axis on which a gradient that is `found` cannot be one that is `wanted`."""
    for axis, typ in wanted.by_axis.items():
        got = found.on(axis)
        if got is None or found.blank or (got is V and axis in found.loose):
            continue
        if got not in (EQUAL if typ in EQUAL else (P, V) if typ is P else (R, I, V)):
            return axis, typ, got
    return None


def _consequence(got: AxisType) -> str:
    if got in EQUAL:
        return "Every rank has all of it, and the ranks' copies would be added up."
    return "Each rank has only a term of it, and nothing would add the terms up."


# Gradients of the outputs


def _make_grads(
    make: Callable[..., object], roots: Sequence[Any], grads: Grads, **options: object
) -> object:
    for root, grad in zip(roots, grads, strict=False) if enforcing() else ():
        source = source_of(root, "loss")
        if source is None and isinstance(root, GradientEdge):
            _refuse_unknown_edge(root)
        if grad is None and checker.checking and checker.strict and _is_bare(root):
            _require_types(root)
        if source and source.is_checked and source.operand.requires_grad:
            _check_root(source, grad if grad is None else holder_of(grad))
    return make(roots, grads, **options)


def _check_root(root: Source, grad: Tensor | None) -> None:
    adapter, operand, setup, tensor = root
    if grad is None:
        rule = functools.partial(_check_loss, setup.axes if setup.strict else (), setup.gradual)
        type_errors.enforce(rule, "backward", [tensor], [operand], setup)
    elif not (adapter_of(grad) is adapter and adapter.is_remote) or is_typed(grad):
        # A global one is left to backward, which refuses it as the wrong view.
        given = operand_of(grad, "gradient")
        if adapter_of(grad) is not adapter:
            given = given._replace(types=CONSTANT)
        rule = functools.partial(_check_grad_output, setup)
        type_errors.enforce(rule, "backward", [tensor, grad], [operand, given], setup)


def _refuse_unknown_edge(edge: GradientEdge) -> None:
    """Where every rank owns its leaves, no gradient is summed, so any will do."""
    for leaf in filter(None, map(source_of, leaves_behind([edge]))):
        types = leaf.operand.types
        is_shared = any(types.declared(axis) not in (None, V) for axis in types.by_axis)
        if is_shared and leaf.is_checked and (leaf.setup.strict or leaf.setup.gradual):
            raise type_errors.error_at_caller(
                "backward starts from a GradientEdge that has no types.",
                "Take it of a typed tensor with get_gradient_edge, or use no_typecheck().",
            )


def _is_bare(loss: object) -> bool:
    """Whether it has neither types nor placements."""
    if not isinstance(loss, Tensor) or is_remote(holder_of(loss)) or _torch.is_dtensor(loss):
        return False
    return loss.requires_grad and not (is_typed(loss) and typed_of(loss).types.by_axis)


def _require_types(loss: Tensor) -> None:
    """Unchecked code made it, so it may be R. With no current mesh, its leaves give the axes."""
    leaves = filter(is_typed, leaves_behind([loss]))
    axes = (axis for leaf in leaves for axis in typed_of(leaf).types.by_axis)
    if (axis := next(itertools.chain(checker.mesh.axes, axes), None)) is not None:
        raise type_errors.error(untyped(axis, 0), "backward", [loss], [operand_of(loss, "loss")])


def _check_loss(required: Sequence[Axis], gradual: bool, operands: Sequence[Operand]) -> None:
    types = operands[0].types.used()
    for axis in dict.fromkeys([*required, *types.by_axis]):
        typ = types.on(axis)
        if typ is None:
            raise untyped(axis, 0)
        if typ is R or (typ is V and (not gradual or axis in types.means)):
            raise Violation(
                axis,
                f"{{call}} needs a loss that is I or P on axis {{axis}}, not {typ.value}.",
                "Every rank would start from a gradient of one, and those would be added up."
                if typ is R
                else "The ranks hold different losses, and nothing says that they are to be added.",
                "Reduce it with dst=I instead, or call backward before reducing it." * (typ is R),
            )


def _check_grad_output(setup: Setup, operands: Sequence[Operand]) -> None:
    if operands[0].types.severed:
        raise severed(0)
    if found := _mismatch(operands[0].types.gradient(), operands[1].types):
        axis, wanted, got = found
        raise Violation(
            axis,
            f"{{call}} needs a gradient that is {wanted.value} on axis {{axis}} for {{1}}, but "
            f"{{0}} is {got.value}.",
            _consequence(got),
            culprits=[1, 0],
        )
    if setup.is_global:
        partitions.require_gradient_shards(operands[0], operands[1], setup)


# Leaves


def _run_backward(
    engine: Callable[..., Any], roots: Sequence[object], *args: Any, **options: object
) -> object:
    grad_outputs, inputs = args[0], args[3]
    if not (gateways or any(map(_has_typed_leaves, (*roots, *grad_outputs)))):
        return engine(roots, *args, **options)
    keepers: list[Tensor] = [*retaining.values()]
    leaves: list[Tensor] = []
    if accumulates := options.get("accumulate_grad"):
        ends = map(leaf_behind, inputs) if inputs else leaves_behind(roots)
        leaves = [leaf for leaf in ends if is_typed(leaf) and leaf.is_leaf]
        keepers += [end for end in inputs if is_typed(end) and not end.is_leaf]
    for source in filter(None, map(source_of, leaves if accumulates else inputs)):
        # Its gradient would come from uses of it under types that it no longer has.
        if source.operand.types.severed and source.is_checked:
            raise type_errors.error(severed(0), "backward", [source.tensor], [source.operand])
    earlier = {id(t): t.grad for t in (*leaves, *keepers) if t.is_leaf or t.retains_grad}
    for leaf in leaves:
        if is_typed(leaf.grad) and adapter_of(leaf).is_checked(leaf) and enforcing():
            _check_accumulation(leaf, leaf.grad)
    results = engine(roots, *args, **options)
    for tensor in (*leaves, *(keeper for keeper in keepers if keeper.retains_grad)):
        is_same = tensor.grad is earlier.get(id(tensor))
        if tensor.grad is not None and (tensor.is_leaf or not is_same):
            _type_gradient(tensor, tensor.grad, with_views=is_same)
    if accumulates:
        return results
    uses = collections.Counter(map(id, (*grad_outputs, *results)))
    pairs = zip(inputs, results, strict=True)
    return tuple(typed_result(source, grad, uses[id(grad)] > 1) for source, grad in pairs)


def _has_typed_leaves(start: object) -> bool:
    if isinstance(start, Tensor):
        return adapter_of(tensor := holder_of(start)).has_typed_leaves(tensor)
    return source_of(start) is not None


def _check_accumulation(leaf: Tensor, grad: Tensor) -> None:
    adapter = adapter_of(grad)
    wanted, held = operand_of(leaf).types.gradient(), adapter.operand(grad).types
    # V may be given where P is wanted, but is not added to it.
    mixed = [(a, P, V) for a in wanted.axes(P) if held.declared(a) is V and not held.blank]
    if grad.requires_grad:  # Its history was recorded under the types that it has.
        found_types = ((axis, typ, held.declared(axis)) for axis, typ in wanted.by_axis.items())
        mixed += [(axis, typ, got) for axis, typ, got in found_types if got and got is not typ]
    try:
        if found := _mismatch(wanted, held) or next(iter(mixed), None):
            axis, typ, got = found
            raise Violation(
                axis,
                f"backward would add a gradient that is {typ.value} on axis {{axis}} to {{0}}, "
                f"which is {got.value}.",
                "What was reduced already would be reduced again with it.",
                "Clear the gradient first, or reduce only after the last backward.",
                culprits=[1],
            )
        local.require_unshared(1, held, wanted, adapter.overlapping(grad))
    except Violation as violation:
        names = zip((leaf, grad), ("the leaf", "its .grad"), strict=True)
        operands = [operand_of(tensor, name) for tensor, name in names]
        raise type_errors.error(violation, "backward", [leaf, grad], operands) from None


def typed_result(source: object, grad: Tensor | None, is_shared: bool = True) -> Tensor | None:
    """`is_shared` if `grad` may be in use as something else, which has other types."""
    # A generator of gradients takes each in a hook, and leaves the leaf itself in its place.
    if grad is None or grad is leaf_behind(source) or source_of(source) is None:
        return grad
    if grad.grad_fn and not is_shared:  # Other results may depend on it, and not on an alias.
        _type_gradient(source, grad)
        return grad
    with unchecked():
        alias = grad.view_as(grad) if grad.requires_grad else grad.detach()
    _type_gradient(source, alias)
    return alias


def _type_gradient(of: object, given: Tensor, with_views: bool = False) -> None:
    """`with_views` if backward added to it. A new one may share its memory with any other."""
    source, grad = source_of(of), holder_of(given)
    if source is None or adapter_of(grad) is not (adapter := source.adapter):
        return
    if adapter.is_remote and not adapter.is_typed(grad):
        return
    if (tensor := source.tensor) is not None:  # If backward started there, no operator used it.
        adapter.use(tensor, adapter.typed(tensor).types.used())
    wanted, found = source.dual, adapter.typed(grad)
    if wanted == found and not (checker.debug or grad.requires_grad):
        return
    estimate = found.types if adapter.tracks_backward() else AxisTypes({})
    if tensor is not None and _torch.gradient_hook_ids(tensor):  # One may have summed it already.
        summed = [axis for axis in wanted.types.axes(P) if estimate.on(axis) in EQUAL]
        wanted = wanted._replace(types=wanted.types.declare(dict.fromkeys(summed, R)))
    equal = AxisTypes({axis: wanted.types.by_axis[axis] for axis in wanted.types.axes(*EQUAL)})
    if (unequal := _mismatch(equal, estimate)) and source.is_checked:
        axis, typ, got = unequal
        violation = Violation(
            axis,
            f"the gradient of {{0}} has to be {typ.value} on axis {{axis}}, but backward made "
            f"one that is {got.value}.",
            "Unchecked code, such as a hook, used it differently on each rank.",
        )
        raise type_errors.error(violation, "backward", [tensor], [source.operand])
    wanted = wanted._replace(types=wanted.types.but(pinned=grad.requires_grad))
    if wanted != found:
        if not with_views:
            with _torch.outside_transforms():
                adapter.separate(grad)
        adapter.assign(grad, wanted, "makes it as a gradient")
    replicas.check(grad, "backward")


# Custom functions


def watch_function(
    name: str, inputs: Sequence[tuple[str, Tensor]], outputs: Sequence[object], declared: bool
) -> None:
    """Have a custom function's backward start from typed gradients, and check what it returns.

    Only a `declared` function is believed where nothing is known of what it returns.
    """
    results = [out for out in outputs if isinstance(out, Tensor) and out.grad_fn and is_typed(out)]
    if not results:
        return
    adapter, site = adapter_of(results[0]), call_site()
    # A declaration may still follow, so the outputs' types are read when backward gets here.
    storages = {result.output_nr: adapter.metadata(result).storage for result in results}
    wanted = [
        (n, operand_of(t).types.gradient() if t.requires_grad and is_typed(t) else None)
        for n, t in inputs
    ]
    restore = contextlib.ExitStack()

    def is_watched() -> bool:
        return adapter.tracks_backward() and checker.check_mode is not CheckMode.UNCHECKED

    def before(grads: Grads) -> None:
        for index, storage in storages.items() if is_watched() else ():
            if (grad := grads[index]) is not None and adapter_of(grad) is adapter:
                typed = Typed(storage.types.gradient())
                restore.enter_context(adapter.retyped(grad, typed, "passes it as a gradient"))

    def after(grads: Grads, received: Grads) -> object:
        with restore:
            for (argument, types), grad in zip(wanted, grads, strict=False) if is_watched() else ():
                if types and grad is not None and is_typed(grad):
                    _check_returned(name, argument, types, grad, site, declared)
            # One that was summed in place and returned has to keep its types after this block.
            passed = {id(grad) for grad in received if grad is not None and is_watched()}
            return tuple(g.view_as(g) if g is not None and id(g) in passed else g for g in grads)

    node: Any = results[0].grad_fn
    node.register_prehook(before)
    node.register_hook(after)


def _check_returned(
    name: str, argument: str, wanted: AxisTypes, grad: Tensor, site: Site, declared: bool
) -> None:
    types = operand_of(grad).types
    if found := _mismatch(wanted, types if declared else types.but(loose=())):
        axis, typ, got = found
        remedy = "Leave the sum out" if got in EQUAL else "Sum it over the axis in backward"
        raise SpmdTypeError(
            f"{name}.backward returns a gradient for {argument} that is {got.value} on axis "
            f'"{axis}", but {argument} is {typ.backward_type().value} there, so it has to be '
            f"{typ.value}.\n  {user_line(site)}\n{_consequence(got)}\n"
            f"{remedy}, or correct the types that the function declares."
        )


@functools.cache
def install() -> None:
    gradient_sources.install()
    patches.around_backward(_make_grads, _run_backward)
