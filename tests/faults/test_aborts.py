"""What an abort cuts short is an error, and everything else keeps its value."""

import gc
import os
import signal

import pytest
import torch
import torch.distributed as dist

import regent
from regent import S, checkpoint
from regent._parallel.pipeline.transfers import StageTransfers
from tests import emulation
from tests.actors.cast import Counter
from tests.faults.support import (
    await_launches,
    be_impatient,
    connected,
    numbered,
    run_out_of_memory,
    total,
)
from tests.launch.support import PATIENCE, error_of, everywhere, fail_on

THREES = [[3, 3]] * 2


def assert_cut_short(tensor, because):
    error = regent.fetch_shards(tensor).exception(PATIENCE)
    assert type(error) is regent.RemoteError
    assert f"cut short, because {because}" in str(error)
    return error


def test_another_mesh_s_failure_leaves_a_running_collective_alone(start, pair):
    other = start(dp=2)
    x, theirs = connected(pair), connected(other)
    with emulation.hold(pair.pids[1]) as gate:
        running = x.reduce("dp")
        gate.wait_until_reached()
        run_out_of_memory(other.pids[1])
        assert "injected" in str(error_of(theirs.reduce("dp")))
        assert everywhere(theirs.reduce("dp")) == THREES
        later = x.reduce("dp")
        await_launches(pair)  # Their hosts do not wait for that collective either.

    assert everywhere(running) == everywhere(later) == THREES


def test_a_break_reconnects_only_its_own_group(start):
    def backends():
        return {id(each) for each in gc.get_objects() if type(each) is dist.ProcessGroupNCCL}

    mesh = start(dp=2, tp=2)
    x, _ = connected(mesh, "dp"), connected(mesh, "tp")
    before = emulation.call(mesh.pids[0], backends)
    run_out_of_memory(mesh.pids[3])

    assert error_of(x.reduce("tp")).coords == {"dp": 1, "tp": 1}
    assert everywhere(x.reduce("tp").reduce("dp")) == [[10, 10]] * 4
    assert emulation.call(mesh.pids[0], backends) == before


def test_a_rank_that_cannot_join_lets_its_earlier_collectives_finish(pair):
    x = connected(pair)
    run_out_of_memory(pair.pids[1], after=1)
    with emulation.hold(pair.pids[0]) as gate:
        earlier, failed = x.reduce("dp"), x.reduce("dp")
        gate.wait_until_reached()
        await_launches(pair.slice(dp=0))

    assert everywhere(earlier) == THREES
    assert isinstance(error_of(failed).original, torch.OutOfMemoryError)
    assert everywhere(x.reduce("dp")) == THREES


def test_what_an_abort_cuts_short_poisons_all_that_follows_and_nothing_else(pair):
    x = connected(pair)
    everywhere(finished := x.reduce("dp"))
    be_impatient(pair)
    run_out_of_memory(pair.pids[1], after=1)
    with emulation.hold(pair.pids[1]):
        cut = x.reduce("dp")
        derived, unrelated = cut + finished, finished * 2
        await_launches(pair)  # A host that is still launching would fail by itself.
        x.reduce("dp")
        error = assert_cut_short(derived, "a rank of its group raised OutOfMemoryError: injected")

    assert 'cut = x.reduce("dp")' in str(error)
    assert everywhere(unrelated) == [[6, 6]] * 2
    assert everywhere(x.reduce("dp")) == THREES


def test_a_network_error_fails_the_fetch_that_waits_and_the_group_reconnects(pair):
    x = connected(pair)
    with emulation.hold(pair.pids[1]) as gate:
        with regent.coalescing():  # So that the fetch is in the collective's batch.
            future = regent.fetch_shards(x.reduce("dp"))
        gate.wait_until_reached()
        emulation.break_network(pair.pids[0])
        assert "NCCL reported a communication error" in str(future.exception(PATIENCE))

    assert everywhere(x.reduce("dp")) == THREES


def cut_by_the_network(mesh, communicate, after=0):
    with emulation.hold(mesh.pids[-1], after) as gate:
        result = communicate()
        gate.wait_until_reached()
        emulation.break_network(mesh.pids[-1])
        await_aborts(mesh.pids[-1])
    return result


