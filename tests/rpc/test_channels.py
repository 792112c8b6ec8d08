import socket

import pytest

from regent._rpc.channels import Channel


@pytest.fixture
def ends():
    left, right = socket.socketpair()
    with left, right:
        left.setblocking(False)
        right.settimeout(60)
        yield Channel(left), Channel(right)


def test_frames_of_any_size_arrive_whole_and_in_order_without_blocking_the_sender(ends):
    sender, receiver = ends
    frames = [b"", b"a", bytes(range(256)) * 20_000, b"z"]

    assert [sender.send(frame) for frame in frames] == [True, True, False, False]
    received = []
    while len(received) < len(frames):
        received += receiver.receive()
        sender.flush()
    assert received == frames


def test_a_dead_peer_ends_reading_and_does_not_fail_writing(ends):
    survivor, dead = ends
    dead.socket.close()

    assert survivor.send(b"unheard")
    with pytest.raises(EOFError):
        survivor.receive()
