"""A foreach call over tensors that are placed in many ways takes a few commands, not a few each."""

import math

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import regent
from regent import P, S
from tests.tensor.sharded.support import collectives, spread

LAYOUTS = [
    ((5, 6), {"dp": S(0), "tp": S(1)}),
    ((7,), {"tp": S(0), "dp": S(0)}),
    ((1, 3), {"dp": S(0)}),
    ((2, 12), {"tp": S(1, groups=3)}),
    ((3, 3), {}),
    ((), {}),
]
ORDERS = [2, 1, 0, 3.5, -2, math.inf, -math.inf]


class _Calls(torch.overrides.TorchFunctionMode):
    """Counts the foreach calls on remote tensors."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__.startswith(("_foreach_", "_fused_")):
            self.count += isinstance(args[0][0], regent.RemoteTensor)
        return func(*args, **(kwargs or {}))


def placed(mesh, plain):
    return [regent.distribute(t, mesh, **where) for t, (_, where) in zip(plain, LAYOUTS * 9)]  # noqa: B905


def values(copies=1, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype) for shape, _ in LAYOUTS * copies]


def holding(grads):
    parameters = [torch.zeros_like(grad).requires_grad_() for grad in grads]
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad
    return parameters


@pytest.mark.parametrize("foreach", [None, False])
@pytest.mark.parametrize("order", ORDERS)
def test_stock_clipping_gives_the_norm_and_gradients_of_one_process(threads, order, foreach):
    grads = placed(threads, plain := values())
    total, expected = (
        nn.utils.clip_grad_norm_(holding(each), 0.01, order, foreach=foreach)
        for each in (grads, plain)
    )
    assert_close(regent.gather([total, grads]), [expected, plain])


@pytest.mark.parametrize("order", [2, 1, math.inf])
def test_stock_clipping_takes_one_collective_and_few_commands(threads, order):
    parameters = holding(placed(threads, values(5)))
    before = threads.stats()
    nn.utils.clip_grad_norm_(parameters, 0.01, order)
    after = threads.stats()
    assert sum(after["collectives"].values()) - sum(before["collectives"].values()) == 1
    assert after["ops"] - before["ops"] <= 11
    assert after["round_trips"] == before["round_trips"]


@pytest.mark.parametrize(
    "reduce",
    [
        torch._foreach_norm,
        lambda ts: torch._foreach_norm(ts, 3, dtype=torch.float64),
        lambda ts: torch._foreach_norm([ts[0].half() * 200, ts[1].double(), ts[2] * 1j, ts[3]]),
        lambda ts: torch._foreach_norm([ts[0] * math.nan, ts[1] / 0, *ts[2:]], math.inf),
        lambda ts: torch._foreach_norm([ts[0][:, :0], ts[1]]),
        lambda ts: torch._foreach_powsum(ts, 3),
        lambda ts: torch._foreach_powsum(ts, -1),
        lambda ts: torch._foreach_max([-t.abs() for t in ts]),
        lambda ts: torch._foreach_max([(t * 9).long() - 99 for t in ts]),
    ],
)
def test_each_tensor_is_reduced_to_a_result_of_its_own(threads, reduce):
    plain = values()
    results, expected = reduce(placed(threads, plain)), reduce(plain)
    for each in (results, expected):
        each[0].mul_(2)
    assert_close(regent.gather(results), expected, equal_nan=True)


def test_a_pending_sum_is_taken_before_its_norm(threads):
    plain = values()[:2]
    terms = [spread(plain[0], threads, {"dp": P, "tp": S(0)}), spread(plain[1], threads, {"tp": P})]
    assert_close(regent.gather(torch._foreach_norm(terms)), torch._foreach_norm(plain))


def test_an_empty_tensor_has_no_largest_element(threads):
    first, second = placed(threads, values()[:2])
    with pytest.raises(RuntimeError, match=r"empty|numel"):
        torch._foreach_norm([first[:, :0], second], math.inf)


@pytest.mark.parametrize("last", [1.0, math.inf, math.nan])
def test_gradients_are_unscaled_on_their_shards(threads, last):
    plain = values()
    plain[0][-1, -1] = last
    grads, flags = (
        placed(threads, plain),
        [regent.distribute(torch.zeros(1), threads), torch.zeros(1)],
    )
    before, trips = collectives(threads), threads.stats()["round_trips"]
    for each, found in zip((grads, plain), flags, strict=True):
        torch._amp_foreach_non_finite_check_and_unscale_(each, found, torch.tensor(0.25))
    assert (collectives(threads) - before, threads.stats()["round_trips"]) == (1, trips)
    assert_close(regent.gather([flags[0], grads]), [flags[1], plain], equal_nan=True)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        (optim.Adam, {"amsgrad": True, "weight_decay": 0.1, "maximize": True}),
        (optim.AdamW, {}),
        (optim.SGD, {"fused": True}),
        (optim.SGD, {"fused": True, "momentum": 0.9}),
    ],
)
@pytest.mark.parametrize("fully_shard", [None, "dp"])
def test_each_foreach_call_of_an_optimizer_is_one_command(threads, kind, options, fully_shard):
    model = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3), nn.LayerNorm(3), nn.Linear(3, 1))
    plan = {"0.weight": {"tp": S(0)}, "0.bias": {"tp": S(0)}, "1.weight": {"tp": S(1)}}
    regent.parallelize(model, threads, plan, fully_shard=fully_shard)
    optimizer = kind(model.parameters(), 0.1, foreach="fused" not in options, **options)
    model(regent.distribute(torch.randn(4, 5), threads, dp=S(0))).sum().backward()
    optimizer.step()

    calls = _Calls()
    before = threads.stats()["ops"], collectives(threads)
    with calls:
        optimizer.step()
    assert (threads.stats()["ops"], collectives(threads)) == (before[0] + calls.count, before[1])
    assert 0 < calls.count < 16


def test_a_mask_that_is_looked_up_by_row_stays_split(threads):
    mask = torch.rand(5, 6) > 0.5
    rows, keys = torch.randperm(5)[:, None, None], torch.arange(6)[None, None, :]
    split, before = regent.distribute(mask, threads, dp=S(0)), collectives(threads)
    found = split[rows, keys]
    assert (regent.type_of(found)["dp"], collectives(threads) - before) == (S(0), 1)
    assert_close(regent.gather(found), mask[rows, keys])
