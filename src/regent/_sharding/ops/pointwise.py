"""Elementwise operators, singly and in lists. Dimensions align from the right, and any splits."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch

from regent._ir.schemas import NamedArgs
from regent._ir.specs import broadcast
from regent._sharding.rank_context import Shard
from regent._sharding.rule import Call, Decompose, Factors, Routed, labels, rule

_UNTAGGED_BACKWARDS = (
    *("elu_backward", "hardshrink_backward", "hardsigmoid_backward", "hardswish_backward"),
    *("hardtanh_backward", "leaky_relu_backward", "log_sigmoid_backward", "mish_backward"),
    *("softplus_backward", "softshrink_backward", "rrelu_with_noise_backward"),
    "_prelu_kernel_backward",
)
_TAGGED_BACKWARDS = (
    *("gelu_backward", "logit_backward", "native_dropout_backward", "sigmoid_backward"),
    *("silu_backward", "tanh_backward", "threshold_backward"),
)
_UNTAGGED = (
    *("copy", "_to_copy", "fill", "zero", "floor_divide", "complex", "polar", "hardswish"),
    *("log_sigmoid_forward", "_prelu_kernel", "_add_relu", "__lshift__", "__rshift__"),
)

#: Sets of arguments in which an operator is jointly linear. A set counts only if all of it is
#: tensors: a number would be added on every rank.
_LINEAR: dict[str, Sequence[Sequence[str]]] = {
    **dict.fromkeys(("neg", "clone", "_to_copy", "zero", "div"), (("self",),)),
    **dict.fromkeys(("deg2rad", "rad2deg", "conj_physical", "_conj_physical"), (("self",),)),
    **dict.fromkeys(("add", "sub", "rsub", "where"), (("self", "other"),)),
    **dict.fromkeys((*_TAGGED_BACKWARDS, *_UNTAGGED_BACKWARDS), (("grad_output",), ("grad_out",))),
    "mul": [("self",), ("other",)],
    "copy": [("self", "src")],
    **dict.fromkeys(("fill", "masked_fill"), (("self", "value"),)),
    "lerp": [("self", "end"), ("self", "tensors1")],
    "addcmul": [("self", "tensor1"), ("self", "tensor2")],
    "addcdiv": [("self", "tensor1")],
}

#: These scale a gradient by a slope that has no pole.
_BOUNDED = {*_TAGGED_BACKWARDS, *_UNTAGGED_BACKWARDS} - {"logit_backward", "_prelu_kernel_backward"}

#: Arguments that hold one number per tensor or per call, whatever their shape.
_NUMBERS = {"scalars", "state_steps", "lr", "grad_scale", "found_inf"}
_OPTIMIZERS = {"_fused_adam", "_fused_adamw", "_fused_adagrad", "_fused_sgd"}


@rule("<pointwise>", *_UNTAGGED, *_UNTAGGED_BACKWARDS)
def _elementwise(call: Call) -> Factors | None:
    named = dict(zip(call.operand_names, call.operands, strict=True))
    outputs = call.outputs
    if call.name.startswith("log_sigmoid"):  # Its buffer is an empty placeholder on CUDA.
        named = {name: spec for name, spec in named.items() if name != "buffer" or spec.numel}
        outputs = [spec if spec and spec.numel else None for spec in outputs]
    inputs = {name: spec for name, spec in named.items() if name not in _NUMBERS}
    shape = broadcast([spec.shape for spec in inputs.values()])
    # The tag is also on `equal`, which gives no tensor, and on overloads that reduce.
    if {spec.shape for spec in outputs if spec} != {shape}:
        return None
    sets = () if call.get("rounding_mode") else _LINEAR.get(call.name.removeprefix("_foreach_"), ())
    return Factors(
        {name: labels(spec) for name, spec in inputs.items()},
        [labels(spec) if spec else None for spec in outputs],
        linear=[names for names in sets if all(name in inputs for name in names)],
        bounded=call.name in _BOUNDED,
    )


@rule("<foreach>")
def _foreach(call: Call) -> Factors | Decompose | Routed | None:
    """For one position of the lists. Different positions need not be split alike."""
    if len(set(call.operand_names)) < len(call.operand_names) or call.name == "_foreach_mm":
        return None
    elementwise = call.name.startswith("_foreach_") or call.name in _OPTIMIZERS
    return _elementwise(call) if elementwise else None


def _triangle(upper: bool, shard: Shard, args: NamedArgs) -> torch.Tensor:
    if not (shard.is_split("row") or shard.is_split("column")):
        return shard.kernel(args)
    x = args["self"]
    rows, columns = (shard.positions(cut, x.device) for cut in shard.inputs[0].cuts[-2:])
    edge = rows[:, None] + max(-(1 << 62), min(args["diagonal"], 1 << 62))
    return x.masked_fill(columns < edge if upper else columns > edge, 0)


@rule("tril", "triu")
def _triangular(call: Call) -> Factors:
    dims = [*range(2 - len(call["self"].shape), 0), "row", "column"]
    local = partial(_triangle, call.name == "triu")
    return Factors([dims], [dims], [("self",)], local=local, assisted=("row", "column"))


@rule("glu", "glu_backward", "linalg_cross")
def _elementwise_but_for_one_dimension(call: Call) -> Factors:
    return Factors(
        [labels(spec, [call["dim"]]) for spec in call.operands],
        [labels(spec, [call["dim"]]) if spec else None for spec in call.outputs],
        linear=[("grad_output",)] if call.name == "glu_backward" else (),
    )


@rule("isin.Tensor_Tensor", "isin.Tensor_Scalar", "bucketize.Tensor")
def _look_up_in_a_whole_table(call: Call) -> Factors:
    return Factors([labels(call.operands[0])], [labels(call.operands[0])])
