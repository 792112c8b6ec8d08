"""The hit path: turn an operator's call into a key, and its plan into one queued tuple.

Nothing here flattens a pytree, formats a traceback, pickles, or does anything per rank. All that
can be wrong with a call shows in its key, so a hit needs no checks. One that only makes a new
tensor takes no lock either.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from threading import get_ident
from typing import Any, NamedTuple, TypeAlias

import torch

from regent import _torch
from regent._common import locking
from regent._common.call_sites import call_site
from regent._ir.schemas import Args, Kwargs, Schema
from regent._ir.specs import Spec
from regent._ir.writes import schema_of
from regent._protocol.effects import Effects
from regent._protocol.messages import ResizeStorage
from regent._session import captures
from regent._session.captures import open_captures
from regent._spmd.context import checker
from regent._tensor import (
    flags,
    host_operands,
    known_values,
    plain_operands,
    rng,
    several_meshes,
    streams,
    uninitialised,
)
from regent._tensor.checks import check_call
from regent._tensor.function_calls import Request
from regent._tensor.pending import settle
from regent._tensor.places import Place
from regent._tensor.planner import NUMBERS, Answer, ResizeOutputs, Unplanned, plan_call
from regent._tensor.plans import OpPlan, assemble, remember, retype
from regent._tensor.sharded import explain
from regent._tensor.sharded.fallbacks import Fallback, write_in_turn
from regent._tensor.sharded.redistributed_views import addressable, any_redistributed
from regent._tensor.sharded.redistribution import reduce_partial
from regent._tensor.sharded.storage_axes import CastShards, Gather, OnShards
from regent._tensor.tensor import (
    WrapperTensor,
    rebind,
)
from regent._torch import graph_task, tree_leaves

grad_enabled = torch.is_grad_enabled
stream = streams.active.get

#: Stands in a key for a plain tensor. No plan has such a key.
PLAIN = object()
Key: TypeAlias = tuple[object, ...]


class _Call(NamedTuple):
    """The arguments of `run`, off the hit path."""

    schema: Schema
    args: Args
    kwargs: Kwargs
    place: Place
    extra: object
    shift: int


def _scan(
    value: Any,
    runtime: bool,
    key: list[object],
    tensors: list[WrapperTensor],
    scalars: list[object],
) -> None:
    """Add one argument to the key, and to the operands if it travels with the call."""
    kind = type(value)
    if kind in NUMBERS:
        key.append(kind)  # 1, 1.0 and True are equal, and do not mean the same.
        if runtime:
            scalars.append(value)
        else:
            key.append(value if kind is int else repr(value))  # NaN and -0.0 defeat ==.
    elif kind is list or kind is tuple:
        if value and type(value[0]) is int and not runtime:
            key.append(tuple(value))
            return
        key.append(len(value))
        for item in value:
            if isinstance(item, WrapperTensor):  # An optimizer's lists are long.
                ref = item._ref
                key += (ref.spec, ref.storage.state, item.requires_grad)
                tensors.append(item)
            else:
                _scan(item, runtime, key, tensors, scalars)
    elif isinstance(value, WrapperTensor):
        ref = value._ref
        key += (ref.spec, ref.storage.state, value.requires_grad)
        tensors.append(value)
    elif isinstance(value, torch.Tensor):
        key.append(PLAIN)
    else:
        key.append(kind if kind is torch.Generator else value)


def describe(
    schema: Schema, args: Args, kwargs: Kwargs | None, extra: object = None
) -> tuple[Key, list[WrapperTensor], list[object]]:
    """All that a call's plan depends on, and the tensors and scalars that travel with the call."""
    in_forward = graph_task() < 0
    key = [schema, extra, grad_enabled(), in_forward, flags.current, checker.check_mode, stream()]
    tensors: list[WrapperTensor] = []
    scalars: list[object] = []
    at = 0
    for value in args:
        if (kind := type(value)) is int and not schema.runtime[at]:
            key += kind, value
        elif kind is not list and isinstance(value, WrapperTensor):
            ref = value._ref
            key += ref.spec, ref.storage.state, value.requires_grad
            tensors.append(value)
        else:
            _scan(value, schema.runtime[at], key, tensors, scalars)
        at += 1  # noqa: SIM113  # Faster than zip or enumerate.
    if kwargs:
        for name, value in kwargs.items():
            key.append(name)
            _scan(value, schema.runtime_names[name], key, tensors, scalars)
    if schema.fills_part:
        key.append(schema.fills_with_zero(args, kwargs or {}))
    return tuple(key), tensors, scalars


