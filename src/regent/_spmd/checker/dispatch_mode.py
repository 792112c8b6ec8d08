"""A `TorchDispatchMode` that types the operators that run under ``typecheck``.

As on remote tensors, a verdict depends only on interned metadata, so it is decided once and then
looked up. Shapes enter the key only where they can matter: with P, and in global mode.

The engine types remote tensors itself. For them this adds global mode and the trace.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from operator import call as call_as_is
from typing import Any

import torch
from torch import Tensor

from regent import _torch
from regent._common.call_sites import full_site, user_line
from regent._common.errors import SpmdTypeError
from regent._common.limits import MAX_PLANS
from regent._ir.axis_types import CONSTANT, UNTYPED, AxisTypes, R, V, widest
from regent._ir.inference import predicted_specs
from regent._ir.schemas import Args, Kwargs, Schema, substitute
from regent._ir.specs import Spec
from regent._ir.writes import schema_of
from regent._spmd import generator_types, plain_types, type_errors, typed_scalars
from regent._spmd.adapters import PLAIN, CheckerMode, TensorAdapter, adapter_of, typed_of
from regent._spmd.checker import c10d_ops, operator_call
from regent._spmd.checker.function_mode import CheckerFunctionMode, notice_read
from regent._spmd.checker.operator_call import CheckedCall, Function
from regent._spmd.context import checker, enforcing
from regent._spmd.debug import replicas
from regent._spmd.metadata import Origins, Provenance, TensorType
from regent._spmd.plain_types import ATTRIBUTE, PlainTensorType, attach_new, metadata_of
from regent._torch import Op, graph_task, in_backward, tree_leaves
from regent._typecheck import axes as mesh_axes
from regent._typecheck import local
from regent._typecheck.operands import CheckMode, Typed, Violation

aten = torch.ops.aten
log = logging.getLogger("regent.spmd")
grad_enabled = torch.is_grad_enabled


class _CheckedOperator:
    def __init__(self, op: Op) -> None:
        self.schema = schema = schema_of(op)
        self.run = _torch.fast_callable(op)
        #: Takes the operator and then its arguments, and runs in its place.
        self.handler = c10d_ops.handler_of(op) or _HANDLERS.get(op.overloadpacket)
        self.writes = schema.may_write
        if schema.by_position and self.writes:
            self.run = functools.partial(_write_lists, schema, self.run)
        #: Whether plain arguments decide what it draws or writes.
        self.detailed = schema.random or "running_mean" in schema.runtime_names


def _write_lists(schema: Schema, run: Function, *args: object, **kwargs: object) -> object:
    """A foreach kernel counts its own writes, except under a mode. Autograd has to see them."""
    result, written = run(*args, **kwargs), schema.written(args, kwargs)
    targets = [tensor for name, tensor in schema.operands(args, kwargs) if name in written]
    torch.autograd.graph.increment_version(targets)
    return result


class _CachedVerdict:
    """A verdict, ready to apply."""

    def __init__(self, checked: CheckedCall) -> None:
        call, (self.results, self.retypes) = checked
        self.provenances = [checked.provenance(at) for at in range(len(self.results))]
        self.written = [] if call.schema.changes_view else call.written
        self.types, self.partition = self.results[0]
        self.inherits_from = self.provenances[0].inherits_from
        #: Whether the function that the script called has to settle its result's partition.
        self.unsettled = any(type(e) is not tuple for r in self.results for e in r.partition or ())
        is_plain = not (self.retypes or self.written or self.unsettled or call.schema.changes_view)
        self.makes = is_plain and not call.schema.is_view
        self.views = is_plain and call.schema.is_view and call.numbers is CONSTANT


#: By ``id(op)``, because hashing an operator is a Python call. Operators are never freed.
_operators: dict[int, _CheckedOperator] = {}
_cache: dict[object, _CachedVerdict] = {}
_PENDING = object()
#: Of a plain tensor among remote operands.
_NUMBER = PlainTensorType(plain_types.PlainSharedTypes(CONSTANT, {}), None)
_ORDINARY_CLASSES = (Tensor, torch.nn.Parameter)
_STRIDED, _UNCHECKED = torch.strided, CheckMode.UNCHECKED


class CheckerDispatchMode(CheckerMode):
    def __torch_dispatch__(
        self, op: Op, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        operator = _operators.get(id(op)) or _operators.setdefault(id(op), _CheckedOperator(op))
        kwargs = kwargs or {}
        try:
            if types and (outcome := _on_subclasses(operator, types, args, kwargs)) is not _PENDING:
                return outcome
            if checker.check_mode is _UNCHECKED or not (checker.checking or in_backward()):
                return _run_unchecked(operator, args, kwargs)
            if operator.handler:
                return operator.handler(op, *args, **kwargs)
            return _run_checked(operator, args, kwargs, PLAIN)
        except SpmdTypeError as failure:
            raise type_errors.without_frames(failure)  # noqa: B904


@contextlib.contextmanager
def checker_modes() -> Iterator[None]:
    """Enter the checker's function mode and dispatch mode, unless this thread is in them."""
    if PLAIN.tracks_backward():
        yield
    else:
        with CheckerFunctionMode(), CheckerDispatchMode():
            yield


