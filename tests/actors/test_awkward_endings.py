"""Waits that are given up, loops that are disturbed, and cycles that take a detour."""

import asyncio
import functools
import sys
import threading

import pytest

import regent
from regent import Actor, ActorError, endpoint
from regent._common import limits
from tests.actors.cast import AsyncCounter, Counter

SOON = 15


def test_a_recv_that_timed_out_takes_no_value():
    port = regent.Port()
    with pytest.raises(TimeoutError):
        (early := port.recv()).result(0)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(port.recv(), 0.01))
    port.send(1)
    port.send(2)
    assert port.recv().result(SOON) == 1
    assert early.result(SOON) == 2


def test_a_recv_that_is_cancelled_as_its_value_arrives_gives_it_back():
    async def main():
        port = regent.Port()
        task = asyncio.ensure_future(first := port.recv())
        await asyncio.sleep(0)
        port.send(1)
        (later := regent.Port()).send(None)
        later.recv().result(SOON)
        assert first.done()
        task.cancel()
        await asyncio.wait([task])
        return port.recv().result(SOON)

    assert asyncio.run(main()) == 1


@pytest.mark.parametrize("how", ["exit", "cancel", "stop"])
def test_an_endpoint_cannot_break_its_event_loop(spawn, one, how):
    async def disturb():
        async def leave():
            sys.exit(3)

        if how == "exit":
            await asyncio.gather(leave())
        elif how == "stop":
            asyncio.get_running_loop().stop()
        else:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            await asyncio.gather(*(t for t in others if t.cancel()), return_exceptions=True)

    actor = spawn(AsyncCounter, on=one)
    call, later = actor.run.call_one(disturb), actor.add.call_one(0)
    assert (call.exception(SOON) is not None) == (how == "exit")
    later.exception(SOON)
    assert actor.add.call_one().result(SOON) == 1


def test_stop_does_not_wait_for_a_cancelled_endpoints_thread(spawn, one):
    actor, gate = spawn(AsyncCounter, on=one), regent.Port()

    async def block(gate):
        gate.send(release := regent.Port())
        await asyncio.to_thread(release.recv().result)

    call = actor.run.call_one(block, gate)
    release = gate.recv().result(SOON)
    try:
        actor.stop(drain=False).result(SOON)
    finally:
        release.send(None)
    assert "was stopped" in str(call.exception(SOON))


def test_an_async_endpoint_may_have_a_plain_decorator(spawn, one):
    def logged(method):
        return functools.wraps(method)(lambda *args: method(*args))

    class Decorated(Actor):
        @endpoint
        @logged
        async def double(self, value):
            return 2 * value

    assert spawn(Decorated, on=one).double.call_one(2).result(SOON) == 4


@pytest.mark.parametrize("how", ["stream", "stop", "await"])
def test_a_cycle_is_found_through_any_wait(spawn, one, other, how):
    first = spawn(Counter, on=one)
    second = spawn(AsyncCounter if how == "await" else Counter, on=other)

    def start():
        if how == "await":
            return second.ask.call_one(first, "add").result()
        if how == "stream":
            return list(second.run.stream(lambda: first.add.call_one().result()))
        back = second.run.call_one(lambda: first.add.call_one().result())
        second.stop().result()
        return back.result()

    assert "deadlock" in str(first.run.call_one(start).exception(SOON))


def test_a_cycle_is_found_through_a_restart(spawn, one, other):
    def start(me, mesh):
        child, port = mesh.spawn("child", Counter), regent.Port()
        back = child.run.call_one(lambda: (port.send(None), me.add.call_one().result()))
        port.recv().result()
        child.restart().result()
        return back.result()

    owner = spawn(Counter, on=one)
    assert "deadlock" in str(owner.run.call_one(start, owner, other).exception(SOON))


def test_a_response_port_answers_at_once_and_leaves_nothing(spawn, one):
    class Replier(Actor):
        @endpoint(explicit_response_port=True)
        def reply(self, port, sends, raises):
            if sends:
                port.send("first")
            if raises:
                raise ValueError("second")

        @endpoint
        def ports(self):
            from regent._actors.node import here

            here.soon((swept := threading.Event()).set)
            swept.wait()
            return sum(name.startswith("port-") for name in list(here.targets))

    actor = spawn(Replier, on=one)
    before = actor.ports.call_one().result(SOON)
    for _ in range(10):
        assert isinstance(actor.reply.call_one(False, True).exception(SOON), ActorError)
    assert actor.ports.call_one().result(SOON) <= before
    calls = [actor.reply.call_one(True, raises) for raises in (True, False, False)]
    actor.stop()
    assert [call.result(SOON) for call in calls] == ["first"] * 3


def test_a_supervisor_that_exits_has_not_dealt_with_the_failure(spawn, one, other, failures):
    class Owner(Actor):
        def __init__(self, mesh):
            mesh.spawn("child", Counter).fail.broadcast()

        def __supervise__(self, failure):
            sys.exit(1)

    spawn(Owner, other, on=one)
    assert "then raised SystemExit" in str(failures.get(timeout=SOON))


def test_a_handler_cannot_be_async():
    async def handler(failure):
        return False

    with pytest.raises(TypeError, match="async"), regent.supervise(handler):
        pass


def test_an_endpoint_hides_a_property(spawn, one):
    class Named(Actor):
        @endpoint
        def names(self):
            return "mine"

        @endpoint
        def sizes(self):
            return "mine"

    actor = spawn(Named, on=one)
    assert actor.names.call_one().result(SOON) == actor.sizes.call_one().result(SOON) == "mine"


def test_a_full_port_does_not_hold_up_a_stop(spawn, threads, monkeypatch):
    monkeypatch.setattr(limits, "MAILBOX_CALLS", 3)
    monkeypatch.setattr(limits, "CANCEL_SECONDS", 0.0)
    actor, port = spawn(Counter, on=threads.slice(dp=0, tp=0)), regent.Port()
    call = actor.run.call_one(lambda: [port.send(i) for i in range(4)])
    actor.stop().result(SOON)
    assert "this port is full" in str(call.exception(SOON))