def run(
    schema: Schema,
    args: Args,
    kwargs: Kwargs | None,
    place: Place | None = None,
    extra: object = None,
    shift: int = 0,
) -> Any:
    """Run an operator on its operands' mesh or, if it has none, on `place`.

    `extra` is whatever else the outcome depends on. `shift` moves a view's offset.
    """
    if open_captures and (capture := captures.current()):
        operands = (tensor for _, tensor in schema.operands(args, kwargs or {}))
        capture.see([tensor for tensor in operands if isinstance(tensor, WrapperTensor)])
    key, tensors, scalars = describe(schema, args, kwargs, extra)
    if tensors:
        place = tensors[0]._ref.storage.state.place
    elif place is None:
        return schema.op(*args, **(kwargs or {}))

    plan = place.plans.get(key)
    if type(plan) is OpPlan and plan.simple and not open_captures:
        return plan.issue_simple(tensors, scalars, shift)
    if plan is None and any(part is PLAIN for part in key):
        plan = PLAIN

    with locking.lock:
        if locking.holder != get_ident():  # Another thread may have outdated the key.
            locking.holder = get_ident()
            result = run(schema, args, kwargs, place, extra, shift)
        else:
            is_taped = _is_taped(schema, tensors)
            if type(plan) is OpPlan and plan.is_routine:
                result = assemble(plan.result, plan.issue(tensors, scalars, shift), tensors)
            else:
                call = _Call(schema, args, kwargs or {}, place, extra, shift)
                result = _run_in_steps(call, plan, key, tensors, scalars[:])
            if is_taped:
                _tape(place, key, schema, tensors, scalars, result)
    if locking.postponed:
        locking.catch_up()
    return result


def _is_recorded(tensors: Sequence[WrapperTensor]) -> bool:
    return grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _is_taped(schema: Schema, tensors: Sequence[WrapperTensor]) -> bool:
    """Whether autograd records the call, or backward may gather the operand for its result."""
    if grad_enabled():
        stays_sharded = schema.is_view or schema.name == "_to_copy"
        for tensor in tensors:
            if tensor.requires_grad or (stays_sharded and tensor._ref.storage.state.storage_axes):
                return True
    return False


def _tape(
    place: Place,
    key: Key,
    schema: Schema,
    operands: Sequence[WrapperTensor],
    scalars: Sequence[object],
    result: object,
) -> None:
    leaves = [result] if isinstance(result, WrapperTensor) else tree_leaves(result)
    if schema.may_write:  # The node of a write to a view is its base's, and knows where that lies.
        written = leaves if result is not None else operands
        leaves = [*written, *(_torch.base_of(t) for t in written if isinstance(t, WrapperTensor))]
    results = [tensor for tensor in leaves if isinstance(tensor, WrapperTensor)]
    # Shapes may depend on data, so the key does not give them.
    layouts = [(t._ref.spec, schema.may_write and t._ref.offset) for t in results]
    call, site = (*key, *layouts), call_site(4)
    place.tapes.own().add(call, operands, results, scalars, site, _is_recorded(operands))


def _run_in_steps(
    call: _Call, plan: Any, key: Key, tensors: list[WrapperTensor], scalars: list[object]
) -> object:
    """The rest of `run`, for a call that has no plan or takes more than issuing it."""
    schema, args, kwargs, place, extra, shift = call
    if plan is None or plan is PLAIN:
        if any(map(uninitialised.is_unfilled, tensors)):
            return uninitialised.run(lambda: run(*call), schema, args, kwargs)
        if (result := several_meshes.run(schema, args, kwargs, tensors)) is not NotImplemented:
            return result
        if plan is PLAIN:
            return _with_plain(call)
        if place.has_gpus and (moved := host_operands.on_gpu(schema, args, kwargs)):
            return run(schema, *moved, place, extra, shift)
        if any(tensor._ref.storage.state.pending for tensor in tensors):
            for tensor in tensors:
                settle(tensor)
            return run(*call)
        plan = plan_call(schema, args, kwargs, place, type(extra) is OnShards)
        if type(plan) is OpPlan:
            plan.is_taped, plan.makes_node = _is_taped(schema, tensors), _is_recorded(tensors)
        remember(place, key, plan)
    if not isinstance(plan, OpPlan):
        return _run_unplanned(call, plan, tensors)
    if len(plan.writes) > 1 and any_redistributed(tensors, plan.writes):
        return write_in_turn(schema, args, kwargs, [tensors[at] for at in plan.writes])
    if plan.seeded:
        scalars.append(rng.next_seed(schema.named(args, kwargs).get("generator")))
    if plan.known is True:
        place.route.check()
        values = _on_known_values(schema, args, kwargs)
    if plan.traffic and schema.is_aten:  # A script asks for the exchanges of Regent's own layers.
        explain.permit(f"communication here: {schema} needs its neighbours' elements", ())
    outputs = plan.issue(tensors, scalars, shift)
    explain.record(plan.traffic, str(schema))
    if plan.known is True and outputs:
        for output, value in zip(outputs, tree_leaves(values), strict=True):
            output._ref.storage.value = value
    if plan.needs_reduction:
        explain.permit(f"communication here: {schema} reduces a split dimension", ())
        outputs = [reduce_partial(output, str(schema), keep_sums=True) for output in outputs]
    return assemble(plan.result, outputs, tensors)


def _on_known_values(schema: Schema, args: Args, kwargs: Kwargs) -> object:
    def plain(value: object) -> object:
        if type(value) is list:
            return [plain(item) for item in value]
        return value._ref.known_value() if isinstance(value, WrapperTensor) else value

    with _torch.no_dispatch():
        return schema.op(*map(plain, args), **{name: plain(v) for name, v in kwargs.items()})


