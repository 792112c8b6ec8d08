"""Fused attention. Batch and heads shard through, and keys and head width stay whole.

With grouped queries the heads are ``(h g)``: a key/value head goes with its queries, or is
shared by the ranks that split its group. On CPU, queries shard through as well. The CUDA
kernels pad or return the number of queries, so there it stays whole.
"""

from __future__ import annotations

import math

import torch

from regent._ir.schemas import NamedArgs
from regent._ir.specs import Spec
from regent._sharding.rank_context import Shard
from regent._sharding.rule import Call, DimFactor, Dims, Factors, rule

_CPU = "_scaled_dot_product_flash_attention_for_cpu"
_CUDA = [f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")]
#: The efficient kernel wants each row of its bias to start at a multiple of this.
_ALIGNMENT = 16


def _offset_causal(shard: Shard, args: NamedArgs) -> object:
    """The kernel's causal flag counts queries from 0, so spell out this rank's rows of it."""
    if not shard.is_split("q"):
        return shard.kernel(args)
    query, mask = args["query"], args.get("attn_mask")
    keys = torch.arange(args["key"].shape[-2], device=query.device)
    future = keys > shard.indices("q", query.device)[:, None]
    mask = torch.where(future, -math.inf, query.new_zeros(()) if mask is None else mask)
    return shard.kernel(args | {"attn_mask": mask, "is_causal": False})


def _aligned_bias(shard: Shard, args: NamedArgs) -> object:
    """A shard is dense, and so has lost the padding that the whole bias had."""
    bias = args["attn_bias"]
    if any(stride % _ALIGNMENT for stride in bias.stride()[:-1]):
        keys = bias.shape[-1]
        bias = torch.nn.functional.pad(bias, (0, -keys % _ALIGNMENT)).contiguous()[..., :keys]
    return shard.kernel(args | {"attn_bias": bias})


@rule(*(name + suffix for name in (_CPU, *_CUDA) for suffix in ("", "_backward")))
def _attention(call: Call) -> Factors | None:
    query, key, value = call["query"], call["key"], call["value"]
    if call["dropout_p"] or call.get("return_debug_mask") or not (query.numel and key.numel):
        return None
    if len(query.shape) != 4 or key.shape[:2] != value.shape[:2]:
        return None
    (batch, heads), shared = query.shape[:2], key.shape[1]
    if key.shape[0] != batch or heads % shared:
        return None
    on_cpu = call.name.startswith(_CPU)
    grouped = [DimFactor("h", shared), DimFactor("g", heads // shared)]
    queries: Dims = ["b", "h" if heads == shared else grouped, "q" if on_cpu else None, None]
    keys: Dims = ["b", "h", None, None]

    def statistics(spec: Spec | None) -> Dims:
        ndim = len(spec.shape) if spec else 0
        return queries[:ndim] if ndim > 2 else [None] * ndim

    def scores(spec: Spec | None) -> Dims:
        shape = spec.shape if spec else ()
        dims = zip(queries[4 - len(shape) :], shape, strict=True)
        return [None if size == 1 else dim for dim, size in dims]

    inputs = dict.fromkeys(("query", "out", "grad_out", "grad_out_"), queries)
    inputs |= {"key": keys, "value": keys, "logsumexp": statistics(call.get("logsumexp"))}
    inputs |= {name: scores(call.get(name)) for name in ("attn_mask", "attn_bias")}
    local = None
    if on_cpu and call["is_causal"]:
        local = _offset_causal
    elif "efficient" in call.name and call["attn_bias"]:
        local = _aligned_bias
    # Two products forward, and five backward, of which a causal kernel skips half.
    work = 2 * key.shape[2] * query.shape[3] * (1 if on_cpu else query.shape[2])
    work //= 2 if call["is_causal"] else 1
    if call.name.endswith("_backward"):
        gradients = [queries, keys, keys, *map(scores, call.outputs[3:])]
        return Factors(inputs, gradients, local=local, work=5 * work)
    # What follows the statistics is dropout's state and the like, which nothing reads here.
    rest = range(2, len(call.outputs))
    outputs = [queries, statistics(call.outputs[1]), *(None for _ in rest)]
    assisted = ["q"] * bool(call["is_causal"])
    return Factors(inputs, outputs, local=local, assisted=assisted, unread=rest, work=2 * work)
