"""Calls between hosts, here between two ends in one process."""

import os
import queue

import pytest

from regent._launch import keys
from regent._rpc import curve
from regent._rpc.buffers import Cargo
from regent._rpc.remote_connections import RemoteListener
from tests.launch.support import PATIENCE


class End:
    def __init__(self, key):
        self.events = queue.SimpleQueue()
        self.exchange = RemoteListener(key, "127.0.0.1", 0, self)

    def heard(self, wire, header, parts):
        self.events.put((wire, header, [*map(bytes, parts)]))

    def lost(self, wire):
        self.events.put((wire, "lost", None))


@pytest.fixture(scope="module")
def ends():
    key = curve.Key(keys.new_key())
    return End(key), End(key)


def test_messages_of_every_size_arrive_in_order_and_can_be_answered(ends):
    caller, callee = ends
    wire = caller.exchange.connect(callee.exchange.endpoint)
    sent = [[b"pickle", os.urandom(size), b""] for size in (5_000_000, 0, 100_000, 10, 1 << 20)]
    for number, (data, *buffers) in enumerate(sent):
        wire.send((number,), Cargo(data, [*map(memoryview, buffers)]))
    for number, parts in enumerate(sent):
        back, *message = callee.events.get(timeout=PATIENCE)
        assert message == [(number,), parts]
    back.send(("reply",), Cargo(b"done"))
    assert caller.events.get(timeout=PATIENCE) == (wire, ("reply",), [b"done"])


def test_a_caller_with_another_key_loses_its_wire(ends):
    stranger = End(curve.Key(keys.new_key()))
    wire = stranger.exchange.connect(ends[1].exchange.endpoint)
    wire.send((), Cargo(b""))
    assert stranger.events.get(timeout=PATIENCE) == (wire, "lost", None)
    assert ends[1].events.empty()
