"""A worker's exception poisons what depends on it, and nothing else."""

import random
import signal
import sys
import threading

import pytest
import torch
import torch.distributed as dist

import regent
from tests.launch.support import PATIENCE, Gate, error_of, everywhere, fail_on, hold_rank


@pytest.fixture(scope="module", params=["processes", "threads"])
def mesh(request, grid):
    """Not the shared meshes, because these tests leave errors unfetched."""
    if request.param == "threads":
        mesh = regent.local_proc_mesh(dp=2, tp=2)
    else:
        mesh = regent.proc_mesh(dp=2, tp=2, device="cpu")
    yield mesh
    try:
        mesh.close()
    except regent.RemoteError as error:
        assert "injected" in str(error)


def numbered(mesh):
    """Two elements, each the rank's row-major position."""
    return mesh.rank(()).float().repeat(2)


def test_an_error_names_the_rank_the_line_and_the_worker_s_traceback(mesh):
    def divide(tensor, mesh):
        return tensor * (1 // (1 - mesh.rank("dp")))

    pair = mesh.slice(tp=1)
    result = regent.remote(divide, propagate=lambda t, mesh: t * 1)(numbered(pair), pair)
    error = error_of((result + 1).sum(), dp=0)

    assert isinstance(error, regent.RemoteError)
    assert isinstance(error.original, ZeroDivisionError)
    assert error.coords == {"dp": 1}
    assert "result = regent.remote(divide" in error.controller_traceback
    assert "return tensor * (1 //" in error.worker_traceback
    assert str(error).startswith("divide failed on rank dp=1: ZeroDivisionError")


def test_a_kernel_s_error_points_at_its_line_with_a_cold_and_a_warm_plan(mesh):
    with mesh.activate():
        table = torch.arange(3.0)
        for index in (7, 1, 7):
            picked = table[torch.tensor([index, 0])]
            if index == 1:
                assert picked.tolist() == [1, 0]
            else:
                with pytest.raises(regent.RemoteError, match=r"(?s)out of bounds.*picked = table"):
                    picked.tolist()


def test_an_exception_that_cannot_be_pickled_or_would_exit_is_still_reported(mesh):
    def unpicklable(tensor):
        raise ValueError("locked", threading.Lock())

    with pytest.raises(regent.RemoteError, match="locked") as caught:
        regent.remote(unpicklable)(numbered(mesh))
    assert caught.value.original is None
    with pytest.raises(regent.RemoteError, match="SystemExit: 4"):
        regent.remote(lambda tensor: sys.exit(4))(numbered(mesh))
    assert mesh.healthy


def test_poison_reaches_dependents_and_aliases_and_spares_the_rest(mesh):
    healthy, target = numbered(mesh), numbered(mesh)
    alias, earlier = target[:1], regent.fetch_shard(target)
    target += fail_on(healthy, mesh, dp=1, tp=1)

    assert error_of(alias).coords == {"dp": 1, "tp": 1}
    assert earlier.result(PATIENCE).tolist() == [0, 0]
    assert everywhere(healthy.sum()) == [0, 2, 4, 6]


def test_the_earliest_cause_wins(mesh):
    first = fail_on(numbered(mesh), mesh, "injected first", dp=1, tp=1)
    second = fail_on(numbered(mesh), mesh, "injected second", dp=0, tp=0)

    assert "injected first" in str(error_of(fail_on(second + first, mesh, "injected third")))


@pytest.mark.parametrize(
    "overwrite",
    [
        lambda tensor, zeros: tensor.copy_(zeros),
        lambda tensor, zeros: tensor.zero_(),
        lambda tensor, zeros: tensor.fill_(0),
        lambda tensor, zeros: torch.add(zeros, zeros, out=tensor),
    ],
    ids=["copy_", "zero_", "fill_", "out="],
)
def test_only_a_complete_overwrite_clears_poison(mesh, overwrite):
    zeros = numbered(mesh) * 0
    tensor = fail_on(numbered(mesh), mesh, dp=1)

    overwrite(tensor[:1], zeros[:1])
    assert isinstance(error_of(tensor), regent.RemoteError)
    overwrite(tensor, zeros)
    assert everywhere(tensor.reduce("dp")) == [[0, 0]] * 4


@pytest.mark.parametrize("writer", [0, 1])
def test_a_write_is_poisoned_when_the_call_fails_on_any_rank(mesh, writer):
    def write_or_raise(tensor, mesh):
        if mesh.rank("dp") == writer:
            tensor.add_(1)
        if mesh.rank("dp") == 1:
            raise ValueError("injected")

    tensor = numbered(mesh)
    with pytest.raises(regent.RemoteError):
        regent.remote(write_or_raise)(tensor, mesh)

    assert "injected" in str(error_of(tensor))


def test_recomputing_recovers_from_running_out_of_memory(mesh):
    source = numbered(mesh)
    huge = source.repeat(1 << 56)
    spread = (huge + 1).reduce("dp")

    assert "allocate" in str(error_of(spread[:2].sum()).original)
    assert everywhere(source.repeat(2).reduce("dp").sum()) == [8, 16, 8, 16]


@pytest.mark.parametrize(
    "communicate",
    [
        lambda tensor, mesh: tensor.reduce("dp"),
        lambda tensor, mesh: tensor.clone().reduce_(("dp", "tp"), "max"),
        lambda tensor, mesh: tensor.reduce("dp", "stack"),
        lambda tensor, mesh: tensor.reduce("tp", scatter=True),
        lambda tensor, mesh: tensor.to_mesh(mesh.rotate(dp=1)),
        lambda tensor, mesh: tensor.slice_mesh(dp=1).to_mesh(mesh),
    ],
    ids=["all-reduce", "in place", "all-gather", "reduce-scatter", "send", "broadcast"],
)
def test_a_failed_rank_still_joins_built_in_communication(mesh, communicate):
    source = numbered(mesh)
    expected = everywhere(communicate(source, mesh))

    spoiled = communicate(fail_on(source, mesh, dp=1, tp=0), mesh)
    queued_behind = communicate(source, mesh)

    for dp, tp in ((0, 0), (0, 1), (1, 0), (1, 1)):
        assert error_of(spoiled, dp=dp, tp=tp).coords == {"dp": 1, "tp": 0}
    assert everywhere(queued_behind) == expected


@pytest.mark.parametrize("where", ["inside", "in an argument"])
@pytest.mark.parametrize("dims", [[("dp", "tp")], ["dp", "tp"]], ids=["one group", "two groups"])
def test_a_failure_before_a_user_written_collective_strands_no_peer(mesh, where, dims):
    def total(tensor, mesh, groups, fail):
        if fail and (mesh.rank("dp"), mesh.rank("tp")) == (1, 1):
            raise ValueError("injected")
        tensor = tensor.clone()
        for group in groups:
            dist.all_reduce(tensor, group=group)
        return tensor

    total = regent.remote(total, propagate=lambda tensor, *_: tensor.clone())
    source, groups = numbered(mesh), [mesh.process_group(dim) for dim in dims]
    for _ in range(2):  # With groups that are new, and then connected.
        argument = source if where == "inside" else fail_on(source, mesh, dp=1, tp=1)
        spoiled = total(argument, mesh, groups, where == "inside")
        queued_behind = total(source, mesh, groups, False)

        error = error_of(spoiled)
        assert (error.coords, str(error.original)) == ({"dp": 1, "tp": 1}, "injected")
        assert everywhere(queued_behind) == [[6, 6]] * 4


def test_a_fetch_does_not_wait_for_another_rank_s_unrelated_work(mesh):
    tensor = numbered(mesh)
    everywhere(tensor)
    with Gate() as gate:
        hold_rank(gate, mesh, dp=1)
        dependent = regent.fetch_shard(tensor + 1)

        assert regent.fetch_shard(tensor, dp=0, tp=1).result(PATIENCE).tolist() == [1, 1]
        assert not dependent.done()
    assert dependent.result(PATIENCE).tolist() == [1, 1]


def test_a_fetch_does_not_wait_for_work_that_was_queued_after_it(mesh):
    tensor, session = numbered(mesh), mesh._place.session
    with Gate() as pump, Gate() as gate:
        session.post(pump.hold)  # So that it finds both in the queue together.
        pump.await_arrival()
        future = regent.fetch_shards(tensor)
        hold_rank(gate, mesh)
        pump.open()

        assert future.result(PATIENCE)[3].tolist() == [3, 3]


def test_ctrl_c_during_a_wait_leaves_the_mesh_usable(mesh):
    def interrupt():
        gate.await_arrival(2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    tensor = numbered(mesh)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with Gate() as gate:
            hold_rank(gate, mesh, dp=1)
            future = regent.fetch_shard(total := tensor.reduce("dp"))
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.05, interrupt).start()
                future.result(PATIENCE)
    finally:
        signal.signal(signal.SIGINT, previous)

    assert future.result(PATIENCE).tolist() == [2, 2]
    assert everywhere(total.reduce("tp")) == [[6, 6]] * 4


@pytest.mark.parametrize("start", [regent.proc_mesh, regent.local_proc_mesh])
def test_close_raises_the_earliest_error_that_no_fetch_did(grid, start):
    mesh = start(dp=2)
    seen, _, _ = (fail_on(numbered(mesh), mesh, name, dp=1) for name in ("seen", "first", "last"))
    assert error_of(seen)

    with pytest.raises(regent.RemoteError, match="ValueError: first"):
        mesh.close()
    assert not mesh.healthy
    mesh.close()


STEPS = ("new", "add", "reduce", "move", "fail", "update", "copy", "part", "free", "fetch", "fetch")


class Twin:
    """A remote tensor, what each rank should hold, and the earliest failure it depends on."""

    def __init__(self, mesh, remote, plain, cause=None):
        self.mesh, self.remote, self.plain, self.cause = mesh, remote, plain, cause


def earliest(*causes):
    return min((cause for cause in causes if cause is not None), default=None)


@pytest.mark.parametrize("seed", range(4))
def test_a_random_program_ends_with_the_right_value_or_the_right_error(mesh, seed):
    rng = random.Random(seed)
    pairs = [mesh.slice(tp=0), mesh.slice(tp=1), mesh.slice(dp=1).rename(tp="dp")]
    pairs.append(pairs[0].rotate(dp=1))

    def fresh(pair):
        return Twin(pair, pair.rank("dp").repeat(2), torch.tensor([[0, 0], [1, 1]]))

    pool, fetches = [fresh(pair) for pair in pairs], []
    for step in range(200):
        a = rng.choice(pool)
        b = rng.choice([twin for twin in pool if twin.mesh == a.mesh])
        both = earliest(a.cause, b.cause)
        match rng.choice(STEPS):
            case "new":
                pool.append(fresh(rng.choice(pairs)))
            case "add":
                pool.append(Twin(a.mesh, a.remote + b.remote + 1, a.plain + b.plain + 1, both))
            case "reduce":
                plain = a.plain.sum(0).repeat(2, 1)
                pool.append(Twin(a.mesh, a.remote.reduce("dp"), plain, a.cause))
            case "move":
                there = rng.choice(pairs)
                pool.append(Twin(there, a.remote.to_mesh(there), a.plain.clone(), a.cause))
            case "fail":
                rank = rng.randrange(2)
                remote = fail_on(a.remote, a.mesh, f"injected {step}", dp=rank)
                pool.append(Twin(a.mesh, remote, a.plain.clone(), earliest(a.cause, (step, rank))))
            case "update":
                a.remote.add_(b.remote)
                a.plain, a.cause = a.plain + b.plain, both
            case "copy":
                a.remote.copy_(b.remote)
                a.plain, a.cause = b.plain.clone(), b.cause
            case "part":
                a.remote[0].copy_(b.remote[1])
                a.plain[:, 0], a.cause = b.plain[:, 1], both
            case "free" if len(pool) > 4:
                pool.remove(a)
            case "fetch":
                rank = rng.randrange(2)
                fetches.append((regent.fetch_shard(a.remote, dp=rank), a.plain[rank] + 0, a.cause))
                if rng.random() < 0.2:
                    fetches[-1][0].exception(PATIENCE)
    fetches += [(regent.fetch_shard(a.remote), a.plain[0], a.cause) for a in pool]

    assert len({cause is None for _, _, cause in fetches}) == 2
    for future, plain, cause in fetches:
        if cause is None:
            assert torch.equal(future.result(PATIENCE), plain)
        else:
            error = future.exception(PATIENCE)
            assert str(error.original) == f"injected {cause[0]}"
            assert error.coords == {"dp": cause[1]}
