"""A compiler changes nothing about a replay but its speed."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import regent
from regent import S

#: The first two calls run the Python, the third is the first replay, and the fourth compiles.
CALLS = 4


def test_runs_reach_across_writes_and_draws_to_the_next_collective(pair, runs):
    def step(x, total):
        total.add_(x.sin().cos())
        noise = torch.rand(3)
        return (x * noise + pair.rank("dp") * 0).reduce("dp").exp().neg()

    results = []
    for function in (step, regent.compile(step, backend="watching")):
        torch.manual_seed(0)
        total = torch.zeros(3)
        outputs = [function(torch.full((3,), call / 4), total) for call in range(CALLS)]
        results.append(regent.inspect([*outputs, total]))

    assert_close(*results)
    found = [[name.split(".")[1] for name in run if "aten" in name] for run in runs()]
    assert found == [["sin", "cos", "add_", "mul"], ["mul", "add"], ["exp", "neg"]]


@pytest.mark.parametrize("backend", ["aot_eager", "scrambling"])
def test_results_have_the_predicted_layout_and_aliasing(runs, backend):
    def step(x):
        y = x.sin()
        top, _ = (y * 2).split(1)
        return y, y.t()[1:], top, x[1], x.t().cos(), y.clone(), x.clone()

    def facts(*tensors):
        storages = [t.untyped_storage().data_ptr() for t in tensors]
        return [
            (t.tolist(), t.stride(), t.storage_offset(), storages.index(storage))
            for t, storage in zip(tensors, storages, strict=True)
        ]

    compiled = regent.compile(step, backend=backend)
    for _ in range(CALLS):
        x = torch.randn(2, 3)
        found, expected = (
            regent.call_on_shard_and_fetch(facts, x, *f(x)).result() for f in (compiled, step)
        )
        assert found == expected


def test_a_replay_leaves_no_temporary_on_the_workers(runs):
    def alive():
        import gc

        gc.collect()
        # By storage, since a group keeps views of that shape into its shared memory.
        tensors = [t for t in gc.get_objects() if type(t) is torch.Tensor and t.numel() == 77]
        return sum(t.untyped_storage().nbytes() == t.nbytes for t in tensors)

    step = regent.compile(lambda x: x.sin().t().cos().t().reduce("dp").sum(), backend="aot_eager")
    x = torch.ones(7, 11)
    for _ in range(CALLS):
        step(x)
    assert regent.call_on_shard_and_fetch(alive).result() == 1


def test_two_streams_compile_side_by_side(runs):
    side = regent.Stream("side")

    def step(x):
        alias, borrow = side.borrow(x)
        with borrow:
            with side.activate():
                theirs = alias.sin() * 2
            return x.cos() * 3, theirs

    compiled = regent.compile(step, backend="watching")
    for _ in range(CALLS):
        ours, theirs = compiled(torch.ones(1))
    with side.activate():
        assert_close(theirs.item(), 2 * math.sin(1), rtol=1e-6, atol=0)
    assert_close(ours.item(), 3 * math.cos(1), rtol=1e-6, atol=0)
    assert len(runs()) == 2


def test_a_call_that_cannot_be_replayed_still_reaches_the_backend(runs):
    calls = []
    step = regent.compile(lambda x: (calls.append(None), x.sin().cos())[1], backend="watching")
    for _ in range(8):
        assert_close(step(torch.zeros(2)).tolist(), [1.0, 1.0])
    assert len(calls) == 8 and runs()


def test_training_on_global_tensors_matches_one_process(pair):
    plain = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 4))
    model = regent.parallelize(copy.deepcopy(plain), pair, {})
    step = regent.compile(lambda x: model(x).square().mean().backward(), backend="aot_eager")
    for x in torch.randn(CALLS, 5, 4):
        step(regent.distribute(x.clone(), pair, dp=S(0)))
        plain(x).square().mean().backward()
    found = [regent.gather(parameter.grad) for parameter in model.parameters()]
    assert_close(found, [parameter.grad for parameter in plain.parameters()])


@pytest.mark.parametrize(
    ("backend", "cause"), [("refusing", "no compiler here"), ("absent", "Invalid backend")]
)
def test_a_failure_to_compile_is_an_error_with_its_cause(runs, backend, cause):
    step = regent.compile(lambda x: x.sin().reduce("dp"), backend=backend)
    x = torch.zeros(2)
    assert [step(x).tolist() for _ in range(3)] == [[0, 0]] * 3
    for _ in range(2):
        with pytest.raises(regent.RemoteError, match=f"(?s)backend='{backend}'.*{cause}"):
            regent.inspect(step(x))
    assert (x + 1).reduce("dp").tolist() == [2, 2]


def test_a_failure_on_one_rank_names_its_line_and_holds_no_peer_up(pair, runs):
    def step(x, index):
        doubled = x * 2
        picked = doubled.index_select(0, index)
        return (picked + 1).reduce("dp")[:1]

    compiled = regent.compile(step, backend="aot_eager")
    x, rank = torch.arange(2.0), pair.rank("dp").view(1)
    for _ in range(CALLS):
        assert compiled(x, rank * 1).tolist() == [4]
    with pytest.raises(regent.RemoteError, match=r"picked = doubled\.index_select") as failure:
        regent.inspect(compiled(x, rank * 9))
    assert "torch.compile" not in str(failure.value)
    assert compiled(x, rank * 1).tolist() == [4]


def test_cuda_graphs_change_nothing_on_cpu_workers(threads):
    step = regent.compile(lambda x: x * 2 + 1, cuda_graph=True)
    with threads.activate():
        results = [step(torch.full((1,), float(call))) for call in range(CALLS)]
    assert [result.item() for result in results] == [1, 3, 5, 7]


def test_workers_in_the_scripts_own_process_say_that_they_do_not_compile(threads):
    step = regent.compile(lambda x: x + 1, backend="aot_eager")
    with threads.activate(), pytest.warns(RuntimeWarning, match="replays without the backend"):
        results = [step(torch.zeros(1)).reduce("dp").reduce("tp").item() for _ in range(CALLS)]
    assert results == [4] * CALLS
