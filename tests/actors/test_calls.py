"""Every way to call an endpoint, and what a bad call does."""

import asyncio
import operator
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import regent
from regent import Actor, ActorError, endpoint
from regent._common import limits
from tests.actors.cast import AsyncCounter, Counter
from tests.launch.support import PATIENCE, Gate, everywhere

both_kinds = pytest.mark.parametrize("cls", [Counter, AsyncCounter])


@both_kinds
@pytest.mark.parametrize("mesh", ["grid", "threads"])
def test_every_call_form(spawn, cls, mesh, request):
    actors = spawn(cls, start=10, on=request.getfixturevalue(mesh))
    assert actors.add.call(amount=2).get().values() == [12] * 4
    assert actors.slice(dp=1, tp=0).add.call_one().get() == 13
    assert actors.add.broadcast(100) is None
    assert sorted(actors.add.stream(0)) == [112, 112, 112, 113]
    assert actors.rank.choose().get() in range(4)
    assert regent.Accumulator(actors.rank, "", lambda a, b: f"{a}{b}").accumulate().get() == "0123"
    with pytest.raises(ValueError, match=r"exactly one actor, and \w+ has 4"):
        actors.add.call_one()


def test_a_value_mesh_slices_and_iterates(spawn):
    ranks = spawn(Counter).rank.call().get()
    assert (len(ranks), ranks.sizes, ranks.item(dp=1, tp=0)) == (4, {"dp": 2, "tp": 2}, 2)
    assert list(ranks.slice(tp=1)) == [({"dp": 0}, 1), ({"dp": 1}, 3)]
    assert [point.rank for point, _ in ranks] == ranks.flatten("all").values() == [0, 1, 2, 3]
    assert ranks.slice(dp=1, tp=1).item() == 3
    for coords in ({}, {"dp": 0}, {"dp": 0, "tp": 0, "pp": 0}):
        with pytest.raises(KeyError):
            ranks.item(**coords)


def test_an_actor_knows_where_it_was_spawned(spawn, grid):
    def describe():
        return regent.current_actor_name(), regent.current_rank(), regent.current_size()

    actors = spawn(Counter, on=grid.slice(dp=1)).rename(tp="k")
    assert actors.slice(k=1).run.call_one(describe).get() == ("counter", {"tp": 1}, {"tp": 2})
    assert actors.pid.call().get().values() == grid.pids[2:]
    with pytest.raises(RuntimeError, match="only inside an actor"):
        regent.current_rank()


def test_misuse_is_refused_before_anything_is_sent(spawn, grid):
    actors = spawn(Counter)
    with pytest.raises(TypeError, match=r"counter.add\(amount=...\): too many positional"):
        actors.add.call(1, 2)
    with pytest.raises(TypeError, match="unexpected keyword argument 'by'"):
        actors.add.broadcast(by=1)
    with pytest.raises(TypeError, match=r"cannot send the arguments of add: .*lock"):
        actors.add.call(threading.Lock())
    with pytest.raises(TypeError, match=r"add.call\(...\)"):
        actors.add()
    with pytest.raises(AttributeError, match=r"no endpoint 'count'. Its endpoints: add, note"):
        actors.count  # noqa: B018
    with pytest.raises(TypeError, match=r"cannot call Counter\(start=...\)"):
        grid.spawn("counter", Counter, 1, 2)
    with pytest.raises(TypeError, match=r"subclass of regent\.Actor"):
        grid.spawn("counter", dict)
    with pytest.raises(TypeError, match="is a generator"):
        endpoint(lambda self: (yield))
    assert actors.add.call(0).get().values() == [0] * 4


def test_an_endpoint_may_have_the_name_of_a_method(spawn):
    class Bag(Actor):
        @endpoint
        def size(self):
            return 7

    bags = spawn(Bag)
    assert bags.size.choose().get() == 7
    assert regent.ActorMesh.size(bags) == 4


@both_kinds
def test_an_exception_reaches_the_caller_and_the_actor_survives(spawn, cls):
    actors = spawn(cls)
    with pytest.raises(ActorError, match=r"fail at dp=1, tp=0 failed: ValueError: boom") as caught:
        actors.slice(dp=1, tp=0).fail.call_one("boom").get()
    error = caught.value
    assert (repr(error.original), error.coords) == ("ValueError('boom')", {"dp": 1, "tp": 0})
    assert "raise ValueError(message)" in error.worker_traceback
    assert actors.add.call().get().values() == [1] * 4


class Unloadable:
    def __reduce__(self):
        return operator.truediv, (1, 0)


def fork_and_return():
    if child := os.fork():
        return os.waitpid(child, 0)[1]
    return "the child's answer"


