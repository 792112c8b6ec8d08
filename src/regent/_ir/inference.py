"""Predict an operator's outputs from metadata. This runs only when no plan is cached."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from regent import _torch
from regent._ir.outputs import Output, describe, fresh
from regent._ir.schemas import Args, Kwargs, Schema, instances
from regent._ir.shortcuts import is_plain_update, shortcut
from regent._ir.specs import CPU, Spec
from regent._torch import tree_flatten, tree_leaves, tree_unflatten

#: Operators whose dataless form disagrees with the real kernel about a shape, or that
#: read their operand's storage outside its own elements.
_UNPREDICTABLE = {
    *("as_strided_copy", "as_strided_scatter"),
    *("mkldnn_rnn_layer", "mkldnn_rnn_layer_backward"),
}

#: On the CPU these keep all but their first output in their parameters' wider dtype, as under
#: autocast, and the first in their input's. Their dataless forms do not.
_WIDE_STATISTICS = {
    *("native_layer_norm", "native_group_norm", "native_batch_norm"),
    *("native_layer_norm_backward", "native_group_norm_backward", "native_batch_norm_backward"),
    *("_native_batch_norm_legit", "_native_batch_norm_legit_no_training"),
}

#: These keep the state of their dropout, results 2 and 3, on the host, where their backward reads
#: it. Their dataless forms put it on the GPU.
_STATE_ON_HOST = {"_scaled_dot_product_efficient_attention", "_efficient_attention_forward"}

#: By each, where its input and weight begin.
_CONVOLUTIONS = {"convolution": 0, "convolution_backward": 1}

#: The largest operands for which a failed prediction is retried on real zeros.
_TRIAL_BYTES = 16 << 20


@dataclass(frozen=True, slots=True)
class Slot:
    """Stands in a result for one of the call's outputs, or for an operand returned as is."""

    position: int
    is_operand: bool = False


class Prediction(NamedTuple):
    outputs: tuple[Output, ...]
    #: The result, with a `Slot` wherever a tensor goes.
    result: Any
    #: New specs of the ``out=`` operands that the operator would resize.
    resized: dict[int, Spec]

    def leaves(self) -> list[object]:
        """`result`, flattened."""
        return [self.result] if type(self.result) is Slot else tree_leaves(self.result)


def predict(
    schema: Schema, args: Args, kwargs: Kwargs, written: Sequence[int]
) -> Prediction | None:
    """Predict a call in which `Spec` objects stand for tensors.

    Returns None if only running it can tell. Raises what plain PyTorch would if it is invalid.
    """
    if schema.name in _UNPREDICTABLE:
        return None
    if not written and (outputs := shortcut(schema, args, kwargs)):
        if isinstance(outputs, Output):
            return Prediction((outputs,), Slot(0), {})
        slots = [*map(Slot, range(len(outputs)))]
        return Prediction(tuple(outputs), slots if isinstance(outputs, list) else tuple(slots), {})
    if written and is_plain_update(schema, args, kwargs):
        return Prediction((), None, {})
    if schema.name == "_grouped_mm" and (prediction := _grouped_product(schema, args, kwargs)):
        return prediction
    return predict_by_faking(schema, args, kwargs, written)


def _grouped_product(schema: Schema, args: Args, kwargs: Kwargs) -> Prediction | None:
    """Its shape function takes only bfloat16, and its kernel other dtypes too."""
    named = schema.with_defaults(schema.named(args, kwargs))
    a, b = named["self"], named["mat2"]
    if not (a.dtype == b.dtype and a.dtype in (torch.float32, torch.float16)):
        return None
    if named["bias"] is not None or named["out_dtype"] not in (None, a.dtype):
        return None
    try:
        with _torch.fake_tensors(), _torch.outside_dispatcher():
            matrices = (Spec(m.shape, m.strides, torch.bfloat16, m.device).empty() for m in (a, b))
            result = schema.op(*matrices, named["offs"] and named["offs"].empty())
    except RuntimeError:
        return None
    spec = Spec(result.shape, None, a.dtype, a.device)
    is_padded = result.stride() != spec.strides  # By how much depends on the dtype.
    return None if is_padded else Prediction((fresh(spec, 2 + bool(named["offs"])),), Slot(0), {})


