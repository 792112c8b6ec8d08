"""Streams run beside each other, and end without leaving anything or anyone waiting."""

import asyncio
import contextlib
import gc
import os
import queue
import signal
import threading
import warnings

import pytest
import torch
import torch.distributed as dist

import regent
from regent import R, S, errors
from regent._worker.executor import Executor
from tests.launch.support import (
    PATIENCE,
    Gate,
    ends,
    error_of,
    everywhere,
    fail_on,
    hold_rank,
    on_worker,
    timeouts,
)
from tests.sweeps import streams as sweep
from tests.tensor.stream_support import held_tensors, value_of


@pytest.fixture(scope="module")
def side():
    return regent.Stream("side")


@pytest.fixture(params=["grid", "threads"])
def mesh(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=[regent.proc_mesh, regent.local_proc_mesh])
def start(request, grid):
    return request.param


def user_written_sum(tensor, group):
    def total(tensor, group):
        dist.all_reduce(tensor := tensor.clone(), group=group)
        return tensor

    return regent.remote(total, propagate=lambda tensor, group: tensor.clone())(tensor, group)


def test_activation_nests_and_is_per_thread_and_task(side):
    async def in_a_task():
        side.activate()

    main, seen = regent.get_active_stream(), []
    assert main.name == "main" and isinstance(main, regent.Stream)
    with side.activate():
        with main.activate():
            assert regent.get_active_stream() is main
        thread = threading.Thread(target=lambda: seen.append(regent.get_active_stream()))
        thread.start()
        thread.join()
        assert regent.get_active_stream() is side and seen == [main]
    asyncio.run(in_a_task())
    assert regent.get_active_stream() is main


def test_one_stream_serves_several_meshes(grid, threads, side):
    with side.activate():
        ranks = [mesh.rank("tp") + 1 for mesh in (grid.slice(dp=1), threads.slice(dp=0))]
    assert [(rank.stream, everywhere(rank)) for rank in ranks] == [(side, [1, 2])] * 2


def test_functions_on_three_streams_meet_at_a_barrier(mesh, side):
    def meet(mesh):
        barriers = vars(threading).setdefault("barriers_of_a_test", {})
        barrier = barriers.setdefault(mesh.rank(), threading.Barrier(3))
        return torch.tensor(barrier.wait(PATIENCE))

    arrivals = []
    for stream in (regent.get_active_stream(), side, regent.Stream("third")):
        with mesh.activate(), stream.activate():
            arrivals.append(regent.remote(meet, propagate=lambda mesh: torch.tensor(0))(mesh))
    for order in zip(*map(everywhere, arrivals), strict=True):
        assert sorted(order) == [0, 1, 2]
    vars(threading).pop("barriers_of_a_test", None)


PER_RANK_USES = {
    "operator": torch.neg,
    "arithmetic": lambda t: t + t,
    "write": lambda t: t.add_(1),
    "view": lambda t: t.t(),
    "reduce": lambda t: t.reduce("dp"),
    "reduce_": lambda t: t.reduce_("dp", "max"),
    "to_mesh": lambda t: t.to_mesh(t.mesh),
    "to_mesh(stream)": lambda t: t.to_mesh(t.mesh, stream=regent.Stream("other")),
    "remote": regent.remote(lambda t: t + 1),
    "from_local": lambda t: regent.from_local(t, dp=S(0), tp=S(1)),
}
GLOBAL_USES = {
    "operator": torch.neg,
    "redistribute": lambda t: t.redistribute(tp=R),
    "to_mesh": lambda t: t.to_mesh(t.mesh.rotate(dp=1), tp=S(1)),
    "to_local": lambda t: t.to_local(),
}


@pytest.mark.parametrize(
    ("is_global", "name"), [*((False, n) for n in PER_RANK_USES), *((True, n) for n in GLOBAL_USES)]
)
def test_a_tensor_of_another_stream_is_refused_although_a_plan_exists(
    threads, side, is_global, name
):
    use = (GLOBAL_USES if is_global else PER_RANK_USES)[name]
    if is_global:
        tensor = regent.distribute(torch.ones(4, 4), threads, tp=S(0))
    else:
        tensor = (threads.rank() + torch.ones(2, 2)).clone()
    use(tensor), use(tensor)
    with side.activate(), pytest.raises(errors.WrongStreamError, match=r"'main'.*'side'.*borrow"):
        use(tensor)


def test_a_refusal_labels_only_the_tensor_of_the_other_stream(threads, side):
    ours = threads.rank()
    with side.activate(), pytest.raises(TypeError) as caught:
        threads.rank() + ours
    assert "self=int64[], other=int64[] <wrong stream>" in str(caught.value)


