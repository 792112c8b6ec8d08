"""Calls between hosts, here between two ends in one process."""

import os
import queue

import pytest

from regent._launch import keys
from regent._rpc import zeromq
from regent._rpc.message import Message
from regent._rpc.remote_connections import CurveTransport
from tests.launch.support import PATIENCE


class End:
    def __init__(self, key):
        self.events = queue.SimpleQueue()
        self.transport = CurveTransport(key, "127.0.0.1", 0, self)

    def on_message(self, connection, header, parts):
        self.events.put((connection, header, [*map(bytes, parts)]))

    def on_disconnect(self, connection):
        self.events.put((connection, "lost", None))


@pytest.fixture(scope="module")
def ends():
    key = zeromq.Key(keys.new_key())
    return End(key), End(key)


def test_messages_of_every_size_arrive_in_order_and_can_be_answered(ends):
    caller, callee = ends
    connection = caller.transport.connect(callee.transport.server.address)
    sent = [[b"pickle", os.urandom(size), b""] for size in (5_000_000, 0, 100_000, 10, 1 << 20)]
    for number, (data, *buffers) in enumerate(sent):
        connection.send((number,), Message(data, [*map(memoryview, buffers)]))
    for number, parts in enumerate(sent):
        back, *message = callee.events.get(timeout=PATIENCE)
        assert message == [(number,), parts]
    back.send(("reply",), Message(b"done"))
    assert caller.events.get(timeout=PATIENCE) == (connection, ("reply",), [b"done"])


def test_a_caller_with_another_key_loses_its_connection(ends):
    stranger = End(zeromq.Key(keys.new_key()))
    connection = stranger.transport.connect(ends[1].transport.server.address)
    connection.send((), Message(b""))
    assert stranger.events.get(timeout=PATIENCE) == (connection, "lost", None)
    assert ends[1].events.empty()
