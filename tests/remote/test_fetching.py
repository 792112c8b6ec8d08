import asyncio
import dataclasses
import os
import queue

import pytest
import torch
from torch.testing import assert_close

import regent
from regent import RemoteError, S, call_on_shard_and_fetch, errors, fetch_shard, inspect


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    name: str


def fails_on_the_last_rank(mesh):
    return torch.ones(mesh.size() - 1).index_select(0, mesh.rank().view(1))


def test_a_nested_value_comes_back_plain_and_detached(grid):
    x = grid.process_idx().float().requires_grad_() * 2
    with grid.activate():
        value = inspect({"batch": Batch(x, "a"), "same": (x, torch.ones(1))}, dp=1, tp=0)
    assert value["batch"].x is value["same"][0]
    assert type(value["batch"].x) is torch.Tensor
    assert not value["batch"].x.requires_grad
    assert value == {"batch": Batch(4, "a"), "same": (4, 1)}


def test_a_fetched_module_computes_here(pair):
    with pair.activate():
        model = torch.nn.Linear(2, 2)
    fetched = inspect(model)
    assert type(fetched.weight) is torch.Tensor
    assert_close(fetched(torch.ones(2)), inspect(model(torch.ones(2))))


def test_coordinates(grid):
    number = grid.process_idx()
    assert (inspect(number), inspect(number, {"dp": 1, "tp": -1})) == (0, 3)
    assert regent.fetch_shards([number]).result() == [[0], [1], [2], [3]]
    with pytest.raises(ValueError, match="missing"):
        fetch_shard(number, dp=1)
    with pytest.raises(KeyError, match="pp"):
        fetch_shard(number, dp=0, tp=0, pp=0)
    with pytest.raises(IndexError):
        fetch_shard(number, dp=2, tp=0)
    with pytest.raises(ValueError, match="not as both"):
        fetch_shard(number, {"dp": 0}, tp=0)
    with pytest.raises(TypeError, match="shard must map"):
        fetch_shard(number, 0)


def test_without_coordinates_global_tensors_come_whole(grid, capsys):
    whole = torch.arange(15.0).view(5, 3)
    x = regent.distribute(whole, grid, dp=S(0), tp=S(1))
    given = [x, Batch(x.mean(), "loss"), x.sum(1), regent.distribute(whole, grid)]
    before = grid.stats()["collectives"]
    future = fetch_shard(given)
    assert grid.stats()["collectives"] == before
    for found in (future.result(), call_on_shard_and_fetch(list, given).result()):
        found[1] = found[1].x
        assert_close(found, [whole, whole.mean(), whole.sum(1), whole])
    assert_close(inspect([x, grid.rank()]), [whole, torch.tensor(0)])
    regent.show(x.sum())
    assert capsys.readouterr().out == "tensor(105.)\n"
    last = {"dp": 1, "tp": 1}
    assert_close(inspect(x, last), whole[3:, 2:])
    assert_close(call_on_shard_and_fetch(torch.clone, x, shard=last).result(), whole[3:, 2:])


def test_whole_values_may_be_on_several_meshes(grid):
    halves = [regent.distribute(torch.arange(3), grid.slice(tp=at), dp=S(0)) for at in range(2)]
    assert_close(inspect(halves), [torch.arange(3)] * 2)


def test_a_whole_value_is_fetched_from_held_commands(threads):
    def step(x):
        return fetch_shard({"loss": x.mean(), "x": x})

    compiled, x = regent.compile(step), regent.distribute(torch.arange(4.0), threads, dp=S(0))
    with regent.coalescing():
        held = step(x)
        with pytest.raises(RuntimeError, match="waits for a value"):
            held.result()
    for future in [held, *(compiled(x) for _ in range(3))]:
        assert_close(future.result(), {"loss": torch.tensor(1.5), "x": torch.arange(4.0)})


