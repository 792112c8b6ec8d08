"""Recurrent layers and cells, and the fused Transformer layers of evaluation. The batch shards."""

from __future__ import annotations

from regent._ir.kernels.recurrent import rnn_layer, rnn_layer_backward
from regent._ir.specs import Spec
from regent._sharding.rule import RULES, Call, Dims, Factors, key_of, rule

_BY_STEP: Dims = [None, "b", None]


def _rows(spec: Spec | None) -> Dims:
    return ["b", *[None] * (len(spec.shape) - 1)] if spec and spec.shape else []


def _recurrent_layer(call: Call) -> Factors:
    inputs = dict.fromkeys(("grads", "input", "state"), _BY_STEP) | {"lengths": ["b"]}
    batched = 1 + len(call["state"])
    outputs = [_BY_STEP if at < batched else None for at in range(len(call.outputs))]
    # Backward runs forward again, and then two products for each of its own.
    passes = 4 if "grads" in call.args else 1
    work = 2 * passes * call["input"].shape[0] * sum(weight.numel for weight in call["weights"])
    return Factors(inputs, outputs, work=work)


RULES.update({key_of(op): _recurrent_layer for op in (rnn_layer, rnn_layer_backward)})


@rule(
    *("_thnn_fused_lstm_cell", "_thnn_fused_lstm_cell_backward_impl"),
    *("_thnn_fused_gru_cell", "_thnn_fused_gru_cell_backward"),
)
def _fused_cell(call: Call) -> Factors:
    """Every matrix has a row for each sequence. The vectors are biases, or their gradients."""

    def dims(spec: Spec | None) -> Dims | None:
        return _rows(spec) if spec and len(spec.shape) == 2 else None

    return Factors([dims(spec) or [None] for spec in call.operands], [*map(dims, call.outputs)])


@rule("_transformer_encoder_layer_fwd", "_native_multi_head_attention")
def _fused_attention(call: Call) -> Factors | None:
    x, mask = call.operands[0], call["mask"]
    inputs = dict.fromkeys(("src", "query", "key", "value"), _rows(x))
    if len(x.shape) != 3 or not x.numel:
        return None
    if mask is not None and (call["mask_type"], len(mask.shape)) != (0, 2):
        if (call["mask_type"], len(mask.shape)) not in ((1, 2), (2, 4)):
            return None
        inputs["mask"] = _rows(mask)
    outputs = [_rows(spec) if spec and spec.numel else None for spec in call.outputs]
    weights = sum(spec.numel for spec in call.operands if len(spec.shape) == 2 and spec is not mask)
    return Factors(inputs, outputs, work=2 * x.shape[1] * (weights + 2 * x.numel // x.shape[0]))
