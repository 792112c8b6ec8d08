"""A tensor that has no data, and records the operators that would have given it some.

It claims the device that it was asked for, and not the meta device, because initialisers skip
meta tensors. A meta twin predicts shapes, strides and aliasing. Where a value is needed, as by
``item()`` or ``nonzero``, the controller computes the tensors concerned and lets them go again.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from regent import _torch
from regent._ir.schemas import Schema, substitute
from regent._ir.specs import CPU, Spec
from regent._ir.writes import schema_of
from regent._parallel.deferred.graph import DeferredCall, DeferredOutput, Recipe, compute_here
from regent._tensor.rng import draw_seeds
from regent._tensor.uninitialised import COPIES
from regent._torch import Op, storage_id, tree_leaves, tree_map_only

_META = torch.device("meta")


@dataclass(eq=False)
class _DeferredStorage:
    #: False while it holds only what ``torch.empty`` left there.
    has_values: bool
    last_write: DeferredCall | None = None
    number: int = field(default_factory=itertools.count(1).__next__)


@dataclass(eq=False, frozen=True)
class _DeferredMeta:
    twin: torch.Tensor
    value: DeferredOutput
    storage: _DeferredStorage

    @property
    def covers_storage(self) -> bool:
        twin = self.twin
        dense = twin.permute(sorted(range(twin.dim()), key=twin.stride, reverse=True))
        return dense.is_contiguous() and twin.nbytes == twin.untyped_storage().nbytes()


class DeferredTensor(torch.Tensor):
    __torch_function__ = _torch.no_torch_function

    _record: _DeferredMeta

    @classmethod
    def __torch_dispatch__(  # type: ignore[override, unused-ignore]
        cls, op: Op, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (schema := schema_of(op)).composite:  # As in inference mode.
            return _torch.decompose(op, args, kwargs or {})
        return record(schema, args, kwargs or {})

    @property
    def data(self) -> torch.Tensor:
        return torch.Tensor.data.__get__(self)  # type: ignore[no-any-return, attr-defined, unused-ignore]

    @data.setter
    def data(self, source: torch.Tensor) -> None:
        if not isinstance(source, DeferredTensor):
            source = record(_CLONE, (source.detach(),), {})
        _become(self, source)

    def detach(self) -> torch.Tensor:
        if _torch.is_dispatch_bypassed():  # As for an upload, which would crash.
            raise RuntimeError(
                "this tensor is deferred, and has no memory. Call parallelize first."
            )
        return super().detach()

    def data_ptr(self) -> int:
        """Equal for aliases, as an address is. It is negative, so that it is never one."""
        offset = int(self.storage_offset()) * self.element_size()
        return self.numel() and offset - (self._record.storage.number << 48)

    def tolist(self) -> Any:
        return computed(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """A read-only copy, because a write to it would not be recorded."""
        array = computed(self).requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False
        return array

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype}, deferred=True)"

    def __deepcopy__(self, memo: dict[Any, Any]) -> torch.Tensor:
        result = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        vars(result).update(copy.deepcopy(_attributes(self), memo))
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles as the plain tensor."""
        value = computed(self).requires_grad_(self.requires_grad)
        if _torch.is_parameter_flagged(self):
            value = torch.nn.Parameter(value, self.requires_grad)
        return value.__reduce_ex__(protocol)


def _attributes(tensor: DeferredTensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if name != "_record"}


def recipe_of(tensor: DeferredTensor) -> Recipe:
    return Recipe(tensor._record.value, tensor._record.storage.last_write)


def has_values(tensor: DeferredTensor) -> bool:
    return tensor._record.storage.has_values


def computed(tensor: DeferredTensor) -> torch.Tensor:
    return compute_here([recipe_of(tensor)])[0].to(tensor.device)


def _wrap(record: _DeferredMeta, device: torch.device) -> DeferredTensor:
    twin = record.twin
    geometry = twin.shape, twin.stride(), twin.storage_offset()
    tensor: DeferredTensor = _torch.make_wrapper(
        DeferredTensor, *geometry, None, twin.dtype, torch.strided, device
    )
    tensor._record = record
    return tensor


def _become(tensor: DeferredTensor, source: Any) -> None:
    _torch.copy_metadata(tensor, source)
    tensor._record = source._record


_CLONE = schema_of(torch.ops.aten.clone.default)


