"""Convolution, pooling and upsampling. Batch and channels split.

So does space, with halos, in average and maximum pooling and in a convolution that is not
transposed. A convolution's channels are ``(g i)`` going in and ``(g o)`` coming out, for groups
``g``.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from regent._ir.schemas import Kwargs, NamedArgs
from regent._ir.specs import Spec
from regent._sharding.ops._accumulate import holds_first
from regent._sharding.ops._sliding import sliding
from regent._sharding.ops.views import local_shape
from regent._sharding.rank_context import Shard
from regent._sharding.rule import Call, Dim, DimFactor, Dims, Factors, labels, rule


def _convolution_dims(call: Call) -> dict[str, Dims] | None:
    x, weight, groups = call["input"], call["weight"], call["groups"]
    if len(x.shape) != len(weight.shape) or not (x.numel and weight.numel):
        return None
    first, second = ("i", "o") if call["transposed"] else ("o", "i")
    sizes = {first: weight.shape[0] // groups, second: weight.shape[1]}
    channels: dict[str, Dim] = {
        label: label if groups == 1 else [DimFactor("g", groups), DimFactor(label, size)]
        for label, size in sizes.items()
    }
    space = [None] * (len(x.shape) - 2)
    return {
        "input": ["n", channels["i"], *space],
        "weight": [channels[first], second, *space],
        "bias": [channels["o"]],
        "grad_output": ["n", channels["o"], *space],
    }


def _work(call: Call, output: Spec) -> int:
    positions = (call["input"] if call["transposed"] else output).shape[2:]
    return 2 * math.prod(positions) * math.prod(call["weight"].shape[2:])


def _groups(shard: Shard) -> dict[str, object]:
    return {"groups": shard.size("g")} if shard.is_split("g") else {}


@rule("convolution", "_convolution")
def _convolution(call: Call) -> Factors | None:
    if (dims := _convolution_dims(call)) is None:
        return None
    linear, work = [("input",), ("weight",)], _work(call, call.output)
    whole = Factors(dims, [dims["grad_output"]], linear, once=["bias"], rewrite=_groups, work=work)
    return _over_space(call, whole)


def _over_space(call: Call, factors: Factors) -> Factors:
    return factors if call["transposed"] else sliding(call, factors, call["weight"].shape[2:])


def _groups_and_bias(shard: Shard) -> dict[str, object]:
    return _groups(shard) | ({"bias_sizes": shard.shape(2)} if shard.outputs[2] else {})


def _bias_gradient_once(shard: Shard, args: NamedArgs) -> object:
    """Ranks that split the input channels all compute the same gradient of the bias."""
    *grads, bias = shard.kernel(args)
    return *grads, bias if holds_first(shard, "i") else torch.zeros_like(bias)


@rule("convolution_backward")
def _convolution_backward(call: Call) -> Factors | None:
    if (dims := _convolution_dims(call)) is None:
        return None
    outputs = [dims["input"], dims["weight"], dims["bias"]]
    work = _work(call, call["grad_output"]) * sum(map(bool, call.outputs[:2]))
    local = _bias_gradient_once if call.outputs[2] else None
    whole = Factors(dims, outputs, rewrite=_groups_and_bias, local=local, work=work)
    return _over_space(call, whole)


def _planes(space: int, call: Call) -> Factors:
    """Each plane of `space` dimensions is treated alone, and indices count within it."""
    dims = labels(call.operands[0], without=range(-space, 0))
    rewrite = functools.partial(local_shape, "input_size") if "input_size" in call.args else None
    whole = Factors([dims] * len(call.operands), [dims] * len(call.outputs), rewrite=rewrite)
    if not call.name.startswith(("avg_pool", "max_pool")):
        return whole
    return sliding(call, whole, (call["kernel_size"] * space)[:space])


_BY_PLANE = {
    1: ["upsample_linear1d", "upsample_nearest1d", "_upsample_nearest_exact1d"],
    2: [
        *("avg_pool2d", "_adaptive_avg_pool2d", "max_pool2d_with_indices", "adaptive_max_pool2d"),
        *("upsample_nearest2d", "_upsample_nearest_exact2d"),
        *("upsample_bilinear2d", "_upsample_bilinear2d_aa"),
        *("upsample_bicubic2d", "_upsample_bicubic2d_aa"),
    ],
    3: [
        *("avg_pool3d", "_adaptive_avg_pool3d", "max_pool3d_with_indices", "adaptive_max_pool3d"),
        *("upsample_nearest3d", "_upsample_nearest_exact3d", "upsample_trilinear3d"),
    ],
}
for _space, _names in _BY_PLANE.items():
    rule(*_names, *(f"{name}_backward" for name in _names))(functools.partial(_planes, _space))
rule("max_unpool2d", "fractional_max_pool2d_backward")(functools.partial(_planes, 2))
rule("max_unpool3d", "fractional_max_pool3d_backward")(functools.partial(_planes, 3))


@rule("pixel_shuffle", "pixel_unshuffle")
def _pixel_shuffle(call: Call) -> Factors:
    """``(c r r) h w`` on one side, and ``c (h r) (w r)`` on the other."""
    is_up = call.name == "pixel_shuffle"
    coarse, fine = (call["self"], call.output) if is_up else (call.output, call["self"])
    r, batch = call["upscale_factor" if is_up else "downscale_factor"], labels(fine)[:-3]
    c, h, w = map(DimFactor, "chw", (fine.shape[-3], *coarse.shape[-2:]))
    packed: Dims = [*batch, [c, DimFactor(None, r * r)], [h], [w]]
    spread: Dims = [*batch, [c], [h, DimFactor(None, r)], [w, DimFactor(None, r)]]
    source, result = (packed, spread) if is_up else (spread, packed)
    return Factors([source], [result], linear=[(0,)])


@rule("channel_shuffle")
def _channel_shuffle(call: Call) -> Factors:
    dims = labels(call["self"], without=[1])
    return Factors([dims], [dims], linear=[(0,)])


@rule(
    *("fractional_max_pool2d", "fractional_max_pool3d"),
    *(f"grid_sampler_{space}d{suffix}" for space in (2, 3) for suffix in ("", "_backward")),
    *("cudnn_grid_sampler", "cudnn_grid_sampler_backward"),
)
def _by_image(call: Call) -> Factors | None:
    """Every tensor has the batch first, and nothing else shards."""
    tensors, first = [*call.operands, *call.outputs], call.operands[0]
    is_unbatched = call.name.startswith("fractional") and len(first.shape) < int(call.name[-2]) + 2
    if is_unbatched or any(t and t.shape[:1] != first.shape[:1] for t in tensors):
        return None
    dims = [["n", *[None] * (len(t.shape) - 1)] if t else [] for t in tensors]
    return Factors(dims[: len(call.operands)], dims[len(call.operands) :])


def _own_images(size: Sequence[int] | None, shard: Shard) -> Kwargs:
    return {"size": [shard.size("n"), *size[1:]]} if size else {"N": shard.size("n")}


@rule(
    "affine_grid_generator", "cudnn_affine_grid_generator", "cudnn_affine_grid_generator_backward"
)
def _affine_grid(call: Call) -> Factors:
    given, made = (["n", *[None] * (len(t.shape) - 1)] for t in (*call.operands, call.output))
    rewrite = functools.partial(_own_images, call.get("size"))
    return Factors([given], [made], linear=[(0,)], rewrite=rewrite)
