import math
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from regent._ir.specs import Spec
from regent._ir.writes import schema_of
from regent._sharding.rule import Call, find
from regent._sharding.strategy import Split, StrategySpace
from tests.sharding.layers import aten, both, factors_of, randn, splits

CPU = "_scaled_dot_product_flash_attention_for_cpu"


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mask_shape", [None, (5, 7), (2, 1, 5, 7), (1, 6, 1, 7)])
@pytest.mark.parametrize("shared", [6, 2, 1])
def test_batch_heads_and_queries_split_on_cpu(shared, mask_shape, causal):
    mask = mask_shape and randn(*mask_shape).detach()
    if mask_shape:
        mask[mask > 1] = -math.inf
    args = randn(2, 6, 5, 4), randn(2, shared, 7, 4), randn(2, shared, 7, 4).flip(2)
    found = splits(both(CPU), getattr(aten, CPU), *args, is_causal=causal, attn_mask=mask)
    assert found == [{0, 1, 2}] * 2


def test_dropout_is_not_covered():
    x = randn(2, 2, 3, 4)
    assert factors_of(getattr(aten, CPU).default, (x, x, x, 0.5), [x, x[..., 0]])[0] is None


def split_heads(op, named):
    """Runs `op` without data, and returns its results with the strategy that splits heads."""
    results = op(**named)
    specs = {k: Spec.of(v) if isinstance(v, torch.Tensor) else v for k, v in named.items()}
    outputs = [Spec.of(t) if isinstance(t, torch.Tensor) else None for t in results]
    call = Call(schema_of(op), specs, outputs)
    problem = StrategySpace(call, find(schema_of(op))(call), (2,))
    assert problem.options() == [None, Split("b"), Split("h")]
    strategy = problem.strategy([Split("h")])
    for sharding in filter(None, (*strategy.inputs, *strategy.outputs)):
        assert not sharding.partial
        if len(sharding.shape) > 2:
            assert sharding.local_shape((0,))[:2] == (3, 2)
    return results


@pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn"])
def test_cuda_kernels_split_heads_and_leave_nothing_to_reduce(kind):
    forward, backward = (
        getattr(aten, n).default for n in both(f"_scaled_dot_product_{kind}_attention")
    )
    with FakeTensorMode():
        x, bias = torch.empty(3, 4, 5, 8).half(), torch.empty(3, 4, 5, 5).half()
        known = dict.fromkeys(["query", "key", "value", "out", "grad_out", "grad_out_"], x)
        known |= dict.fromkeys(["cum_seq_q", "cum_seq_k"], torch.empty(0))
        known |= {"attn_bias": bias, "compute_log_sumexp": True, "grad_input_mask": [True] * 4}
        known |= {"dropout_p": 0.0, "is_causal": True, "max_q": 5, "max_k": 5}

        def arguments(op):
            return {a.name: known[a.name] for a in schema_of(op).arguments if a.name in known}

        results = split_heads(forward, arguments(forward))
        seed, offset = results[2:4] if kind == "efficient" else results[6:8]
        known |= {"logsumexp": results[1], "philox_seed": seed, "philox_offset": offset}
        split_heads(backward, arguments(backward))


def test_a_shard_of_the_efficient_kernels_bias_is_aligned_again():
    x, bias = randn(2, 2, 5, 8), randn(2, 2, 5, 5)
    op = aten._scaled_dot_product_efficient_attention.default
    factors, named = factors_of(op, (x, x, x, bias, True), [x, x[..., 0]])
    given = factors.local(SimpleNamespace(kernel=lambda args: args["attn_bias"]), named)
    assert torch.equal(given, bias)
    assert given.stride() == (160, 80, 16, 1)