def test_a_sharded_module_is_fetched_whole(threads):
    model, x = torch.nn.Linear(4, 4), torch.randn(2, 4)
    wanted = model(x)
    assert_close(inspect(regent.parallelize(model, threads, fully_shard="dp"))(x), wanted)


def test_half_precision_terms_are_added_without_overflow(threads):
    terms = torch.tensor([6e4, 6e4, -6e4, -5e4]).half()
    x = regent.distribute(terms, threads, dp=S(0), tp=S(0))
    assert inspect(x.sum()) == terms.sum()


def test_one_fetch_takes_one_mesh(grid, pair):
    with pytest.raises(errors.WrongMeshError):
        inspect((grid.process_idx(), pair.process_idx()))


def test_a_value_with_nothing_remote_needs_no_mesh():
    assert inspect({"a": torch.ones(1)}) == {"a": 1}


def test_the_value_is_as_of_the_call(pair):
    tree = [pair.rank("dp"), torch.zeros(())]
    future = fetch_shard(tree, dp=1)
    tree[0].add_(5)
    tree.pop().add_(5)
    assert future.result() == [1, 0]


def test_show_prints(grid, capsys):
    regent.show(grid.process_idx(), dp=0, tp=1)
    assert capsys.readouterr().out == "tensor(1)\n"


def test_a_fetch_fails_if_any_rank_failed(grid):
    future = fetch_shard(fails_on_the_last_rank(grid) + 1)
    assert isinstance(future.exception(), RemoteError)
    assert future.exception().coords == {"dp": 1, "tp": 1}


def test_futures_complete_unprompted_and_can_be_awaited(pair):
    async def read():
        return await fetch_shard(pair.rank("dp"), dp=1)

    results = queue.SimpleQueue()
    fetch_shard(pair.rank("dp") + 7).add_callback(lambda future: results.put(future.result()))
    assert (results.get(), asyncio.run(read())) == (7, 1)


def test_a_fetch_does_not_wait_for_unrelated_work(grid, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    number = grid.process_idx()
    inspect(number)
    with grid.slice(dp=1, tp=1).activate():
        held = call_on_shard_and_fetch(gate.read_text)
    try:
        assert fetch_shard(number).result(30) == 0
        with pytest.raises(TimeoutError):
            held.result(0)
    finally:
        gate.write_text("open")
    assert held.result() == "open"


def test_a_call_runs_on_one_rank_and_returns_anything(grid, tmp_path):
    def describe(number, *, extra):
        (tmp_path / str(os.getpid())).touch()
        return number + extra, ValueError("a value"), torch.nn.Linear(1, 1)

    shard = {"dp": 1, "tp": 0}
    future = call_on_shard_and_fetch(describe, grid.process_idx(), extra=1, shard=shard)
    number, error, model = future.result()
    assert (number, str(error), type(model.weight)) == (3, "a value", torch.nn.Parameter)
    assert os.listdir(tmp_path) == [str(grid.pids[2])]


def test_a_call_may_return_a_sparse_tensor(pair):
    future = call_on_shard_and_fetch(lambda t: (t + torch.eye(2)).to_sparse(), pair.rank("dp"))
    assert_close(future.result(), torch.eye(2).to_sparse())


def test_a_call_does_not_run_if_another_rank_failed(grid, tmp_path):
    future = call_on_shard_and_fetch(torch.save, fails_on_the_last_rank(grid), tmp_path / "saved")
    with pytest.raises(RemoteError, match="dp=1, tp=1"):
        future.result()
    inspect(grid.process_idx())
    assert os.listdir(tmp_path) == []


def test_a_call_on_one_rank_cannot_write_or_communicate(pair):
    with pytest.raises(RemoteError, match="wrote to tensor argument 0"):
        call_on_shard_and_fetch(lambda t: t.add_(1), pair.rank("dp")).result()
    with pytest.raises(TypeError, match="one rank"):
        call_on_shard_and_fetch(print, pair.rank("dp"), pair.process_group("dp"))