def _on_subclasses(
    operator: _CheckedOperator, types: Sequence[type], args: Args, kwargs: Kwargs
) -> object:
    if any(map(_torch.is_dtensor_class, types)):
        return operator.run(*args, **kwargs)
    adapter = next(filter(None, (getattr(cls, "_spmd_adapter", None) for cls in types)), None)
    if adapter is None:
        return _PENDING
    tensors = [tensor for _, tensor in operator.schema.operands(args, kwargs)]
    is_per_rank = all(adapter.is_typed(t) for t in tensors if adapter_of(t) is adapter)
    if (
        (checker.is_global or checker.tracing)
        and is_per_rank
        and enforcing()
        and not operator.handler
    ):
        return _run_checked(operator, args, kwargs, adapter)
    return operator.run(*args, **kwargs)


def _run_unchecked(operator: _CheckedOperator, args: Args, kwargs: Kwargs) -> object:
    for _, tensor in operator.schema.operands(args, kwargs) if operator.writes else ():
        if (metadata := plain_types.existing(tensor)) and metadata.storage.types.blank:
            metadata.storage.types = metadata.storage.types.but(blank=False)
    return operator.run(*args, **kwargs)


def _run_checked(
    operator: _CheckedOperator, args: Args, kwargs: Kwargs, adapter: TensorAdapter
) -> object:
    key: list[object] = [operator, checker.token, grad_enabled(), graph_task() < 0, *kwargs]
    tensors: list[Tensor] = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif type(value) is list and value and type(value[0]) is not int:
            tensors += [item for item in value if isinstance(item, Tensor)]
            key += (len(tensors), *[isinstance(item, Tensor) for item in value])
        else:
            key += (len(tensors), value is None)
    found: list[Any] = []
    detailed = operator.detailed or checker.is_global or checker.numbers.partial
    for tensor in tensors:
        if adapter is PLAIN:
            metadata = tensor.__dict__.get(ATTRIBUTE) or metadata_of(tensor)
        else:
            metadata = adapter.metadata(tensor) if adapter_of(tensor) is adapter else _NUMBER
        types = metadata.storage.types
        key += (types, id(metadata.partition), tensor.requires_grad)  # Partitions are interned.
        detailed = detailed or types.partial
        found.append(metadata)
    if detailed:
        _add_details(key, operator.schema, args, kwargs, tensors)
    if operator.writes:
        key += [adapter_of(tensor).covers(tensor) for tensor in tensors]
        key.append(operator_call.alias_groups(operator.schema, tensors))
    hit, result = _cache.get(frozen := tuple(key)), _PENDING
    if hit is None:
        hit, result = _decide(operator, args, kwargs, adapter)
        if len(_cache) >= MAX_PLANS:
            _cache.clear()
        _cache[frozen] = hit
    if hit.written and adapter is PLAIN:
        _check_aliases(operator.schema, hit, tensors)
    if result is _PENDING:
        result = operator.run(*args, **kwargs)
    if type(result) is Tensor and not (checker.debug or checker.tracing):
        if hit.makes:
            if hit.inherits_from >= 0:
                origins = found[hit.inherits_from].storage.origins
            else:
                origins = hit.provenances[0].trace([metadata.storage for metadata in found])
            attach_new(result, hit.types, origins, hit.partition)
            return result
        if hit.views:
            result._spmd = PlainTensorType(found[0].storage, hit.partition)  # type: ignore[attr-defined]
            return result
    _apply(operator.schema, hit, tensors, found, result, adapter)
    return result