def await_aborts(pid):
    emulation.call(pid, lambda: torch.cuda.synchronize())


def test_a_replay_names_the_step_that_was_cut_short(pair):
    @regent.compile
    def step(x):
        first = x.reduce("dp")
        second = (first * 2).reduce("dp")
        return second + 1

    x = connected(pair)
    for _ in range(4):
        assert everywhere(step(x)) == [[13, 13]] * 2
    assert pair.stats()["replayed_ops"]

    error = assert_cut_short(cut_by_the_network(pair, lambda: step(x), after=1), "NCCL")

    assert "second = (first * 2)" in str(error).partition("\n\n")[0]
    assert everywhere(step(x)) == [[13, 13]] * 2


def test_another_stream_that_borrows_the_garbage_gets_the_error(pair):
    x, side = connected(pair), regent.Stream("side")

    def borrow_a_sum():
        alias, borrow = side.borrow(x.reduce("dp"))
        with borrow, side.activate():
            return alias + 1

    assert_cut_short(cut_by_the_network(pair, borrow_a_sum), "NCCL")


def test_gradients_whose_bucket_was_cut_short_are_errors(pair):
    torch.manual_seed(0)
    model = regent.parallelize(torch.nn.Linear(4, 4), pair)
    x = regent.distribute(torch.ones(4, 4), pair, dp=S(0))

    def gradient():
        model.zero_grad()
        model(x).sum().backward()
        return model.weight.grad * 1

    expected = regent.gather(gradient())
    with pytest.raises(regent.RemoteError, match=r"NCCL reported|another rank failed"):
        regent.gather(cut_by_the_network(pair, gradient))
    assert torch.equal(regent.gather(gradient()), expected)


def test_no_checkpoint_snapshot_or_actor_gets_the_garbage(pair, tmp_path):
    rows = regent.distribute(torch.ones(4, 2, device="cpu"), pair, dp=S(0))
    actors, snapshots = pair.spawn("actors", Counter), checkpoint.Snapshots(every=1)
    regent.gather(good := rows.redistribute(dp=regent.R))
    snapshots.save(1, weights=good)
    snapshots.wait()

    def hand_over():
        whole = (rows * 2).redistribute(dp=regent.R)
        return whole, actors.note.call(whole)

    whole, call = cut_by_the_network(pair, hand_over)

    assert "cut short" in str(call.exception(PATIENCE))
    assert list(actors.notes.call().result().values()) == [[], []]
    with pytest.raises(regent.RemoteError, match="cut short"):
        checkpoint.save(tmp_path / "saved", weights=whole)
    with pytest.raises(regent.RemoteError, match="cut short"):
        snapshots.save(2, weights=whole)
        snapshots.wait()
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        checkpoint.load(tmp_path / "saved", weights=good)
    assert snapshots.restore(weights=good) == 1


def test_a_transfer_that_one_side_aborts_is_an_error_whatever_the_other_sees(start):
    mesh = start(pp=2)
    source, destination = mesh.slice(pp=0), mesh.slice(pp=1)
    x = regent.distribute(torch.ones(2), source)
    assert x.to_mesh(destination).sum().item() == 2

    def end_without_the_data():
        """As a kernel does that its peer's abort has released."""
        from tests.emulation import nccl

        nccl._Communicator._exchange = lambda self, steps: False

    emulation.call(mesh.pids[1], end_without_the_data)
    transfers = StageTransfers(overlaps=True)
    with emulation.hold(mesh.pids[0]) as gate:
        received = transfers.send(x, destination._place)
        future = regent.fetch_shard(received.to_local())
        gate.wait_until_reached()
        await_launches(destination)
        await_aborts(mesh.pids[1])
        emulation.break_network(mesh.pids[0])

        assert "cut short" in str(future.exception(PATIENCE))