def test_a_fetch_runs_on_its_tensors_stream_and_waits_for_no_other(mesh, side):
    with Gate() as gate:
        hold_rank(gate, mesh)
        with side.activate():
            total = mesh.rank().reduce(())
        assert total.item() == 6 and everywhere(total) == [6] * 4


def test_a_stream_that_is_held_does_not_keep_the_others_commands_in_the_log(mesh, side):
    rank = mesh.rank()
    with Gate() as gate:
        alias, borrow = side.borrow(rank)
        with side.activate():
            copy = alias + 1
            hold_rank(gate, mesh)
        for step in range(20):
            assert regent.inspect(rank + step) == step
        log = list(mesh._place.session._ledger.log.values())
        assert sum(not record.stream for record in log) < 5
    borrow.drop()
    assert everywhere(copy) == [1, 2, 3, 4]


def test_a_transfer_on_another_stream_holds_up_neither_the_sender_nor_its_writes(mesh, side):
    rank = mesh.rank()
    with Gate() as gate:
        with side.activate():
            hold_rank(gate, mesh, dp=1, tp=0)
        received = rank.to_mesh(mesh.rotate(dp=1), stream=side)
        assert everywhere(rank.add_(10)) == [10, 11, 12, 13]
    assert received.stream is side and everywhere(received) == [0, 1, 2, 3]


def test_a_transfer_belongs_to_its_sources_stream_by_default(mesh, side):
    with side.activate():
        received = mesh.rank().slice_mesh(dp=1).to_mesh(mesh.slice(dp=0))
    assert received.stream is side and everywhere(received) == [2, 3]
    with pytest.raises(TypeError, match=r"must be a regent\.Stream"):
        mesh.rank().to_mesh(mesh, stream="side")


@pytest.mark.parametrize("is_global", [False, True])
def test_gradients_come_back_across_meshes_and_streams(mesh, side, is_global):
    data, first, second = torch.arange(4.0), mesh.slice(dp=0), mesh.slice(dp=1)
    if is_global:
        weight = regent.distribute(data, first, tp=S(0)).requires_grad_()
    else:
        weight = (first.rank() * 0 + data).requires_grad_()
    received = (weight * 3).to_mesh(second, stream=side)
    with side.activate():
        loss = received.square().sum()
    loss.backward()
    assert weight.grad.stream is weight.stream and torch.equal(value_of(weight.grad), data * 18)


def test_collectives_of_two_streams_finish_in_either_order(mesh, side):
    group = mesh.process_group("dp")
    with Gate() as gate:
        hold_rank(gate, mesh, dp=0)
        late = mesh.rank().reduce("dp"), user_written_sum(mesh.rank(), group)
        with side.activate():
            early = (mesh.rank() * 10).reduce("dp"), user_written_sum(mesh.rank() * 10, group)
        assert [*map(everywhere, early)] == [[20, 40, 20, 40]] * 2
    assert [*map(everywhere, late)] == [[2, 4, 2, 4]] * 2


def test_a_failure_in_a_process_group_leaves_it_usable_on_every_stream(mesh, side):
    group = mesh.process_group("dp")
    with side.activate():
        failed = user_written_sum(fail_on(mesh.rank(), mesh, dp=0, tp=1), group)
        again = user_written_sum(mesh.rank(), group)
    assert everywhere(user_written_sum(mesh.rank(), group)) == everywhere(again) == [2, 4, 2, 4]
    assert "injected" in str(error_of(failed))


def test_draws_do_not_depend_on_which_stream_runs_first(mesh, side):
    streams = regent.get_active_stream(), side
    noisy = regent.remote(lambda t: t + torch.rand(4), propagate=torch.clone)

    def draw(held):
        torch.manual_seed(7)
        with Gate() as gate, mesh.activate():
            results = {}
            for stream in streams:
                with stream.activate():
                    hold_rank(gate, mesh, dp=0 if stream is held else -1)
                    results[stream] = noisy(torch.nn.functional.dropout(torch.randn(4)))
            everywhere(next(t for stream, t in results.items() if stream is not held))
        return [*map(everywhere, results.values())]

    first, second = map(draw, streams)
    assert first == second and first[0] != first[1]


