"""Failures, restarts and the end of an actor's life."""

import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest
import torch

import regent
from regent import Actor, ActorError, WorkerLostError, endpoint
from tests.actors.cast import AsyncCounter, Counter
from tests.launch.support import PATIENCE, Gate, ends


@pytest.fixture
def own(grid):
    with regent.proc_mesh(k=3, device="cpu") as mesh:
        yield mesh


class Fragile(Counter):
    def __init__(self, broken):
        super().__init__()
        assert regent.current_rank().rank != broken, "cannot start"


class Parent(Counter):
    """Tells `port` of its failures and its cleanup."""

    def __init__(self, port, mesh=None, handles=False):
        super().__init__()
        self.port, self.handles = port, handles
        self.children = mesh and mesh.spawn("child", Parent, port)

    def tell(self, *event):
        self.port.send((time.monotonic_ns(), event))

    @endpoint
    def offspring(self):
        return self.children

    def __supervise__(self, failure):
        self.tell(failure.name, failure.coords, type(failure.error).__name__)
        return self.handles and failure.actor.restart().result() is None

    def __cleanup__(self, error):
        self.tell(regent.current_actor_name(), error and type(error).__name__)


class AsyncParent(Parent):
    async def __supervise__(self, failure):
        self.tell(failure.name, failure.coords, type(failure.error).__name__)
        return self.handles and await failure.actor.restart() is None

    async def __cleanup__(self, error):
        super().__cleanup__(error)


both_parents = pytest.mark.parametrize("cls", [Parent, AsyncParent])


def received(port, count):
    """In the order of sending, which a port keeps only for each sender."""
    return [event for _, event in sorted(port.recv().get(PATIENCE) for _ in range(count))]


class Named(Counter):
    @endpoint
    def identify(self):
        return regent.current_actor_name(), regent.current_actor_id()

    @endpoint
    def ids_of(self, others):
        return others.ids().result().values()

    @endpoint
    def do(self, function):
        function()


def test_an_id_tells_apart_ranks_and_spawns_of_one_name(spawn):
    first, second = spawn(Named), spawn(Named)
    names, ids = zip(*first.identify.call().get().values(), strict=True)

    assert set(names) == {"named"} and ids[2].startswith("named[dp=1,tp=0]-")
    assert first.ids().get().values() == list(ids)
    assert first.slice(tp=1).ids().get().item(dp=1) == ids[3]
    assert len({*ids, *second.ids().get().values()}) == 8
    with pytest.raises(RuntimeError, match="only inside an actor"):
        regent.current_actor_id()


def test_a_restart_changes_the_id_for_every_reference(spawn, one):
    actors, onlooker = spawn(Named), spawn(Named, on=one)
    before = onlooker.ids_of.call_one(actors).get()
    actors.slice(dp=1, tp=1).restart()
    after = actors.ids().get().values()

    assert after == [*before[:3], before[3].removesuffix(".0") + ".1"]
    assert onlooker.ids_of.call_one(actors).get() == after
    assert [id_ for _, id_ in actors.identify.call().get().values()] == after


def test_a_busy_actor_gives_its_id_and_a_stopped_one_does_not(spawn, one):
    actor = spawn(Named, on=one)
    with Gate() as gate:
        actor.do.call_one(gate.hold)
        gate.await_arrival()
        assert actor.ids().get(PATIENCE).item().startswith("named[]-")
    actor.stop().get()
    with pytest.raises(ActorError, match="stopped"):
        actor.ids().get(PATIENCE)


def test_a_failure_has_the_id_of_the_instance_that_failed(own, failures):
    actors, seen = own.spawn("named", Named), []
    for _ in range(2):
        seen.append(actors.ids().get().item(k=1))
        os.kill(own.pids[1], signal.SIGKILL)
        failure = failures.get(timeout=PATIENCE)
        assert failure.id == seen[-1]
        failure.actor.restart().get()
    assert len({*seen, actors.ids().get().item(k=1)}) == 3


def test_a_failed_constructor_is_reported_and_the_other_ranks_work(spawn, failures):
    actors = spawn(Fragile, broken=2)
    failure = failures.get(timeout=PATIENCE)
    assert (failure.name, failure.coords, failure.is_alive) == (
        "fragile",
        {"dp": 1, "tp": 0},
        False,
    )
    with pytest.raises(
        ActorError, match=r"constructor of fragile at dp=1, tp=0 failed.*cannot start"
    ):
        actors.add.call(0).get()
    assert actors.slice(tp=1).add.call().get().values() == [1, 1]
    actors.slice(dp=0, tp=0).rank.call_one().get()  # While it is busy, choose would pass it over.
    assert {actors.rank.choose().get() for _ in range(12)} == {0, 1, 3}
    failure.actor.restart(broken=None).get()
    assert actors.add.call().get().values() == [1, 2, 1, 2]