def test_the_aborts_of_two_groups_do_not_wait_for_each_other(start):
    mesh = start(dp=3)
    pairs = [mesh.slice(dp=slice(0, 3, 2)), mesh]
    tensors = [connected(each) for each in pairs]
    with emulation.hold(mesh.pids[2]) as gate:
        sums = [tensor.reduce("dp") for tensor in tensors]
        gate.wait_until_reached()
        await_launches(mesh)
        os.kill(mesh.pids[2], signal.SIGKILL)

    for tensor in sums:
        with pytest.raises(regent.WorkerLostError, match="dp=2"):
            everywhere(tensor)
    assert everywhere(connected(mesh.slice(dp=slice(0, 2))).reduce("dp")) == THREES


# The process groups of remote functions.


@pytest.fixture
def group(pair):
    group = pair.process_group("dp")
    assert everywhere(total(numbered(pair), pair, group)) == THREES
    return group


def test_a_dropped_group_finishes_its_kernels_and_then_goes(pair, group):
    def outlives_its_threads():
        import threading

        threads = [each for each in threading.enumerate() if each.name == "regent-abort"]
        for thread in threads:
            thread.join(PATIENCE)
        return not any(thread.is_alive() for thread in threads)

    with emulation.hold(pair.pids[1]) as gate:
        result = total(numbered(pair), pair, group)
        group.drop()
        gate.wait_until_reached()
        await_launches(pair)

    assert everywhere(result) == THREES
    assert emulation.call(pair.pids[0], outlives_its_threads)


def test_a_function_that_raises_spoils_no_earlier_call_silently(pair, group):
    x = numbered(pair)
    be_impatient(pair)
    with emulation.hold(pair.pids[1]):
        earlier, failed = total(x, pair, group), total(x, pair, group, 1)
        assert_cut_short(earlier, "a rank of its group raised ValueError: injected")

    assert str(error_of(failed).original) == "injected"
    assert everywhere(total(x, pair, group)) == THREES


def test_a_death_releases_the_kernels_that_outlived_their_function(pair, group):
    with emulation.hold(pair.pids[1]) as gate:
        result = total(numbered(pair), pair, group)
        gate.wait_until_reached()
        await_launches(pair)
        os.kill(pair.pids[1], signal.SIGKILL)

    with pytest.raises(regent.WorkerLostError):
        everywhere(result)
    assert everywhere(numbered(pair.slice(dp=0))) == [[1, 1]]


def test_a_process_group_reconnects_after_a_network_error(pair, group):
    x = numbered(pair)

    assert_cut_short(cut_by_the_network(pair, lambda: total(x, pair, group)), "NCCL")
    assert everywhere(total(x, pair, group)) == THREES


def test_a_rank_that_leaves_a_collective_out_is_named_and_pairs_it_with_no_other(pair, group):
    def careless(tensor, mesh, group):
        if mesh.rank("dp") == 0:
            dist.all_reduce(tensor := tensor.clone(), group=group)
        return tensor + 0

    x = numbered(pair)
    wrong = regent.remote(careless, propagate=lambda tensor, *_: tensor.clone())(x, pair, group)
    queued_behind = total(x, pair, group)

    error = error_of(wrong)
    assert error.coords == {"dp": 1}
    assert "did not join 1 of the collectives" in str(error)
    assert everywhere(queued_behind) == THREES


@pytest.mark.parametrize("where", ["inside", "in an argument"])
def test_a_failure_before_a_user_written_collective_strands_no_peer(start, where):
    mesh = start(dp=2, tp=2)
    x, groups = numbered(mesh), [mesh.process_group(dim) for dim in ("dp", "tp")]
    for _ in range(2):  # With groups that are new, and then connected.
        argument = x if where == "inside" else fail_on(x, mesh, dp=1, tp=1)
        spoiled = total(argument, mesh, groups[0], 3 if where == "inside" else None)
        spoiled = total(spoiled, mesh, groups[1])
        queued_behind = total(total(x, mesh, groups[0]), mesh, groups[1])

        error = error_of(spoiled)
        assert (error.coords, str(error.original)) == ({"dp": 1, "tp": 1}, "injected")
        assert everywhere(queued_behind) == [[10, 10]] * 4