def call_from_a_fork(actor):
    if not (child := os.fork()):
        try:
            actor.add.call_one()
        except RuntimeError as error:
            os._exit(7 if "forked" in str(error) else 1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@both_kinds
def test_a_bad_call_fails_alone(spawn, one, cls):
    actor = spawn(cls, on=one)
    before = actor.add.call_one()
    bad = {
        "ZeroDivisionError": actor.echo.call_one(Unloadable()),
        "its result cannot be sent.*lock": actor.run.call_one(lambda: threading.Lock()),
        "SystemExit": actor.run.call_one(sys.exit),
    }
    unloadable_result = actor.run.call_one(Unloadable)
    for message, call in bad.items():
        with pytest.raises(ActorError, match=message):
            call.get()
    assert isinstance(unloadable_result.exception(), ZeroDivisionError)
    assert actor.run.call_one(fork_and_return).get() == 0
    assert actor.run.call_one(call_from_a_fork, actor).get() == 7
    assert (before.get(), actor.add.call_one().get()) == (1, 2)


def test_a_call_fails_without_waiting_for_the_other_ranks(spawn):
    with Gate() as gate:
        hold = gate.hold
        call = spawn(Counter).run.call(lambda: hold() if regent.current_rank().rank else 1 / 0)
        assert isinstance(call.exception(PATIENCE).original, ZeroDivisionError)


@both_kinds
def test_calls_stay_in_order_whatever_their_form_size_or_reference(spawn, one, cls):
    actor = spawn(cls, on=one)
    copy = actor.echo.call_one(actor).get()
    assert copy == actor
    sizes = [0, 100_000, 10, 2_000_000] + [1000] * 996
    for index, size in enumerate(sizes):
        note = (actor, copy)[index % 2].note
        (note.call, note.broadcast, note.choose)[index % 3]((index, bytes(size)))
    notes = actor.notes.call_one().get()
    assert [(index, len(data)) for index, data in notes] == list(enumerate(sizes))


@both_kinds
def test_many_threads_each_keep_their_order(spawn, one, cls):
    actor = spawn(cls, on=one)

    def work(thread):
        for index in range(200):
            actor.note.broadcast((thread, index))
        return [actor.echo.call_one((thread, index)).get() for index in range(20)]

    with ThreadPoolExecutor(8) as pool:
        echoes = list(pool.map(work, range(8)))
    notes = actor.notes.call_one().get()
    for thread in range(8):
        assert echoes[thread] == [(thread, index) for index in range(20)]
        assert [index for sender, index in notes if sender == thread] == list(range(200))


def test_callers_can_await(spawn):
    actors = spawn(Counter)

    async def main():
        echoes = await asyncio.gather(*(actors.echo.choose(k) for k in range(50)))
        return echoes, (await actors.rank.call()).values(), {r async for r in actors.rank.stream()}

    assert asyncio.run(main()) == (list(range(50)), [0, 1, 2, 3], {0, 1, 2, 3})


def test_async_endpoints_interleave_and_share_a_thread_with_the_others(spawn, one):
    class Mixed(AsyncCounter):
        local = None

        @endpoint
        def store(self):
            self.local = threading.local()
            self.local.value = 5

        @endpoint
        async def load(self):
            return self.local.value

    actor = spawn(Mixed, on=one)
    waiting = actor.wait.call_one()
    actor.store.broadcast()
    assert actor.load.call_one().get() == 5
    assert actor.ask.call_one(actor, "add", 3).get() == 3
    assert not waiting.done()
    actor.wake.broadcast()
    assert waiting.get() == "woken"


def test_a_synchronous_endpoint_runs_alone_and_other_actors_carry_on(spawn, one):
    actor, neighbour = spawn(Counter, on=one), spawn(Counter, on=one)
    with Gate() as gate:
        actor.run.broadcast(gate.hold)
        later = actor.add.call_one()
        gate.await_arrival()
        assert neighbour.add.call_one().get() == 1
        with pytest.raises(TimeoutError):
            later.get(timeout=0.05)
    assert later.get() == 1


def test_stream_yields_in_order_of_arrival(spawn, pair):
    with Gate() as gate:
        hold = gate.hold
        replies = iter(
            spawn(Counter, on=pair).run.stream(lambda: regent.current_rank().rank or hold())
        )
        assert next(replies) == 1
    assert list(replies) == [None]


def test_choose_avoids_a_busy_actor(spawn, pair):
    actors = spawn(Counter, on=pair)
    assert {actors.rank.choose().get() for _ in range(4)} == {0, 1}
    with Gate() as gate:
        actors.slice(dp=0).run.broadcast(gate.hold)
        assert {actors.rank.choose().get(PATIENCE) for _ in range(10)} == {1}


def test_actors_call_each_other_directly(spawn, grid, one, other):
    caller, callee = spawn(Counter, on=one), spawn(Counter, on=other)

    def relay(callee):
        return len(callee.echo.call_one(bytes(5_000_000)).get())

    before = grid.stats()["bytes_via_controller"]
    assert caller.run.call_one(relay, callee).get() == 5_000_000
    assert 0 < grid.stats()["bytes_via_controller"] - before < 10_000


def test_a_cycle_of_blocked_actors_is_an_error(spawn, one, other):
    def block_on(*actors):
        return actors[0].run.call(block_on, *actors[1:]).get().item() if actors else "no deadlock"

    a, b = spawn(Counter, on=one), spawn(AsyncCounter, on=other)
    with pytest.raises(ActorError, match=r"deadlock: \w*counter waits for \w*counter waits for"):
        a.run.call_one(block_on, b, a).get(PATIENCE)
    with pytest.raises(ActorError, match="deadlock: counter waits for counter"):
        a.run.call_one(block_on, a).get(PATIENCE)
    assert a.run.call_one(block_on, b).get() == "no deadlock"


def test_a_long_wait_in_a_chain_is_no_deadlock(spawn, one, other):
    a, b = spawn(Counter, on=one), spawn(Counter, on=other)
    with Gate() as gate:
        call = a.run.call_one(lambda b, hold: b.run.call_one(hold).get(), b, gate.hold)
        gate.await_arrival()
        with pytest.raises(TimeoutError):
            call.get(timeout=0.7)
    assert call.get() is None


@pytest.mark.parametrize(("limit", "value"), [("MAILBOX_CALLS", 5), ("MAILBOX_BYTES", 100_000)])
def test_a_full_mailbox_holds_the_sender_up(spawn, one, monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    actor, sent = spawn(Counter, on=one), threading.Semaphore(0)

    def flood():
        for _ in range(20):
            actor.note.broadcast(bytes(30_000))
            sent.release()

    with ThreadPoolExecutor(1) as pool, Gate() as gate:
        actor.run.broadcast(gate.hold)
        pool.submit(flood)
        assert all(sent.acquire(timeout=PATIENCE) for _ in range(4))
        assert not sent.acquire(timeout=0.2)
    assert len(actor.notes.call_one().get()) == 20


def test_replies_can_be_sent_to_a_port(spawn, pair):
    actors, port = spawn(Counter, on=pair), regent.Port()
    regent.send(actors.rank, port=port)
    assert {port.recv().get(), port.recv().get()} == {0, 1}
    regent.send(actors.fail, ["boom"], port=port, selection="choose")
    with pytest.raises(ActorError, match=r"counter\.fail at dp=. failed: ValueError: boom"):
        port.recv().get()
    actors.slice(dp=0).run.broadcast(lambda port: [port.send(k) for k in range(50)], port)
    assert [port.recv().get() for _ in range(50)] == list(range(50))
    with pytest.raises(ActorError, match="only the original can receive"):
        actors.run.call(lambda port: port.recv(), port).get()
    actors.stop().get()
    regent.send(actors.rank, port=port, selection="choose")
    with pytest.raises(ActorError, match="was stopped"):
        port.recv().get()


def test_an_explicit_response_port_can_be_passed_on(spawn, one, other):
    class Front(Actor):
        @endpoint(explicit_response_port=True)
        def serve(self, port, back, value):
            if value == "raise":
                raise KeyError(value)
            if value != "never":
                back.run.broadcast(lambda port: port.send(value * 2), port)

    front, back = spawn(Front, on=one), spawn(Counter, on=other)
    never = front.serve.call_one(back, "never")
    assert front.serve.call_one(back, 21).get() == 42
    assert isinstance(front.serve.call_one(back, "raise").exception().original, KeyError)
    front.stop()
    with pytest.raises(ActorError, match="front was stopped"):
        never.get()


def test_output_arrives_labelled_before_the_reply(spawn, other, capsys):
    actor = spawn(Counter, on=other)
    for k in range(20):
        actor.run.call_one(print, k).get()
        assert capsys.readouterr().out == f"[dp=1, tp=1] {k}\n"


def test_actors_and_remote_functions_leave_each_others_random_numbers_alone(spawn, grid):
    import torch

    def draw():
        return torch.rand(()).item()

    def remote_draws():
        torch.manual_seed(0)
        with grid.activate():
            return everywhere(regent.remote(lambda: torch.rand(2))())

    before, actors = remote_draws(), spawn(Counter)
    assert len(set(actors.run.call(draw).get().values())) == 4
    assert remote_draws() == before
    assert len(set(actors.run.call(draw).get().values())) == 4
