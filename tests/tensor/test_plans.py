"""The plan cache: what is in a key, what travels with the call, and how large it grows."""

import math
import pickle

import pytest
import torch

import regent
from regent._rpc import payload
from regent._tensor import plans


@pytest.fixture
def mesh():
    """Active, and with no plans yet."""
    with regent.local_proc_mesh(dp=1) as mesh, mesh.activate():
        yield mesh


def cached(mesh):
    return mesh.stats()["cached_plans"]


@pytest.mark.parametrize(
    "step",
    [
        pytest.param(lambda x, i: x * (i + 0.5), id="operator"),
        pytest.param(lambda x, i: x.add(x, alpha=i + 2), id="keyword"),
        pytest.param(lambda x, i: x.clone().fill_(i), id="fill"),
        pytest.param(lambda x, i: torch.full((3,), i / 7), id="full"),
        pytest.param(lambda x, i: torch._foreach_mul([x, x], [i / 3, i / 5]), id="foreach"),
        pytest.param(lambda x, i: x[i] + 1, id="row"),
        pytest.param(lambda x, i: x[-1 - i], id="row from the end"),
        pytest.param(lambda x, i: x[i : i + 2].sum(0), id="window"),
    ],
)
def test_a_changing_number_makes_no_new_plan(mesh, step):
    x = torch.arange(24.0).view(8, 3)
    step(x, 0)
    before = cached(mesh)

    results = [step(x, i) for i in range(6)]

    assert cached(mesh) == before
    with regent.no_mesh.activate():
        expected = [step(torch.arange(24.0).view(8, 3), i) for i in range(6)]
        torch.testing.assert_close(regent.inspect(results), expected)


def test_one_as_int_float_and_bool_are_different_calls(mesh):
    flags = torch.tensor([True, False])
    for _ in range(2):
        results = [flags + one for one in (1, 1.0, True)]
        assert [r.dtype for r in results] == [torch.int64, torch.float32, torch.bool]
        assert [r.tolist() for r in results] == [[2, 1], [2.0, 1.0], [True, True]]


def test_a_float_that_sets_a_shape_is_in_the_key(mesh):
    assert [len(torch.arange(0, 1, step)) for step in (0.5, 0.25, 0.5)] == [2, 4, 2]


def test_nan_finds_its_plan_and_minus_zero_does_not_take_zeros(mesh):
    x = torch.ones(2)
    torch.constant_pad_nd(x, (1, 0), float("nan"))
    before = cached(mesh)
    torch.constant_pad_nd(x, (1, 0), float("nan"))
    assert cached(mesh) == before

    zeros = [torch.constant_pad_nd(x, (1, 0), zero)[0].item() for zero in (0.0, -0.0)]
    assert [math.copysign(1, zero) for zero in zeros] == [1, -1]


def test_strides_are_in_the_key(mesh):
    x = torch.arange(4.0).view(2, 2)
    assert [(y + 1).stride() for y in (x, x.t(), x)] == [(2, 1), (1, 2), (2, 1)]


def test_the_default_dtype_is_in_the_key(mesh):
    ids = torch.arange(3)
    single = ids / 3
    torch.set_default_dtype(torch.float64)
    try:
        double = ids / 3
    finally:
        torch.set_default_dtype(torch.float32)
    assert single.dtype == torch.float32
    assert double.tolist() == [0, 1 / 3, 2 / 3]


def test_a_cached_plan_still_checks_its_index(mesh):
    x = torch.ones(3, 2)
    x[2]
    with pytest.raises(IndexError, match="index 3"):
        x[3]


def test_the_cache_is_bounded_and_evicted_calls_still_work(mesh, monkeypatch):
    monkeypatch.setattr(plans, "MAX_PLANS", 8)
    results = []
    for size in [*range(2, 22), 2]:
        results.append(torch.ones(size) * size)
        assert cached(mesh) <= 8
    assert [r.tolist() for r in results] == [[size] * size for size in [*range(2, 22), 2]]


def test_a_memory_format_is_sent_without_naming_some_module_that_imported_torch():
    for dump in (payload.dump_plain, lambda value: payload.dumps(value, lambda _: None)):
        data = dump([torch.channels_last, torch.strided])
        assert pickle.loads(data) == [torch.channels_last, torch.strided]
        assert b"resolve_name" in data