def predict_by_faking(
    schema: Schema, args: Args, kwargs: Kwargs, written: Sequence[int]
) -> Prediction | None:
    """`predict` for any operator, at the price of running it on FakeTensors."""
    specs = [spec for _, spec in instances(Spec, schema.named(args, kwargs))]
    with _torch.fake_tensors():
        try:
            with _torch.outside_dispatcher():
                operands = [spec.empty() for spec in specs]
                result = schema.call_with(Spec, operands, args, kwargs)
        except Exception as error:
            if _torch.needs_real_data(error):  # Fused SGD has no shape function, and needs none.
                is_in_place = schema.by_position and not (schema.returns or schema.out_names)
                return Prediction((), None, {}) if is_in_place else None
            failure = error
        else:
            if schema.name in _WIDE_STATISTICS and specs[0].device == CPU:
                widest = max(specs, key=lambda spec: spec.itemsize).dtype
                first = None if result[0] is None else result[0].to(specs[0].dtype)
                result = (first, *(None if t is None else t.to(widest) for t in result[1:]))
            if schema.name == "native_dropout" and result[0] is operands[0]:
                result = (result[0].clone(), result[1])  # The kernel copies even if it drops none.
            if schema.name == "channel_shuffle":
                result = result.clone()  # The kernel copies even if it moves none.
            if schema.name in _STATE_ON_HOST:
                result = (*result[:2], *(t.to(CPU) for t in result[2:4]), *result[4:])
            if schema.name in _CONVOLUTIONS and specs[0].device != CPU:
                result = _as_cudnn_lays_out(result, operands[_CONVOLUTIONS[schema.name] :])
            prediction = _summarise(result, operands, specs, written)
            # Some shape functions return the wrong tensor for ``out=``, and cannot be trusted.
            return None if prediction.outputs and schema.returns_operands else prediction
    _raise_as_eager(schema, args, kwargs, specs, failure)
    return None


def _as_cudnn_lays_out(result: Any, operands: Sequence[torch.Tensor]) -> object:
    """A build of PyTorch without cuDNN predicts that channels come first."""
    formats = {_torch.guess_memory_format(tensor) for tensor in operands[:2]}
    formats.discard(torch.contiguous_format)
    if not formats or operands[0].dtype == torch.float64 or not torch.backends.cudnn.enabled:
        return result
    (kept,) = formats
    return _torch.tree_map_only(
        torch.Tensor, lambda t: t.contiguous(memory_format=kept) if t.dim() > 1 else t, result
    )


def output_specs(
    schema: Schema, prediction: Prediction | None, operands: Sequence[Spec]
) -> list[Spec | None] | None:
    """What the call returns, as rules count it. One that returns nothing gives its first list."""
    if prediction is None:
        return None
    if prediction.result is None:
        return list(operands) if schema.by_position else []
    specs = [output.spec for output in prediction.outputs]
    written = [prediction.resized.get(index, spec) for index, spec in enumerate(operands)]
    return [
        (written if slot.is_operand else specs)[slot.position] if isinstance(slot, Slot) else None
        for slot in tree_leaves(prediction.result)
    ]


def predicted_specs(schema: Schema, args: Args, kwargs: Kwargs) -> list[Spec | None] | None:
    """`output_specs` of a call that writes, without running it."""
    found = list(instances(Spec, schema.named(args, kwargs)))
    specs, names = [spec for _, spec in found], schema.written(args, kwargs)
    if (names == {"self"} and not schema.changes_view) or ("self" in names and schema.by_position):
        return [spec for name, spec in found if name == "self"]
    written = [index for index, (name, _) in enumerate(found) if name in names]
    return output_specs(schema, predict(schema, args, kwargs, written), specs)


def _summarise(
    result: object, operands: list[torch.Tensor], specs: list[Spec], written: Sequence[int]
) -> Prediction:
    returned = {id(operands[index]): Slot(index, is_operand=True) for index in written}
    leaves, structure = tree_flatten(result)
    tensors: list[torch.Tensor] = []
    for position, leaf in enumerate(leaves):
        if id(leaf) in returned:
            leaves[position] = returned[id(leaf)]
        elif isinstance(leaf, torch.Tensor):
            leaves[position] = Slot(len(tensors))
            tensors.append(leaf)
    resized = {i: Spec.of(operands[i]) for i in written if operands[i].shape != specs[i].shape}
    return Prediction(describe(tensors, operands), tree_unflatten(leaves, structure), resized)


def _raise_as_eager(
    schema: Schema, args: Args, kwargs: Kwargs, specs: Sequence[Spec], failure: Exception
) -> None:
    """Shape functions word their errors differently, and some reject valid calls.

    So ask the real kernel, on zeros, when that is cheap. Returns if it accepts the call.
    """
    cheap = sum(spec.numel * spec.itemsize for spec in specs) <= _TRIAL_BYTES
    if not (schema.is_aten and cheap and all(spec.device == CPU for spec in specs)):
        if schema.is_aten or "fake impl" not in str(failure):
            raise failure.with_traceback(None)
        return

    def zeros(spec: Spec) -> torch.Tensor:
        return spec.view_of(torch.zeros(spec.nbytes, dtype=torch.uint8).untyped_storage())

    # Restoring the generator takes back other threads' draws too, so only a draw calls for it.
    keep_generator = torch.random.fork_rng([], enabled=schema.random)
    with _torch.suspend_modes(), keep_generator, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        schema.call_with(Spec, [*map(zeros, specs)], args, kwargs)


def warm_up() -> None:
    """Pay for the imports behind `predict`, at a moment when the controller is idle anyway."""
    spec = Spec((2, 2), None, torch.float32, CPU)
    predict(Schema(torch.ops.aten.add_.Tensor), (spec, spec), {}, (0,))
