"""Workers free what the script has let go of, and nothing sooner."""

import gc
import os
import threading
import weakref

import psutil
import pytest
import torch

import regent
from tests.launch.support import PATIENCE, Gate, ends, everywhere, fail_on, hold_rank, on_worker


@pytest.fixture
def mesh(grid):
    with regent.proc_mesh(dp=2, device="cpu") as mesh:
        yield mesh


def test_a_free_does_not_overtake_a_queued_use_or_a_view(mesh):
    with Gate() as gate, mesh.activate():
        hold_rank(gate, mesh)
        base = torch.arange(4.0)
        view, doubled = base[2:], base * 2
        del base

    assert everywhere(view + doubled[:2]) == [[2, 5]] * 2


def test_frees_are_batched(mesh):
    with mesh.activate():
        tensors = [torch.ones(2) for _ in range(1000)]
    before = mesh.stats()

    tensors.clear()

    after = mesh.stats()
    assert before["live_tensors"] - after["live_tensors"] == 1000
    assert after["messages"] - before["messages"] < 50


def test_an_idle_controller_flushes_frees(mesh):
    with Gate() as gate, mesh.activate():
        hold = gate.hold
        tensor = torch.ones(2)
        regent.remote(lambda t: weakref.finalize(t.untyped_storage(), hold) and None)(tensor)
        regent.remote(lambda: gc.collect() and None)()
        gc.collect()
        assert mesh.stats()["live_tensors"] == 1

        del tensor

        gate.await_arrival(2)
    assert mesh.stats()["live_tensors"] == 0


def test_tensors_may_be_released_on_any_thread(mesh):
    def release(tensors):
        while tensors:
            tensors.pop()

    with mesh.activate():
        total = torch.zeros(2)
        shares = [[torch.ones(2) for _ in range(500)] for _ in range(4)]
    threads = [threading.Thread(target=release, args=(share,)) for share in shares]
    for thread in threads:
        thread.start()
        for _ in range(250):
            total = total + 1
    for thread in threads:
        thread.join(PATIENCE)

    assert everywhere(total) == [[1000, 1000]] * 2
    assert mesh.stats()["live_tensors"] == 1


@pytest.mark.parametrize(
    "use",
    [lambda tensor: tensor.add_(1), lambda tensor: regent.remote(lambda t: t.add(1))(tensor)],
    ids=["operator", "remote function"],
)
def test_a_worker_s_memory_is_returned_without_waiting_for_its_garbage_collector(mesh, use):
    worker = psutil.Process(mesh.pids[0])
    with mesh.activate():
        regent.remote(gc.disable)()
        tensor = torch.ones(64 << 20, dtype=torch.uint8)
    everywhere(tensor[:1])
    held = worker.memory_info().rss

    use(tensor)
    del tensor
    on_worker(mesh, lambda: None)

    assert held - worker.memory_info().rss > 48 << 20


def test_close_finishes_queued_work_and_then_refuses_more(mesh, tmp_path):
    path, rank = str(tmp_path), mesh.rank("dp")
    touch = regent.remote(lambda rank: os.mkdir(f"{path}/{rank}"), propagate="inspect")
    touch(rank)
    future = regent.fetch_shard(rank, dp=1)

    mesh.close()

    assert sorted(os.listdir(path)) == ["0", "1"]
    assert future.result(0) == 1
    assert all(ends(pid, 0) for pid in mesh.pids)
    with pytest.raises(RuntimeError, match="is closed"):
        rank + 1


@pytest.mark.parametrize("start", [regent.proc_mesh, regent.local_proc_mesh])
def test_leaving_by_an_exception_abandons_queued_work(grid, start):
    with Gate() as gate, pytest.raises(LookupError), start(dp=2) as mesh:
        rank = mesh.rank("dp")
        hold_rank(gate, mesh, dp=1)
        future = regent.fetch_shard(rank.reduce("dp"))
        gate.await_arrival()
        raise LookupError

    assert "mesh closed" in str(future.exception(PATIENCE))


def test_workers_stop_when_the_last_mesh_and_tensor_go_and_their_errors_show(grid, capsys):
    mesh = regent.proc_mesh(dp=1, device="cpu")
    (pid,), rank = mesh.pids, mesh.rank("dp")
    stopped = mesh._place.route.worker_groups[0].stopped
    fail_on(rank, mesh, "never fetched")
    del mesh
    gc.collect()
    assert everywhere(rank + 1) == [1]

    del rank
    grid.stats()  # The pump has finished with the fetch.
    gc.collect()

    stopped.result(PATIENCE)
    assert ends(pid, 0)
    assert "ValueError: never fetched" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_cannot_disturb_its_parent(mesh):
    tensors = [mesh.rank("dp")]
    with Gate() as gate:
        hold_rank(gate, mesh)
        pending = regent.fetch_shard(tensors[0], dp=1)
        if (child := os.fork()) == 0:
            status = 1
            try:
                with pytest.raises(RuntimeError, match="forked process"):
                    tensors[0] + 1
                with pytest.raises(RuntimeError, match="forked process"):
                    pending.result()
                tensors.clear()
                mesh.close()
                status = 0
            finally:
                os._exit(status)
        assert ends(child)
        assert os.waitpid(child, 0)[1] == 0

    assert pending.result(PATIENCE) == 1
    assert everywhere(tensors[0].reduce("dp")) == [1, 1]