def record(schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Note a call, and return deferred results. Failing that, run it on the controller."""
    named = list(schema.operands(args, kwargs))
    names = schema.written(args, kwargs)
    written = [(name, tensor) for name, tensor in named if name in names]
    is_ours = all(isinstance(t, DeferredTensor) for _, t in written) and all(
        isinstance(t, DeferredTensor) or _is_plain(t) for _, t in named
    )
    with _torch.suspend_modes():
        twins = {id(tensor): _twin(tensor) for _, tensor in named} if is_ours else {}
        prediction = _predict(schema, args, kwargs, twins) if is_ours else None
        if prediction is None:
            return _run_now(schema, args, kwargs, [tensor for _, tensor in written])
        if kwargs.get("device") == _META:
            return prediction[0]
        node = _node(schema, args, kwargs, tree_leaves(prediction))
        for name, target in written if not schema.changes_view else ():
            storage = target._record.storage  # type: ignore[attr-defined]
            storage.last_write = node
            storage.has_values |= not schema.pointwise or schema.overwrites(name)
        return _results(node, prediction[0], [tensor for _, tensor in named], twins)


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized)
    return is_dense and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _twin(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, DeferredTensor):
        return tensor._record.twin.detach()  # The call may change its geometry.
    return torch.empty_like(tensor, device=_META)


def _predict(
    schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any], twins: Mapping[int, Any]
) -> tuple[Any] | None:
    """The result on the meta device, or None if it takes values to know."""
    args, kwargs = substitute(torch.Tensor, lambda tensor: twins[id(tensor)], args, kwargs)
    if "device" in schema.runtime_names:
        kwargs["device"] = _META
    kwargs |= {name: None for name in ("generator", "pin_memory") if name in kwargs}
    with contextlib.suppress(RuntimeError, NotImplementedError):  # A real run says what is wrong.
        result = schema.op(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves(result) if leaf is not None]
        if all(torch.is_tensor(t) and t.layout == torch.strided for t in tensors):
            return (result,)
    return None


def _node(
    schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any], outputs: Sequence[Any]
) -> DeferredCall:
    needs = []
    for name, tensor in schema.operands(args, kwargs):
        if isinstance(tensor, DeferredTensor):
            own = tensor._record
            needs.append(own.value.node)
            replaced = schema.overwrites(name) and own.covers_storage
            if not (replaced or schema.is_view or schema.ignores_values) and own.storage.last_write:
                needs.append(own.storage.last_write)
    seed = draw_seeds(kwargs.get("generator"), 1)[0] if schema.draws(args, kwargs) else None

    def frozen(tensor: Any) -> Any:
        return tensor._record.value if isinstance(tensor, DeferredTensor) else tensor.clone()

    args, kwargs = substitute(torch.Tensor, frozen, args, kwargs)
    kwargs |= {name: None for name in ("generator", "pin_memory") if name in kwargs}
    specs = [output if output is None else Spec.of(output) for output in outputs]
    return DeferredCall(schema, args, kwargs, needs, specs, seed)


def _results(
    node: DeferredCall, prediction: Any, operands: Sequence[Any], twins: Mapping[int, torch.Tensor]
) -> Any:
    schema, positions = node.schema, {id(t): at for at, t in enumerate(tree_leaves(prediction))}
    deferred = [tensor for tensor in operands if isinstance(tensor, DeferredTensor)]
    storages = {storage_id(t._record.twin): t._record.storage for t in deferred}
    device = node.kwargs.get("device") or next((t.device for t in (*deferred, *operands)), CPU)
    is_blank = schema.leaves_empty or (schema.name in COPIES and not all(map(has_values, deferred)))

    def result(twin: torch.Tensor) -> DeferredTensor:
        storage = storages.setdefault(storage_id(twin), _DeferredStorage(not is_blank))
        made = _DeferredMeta(twin, DeferredOutput(node, positions[id(twin)]), storage)
        operand = next((t for t in deferred if twins[id(t)] is twin), None)
        if operand is None:
            return _wrap(made, device)
        if schema.changes_view or twin.shape != operand.shape:
            _become(operand, _wrap(made, operand.device))
        return operand

    return tree_map_only(torch.Tensor, result, prediction)


def _run_now(
    schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any], written: Sequence[Any]
) -> Any:
    operands = {id(t): t for _, t in schema.operands(args, kwargs) if isinstance(t, DeferredTensor)}
    values = {key: computed(tensor) for key, tensor in operands.items()}
    args, kwargs = substitute(DeferredTensor, lambda tensor: values[id(tensor)], args, kwargs)
    result = schema.op(*args, **kwargs)
    originals = {id(values[id(t)]): t for t in written if id(t) in values}
    for target in originals.values():
        value = values[id(target)]
        if schema.changes_view or value.shape != target.shape:
            _become(target, record(_CLONE, (value,), {}))
        else:
            target.copy_(value)
    return tree_map_only(torch.Tensor, lambda t: originals.get(id(t), t), result)