def _add_details(
    key: list[object], schema: Schema, args: Args, kwargs: Kwargs, tensors: Sequence[Tensor]
) -> None:
    for tensor in tensors:
        if type(tensor) in _ORDINARY_CLASSES:
            key += (tensor.shape, tensor.dtype, tensor.layout is _STRIDED and tensor.stride())
        else:  # Its sizes may be symbolic, and no keys.
            key.append(TensorAdapter.spec(tensor))
    if len(tensors) == len(args) and not (kwargs or schema.random or list in map(type, args)):
        return
    if schema.fills_part:
        key.append(schema.fills_with_zero(args, kwargs))
    runtime = schema.runtime_names
    for name, value in (*zip(runtime, args, strict=False), *kwargs.items()):
        if isinstance(value, Tensor | torch.Generator) or (runtime[name] and not schema.is_view):
            continue
        if type(value) is not list:
            key.append(_torch.concrete(value))
        elif not any(isinstance(item, Tensor) for item in value):
            key.append(tuple(map(_torch.concrete, value)))
    if schema.random:
        key.append(_generator(schema, args, kwargs, tensors))


def _generator(
    schema: Schema, args: Args, kwargs: Mapping[str, Any], tensors: Sequence[Tensor]
) -> AxisTypes | None:
    if not schema.draws(args, kwargs):
        return None
    device = kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
    generator = schema.named(args, kwargs).get("generator") or generator_types.default_for(device)
    types = generator_types.types_of(generator)
    return mesh_axes.regroup(Typed(types), checker.mesh.axes).types


def _decide(
    operator: _CheckedOperator, args: Args, kwargs: Kwargs, adapter: TensorAdapter
) -> tuple[_CachedVerdict, object]:
    """Also returns the result, if the rules needed the outputs. A write is never run for that."""
    schema, result = operator.schema, _PENDING

    def outputs() -> Sequence[Spec | None] | None:
        nonlocal result
        if operator.writes:
            specs = substitute(Tensor, lambda t: adapter_of(t).operand(t).spec, args, kwargs)
            return predicted_specs(schema, *specs)
        if result is _PENDING:
            result = operator.run(*args, **kwargs)
        return [None if leaf is None else TensorAdapter.spec(leaf) for leaf in _outputs(result)]

    tensors = [tensor for _, tensor in schema.operands(args, kwargs)]
    generator = None if adapter.is_remote else _generator(schema, args, kwargs, tensors)
    setup = adapter.setup(next((t for t in tensors if adapter_of(t) is adapter), None))  # type: ignore[arg-type]
    checked = operator_call.check_operator(
        schema, args, kwargs, adapter, setup, outputs, numbers=checker.numbers, generator=generator
    )
    return _CachedVerdict(checked), result


def _outputs(result: object) -> list[Tensor | None]:
    return [leaf for leaf in tree_leaves(result) if leaf is None or torch.is_tensor(leaf)]


def _check_aliases(schema: Schema, hit: _CachedVerdict, tensors: Sequence[Tensor]) -> None:
    for at in hit.written:
        storage = metadata_of(tensors[at]).storage
        if not storage.aliases or not (aliases := plain_types.overlapping(tensors[at])):
            continue
        after = hit.retypes[at].types if at in hit.retypes else storage.types
        try:
            local.require_unshared(at, storage.types, after, [alias.types for alias in aliases])
        except Violation as violation:
            if enforcing():
                raise type_errors.error(violation, schema.name, tensors) from None
        for alias in aliases:
            alias.types = alias.types.but(blank=False)


