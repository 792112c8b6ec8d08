"""Code written for torch.distributed runs unchanged in actors, and a failure strands no rank."""

import asyncio
import contextlib
import logging
import os
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import regent
from regent import ActorError, S, as_dtensor, endpoint
from regent._actors.store_client import RemoteStore


class Shell(regent.Actor):
    def __init__(self, connect=True):
        self.mesh = regent.init_process_group(timeout=60) if connect else None

    @endpoint(propagate="wait")
    def run(self, function, *args):
        return function(self, *args)


@contextlib.contextmanager
def spawned(mesh, cls=Shell, *args):
    actors = mesh.spawn("shell", cls, *args)
    try:
        yield actors
    finally:
        actors.stop().result(30)


def run(actors, function, *args):
    return actors.run.call(function, *args).result(50).values()


def total(actor=None):
    value = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(value)
    return value.item()


def connect(actor, timeout=60):
    actor.mesh = regent.init_process_group(timeout=timeout)


def problem():
    generator = torch.Generator().manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
    for parameter in model.parameters():
        nn.init.normal_(parameter, generator=generator)
    return model, torch.randn(8, 4, generator=generator)


def step(model, batch):
    model(batch).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    tensors = [t for p in model.parameters() for t in (p.grad, p.detach())]
    return [t.full_tensor() if hasattr(t, "full_tensor") else t for t in tensors]


def ddp(actor):
    model, batch = problem()
    actor.model = nn.parallel.DistributedDataParallel(model)
    return step(actor.model, batch.chunk(2)[dist.get_rank()])


def fsdp(actor):
    from torch.distributed.fsdp import fully_shard

    model, batch = problem()
    return step(fully_shard(model, mesh=actor.mesh), batch.chunk(2)[dist.get_rank()])


def tensor_parallel(actor):
    from torch.distributed.tensor import parallel

    model, batch = problem()
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    mesh = dist.init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    return step(parallel.parallelize_module(model, mesh["tp"], plan), batch)


@pytest.mark.parametrize("train", [ddp, fsdp, tensor_parallel])
def test_training_matches_one_process_also_on_a_second_group(pair, train):
    with spawned(pair) as actors:
        for _ in range(2):
            for result in run(actors, train):
                torch.testing.assert_close(result, step(*problem()))
            run(actors, connect)


def test_the_group_and_its_environment_follow_the_mesh_and_end_with_the_actor(grid):
    def look(actor):
        value, ends = torch.ones(1), dist.new_group([0, 3])
        if dist.get_rank() in (0, 3):
            dist.all_reduce(value, group=ends)
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "GLOO_SOCKET_IFNAME")
        coords = dict(zip(actor.mesh.mesh_dim_names, actor.mesh.get_coordinate(), strict=True))
        assert coords == regent.current_rank()
        return total(), value.item(), " ".join(os.environ[name] for name in names)

    def leftovers(actor):
        return dist.is_initialized(), os.environ.get("RANK")

    with spawned(grid) as actors:
        assert run(actors, look) == [(10, n, f"{r} 4 0 lo") for r, n in enumerate((2, 1, 1, 2))]
    with spawned(grid, Shell, False) as actors:
        assert run(actors, leftovers) == [(False, None)] * 4


def test_misuse_is_explained(pair, threads):
    with pytest.raises(RuntimeError, match="only inside an actor"):
        regent.init_process_group()
    with spawned(threads, Shell, False) as actors, pytest.raises(ActorError, match="are threads"):
        run(actors, connect)
    with spawned(pair) as first, spawned(pair, Shell, False) as second:
        run(first, total)
        with pytest.raises(ActorError, match=r"shell at dp=\d has this one's"):
            run(second, connect)
        with pytest.raises(ActorError, match="timeout must be"):
            run(second, connect, -1)
        assert run(first, total) == [3, 3]


def test_a_rank_that_never_comes_is_a_timeout(pair):
    with spawned(pair, Shell, False) as actors:
        with pytest.raises(ActorError, match="on all 2 ranks"):
            run(actors.slice(dp=1), connect, 0.05)
        run(actors, connect)
        assert run(actors, total) == [3, 3]


@pytest.mark.parametrize("wait", [total, lambda: dist.new_group()], ids=["collective", "store"])
def test_a_rank_that_raises_releases_its_peers(grid, wait):
    def stumble(actor):
        return 1 / 0 if dist.get_rank() == 1 else wait()

    with spawned(grid) as actors:
        with pytest.raises(ActorError, match="ZeroDivisionError"):
            run(actors, stumble)
        with pytest.raises(ActorError, match=r"broken, because shell\.run at dp=0, tp=1 raised"):
            run(actors, total)
        run(actors, connect)
        assert run(actors, total) == [10] * 4


