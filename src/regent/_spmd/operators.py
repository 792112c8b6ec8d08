"""Type the operators that run under ``typecheck``.

As on remote tensors, a verdict depends only on interned metadata, so it is decided once and then
looked up. Shapes enter the key only where they can matter: with P, and in global mode.

The engine types remote tensors itself. For them this adds global mode and the trace.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from regent import _torch
from regent._common.call_sites import full_site, user_line
from regent._common.errors import SpmdTypeError
from regent._common.limits import MAX_PLANS
from regent._ir.inference import predicted_specs
from regent._ir.schemas import Schema, substitute
from regent._ir.specs import Spec
from regent._ir.types import CONSTANT, UNTYPED, AxisTypes, R, V, widest
from regent._ir.writes import schema_of
from regent._spmd import generators, labels, numbers, raw, replicas, reports
from regent._spmd.ambient import enforcing, here
from regent._spmd.labels import ATTRIBUTE, PlainTensorType, label_new, label_of
from regent._spmd.plain import PLAIN, CheckerMode
from regent._spmd.settings import Lineage, Setting, setting_of
from regent._torch import Op, graph_task, in_backward, tree_leaves
from regent._typecheck import axes as mesh_axes
from regent._typecheck import local
from regent._typecheck.operands import CheckMode, Operand, Typed, Violation, families
from regent._typecheck.operators import TypedCall, Verdict, origin_note, type_call

aten = torch.ops.aten
log = logging.getLogger("regent.spmd")
grad_enabled = torch.is_grad_enabled
Handler = Callable[[Op, Sequence[Any], Mapping[str, Any]], Any]


class _CheckedOperator:
    def __init__(self, op: Op) -> None:
        self.schema = schema = schema_of(op)
        self.run = _torch.fast_callable(op)
        self.handler: Handler | None = raw.handler_of(op) or _HANDLERS.get(op.overloadpacket)
        self.writes = schema.may_write
        if schema.by_position and self.writes:
            self.run = functools.partial(_write_lists, schema, self.run)
        #: Whether plain arguments decide what it draws or writes.
        self.detailed = schema.random or "running_mean" in schema.runtime_names


def _write_lists(schema: Schema, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A foreach kernel counts its own writes, except under a mode. Autograd has to see them."""
    result, written = run(*args, **kwargs), schema.written(args, kwargs)
    targets = [tensor for name, tensor in schema.operands(args, kwargs) if name in written]
    torch.autograd.graph.increment_version(targets)
    return result


class _Hit:
    """A verdict, ready to apply."""

    def __init__(self, call: TypedCall, verdict: Verdict) -> None:
        self.results, self.retypes = verdict
        before = [operand.types for operand in call.tensors]
        note = origin_note(call, verdict)
        self.lineages = [Lineage.of(result.types, before, note) for result in self.results]
        names = call.schema.written((), call.named) if not call.schema.changes_view else ()
        self.written = [at for at, operand in enumerate(call.tensors) if operand.name in names]
        self.types, self.partition = self.results[0]
        self.heir = self.lineages[0].heir
        #: Whether the function that the script called has to settle its result's partition.
        self.unsettled = any(type(e) is not tuple for r in self.results for e in r.partition or ())
        is_plain = not (self.retypes or self.written or self.unsettled or call.schema.changes_view)
        self.makes = is_plain and not call.schema.is_view
        self.views = is_plain and call.schema.is_view and call.numbers is CONSTANT


#: By ``id(op)``, because hashing an operator is a Python call. Operators are never freed.
_operators: dict[int, _CheckedOperator] = {}
_hits: dict[tuple[Any, ...], _Hit] = {}
_PENDING = object()
_STRIDED, _UNCHECKED = torch.strided, CheckMode.UNCHECKED


