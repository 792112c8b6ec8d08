"""Type the collectives of ``torch.distributed`` itself, and their functional forms."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

from torch import Tensor

from regent import _torch
from regent._ir.axis_types import EQUAL, UNTYPED, Axis, P, R, V, widest
from regent._ir.writes import schema_of
from regent._spmd import plain_types, type_errors
from regent._spmd.adapters import PLAIN, tensors_in
from regent._spmd.collectives import type_checking
from regent._spmd.context import enforcing, override
from regent._torch import Op, tree_leaves
from regent._typecheck import axes as mesh_axes
from regent._typecheck import conversions, local
from regent._typecheck.conversions import Conversion
from regent._typecheck.operands import CheckMode, Operand, Setup, Typed, Violation, partition_of
from regent._typecheck.reductions import nonlinear_reduction

_REDUCE, _GATHER = Conversion.of("all_reduce", P, R), Conversion.of("all_gather", V, R)
#: By what an operator's name contains, underscores aside.
_FORMS = {
    "allreduce": _REDUCE,
    "allgather": _GATHER,
    "reducescatter": Conversion.of("reduce_scatter", P, V),
    "alltoall": Conversion.of("all_to_all", V, V),
}


def handler_of(op: Op) -> Callable[..., object] | None:
    if op.namespace not in ("c10d", *_torch.FUNCTIONAL_COLLECTIVES):
        return None
    name = op.overloadpacket.__name__.replace("_", "")
    if "barrier" in name:
        return operator.call
    if name in ("waittensor", "wraptensorautograd"):
        return _pass_on
    form = next((form for part, form in _FORMS.items() if part in name), None)
    return functools.partial(_collective, form) if form else _refuse


def differentiate(real: Callable[..., object], *args: object) -> object:
    """Apply the autograd function of a functional collective, whose operator is then typed."""
    for tensor in tensors_in(args) if enforcing() else ():
        if tensor.requires_grad:
            PLAIN.use(tensor, PLAIN.operand(tensor).types.used())
    with override(check_mode=CheckMode.TRANSPARENT):
        return real(*args)


def _pass_on(op: Op, tensor: Tensor) -> object:
    result = op(tensor)
    if result is not tensor:
        metadata = PLAIN.metadata(tensor)
        plain_types.attach(result, metadata.storage, metadata.partition)
    return result


def _refuse(op: Op, /, *args: object, **kwargs: object) -> object:
    if enforcing():
        name = op.overloadpacket.__name__.strip("_")
        raise type_errors.error_at_caller(
            f"{name} has no SPMD type.",
            "Call it under no_typecheck(), and then declare what the ranks hold with mutate_type.",
        )
    return op(*args, **kwargs)


def _collective(form: Conversion, op: Op, /, *args: object, **kwargs: object) -> object:
    named = schema_of(op).named(args, kwargs)
    group, reduction = _torch.group_and_reduction(named)
    is_functional = op.namespace != "c10d"
    buffers = [] if not is_functional or "out" not in named else [named["out"]]
    sources = tree_leaves(args[0])
    if not is_functional and form is not _REDUCE:
        buffers, sources = sources, tree_leaves(args[1])
    in_place = form is _REDUCE and (not is_functional or op.overloadpacket.__name__.endswith("_"))
    axes = [PLAIN.resolve(source, group) for source in sources]
    results = []
    for source, along in zip(sources, axes, strict=True):
        setup, operand = PLAIN.setup(source), PLAIN.operand(source, "the input")
        try:
            typed = _result(form, reduction, operand, along, setup, is_functional)
            if in_place and setup.check_mode is not CheckMode.UNCHECKED:
                typed = type_checking.overwritten(PLAIN, source, operand, typed)
        except Violation as violation:
            raise type_errors.error(violation, form.function, [source], [operand]) from None
        results.append(typed)
    if buffers and "coalesced" not in op.overloadpacket.__name__:
        results = [_as_one(form, sources, results)] * len(results)
    # A list of buffers may stand for one result.
    pairs = [(buffer, at * len(sources) // len(buffers)) for at, buffer in enumerate(buffers)]
    filled = [_filled(form, buffer, results[at], axes[at]) for buffer, at in pairs]
    outcome = op(*args, **kwargs)
    note = f"calls {form.function}"
    for (buffer, at), typed in zip(pairs, filled, strict=True):
        PLAIN.assign(buffer, typed, note, [sources[at]])
    targets = [] if buffers else sources if in_place else tree_leaves(outcome)
    for target, typed, source in zip(targets, results, sources, strict=False):
        if in_place and not PLAIN.covers(target):
            PLAIN.separate(target)
        PLAIN.assign(target, typed, note, [source])
    return outcome


def _result(
    form: Conversion,
    reduction: str,
    operand: Operand,
    axes: Sequence[Axis],
    setup: Setup,
    has_backward: bool,
) -> Typed:
    is_checked = setup.check_mode is not CheckMode.UNCHECKED
    if is_checked and axes and setup.needs_grad(operand) and not has_backward:
        raise Violation(
            axes[0],
            "{call} of torch.distributed has no backward, and {0} needs a gradient.",
            "The gradient would lack its reduction over {axis}.",
            f"Use spmd.{form.function}, or detach it.",
        )
    is_linear = reduction in ("sum", "avg", "premul_sum")
    if is_checked and not is_linear and operand.types.partial:
        raise nonlinear_reduction(operand.types.axes(P)[0], reduction)
    for axis in axes if is_checked and form.src is P and reduction == "sum" else ():
        if operand.types.on(axis) is V and not operand.types.blank:
            raise Violation(
                axis,
                "{call} expects {0} to be Partial on axis {axis}, not Varying.",
                "Nothing says that the ranks' values are terms of one sum.",
                "If they are, say so: assert_type({0}, {{{axis}: P}}).",
            )
    if is_checked:
        mesh_axes.require_orthogonal([*axes, *operand.types.by_axis])
    if reduction != "sum" and not setup.needs_grad(operand):  # It combines equal values too.
        setup = setup._replace(check_mode=CheckMode.UNCHECKED)
    _, typed = conversions.type_conversion(form, operand, axes, setup)
    if form is _REDUCE or not (ndim := len(operand.spec.shape)):
        return typed
    # The others cut or join dimension 0, whose shards stay in order only if it is what they undo.
    rows, *rest = typed.entries(ndim)
    undoes = form is _GATHER and operand.typed.entries(ndim)[0] == (*rows, *axes)
    return typed._replace(partition=partition_of([rows if undoes else (), *rest]))


def _as_one(form: Conversion, sources: Sequence[Tensor], results: Sequence[Typed]) -> Typed:
    """The types of what arrives from any of a list of inputs."""
    types = widest(result.types for result in results)
    for at, result in enumerate(results if enforcing() else ()):
        for axis, typ in result.types.by_axis.items():
            if any((other.types.on(axis) is P) != (typ is P) for other in results):
                violation = Violation(
                    axis,
                    "{call} takes a list of which only some are Partial on axis {axis}.",
                    "Terms of a sum and finished values would arrive in one tensor.",
                    culprits=[at],
                )
                raise type_errors.error(violation, form.function, sources)
    return Typed(types)


def _filled(form: Conversion, buffer: Tensor, result: Typed, axes: Sequence[Axis]) -> Typed:
    """The types of a buffer that receives `result`."""
    operand, setup = PLAIN.operand(buffer, "the output"), PLAIN.setup(buffer)
    types = operand.types
    if types.blank or types is UNTYPED or not enforcing():
        kept = {a: types.by_axis[a] for a in axes if form.dst is R and types.declared(a) in EQUAL}
        return Typed(result.types.declare(kept), operand.partition)
    try:
        by_axis = {}
        for axis, typ in result.types.by_axis.items():
            if axis in axes and form.dst is R and types.on(axis) not in (*EQUAL, None):
                raise Violation(
                    axis,
                    "{call} gives every rank the same, so {0} has to be R or I on axis {axis}.",
                    "Its type would say that the ranks hold different values.",
                    "Gather into a new buffer, or retype this one with mutate_type.",
                )
            by_axis[axis] = local.written_on(
                axis, 0, operand, typ, setup, erased=operand.covers, differentiable=False
            )
        after = types.declare({axis: typ for axis, typ in by_axis.items() if typ})
        local.require_unshared(0, types, after, PLAIN.overlapping(buffer))
    except Violation as violation:
        raise type_errors.error(violation, form.function, [buffer], [operand]) from None
    return Typed(after, operand.partition)