def _with_plain(call: _Call) -> object:
    """Run a call that mixes remote and plain tensors."""
    schema, args, kwargs, place, extra, _ = call
    operands, names = list(schema.operands(args, kwargs)), schema.written(args, kwargs)
    remote = [(name, t._ref) for name, t in operands if isinstance(t, WrapperTensor)]
    is_known = all(ref.storage.state.known is True and ref.spec.numel == 1 for _, ref in remote)
    if names and is_known and not any(name in names for name, _ in remote):
        # As in ``plain[0] = 1.0``, where PyTorch makes a tensor of the number.
        for _, tensor in operands if open_captures else ():
            if isinstance(tensor, WrapperTensor):
                known_values.value_of(tensor)  # A recording has to see the read.
        return _on_known_values(schema, args, kwargs)
    if _is_recorded([tensor for _, tensor in operands if isinstance(tensor, WrapperTensor)]):
        place.tapes.own().add_plain([t for _, t in operands if not isinstance(t, WrapperTensor)])
    on_workers = functools.partial(run, schema, place=place, extra=extra)
    return plain_operands.run(on_workers, schema, args, kwargs, place)


def _run_unplanned(call: _Call, plan: Unplanned, tensors: list[WrapperTensor]) -> object:
    schema, args, kwargs, place, extra, _ = call
    match plan:
        case Gather() | CastShards():

            def again(args: Args, kwargs: Kwargs, on_shards: bool) -> object:
                more = OnShards(extra) if on_shards else extra
                return run(schema, args, kwargs, place, more, call.shift)

            return plan.run(args, kwargs, tensors, again)
        case Fallback():
            return plan.run(args, kwargs, tensors)
        case Answer(value):
            return value
        case ResizeOutputs(specs):
            for index, spec in specs.items():
                resize(tensors[index], spec)
            return run(*call)
    targets = [tensors[index] for index in plan.written]
    if any_redistributed(tensors, plan.written):  # Other threads may refresh it during the wait.
        return write_in_turn(schema, args, kwargs, targets)
    path = f"torch:ops.{schema}"
    request = Request(str(schema), path, args, kwargs, place, plan.random, takes_global=True)
    written = [i for i, t in enumerate(request.tensors) if any(t is target for target in targets)]
    # Observing leaves one state on all that is written, and an optimizer's tensors differ.
    kept = {index: tensors[index]._ref.storage.state.but(known=False) for index in plan.written}
    result, _ = request.observe(plan.outcome.states[0], written)
    storages = [tensor._ref.storage for tensor in tensors]
    retype(storages, (kept | plan.outcome.retypes).items(), plan.written, call_site())
    for output in tree_leaves(result):  # The kernel may have resized an ``out=`` operand.
        for target in targets:
            if isinstance(output, WrapperTensor) and output._ref.storage is target._ref.storage:
                ref = rebind(target, output)._ref
                ref.storage.nbytes = max(ref.storage.nbytes, ref.offset + ref.spec.nbytes)
    return result


_AS_STRIDED = schema_of(torch.ops.aten.as_strided.default)


def as_strided(
    tensor: WrapperTensor, shape: Sequence[int], strides: Sequence[int], start: int | None = None
) -> WrapperTensor:
    tensor = addressable(tensor, "as_strided")
    ref = tensor._ref
    offset = ref.offset if start is None else start * ref.spec.itemsize
    if len(shape) != len(strides) or min((offset, *shape, *strides)) < 0:
        raise RuntimeError(
            f"as_strided needs one stride per size and nothing negative, got sizes {shape}, "
            f"strides {strides} and offset {start}"
        )
    needed = Spec(shape, strides, tensor.dtype, tensor.device).nbytes
    if needed and offset + needed > ref.storage.nbytes:
        raise RuntimeError(
            f"as_strided: sizes {shape}, strides {strides} and byte offset {offset} are out of "
            f"bounds for a storage of {ref.storage.nbytes} bytes"
        )
    arguments = (tensor, list(shape), list(strides), offset // ref.spec.itemsize)
    return run(_AS_STRIDED, arguments, None, shift=offset - ref.offset)


def resize(tensor: WrapperTensor, spec: Spec) -> WrapperTensor:
    """Give `tensor` this shape and these strides, growing its storage if it has to."""
    ref = tensor._ref
    storage, needed = ref.storage, ref.offset + spec.nbytes
    place = storage.state.place
    check_call("resize_", [("self", tensor)], place, written=[0])
    if ref.spec.sharding is not None or storage.link is not None:
        raise RuntimeError("a sharded tensor, or a view of one, cannot be resized. Make a new one.")
    if spec.nbytes and needed > storage.nbytes:
        effects = Effects("resize_", place.grid, reads=(0,), writes=(0,))
        place.route.send(ResizeStorage(ref.id, needed), effects, (storage,), call_site())
        storage.nbytes = needed
        storage.state = storage.state.but(types=storage.types.but(blank=False), known=False)
    return rebind(tensor, as_strided(tensor, spec.shape, spec.strides))