def test_failed_broadcasts_are_reported_once_for_each_rank(spawn, pair, failures):
    actors = spawn(Counter, on=pair)
    actors.fail.broadcast("first")
    actors.fail.broadcast("second")
    assert actors.add.call().get().values() == [1, 1]
    told = [failures.get(timeout=PATIENCE) for _ in range(2)]
    assert {(f.coords["dp"], str(f.error.original), f.is_alive) for f in told} == {
        (0, "first", True),
        (1, "first", True),
    }


def test_a_killed_rank_fails_its_calls_and_can_be_restarted(own, spawn, one, failures):
    actors, bystander = own.spawn("counter", Counter, 10), spawn(Counter, on=one)
    bystander.note.call_one(actors).get()
    assert actors.add.call().get().values() == [11] * 3
    with Gate() as gate:
        running = actors.slice(k=1).run.call_one(gate.hold)
        gate.await_arrival()
        os.kill(victim := own.pids[1], signal.SIGKILL)
        with pytest.raises(WorkerLostError, match=rf"counter at k=1 \(pid {victim}\).*SIGKILL"):
            running.get(PATIENCE)
    failure = failures.get(timeout=PATIENCE)
    assert (failure.coords, type(failure.error)) == ({"k": 1}, WorkerLostError)
    assert {actors.rank.choose().get() for _ in range(8)} == {0, 2}

    failure.actor.restart().get()
    assert actors.add.call().get().values() == [12, 11, 12]
    assert bystander.run.call_one(lambda a: a.add.call().get().values(), actors).get() == [
        13,
        12,
        13,
    ]
    assert {actors.rank.choose().get() for _ in range(8)} == {0, 1, 2}
    repaired = own.repair()
    assert repaired.pids == actors.pid.call().get().values()
    with repaired.activate():
        total = torch.ones(1).mul(repaired.rank()).reduce("k")
    assert [t.item() for t in actors.echo.call(total).get().values()] == [3] * 3
    own.close()
    assert all(map(ends, repaired.pids))


def test_a_live_rank_restarts_in_its_own_process(spawn, pair):
    port = regent.Port()
    actors = spawn(Parent, port, on=pair)
    actors.add.broadcast(5)
    pids = actors.pid.call().get().values()
    actors.slice(dp=0).restart().get()
    assert received(port, 1) == [("parent", None)]
    assert actors.add.call().get().values() == [1, 6]
    assert actors.pid.call().get().values() == pids
    with pytest.raises(ActorError, match="only the process that spawned parent"):
        actors.run.call(lambda actors: actors.restart(), actors).get()


def test_a_broadcast_to_a_stopped_actor_raises_until_it_is_restarted(spawn, pair):
    actors = spawn(Counter, on=pair)
    actors.slice(dp=0).stop()
    with pytest.raises(ActorError, match="would be lost"):
        actors.add.broadcast(5)
    actors.slice(dp=1).add.broadcast(2)
    actors.slice(dp=0).restart()
    actors.add.broadcast(5)
    assert actors.add.call().get().values() == [6, 8]


@both_parents
def test_an_owner_supervises_its_children(own, cls):
    port = regent.Port()
    parent = own.slice(k=0).spawn("parent", cls, port, own.slice(k=slice(1, 3)), handles=True)
    children = parent.offspring.call_one().get()
    assert children.add.call().get().values() == [1, 1]
    os.kill(own.pids[2], signal.SIGKILL)
    assert received(port, 1) == [("child", {"k": 1}, "WorkerLostError")]
    while (call := children.slice(k=1).add.call_one()).exception():
        parent.add.call_one().get()
    assert (call.get(), children.slice(k=0).add.call_one().get()) == (1, 2)


@both_parents
def test_an_unhandled_failure_climbs_to_the_next_owner(spawn, one, other, failures, cls):
    port = regent.Port()
    parent = spawn(cls, port, other, on=one)
    parent.offspring.call_one().get().fail.broadcast("boom")
    assert received(port, 3) == [
        ("child", {}, "ActorError"),
        ("child", None),
        (cls.__name__.lower(), "ActorError"),
    ]
    assert "boom" in str(failures.get(timeout=PATIENCE))
    with pytest.raises(ActorError, match="boom"):
        parent.add.call_one().get()