def test_a_rank_that_raises_at_once_does_not_fail_a_slower_ones_constructor(grid):
    class Uneven(Shell):
        def __init__(self):
            delay = 0.2 * (regent.current_rank().rank == 2)

            def slow_set(*args, set_=RemoteStore.set):
                time.sleep(delay)
                set_(*args)

            with mock.patch.object(RemoteStore, "set", slow_set):
                super().__init__()

    with spawned(grid, Uneven) as actors:
        with pytest.raises(ActorError, match="ZeroDivisionError"):
            run(actors.slice(dp=0, tp=1), lambda _: 1 / 0)
        assert run(actors, lambda _: dist.get_rank()) == [0, 1, 2, 3]


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.usefixtures("grid")
def test_a_fresh_group_works_after_a_killed_rank_is_restarted(victim):
    def die(actor):
        return os.kill(os.getpid(), signal.SIGKILL) if dist.get_rank() == victim else total()

    with regent.supervise(lambda failure: True), regent.proc_mesh(n=2, device="cpu") as mesh:
        actors = mesh.spawn("shell", Shell)
        run(actors, total)
        with pytest.raises(regent.RegentError):
            run(actors, die)
        actors.slice(n=victim).restart(False).result(30)
        run(actors, connect)
        assert run(actors, total) == [3, 3]
        actors.restart(True).result(30)
        assert run(actors, total) == [3, 3]


@pytest.mark.usefixtures("grid")
def test_a_restart_ends_the_wait_for_a_rank_whose_constructor_raised():
    class Fussy(Shell):
        def __init__(self, bad):
            assert regent.current_rank().rank != bad
            super().__init__()

    with regent.supervise(lambda failure: True), regent.proc_mesh(n=2, device="cpu") as mesh:
        actors = mesh.spawn("fussy", Fussy, 1)
        with pytest.raises(ActorError, match="AssertionError"):
            run(actors, total)
        actors.restart(None).result(30)
        assert run(actors, total) == [3, 3]


@pytest.mark.usefixtures("grid")
def test_a_mesh_closes_while_a_rank_is_stuck_in_a_collective():
    def skip(actor, entered):
        if dist.get_rank() == 0:
            entered.send(None)
            total()

    with regent.proc_mesh(n=2, device="cpu") as mesh:
        entered = regent.Port()
        call = mesh.spawn("shell", Shell).run.call(skip, entered)
        entered.recv().result(30)
    assert isinstance(call.exception(30), regent.RegentError)


def test_remote_functions_keep_their_own_groups(pair):
    @regent.remote
    def summed(value, group):
        dist.all_reduce(value := value.clone(), group=group)
        return value

    def check():
        result = summed(pair.rank("dp") + 1, pair.process_group("dp"))
        assert regent.inspect(result, dp=0).item() == 3

    with spawned(pair) as actors:
        for _ in range(2):
            assert run(actors, total) == [3, 3]
            check()
    check()


def test_global_tensors_go_in_and_come_out_as_dtensors(pair):
    def compute(actor, x):
        assert x.device_mesh is actor.mesh
        return {"double": 2 * x, "top": x.max(), "gram": x.T @ x}

    plain = torch.arange(15.0).view(5, 3)
    x = regent.distribute(plain, pair, dp=S(0))
    with spawned(pair) as actors:
        result = regent.gather(actors.run.rref(compute, as_dtensor(x)))
        expected = {"double": 2 * plain, "top": plain.max(), "gram": plain.T @ plain}
        torch.testing.assert_close(result, expected)
        with pytest.raises(ActorError, match=r"full_tensor\(\)"):
            run(actors, compute, as_dtensor(x))
        for given, whole in ((x.T, plain.T), (x.sum(0), plain.sum(0))):
            for got in run(actors, lambda _, t: t.full_tensor(), as_dtensor(given)):
                torch.testing.assert_close(got, whole)


def test_a_constructor_takes_dtensors(pair):
    class Holder(Shell):
        def __init__(self, x):
            super().__init__()
            assert x.device_mesh is self.mesh
            self.x = x

    x = regent.distribute(torch.arange(4.0), pair, dp=S(0))
    with spawned(pair, Holder, as_dtensor(x)) as actors:
        assert run(actors, lambda actor: actor.x.full_tensor().tolist()) == [[0, 1, 2, 3]] * 2


def test_a_dtensor_needs_the_group_and_the_same_mesh(grid, pair):
    with spawned(pair, Shell, False) as actors:
        for mesh, message in ((pair, "init_process_group"), (grid, "was spawned on")):
            with pytest.raises(ActorError, match=message):
                run(actors, print, as_dtensor(regent.distribute(torch.ones(2), mesh)))


def test_collectives_are_logged_in_sync_and_async_endpoints(pair, capfd):
    class Patient(Shell):
        @endpoint
        async def run(self, function):
            await asyncio.sleep(0)
            return function(self)

    with pair.activate():
        regent.set_remote_log_level(logging.DEBUG)
        regent.inspect(torch.zeros(1) + pair.rank("dp"), dp=0)
    try:
        for cls in (Shell, Patient):
            with spawned(pair, cls) as actors:
                assert run(actors, total) == [3, 3]
            assert "all_reduce(int64[], op=sum) over (dp)" in capfd.readouterr().err
    finally:
        with pair.activate():
            regent.set_remote_log_level(logging.INFO)
