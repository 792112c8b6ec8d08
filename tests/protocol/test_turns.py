"""On GPUs, every rank launches the collectives of all its streams in program order."""

import pytest
import torch

import regent
from regent._protocol.stream_order import Turns
from tests.launch.support import PATIENCE, Gate, everywhere, hold_rank


def test_a_batch_follows_the_latest_of_each_other_stream_that_shares_a_worker():
    turns, unfinished = Turns(), range(10)
    turns.take(1, 0, 0b0011, 0, unfinished)
    assert turns.take(2, 0, 0b0011, 0, unfinished) == ()
    assert turns.take(3, 1, 0b1100, 1, unfinished) == ()
    assert turns.take(4, 2, 0b0110, 2, unfinished) == ((0, 2, 0b0011), (1, 3, 0b1100))


def test_a_finished_batch_is_forgotten():
    turns = Turns()
    turns.take(1, 0, 0b11, 0, ())
    assert turns.take(2, 1, 0b11, 1, unfinished=[2]) == ()


def test_collectives_wait_their_turn_and_compute_does_not():
    """The controller is told that these workers have GPUs. They run the same code on threads."""
    side, third = regent.Stream("side"), regent.Stream("third")

    @regent.compile
    def across_streams(x):
        alias, borrow = side.borrow(x.reduce("dp", "max"))
        with borrow, side.activate():
            return alias.reduce("dp", "min")

    with regent.local_proc_mesh(dp=2) as mesh:
        mesh._place.route.worker_groups[0].device = "cuda"
        with Gate() as gate:
            with side.activate():
                hold_rank(gate, mesh, dp=1)
                first = mesh.rank().reduce("dp")
            second = regent.fetch_shard((mesh.rank() * 10).reduce("dp"))
            with third.activate():
                assert everywhere(mesh.rank() + 1) == [1, 2]
            gate.await_arrival()
            with pytest.raises(TimeoutError):
                second.result(0.3)
        assert second.result(PATIENCE) == 10 and everywhere(first) == [1, 1]
        results = [across_streams(mesh.rank() + torch.tensor(step)) for step in range(4)]
        assert [everywhere(result)[0] for result in results] == [1, 2, 3, 4]


def test_a_batch_waits_for_other_streams_only_if_their_flags_differ():
    turns, unfinished = Turns(), {1, 2, 3, 4}
    assert turns.take(1, 0, 0b11, "default", unfinished) == ()
    assert turns.take(2, 1, 0b11, "default", unfinished) == ()
    assert turns.take(3, 1, 0b01, "tf32", unfinished) == ((0, 1, 0b11),)
    assert turns.take(4, 0, 0b10, "default", unfinished) == ()
    assert turns.take(5, 0, 0b11, "default", unfinished) == ((1, 3, 0b01),)
    assert turns.take(6, 0, 0b11, "default", {5}) == ()