def _apply(
    schema: Schema,
    hit: _CachedVerdict,
    tensors: Sequence[Tensor],
    found: Sequence[TensorType],
    result: object,
    adapter: TensorAdapter,
) -> None:
    """The general form of what `_run_checked` does after running the operator."""
    storages = [metadata.storage for metadata in found]
    before = [typed_of(t).show() for t in tensors] if checker.tracing else []
    for at, typed in hit.retypes.items():
        if at in hit.written and adapter_of(tensors[at]) is adapter:
            adapter.assign(tensors[at], typed, "writes to it", tensors if adapter is PLAIN else ())
        elif adapter is PLAIN:
            adapter.use(tensors[at], typed.types)
        if schema.changes_view and not at:
            adapter.metadata(tensors[at]).partition = typed.partition
    leaves = _outputs(result)
    for index, output in enumerate(leaves):
        if output is None or any(output is tensor for tensor in tensors):
            continue
        types, partition = hit.results[index % len(hit.results)]
        origins = hit.provenances[index % len(hit.results)].trace(storages)
        if adapter_of(output) is not PLAIN:
            if adapter is not PLAIN:
                _refine(output, Typed(types, partition), origins, schema.is_view)
        elif not schema.is_view:
            attach_new(output, types, origins, partition)
        elif types.by_axis == storages[0].types.by_axis or checker.numbers is CONSTANT:
            plain_types.attach(output, metadata_of(tensors[0]).storage, partition)
        else:  # Each rank views another part.
            plain_types.separate(output, types, origins, partition)
    if hit.unsettled:
        checker.unsettled = True
    outputs = [leaf for leaf in leaves if leaf is not None] or [tensors[at] for at in hit.written]
    if checker.tracing:
        after = [typed_of(output).show() for output in outputs]
        shown = f"{schema.name}({', '.join(before)}) -> {', '.join(after)}"
        log.info("%s    %s", user_line(full_site()), shown)
    if checker.debug and adapter is PLAIN and not schema.is_view:
        for output in outputs:
            replicas.check(output, schema.name)


def _refine(output: Tensor, typed: Typed, origins: Origins, is_view: bool) -> None:
    """Add what only global mode knows to the types that the engine gave."""
    adapter = adapter_of(output)
    metadata = adapter.metadata(output)
    known, types = metadata.storage.types, typed.types
    summed = {axis: typ for axis, typ in types.by_axis.items() if known.on(axis) is V}
    if not is_view and (refined := known.declare(summed).but(means=types.means)) is not known:
        adapter.store(output, refined.but(loose=known.loose & types.loose), is_declaration=False)
        metadata.storage.origins = {**metadata.storage.origins, **origins}
    metadata.partition = typed.partition


def _lift(op: Op, tensor: Tensor) -> object:
    """``torch.tensor`` and ``from_numpy`` build a tensor, and then pass it through here."""
    result = op(tensor)
    if adapter_of(result) is PLAIN and plain_types.existing(result) is None:
        is_foreign = not result.untyped_storage().resizable()
        constant = AxisTypes(dict.fromkeys(checker.mesh.axes, R), constant=True)
        types = UNTYPED if is_foreign else widest([constant, checker.numbers])
        attach_new(result, types, Provenance.of(types, [], "makes it").trace([]), None)
        replicas.check(result, "torch.tensor")
    return result


def _read_element(op: Op, tensor: Tensor) -> object:
    types = metadata_of(tensor).storage.types
    if types.partial and enforcing():
        raise typed_scalars.partial_read(tensor, types, "item")
    notice_read(tensor, types)
    return op(tensor)


def _set_storage(op: Op, tensor: Tensor, *args: object, **kwargs: object) -> object:
    vars(tensor).pop(ATTRIBUTE, None)
    return op(tensor, *args, **kwargs)


_HANDLERS: dict[object, Function] = {
    aten.lift_fresh: _lift,
    aten._local_scalar_dense: _read_element,
    aten.set_: _set_storage,
}
_HANDLERS.update((op, call_as_is) for op in (aten.record_stream, *_torch.METADATA_QUERIES))