@both_parents
def test_stopping_finishes_the_calls_then_the_children_then_cleans_up(spawn, one, other, cls):
    port = regent.Port()
    parent = spawn(cls, port, other, on=one)
    children, calls = parent.offspring.call_one(), [parent.add.call_one() for _ in range(100)]
    parent.stop().get()
    assert calls[-1].get() == 100
    assert received(port, 2) == [("child", None), (cls.__name__.lower(), None)]
    for actor in (parent, children.get()):
        with pytest.raises(ActorError, match="was stopped"):
            actor.add.call_one().get()
    parent.stop().get()


def test_stopping_without_draining_turns_calls_away(spawn, one):
    plain, suspended = spawn(Counter, on=one), spawn(AsyncCounter, on=one)
    with Gate() as gate:
        running, queued = plain.run.call_one(gate.hold), plain.add.call_one()
        gate.await_arrival()
        waiting = suspended.wait.call_one()
        suspended.add.call_one().get()
        plain.stop(drain=False)
        suspended.stop(drain=False).get()
    assert running.get() is None
    assert all("was stopped" in str(call.exception()) for call in (queued, waiting))


def test_children_stop_when_their_owner_dies(own, failures):
    port = regent.Port()
    parent = own.slice(k=0).spawn("parent", Parent, port, own.slice(k=1))
    parent.offspring.call_one().get().add.call_one().get()
    os.kill(own.pids[0], signal.SIGKILL)
    assert received(port, 1) == [("child", None)]
    assert failures.get(timeout=PATIENCE).name == "parent"


@pytest.mark.parametrize("start", [regent.proc_mesh, regent.local_proc_mesh])
def test_closing_a_mesh_drains_and_cleans_up_its_actors(grid, start):
    port = regent.Port()
    with start(k=1) as mesh:
        first, second = mesh.spawn("first", Parent, port), mesh.spawn("second", Parent, port)
        late = second.run.call_one(lambda first: first.add.call_one().get(), first)
    assert (late.get(), received(port, 2)) == (1, [("second", None), ("first", None)])
    assert isinstance(first.add.call_one().exception(PATIENCE), regent.RegentError)
    with pytest.raises(RuntimeError, match="is closed"):
        mesh.spawn("third", Counter)


def test_an_exception_closes_a_mesh_whose_actor_is_stuck(grid):
    with Gate() as gate, pytest.raises(KeyError), regent.proc_mesh(k=1) as mesh:
        stuck = mesh.spawn("counter", Counter).run.call_one(gate.hold)
        gate.await_arrival()
        raise KeyError
    with pytest.raises(WorkerLostError, match="was stopped when its mesh closed"):
        stuck.get(PATIENCE)


def test_actors_keep_their_processes_alive(grid):
    class Quiet(Actor):
        @endpoint
        def same(self, mesh):
            return mesh.sizes

    mesh = regent.proc_mesh(k=1, device="cpu")
    actor, place = mesh.spawn("quiet", Quiet), mesh._place.route.worker_groups[0]
    del mesh
    assert actor.same.call_one(grid).get() == {"dp": 2, "tp": 2}
    assert not place.closing


def run_script(body):
    header = """
        import sys, threading
        import regent

        class Thing(regent.Actor):
            @regent.endpoint
            def has_torch(self):
                return "torch" in sys.modules

            @regent.endpoint
            def fail(self):
                raise ValueError("boom")

            def __cleanup__(self, error):
                print("cleaned up")

        mesh = regent.proc_mesh(k=1)
        things = mesh.spawn("thing", Thing)
    """
    code = textwrap.dedent(header) + body
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)


def test_a_program_of_actors_alone_never_imports_torch():
    result = run_script("print(things.has_torch.call_one().get(), 'torch' in sys.modules)")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout == "False False\n[k=0] cleaned up\n"


def test_the_tensor_engine_starts_on_first_use():
    code = "import torch\nwith mesh.activate(): print(torch.ones(3).sum().reduce('k').item())"
    assert run_script(code).stdout == "3.0\n[k=0] cleaned up\n"


@pytest.mark.parametrize("then", ["", "threading.Event().wait()"])
def test_a_failure_that_nobody_handles_ends_the_script(then):
    result = run_script(f"things.fail.broadcast()\n{then}")
    assert result.returncode == 1
    assert "thing.fail at k=0 failed: ValueError: boom" in result.stderr
