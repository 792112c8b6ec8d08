"""Recordings as CUDA graphs, with and without a compiler."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import regent

#: Two calls run the Python, the third replays, the fourth captures, and the rest only launch.
CALLS = 6
backends = pytest.mark.parametrize("backend", [None, "aot_eager"])


@backends
def test_earlier_results_survive_later_replays(gpus, backend):
    def step(x, row):
        y = (x + row).sin()
        return y, y.t()[1:], y.sum()

    compiled = regent.compile(step, backend=backend, cuda_graph=True)
    with gpus.activate():
        inputs = [
            (torch.randn(3, 4, device="cuda"), torch.randn(5, device="cuda")[1:].expand(3, 4))
            for _ in range(CALLS)
        ]
        found, expected = ([f(*each) for each in inputs] for f in (compiled, step))
    assert_close(regent.inspect(found), regent.inspect(expected))


def test_a_replay_launches_one_graph(gpus):
    def count_launches():
        replay, torch.launches = torch.cuda.CUDAGraph.replay, []
        torch.restore = lambda: setattr(torch.cuda.CUDAGraph, "replay", replay)
        torch.cuda.CUDAGraph.replay = lambda graph: (torch.launches.append(1), replay(graph))

    step = regent.compile(lambda x: x.sin().cos() * 2, cuda_graph=True)
    with gpus.activate():
        regent.remote(count_launches)()
        for _ in range(CALLS):
            step(torch.ones(4, device="cuda"))
        regent.remote(lambda: torch.restore())()
        assert regent.call_on_shard_and_fetch(lambda: len(torch.launches)).result() == CALLS - 3


def test_a_captured_tensor_may_change_and_move(gpus):
    with gpus.activate():
        weight, x = torch.zeros(4, device="cuda"), torch.ones(4, device="cuda")
        step = regent.compile(lambda x: (x * weight).sum(), cuda_graph=True)
        results = []
        for call in range(CALLS):
            regent.remote(lambda t: t.untyped_storage().resize_(1024) and None)(weight)
            weight.fill_(call)
            results.append(step(x))
    assert [result.item() for result in results] == [4 * call for call in range(CALLS)]


def test_a_cpu_operand_is_not_frozen_into_a_graph(gpus):
    step = regent.compile(lambda x, scale: (x.cos() * scale).sum(), cuda_graph=True)
    with gpus.activate():
        x = torch.zeros(2, device="cuda")
        results = [step(x, torch.full((), float(call))) for call in range(CALLS)]
    assert [result.item() for result in results] == [2 * call for call in range(CALLS)]


@backends
def test_training_matches_one_process(gpus, backend):
    plain = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 4))
    model = regent.parallelize(copy.deepcopy(plain), gpus, {})
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, plain)]
    step = regent.compile(
        lambda x: model(x).square().mean().backward(), backend=backend, cuda_graph=True
    )
    for x in torch.randn(CALLS, 8, 4):
        step(regent.distribute(x.clone(), gpus, dp=regent.S(0)))
        plain(x).square().mean().backward()
        found = [regent.gather(parameter.grad).cpu() for parameter in model.parameters()]
        assert_close(found, [parameter.grad for parameter in plain.parameters()])
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