def test_a_released_streams_threads_and_connections_end(grid):
    def connections_once_threads_end():
        import psutil

        while threads := [t for t in threading.enumerate() if t.name in (name, "regent-helper")]:
            if threads[0].is_alive():
                threads[0].join()
        return len(psutil.Process().net_connections("tcp"))

    with regent.proc_mesh(dp=2, device="cpu") as mesh:
        stream, group = regent.Stream("brief"), mesh.process_group("dp")
        name = f"regent-stream-{stream._number}"
        before = on_worker(mesh, connections_once_threads_end)
        with stream.activate():
            rank = mesh.rank()
            assert everywhere(user_written_sum(rank.reduce("dp"), group)) == [2, 2]
        del stream
        gc.collect()
        assert everywhere(rank) == [0, 1]  # A tensor keeps its stream.
        del rank
        mesh.stats()
        gc.collect()
        assert on_worker(mesh, connections_once_threads_end) == before
        del group  # Its free trails the end of the stream.
        assert on_worker(mesh, connections_once_threads_end) == before


def waiting_streams(mesh, side, gate):
    """The last rank's `side` is held. Its peers wait in a collective, and every main for `side`."""
    total = mesh.rank()
    alias, borrow = side.borrow(total, mutable=True)
    with borrow, side.activate():
        hold_rank(gate, mesh, dp=mesh.size() - 1)
        alias.reduce_("dp")
    future = regent.fetch_shard(total)
    gate.await_arrival()
    return future


def test_a_death_releases_streams_that_wait_on_each_other(grid, side):
    with regent.proc_mesh(dp=3, device="cpu") as mesh, Gate() as gate:
        future = waiting_streams(mesh, side, gate)
        alias, borrow = side.borrow(mesh.rank(), mutable=True)

        os.kill(mesh.pids[-1], signal.SIGKILL)

        assert future.exception(PATIENCE).coords == {"dp": 2}
        borrow.drop()
        survivors = mesh.slice(dp=slice(0, 2))
        for stream in (regent.get_active_stream(), side):
            with stream.activate():
                assert everywhere(survivors.rank().reduce("dp")) == [1, 1]
    assert alias.dropped


def test_abandoning_a_mesh_ends_streams_that_wait_on_each_other(start, side):
    with Gate() as gate:
        with contextlib.suppress(KeyboardInterrupt), start(dp=2) as mesh:
            future, open_loan = waiting_streams(mesh, side, gate), side.borrow(mesh.rank())[1]
            raise KeyboardInterrupt
        assert isinstance(future.exception(PATIENCE), regent.WorkerLostError)
        open_loan.drop()
        assert all(pid == os.getpid() or ends(pid, 0) for pid in mesh.pids)


def test_closing_a_mesh_drains_every_stream(start, side):
    with Gate() as gate, start(dp=2) as mesh:
        future = waiting_streams(mesh, side, gate)
        gate.open()
    assert future.result(0) == 1


def test_an_error_that_nobody_fetched_on_a_stream_surfaces_at_closing(start, side):
    with pytest.raises(regent.RemoteError, match="injected"), start(dp=1) as mesh, side.activate():
        fail_on(mesh.rank(), mesh)


def test_a_fault_in_a_streams_thread_loses_the_worker(side, monkeypatch):
    def run(executor, batch, run=Executor.run):
        return run(executor, batch) if not batch.stream else 1 / 0

    with regent.local_proc_mesh(dp=1) as mesh:
        monkeypatch.setattr(Executor, "run", run)
        with pytest.raises(regent.WorkerLostError, match="ZeroDivisionError"):
            alias, borrow = side.borrow(rank := mesh.rank(), mutable=True)
            with borrow, side.activate():
                alias.add_(1)
            everywhere(rank)


def test_a_stall_warning_names_the_line_and_the_rank_that_the_streams_wait_for(start, side):
    seen = queue.SimpleQueue()
    with start(dp=2) as mesh, Gate() as gate, Gate() as other, warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: seen.put(message)
        future = waiting_streams(mesh, side, gate)
        with regent.Stream("busy").activate():  # Later work does not make its rank the culprit.
            hold_rank(other, mesh, dp=0)
        with timeouts(stall_warning=1):
            warning = str(seen.get(timeout=PATIENCE))
    assert "regent.remote(wait_here" in warning
    assert "rank dp=1" in warning and "dp=0" not in warning
    assert future.result(0) == 1


def test_random_programs_give_the_sequential_result_or_the_right_error(start):
    first = 0 if start is regent.proc_mesh else 100
    with sweep.workers(start) as (mesh, streams):
        outcomes = [sweep.check(mesh, streams, seed) for seed in range(first, first + 4)]
        assert any(o["errors"] for o in outcomes) and all(o.total() for o in outcomes)
        gc.collect()
        assert held_tensors(mesh, streams) == (0, 0)