class OperatorMode(CheckerMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator = _operators.get(id(op)) or _operators.setdefault(id(op), _CheckedOperator(op))
        kwargs = kwargs or {}
        try:
            if types and (outcome := _on_subclasses(operator, types, args, kwargs)) is not _PENDING:
                return outcome
            if here.check_mode is _UNCHECKED or not (here.checking or in_backward()):
                return _unwatched(operator, args, kwargs)
            if operator.handler:
                return operator.handler(op, args, kwargs)
            return _checked(operator, args, kwargs, PLAIN)
        except SpmdTypeError as failure:
            raise reports.without_frames(failure)  # noqa: B904


def _on_subclasses(operator: _CheckedOperator, types: Any, args: Any, kwargs: Any) -> Any:
    if any(map(_torch.is_dtensor_class, types)):
        return operator.run(*args, **kwargs)
    setting = next(filter(None, (getattr(kind, "_spmd_setting", None) for kind in types)), None)
    if setting is None:
        return _PENDING
    tensors = [tensor for _, tensor in operator.schema.operands(args, kwargs)]
    is_per_rank = all(setting.is_typed(t) for t in tensors if setting_of(t) is setting)
    if (here.is_global or here.tracing) and is_per_rank and enforcing() and not operator.handler:
        return _checked(operator, args, kwargs, setting)
    return operator.run(*args, **kwargs)


def _unwatched(operator: _CheckedOperator, args: Any, kwargs: Any) -> Any:
    for _, tensor in operator.schema.operands(args, kwargs) if operator.writes else ():
        if (label := labels.existing(tensor)) and label.storage.types.blank:
            label.storage.types = label.storage.types.but(blank=False)
    return operator.run(*args, **kwargs)


def _checked(operator: _CheckedOperator, args: Any, kwargs: Any, setting: Setting) -> Any:
    key = [operator, here.token, grad_enabled(), graph_task() < 0, *kwargs]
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
    detailed = operator.detailed or here.is_global or here.numbers.partial
    for tensor in tensors:
        if setting is PLAIN:
            label = tensor.__dict__.get(ATTRIBUTE) or label_of(tensor)
        else:
            label = setting.label(tensor) if setting_of(tensor) is setting else _NUMBER
        types = label.storage.types
        key += (types, id(label.partition), tensor.requires_grad)  # Partitions are interned.
        detailed = detailed or types.partial
        found.append(label)
    if detailed:
        _add_details(key, operator.schema, args, kwargs, tensors)
    if operator.writes:
        key += [setting_of(tensor).covers(tensor) for tensor in tensors]
        key.append(_families(operator.schema, tensors))
    hit, result = _hits.get(frozen := tuple(key)), _PENDING
    if hit is None:
        hit, result = _decide(operator, args, kwargs, tensors, setting)
        if len(_hits) >= MAX_PLANS:
            _hits.clear()
        _hits[frozen] = hit
    if hit.written and setting is PLAIN:
        _guard_rivals(operator.schema, hit, tensors)
    if result is _PENDING:
        result = operator.run(*args, **kwargs)
    if type(result) is Tensor and not (here.debug or here.tracing):
        if hit.makes:
            if hit.heir >= 0:
                origins = found[hit.heir].storage.origins
            else:
                origins = hit.lineages[0].trace([label.storage for label in found])
            label_new(result, hit.types, origins, hit.partition)
            return result
        if hit.views:
            result._spmd = PlainTensorType(found[0].storage, hit.partition)  # type: ignore[attr-defined]
            return result
    _apply(operator.schema, hit, tensors, found, result, setting)
    return result


_NUMBER = PlainTensorType(labels.PlainSharedTypes(CONSTANT, {}), None)


def _add_details(key: list[Any], schema: Schema, args: Any, kwargs: Any, tensors: Any) -> None:
    for tensor in tensors:
        key += (tensor.shape, tensor.dtype, tensor.layout is _STRIDED and tensor.stride())
    if len(tensors) == len(args) and not (kwargs or schema.random or list in map(type, args)):
        return
    runtime = schema.runtime_names
    for name, value in (*zip(runtime, args, strict=False), *kwargs.items()):
        if isinstance(value, Tensor | torch.Generator) or (runtime[name] and not schema.is_view):
            continue
        if type(value) is not list:
            key.append(value)
        elif not any(isinstance(item, Tensor) for item in value):
            key.append(tuple(value))
    if schema.random:
        key.append(_generator(schema, args, kwargs, tensors))


def _families(schema: Schema, tensors: Sequence[Tensor]) -> tuple[int, ...] | None:
    if not (schema.by_position and schema.may_write):
        return None
    return families([id(setting_of(tensor).label(tensor).storage) for tensor in tensors])


def _generator(
    schema: Schema, args: Any, kwargs: Any, tensors: Sequence[Tensor]
) -> AxisTypes | None:
    if not schema.draws(args, kwargs):
        return None
    device = kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
    generator = schema.named(args, kwargs).get("generator") or generators.default_for(device)
    types = generators.kinds_of(generator)
    return mesh_axes.regroup(Typed(types), here.mesh.axes).types


def _decide(
    operator: _CheckedOperator, args: Any, kwargs: Any, tensors: Sequence[Tensor], setting: Setting
) -> tuple[_Hit, Any]:
    """Also returns the result, if the operator had to run to show its outputs. A write never."""
    schema, result = operator.schema, _PENDING
    names = iter([name for name, _ in schema.operands(args, kwargs)])
    shared = iter(_families(schema, tensors) or ())

    def operand(tensor: Tensor) -> Operand:
        described = setting_of(tensor).operand(tensor, next(names))
        described = described._replace(family=next(shared, None))
        return described if setting_of(tensor) is setting else described._replace(types=CONSTANT)

    described = substitute(Tensor, operand, args, kwargs)

    def outputs() -> Sequence[Spec | None] | None:
        nonlocal result
        if operator.writes:
            return predicted_specs(schema, *substitute(Operand, lambda o: o.spec, *described))
        if result is _PENDING:
            result = operator.run(*args, **kwargs)
        leaves = [leaf for leaf in tree_leaves(result) if leaf is None or torch.is_tensor(leaf)]
        return [None if leaf is None else Setting.spec(leaf) for leaf in leaves]

    generator = None if setting.gradual else _generator(schema, args, kwargs, tensors)
    call = TypedCall(schema, schema.named(*described), outputs, here.numbers, generator)
    setup = setting.setup(next((t for t in tensors if setting_of(t) is setting), None))  # type: ignore[arg-type]
    try:
        if setup.check_mode is not CheckMode.UNCHECKED:
            mesh_axes.require_orthogonal(a for o in call.operands for a in o.types.by_axis)
        return _Hit(call, type_call(call, setup)), result
    except Violation as violation:
        raise reports.refusal(violation, call, tensors, setup) from None


def _guard_rivals(schema: Schema, hit: _Hit, tensors: Sequence[Tensor]) -> None:
    for at in hit.written:
        storage = label_of(tensors[at]).storage
        if not storage.aliases or not (rivals := labels.overlapping(tensors[at])):
            continue
        after = hit.retypes[at].types if at in hit.retypes else storage.types
        try:
            local.require_unshared(at, storage.types, after, [rival.types for rival in rivals])
        except Violation as violation:
            if enforcing():
                raise reports.error(violation, schema.name, tensors) from None
        for rival in rivals:
            rival.types = rival.types.but(blank=False)


def _apply(
    schema: Schema, hit: _Hit, tensors: Any, found: Sequence[Any], result: Any, setting: Setting
) -> None:
    """The general form of what `_checked` does after running the operator."""
    storages = [label.storage for label in found]
    before = [setting_of(t).typed(t).show() for t in tensors] if here.tracing else []
    for at, typed in hit.retypes.items():
        if at in hit.written and setting_of(tensors[at]) is setting:
            setting.assign(tensors[at], typed, "writes to it", tensors if setting is PLAIN else ())
        elif setting is PLAIN:
            setting.use(tensors[at], typed.types)
        if schema.changes_view and not at:
            setting.label(tensors[at]).partition = typed.partition
    leaves = [leaf for leaf in tree_leaves(result) if leaf is None or torch.is_tensor(leaf)]
    for index, output in enumerate(leaves):
        if output is None or any(output is tensor for tensor in tensors):
            continue
        types, partition = hit.results[index % len(hit.results)]
        origins = hit.lineages[index % len(hit.results)].trace(storages)
        if setting_of(output) is not PLAIN:
            if setting is not PLAIN:
                _refine(output, Typed(types, partition), origins, schema.is_view)
        elif not schema.is_view:
            label_new(output, types, origins, partition)
        elif types.by_axis == storages[0].types.by_axis or here.numbers is CONSTANT:
            labels.attach(output, storages[0], partition)
        else:  # Each rank views another part.
            labels.separate(output, types, origins, partition)
    if hit.unsettled:
        unsettled.append(True)
    outputs = [leaf for leaf in leaves if leaf is not None] or [tensors[at] for at in hit.written]
    if here.tracing:
        after = [setting_of(output).typed(output).show() for output in outputs]
        shown = f"{schema.name}({', '.join(before)}) -> {', '.join(after)}"
        log.info("%s    %s", user_line(full_site()), shown)
    if here.debug and setting is PLAIN and not schema.is_view and enforcing():
        for output in outputs:
            replicas.check(output, schema.name)


#: Not empty while some result may have a partition that a script must not see.
unsettled: list[bool] = []


def _refine(output: Tensor, typed: Typed, origins: Any, is_view: bool) -> None:
    """Add what only global mode knows to the types that the engine gave."""
    setting = setting_of(output)
    label = setting.label(output)
    known, types = label.storage.types, typed.types
    summed = {axis: kind for axis, kind in types.by_axis.items() if known.on(axis) is V}
    if not is_view and (refined := known.declare(summed).but(means=types.means)) is not known:
        setting.store(output, refined.but(loose=known.loose & types.loose), is_claim=False)
        label.storage.origins = {**label.storage.origins, **origins}
    label.partition = typed.partition


def _lift(op: Op, args: Any, kwargs: Any) -> Any:
    """``torch.tensor`` and ``from_numpy`` build a tensor, and then pass it through here."""
    result = op(*args)
    if setting_of(result) is PLAIN and labels.existing(result) is None:
        is_foreign = not result.untyped_storage().resizable()
        constant = AxisTypes(dict.fromkeys(here.mesh.axes, R), constant=True)
        types = UNTYPED if is_foreign else widest([constant, here.numbers])
        label_new(result, types, Lineage.of(types, [], "makes it").trace([]), None)
        if here.debug and enforcing():
            replicas.check(result, "torch.tensor")
    return result


def _read_element(op: Op, args: Any, kwargs: Any) -> Any:
    types = label_of(args[0]).storage.types
    if types.partial and enforcing():
        raise numbers.partial_read(args[0], types, "item")
    numbers.notice_read(args[0], types)
    return op(*args)


def _set_storage(op: Op, args: Any, kwargs: Any) -> Any:
    vars(args[0]).pop(ATTRIBUTE, None)
    return op(*args, **kwargs)


_HANDLERS: dict[Any, Handler] = {
    aten.lift_fresh: _lift,
    aten._local_scalar_dense: _read_element,
    aten.set_: _set_storage,
    aten.record_stream: lambda op, args, kwargs: op(*args, **kwargs),
}
