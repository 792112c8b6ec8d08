import math

import pytest
import torch
import torch.nn.functional as F

from tests.sharding.layers import aten, both, factors_of, randn, splits


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize(("shape", "dim", "rows"), [((3, 5, 2), 1, {0, 2}), ((), 0, set())])
def test_softmax_splits_its_rows(name, shape, dim, rows):
    names = [f"_{name}", f"_{name}_backward_data"]
    assert splits(names, getattr(torch, name), randn(*shape), dim) == [rows, rows]


def test_safe_softmax_gives_zeros_for_a_masked_row():
    x = randn(3, 5).detach()
    x[1], x[2, :3] = -math.inf, -math.inf
    assert splits(["_safe_softmax"], aten._safe_softmax, x, -1) == [{0}]


def test_split_logits_are_normalised_by_a_decomposition_in_single_precision():
    x = (randn(4, 300) * 4).detach().bfloat16()
    factors, named = factors_of(aten._log_softmax.default, (x, 1, False), [x])
    assert list(factors.decompose_on) == [factors.inputs[0][1]]
    assert torch.equal(factors.decomposition(named), x.float().log_softmax(1).bfloat16())


@pytest.mark.parametrize("affine", [0, 1, 2])
@pytest.mark.parametrize("inner", [1, 2, 3])
def test_layer_norm_splits_its_rows(inner, affine):
    x = randn(3, 4, 5)
    shape = x.shape[-inner:]
    found = splits(both("native_layer_norm"), F.layer_norm, x, shape, *[randn(*shape)] * affine)
    assert found == [set(range(3 - inner))] * 2


def test_the_decomposition_of_fused_rms_norm_matches_the_unfused_one():
    x, weight, grad = randn(3, 4, 5), randn(5), randn(3, 4, 5).flip(0)
    expected = aten._fused_rms_norm(x, [5], weight, None)
    factors, named = factors_of(aten._fused_rms_norm.default, (x, [5], weight, None), expected)
    torch.testing.assert_close(factors.decomposition(named), expected)
    args = (grad, x, [5], expected[1], weight, [True, True])
    factors, named = factors_of(aten._fused_rms_norm_backward.default, args, [x, weight])
    grads = torch.autograd.grad(expected[0], (x, weight), grad)
    torch.testing.assert_close(factors.decomposition(named), grads)


@pytest.mark.parametrize("groups", [1, 3, 6])
def test_group_norm_splits_between_groups(groups):
    args = randn(4, 6, 3), groups, randn(6), randn(6)
    assert splits(both("native_group_norm"), F.group_norm, *args) == [{0, 1}] * 2


def statistics():
    return randn(4).detach(), randn(4).detach().exp()


@pytest.mark.parametrize("shape", [(5, 4), (3, 4, 2, 3)])
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_shards_through_unless_it_takes_statistics(shape, affine, training):
    args = randn(*shape), *statistics(), *[randn(4) if affine else None] * 2, training
    dims = {1} if training else set(range(len(shape)))
    assert splits(both("native_batch_norm"), F.batch_norm, *args) == [dims, dims]


@pytest.mark.parametrize(
    ("name", "flags", "dims"),
    [
        ("_native_batch_norm_legit", [True], {1}),
        ("_native_batch_norm_legit_functional", [True], {1}),
        ("_native_batch_norm_legit_functional", [False], {0, 1, 2}),
        ("_native_batch_norm_legit_no_training", [], {0, 1, 2}),
        ("_batch_norm_with_update_functional", [], {1}),
        ("_batch_norm_no_update", [], {0, 1, 2}),
    ],
)
def test_other_spellings_of_batch_norm(name, flags, dims):
    tensors = [t.detach() for t in (randn(3, 4, 5), randn(4), randn(4), *statistics())]
    assert splits([name], getattr(aten, name), *tensors, *flags, 0.1, 1e-5) == [dims]


def test_batch_norm_with_a_reserve():
    args = randn(3, 4, 5), randn(4), randn(4), *statistics(), 0.1, 1e-5
    names = ["_batch_norm_with_update", "batch_norm_backward"]
    assert splits(names, aten._batch_norm_with_update, *args) == [{1}, {1}]


@pytest.mark.parametrize("library", ["cudnn", "miopen"])
def test_the_decomposition_of_gpu_batch_norm_matches_the_cpu_kernel(library):
    x, weight, grad = randn(3, 4, 5), randn(4), randn(3, 4, 5).flip(0)
    bias, running, updated = randn(4), statistics(), statistics()
    reserve = [torch.empty(0, dtype=torch.uint8)] if library == "cudnn" else []
    expected = aten.native_batch_norm(x, weight, bias, *updated, True, 0.1, 1e-5)
    forward, backward = (getattr(aten, name).default for name in both(f"{library}_batch_norm"))
    args = x, weight, bias, *running, True, 0.1, 1e-5
    factors, named = factors_of(forward, args, [*expected, *reserve])
    torch.testing.assert_close(
        (factors.decomposition(named), running), ((*expected, *reserve), updated)
    )
    grads = torch.autograd.grad(expected[0], (x, weight, bias), grad)
    args = x, grad, weight, *running, *expected[1:], 1e-5, *reserve
    factors, named = factors_of(backward, args, grads)
    torch.testing.assert_close(factors.decomposition(named), grads)
