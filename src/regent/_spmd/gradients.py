"""The boundaries of backward: its seeds, the results of custom functions, and the leaves.

Forward rules cannot type backward's operators, so inside it a type only says whether the ranks
may differ. At each boundary the true type is known, as the dual of a forward type. What arrives
there is checked against it, and then given it.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from regent import _torch
from regent._common.autograd_graphs import leaves_behind
from regent._common.call_sites import Site, call_site, user_line
from regent._common.errors import SpmdTypeError
from regent._ir.types import EQUAL, Axis, AxisType, AxisTypes, I, P, R, V
from regent._spmd import replicas, reports
from regent._spmd.ambient import enforcing, here, unchecked
from regent._spmd.settings import setting_of
from regent._torch import patches
from regent._typecheck import local
from regent._typecheck.operands import CheckMode, Operand, Typed, Violation, severed, untyped

#: Live autograd nodes behind which typed leaves may lie, although the loss is not typed.
gateways: weakref.WeakSet[Any] = weakref.WeakSet()


def _is_typed(value: object) -> bool:
    return isinstance(value, Tensor) and setting_of(value).is_typed(value)


def _is_checked(value: object) -> bool:
    return isinstance(value, Tensor) and setting_of(value).is_checked(value) and _is_typed(value)


def dual(tensor: Tensor) -> Typed:
    types, partition = setting_of(tensor).operand(tensor).typed
    return Typed(types.gradient(), partition)


def misfit(wanted: AxisTypes, found: AxisTypes) -> tuple[Axis, AxisType, AxisType] | None:
    """The first axis on which a gradient that is `found` cannot be one that is `wanted`."""
    for axis, kind in wanted.by_axis.items():
        got = found.on(axis)
        if got is None or found.blank or (got is V and axis in found.loose):
            continue
        if got not in (EQUAL if kind in EQUAL else (P, V) if kind is P else (R, I, V)):
            return axis, kind, got
    return None


def _consequence(wanted: AxisType, got: AxisType) -> str:
    if got in EQUAL:
        return "Every rank has all of it, and the ranks' copies would be added up."
    return "Each rank has only a term of it, and nothing would add the terms up."


# Seeds


def _check_seeds(roots: Sequence[Any], seeds: Sequence[Any]) -> None:
    for root, seed in zip(roots, seeds, strict=False):
        if not (_is_checked(root) and root.requires_grad and enforcing()):
            continue
        setting = setting_of(root)
        operand, setup = setting.operand(root, "loss"), setting.setup(root)
        tensors, operands = [root], [operand]
        judge = functools.partial(_check_loss, setup.axes if setup.strict else (), setting.gradual)
        if seed is not None:
            if setting_of(seed) is setting and setting.gradual and not setting.is_typed(seed):
                continue  # It is global, which backward refuses as the wrong view.
            given = setting_of(seed).operand(seed, "gradient")
            if setting_of(seed) is not setting:
                given = given._replace(types=AxisTypes({}, constant=True))
            tensors, operands, judge = [root, seed], [operand, given], _check_seed  # type: ignore[assignment]
        try:
            judge(operands)
        except Violation as violation:
            raise reports.error(violation, "backward", tensors, operands, judge, setup) from None


def _check_loss(required: Sequence[Axis], gradual: bool, operands: Sequence[Operand]) -> None:
    types = operands[0].types.used()
    for axis in dict.fromkeys([*required, *types.by_axis]):
        kind = types.on(axis)
        if kind is None:
            raise untyped(axis, 0)
        if kind is R or (kind is V and (not gradual or axis in types.means)):
            raise Violation(
                axis,
                [0],
                f"{{call}} needs a loss that is I or P on axis {{axis}}, not {kind.value}.",
                "Every rank would start from a gradient of one, and those would be added up."
                if kind is R
                else "The ranks hold different losses, and nothing says that they are to be added.",
                "Reduce it with dst=I instead, or call backward before reducing it." * (kind is R),
            )


def _check_seed(operands: Sequence[Operand]) -> None:
    if operands[0].types.severed:
        raise severed(0)
    if found := misfit(operands[0].types.gradient(), operands[1].types):
        axis, wanted, got = found
        raise Violation(
            axis,
            [1, 0],
            f"{{call}} needs a gradient that is {wanted.value} on axis {{axis}} for {{1}}, but "
            f"{{0}} is {got.value}.",
            _consequence(wanted, got),
        )


# Leaves


def _run_backward(engine: Callable[..., Any], roots: Any, *args: Any, **options: Any) -> Any:
    seeds, inputs = args[0], args[3]
    starts = [tensor for tensor in (*roots, *seeds) if isinstance(tensor, Tensor)]
    if not (gateways or any(setting_of(start).has_typed_leaves(start) for start in starts)):
        return engine(roots, *args, **options)
    if not options.get("accumulate_grad"):
        _require_unsevered([source for source in inputs if _is_typed(source)])
        results = engine(roots, *args, **options)
        return tuple(map(typed_result, inputs, results))
    leaves = [leaf for leaf in inputs or leaves_behind(roots) if _is_typed(leaf) and leaf.is_leaf]
    _require_unsevered(leaves)
    earlier = [leaf.grad for leaf in leaves]
    for leaf, grad in zip(leaves, earlier, strict=True):
        if grad is not None and _is_typed(grad) and _is_checked(leaf) and enforcing():
            _check_accumulation(leaf, grad)
    result = engine(roots, *args, **options)
    for leaf, grad in zip(leaves, earlier, strict=True):
        if leaf.grad is not None:
            _stamp(leaf, leaf.grad, with_views=leaf.grad is grad)
    for source in inputs:
        if _is_typed(source) and source.retains_grad and source.grad is not None:
            _stamp(source, source.grad)
    return result


def _require_unsevered(sources: Sequence[Tensor]) -> None:
    """Their gradients would come from uses of them under types that they no longer have."""
    for source in sources:
        if setting_of(source).typed(source).types.severed and _is_checked(source) and enforcing():
            raise reports.error(severed(0), "backward", [source])


def _check_accumulation(leaf: Tensor, grad: Tensor) -> None:
    setting = setting_of(grad)
    wanted, held = dual(leaf).types, setting.operand(grad).types
    # V may be given where P is wanted, but is not added to it.
    mixed = [(a, P, V) for a in wanted.axes(P) if held.declared(a) is V and not held.blank]
    try:
        if found := misfit(wanted, held) or next(iter(mixed), None):
            axis, kind, got = found
            raise Violation(
                axis,
                [1],
                f"backward would add a gradient that is {kind.value} on axis {{axis}} to {{0}}, "
                f"which is {got.value}.",
                "What was reduced already would be reduced again with it.",
                "Clear the gradient first, or reduce only after the last backward.",
            )
        local.require_unshared(1, held, wanted, setting.overlapping(grad))
    except Violation as violation:
        names = zip((leaf, grad), ("the leaf", "its .grad"), strict=True)
        operands = [setting_of(tensor).operand(tensor, name) for tensor, name in names]
        raise reports.error(violation, "backward", [leaf, grad], operands) from None


def typed_result(source: Any, grad: Tensor | None) -> Tensor | None:
    if grad is None or not _is_typed(source):
        return grad
    with unchecked():
        alias = grad.view_as(grad) if grad.requires_grad else grad.detach()
    _stamp(source, alias)
    return alias


def _stamp(source: Tensor, grad: Tensor, with_views: bool = False) -> None:
    """`with_views` if backward added to `grad`. A new one may share its memory with any other."""
    setting = setting_of(source)
    if setting_of(grad) is not setting or (setting.gradual and not setting.is_typed(grad)):
        return
    # Backward may have started at `source`, which no operator has used then.
    setting.use(source, setting.typed(source).types.used())
    wanted, found = dual(source), setting.typed(grad)
    if wanted == found and not (here.debug or grad.requires_grad):
        return
    estimate = found.types if setting.tracks_backward() else AxisTypes({})
    if _torch.has_gradient_hooks(source):  # One of them may have summed it already.
        summed = [axis for axis in wanted.types.axes(P) if estimate.on(axis) in EQUAL]
        wanted = wanted._replace(types=wanted.types.declare(dict.fromkeys(summed, R)))
    equal = AxisTypes({axis: wanted.types.by_axis[axis] for axis in wanted.types.axes(*EQUAL)})
    if (unequal := misfit(equal, estimate)) and _is_checked(source) and enforcing():
        axis, kind, got = unequal
        violation = Violation(
            axis,
            [0],
            f"the gradient of {{0}} has to be {kind.value} on axis {{axis}}, but backward made "
            f"one that is {got.value}.",
            "Unchecked code, such as a hook, used it differently on each rank.",
        )
        raise reports.error(violation, "backward", [source])
    wanted = wanted._replace(types=wanted.types.but(pinned=grad.requires_grad))
    if wanted != found:
        if not with_views:
            setting.separate(grad)
        setting.assign(grad, wanted, "makes it as a gradient")
    if here.debug and enforcing():
        replicas.check(grad, "backward")


# Custom functions


def watch_function(
    name: str, inputs: Sequence[tuple[str, Tensor]], outputs: Sequence[Any], declared: bool
) -> None:
    """Have a custom function's backward start from typed gradients, and check what it returns.

    Only a `declared` function is believed where nothing is known of what it returns.
    """
    results = [out for out in outputs if isinstance(out, Tensor) and out.grad_fn and _is_typed(out)]
    if not results:
        return
    setting, site = setting_of(results[0]), call_site()
    # A declaration may still follow, so the outputs' types are read when backward gets here.
    storages = {result.output_nr: setting.label(result).storage for result in results}
    wanted = [(n, dual(t).types if t.requires_grad and _is_typed(t) else None) for n, t in inputs]
    lent = contextlib.ExitStack()

    def is_watched() -> bool:
        return setting.tracks_backward() and here.check_mode is not CheckMode.UNCHECKED

    def before(grads: Sequence[Tensor | None]) -> None:
        for index, storage in storages.items() if is_watched() else ():
            if (grad := grads[index]) is not None and setting_of(grad) is setting:
                typed = Typed(storage.types.gradient())
                lent.enter_context(setting.lend(grad, typed, "passes it as a gradient"))

    def after(grads: Sequence[Tensor | None], received: Sequence[Tensor | None]) -> Any:
        with lent:
            for (argument, types), grad in zip(wanted, grads, strict=False) if is_watched() else ():
                if types and grad is not None and _is_typed(grad):
                    _check_returned(name, argument, types, grad, site, declared)
            # One that was summed in place and returned has to keep its types when the loan ends.
            loaned = {id(grad) for grad in received if grad is not None and is_watched()}
            return tuple(g.view_as(g) if g is not None and id(g) in loaned else g for g in grads)

    node: Any = results[0].grad_fn
    node.register_prehook(before)
    node.register_hook(after)


def _check_returned(
    name: str, argument: str, wanted: AxisTypes, grad: Tensor, site: Site, declared: bool
) -> None:
    types = setting_of(grad).operand(grad).types
    if found := misfit(wanted, types if declared else types.but(loose=())):
        axis, kind, got = found
        remedy = "Leave the sum out" if got in EQUAL else "Sum it over the axis in backward"
        raise SpmdTypeError(
            f"{name}.backward returns a gradient for {argument} that is {got.value} on axis "
            f'"{axis}", but {argument} is {kind.backward_type().value} there, so it has to be '
            f"{kind.value}.\n  {user_line(site)}\n{_consequence(kind, got)}\n"
            f"{remedy}, or correct the types that the function declares."
        )


@functools.cache
def install() -> None:
    def make_seeds(make: Callable[..., Any], roots: Any, seeds: Any, **options: Any) -> Any:
        _check_seeds(roots, seeds)
        return make(roots, seeds, **options)

    patches.around_backward(make_seeds, _run_backward)
