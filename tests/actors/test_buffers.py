"""Handles to memory in other processes."""

import os
import random
import signal

import numpy as np
import pytest
import torch

import regent
from regent import RemoteBuffer, S, endpoint
from tests.actors.cast import Counter
from tests.launch.support import PATIENCE, Gate, fail_on


class Owner(Counter):
    @endpoint
    def lend(self, make):
        self.data = make()
        return RemoteBuffer(self.data)

    @endpoint
    def change(self, function):
        return function(self.data)


def test_a_buffer_is_live_and_needs_no_endpoint(spawn, one):
    owner = spawn(Owner, on=one)
    buffer = owner.lend.call_one(lambda: torch.nn.Parameter(torch.zeros(2, 3))).get()
    assert (buffer.shape, buffer.dtype) == ((2, 3), torch.float32)
    owner.change.call_one(lambda data: data.detach().add_(1)).get()
    with Gate() as gate:
        owner.run.broadcast(gate.hold)
        gate.await_arrival()
        buffer.write(torch.tensor([5.0, 6.0]), offset=2).get(PATIENCE)
        assert buffer.read().get(PATIENCE).tolist() == [[1, 1, 5], [6, 1, 1]]
    assert owner.change.call_one(lambda data: data.sum().item()).get() == 15


MAKERS = {
    "strided": lambda: torch.arange(400).view(4, 10, 10)[1:, ::2, 3:7].permute(2, 0, 1),
    "bfloat16": lambda: torch.arange(60.0).bfloat16()[5:],
    "scalar": lambda: torch.tensor(3.0),
    "array": lambda: np.arange(60, dtype=np.int16).reshape(3, 4, 5).T,
}


@pytest.mark.parametrize("kind", MAKERS)
def test_random_reads_and_writes_match_a_local_copy(spawn, one, kind):
    owner, draw = spawn(Owner, on=one), random.Random(0)
    buffer, local = owner.lend.call_one(MAKERS[kind]).get(), MAKERS[kind]()
    for step in range(40):
        index = tuple(
            draw.choice([draw.randrange(-n, n), slice(draw.randrange(n), None), slice(None)])
            for n in local.shape[: draw.randint(0, local.ndim)]
        )
        part, view = buffer[index], local[(*index, ...)]
        flat = view.reshape(-1) * 1
        start, stop = sorted(draw.randint(0, len(flat)) for _ in range(2))
        assert part.shape == tuple(view.shape)
        assert (
            part.read_into(flat[start:stop] * 0, start).get().tolist() == flat[start:stop].tolist()
        )
        flat[start:stop] = step
        part.write(flat[start:stop], start).get()
        view[...] = flat.reshape(view.shape)
    assert owner.change.call_one(lambda data: data.tolist()).get() == local.tolist()


def test_bad_requests_are_refused_and_change_nothing():
    data = torch.arange(6.0)
    buffer = RemoteBuffer(data)
    for offset in (-1, 4):
        with pytest.raises(ValueError, match=rf"cannot read 3 elements at offset {offset}.* has 6"):
            buffer.read_into(torch.empty(3), offset)
        with pytest.raises(ValueError, match="cannot write 3 elements"):
            buffer.write(torch.empty(3), offset)
    with pytest.raises(TypeError, match=r"holds torch\.float32, and this data is torch\.int64"):
        buffer.write(torch.arange(6))
    with pytest.raises(TypeError, match="tensor or a NumPy array"):
        RemoteBuffer([1, 2])
    with pytest.raises(IndexError):
        buffer[6]
    with pytest.raises(ValueError, match="no step"):
        buffer[::2]
    assert buffer.read_into(torch.empty(3, 2).t()).get().tolist() == [[0, 1, 2], [3, 4, 5]]
    buffer.drop().get()


@pytest.mark.parametrize(
    ("shape", "offset"),
    [((4, 2), None), ((3, 4), None), ((2, 3), None), ((6,), None), ((3, 4), 0), ((2, 3), 1)],
)
def test_data_of_another_shape_is_refused(shape, offset):
    with RemoteBuffer(torch.arange(12).view(4, 3)) as buffer:
        for copy in (buffer.read_into, buffer.write):
            with pytest.raises(ValueError, match=r"data of shape .*int64\[4, 3\]"):
                copy(torch.zeros(shape, dtype=torch.int64), offset)
        assert buffer.read_into(torch.tensor([[0, 0, 0]]), 3).get().tolist() == [[3, 4, 5]]


def test_a_handle_is_revoked_by_any_holder_or_with_its_actor(spawn, one, other):
    owner, holder = spawn(Owner, on=one), spawn(Counter, on=other)
    first, second = (owner.lend.call_one(lambda: torch.ones(2)).get() for _ in range(2))
    holder.run.call_one(lambda buffer: buffer.drop().get(), first).get()
    assert second.read().get().tolist() == [1, 1]
    owner.stop().get()
    for future in (first.read(), first.write(torch.ones(2)), second.read()):
        with pytest.raises(ValueError, match="was dropped"):
            future.get()


def test_a_buffer_in_a_dead_process_is_an_error(grid, failures):
    with regent.proc_mesh(k=1, device="cpu") as mesh:
        buffer = mesh.spawn("owner", Owner).lend.call_one(lambda: torch.ones(2)).get()
        os.kill(mesh.pids[0], signal.SIGKILL)
        failures.get(timeout=PATIENCE)
        assert isinstance(buffer.read().exception(PATIENCE), regent.WorkerLostError)


@pytest.mark.parametrize(
    "placements",
    [{}, {"dp": S(0)}, {"dp": S(1), "tp": S(0)}, {"tp": S(0), "dp": S(0)}, {"tp": S(1, groups=3)}],
)
def test_a_global_tensor_is_read_from_its_pieces(grid, placements):
    whole = torch.randn(3, 15)
    tensor = regent.distribute(whole, grid, **placements)
    with RemoteBuffer(tensor) as buffer:
        tensor.zero_()
        assert torch.equal(buffer.read().get(), whole)
        assert torch.equal(buffer[1:, 4:11].read().get(), whole[1:, 4:11])
        assert torch.equal(buffer.read_into(torch.empty(20), 7).get(), whole.view(-1)[7:27])
        with pytest.raises(ValueError, match="read-only"):
            buffer.write(whole)


def test_a_per_rank_tensor_gains_the_dimensions_of_its_mesh(grid):
    with RemoteBuffer(grid.rank()) as buffer:
        assert buffer.read().get().tolist() == [[0, 1], [2, 3]]
        assert buffer[1, 0].read().get().item() == 2
    with pytest.raises(regent.RemoteError, match="injected"):
        RemoteBuffer(fail_on(grid.rank(), grid, dp=0, tp=1))


def test_weights_go_from_three_ranks_to_two_and_nobody_holds_them_all(spawn, grid, pair):
    """The handle passes through a third actor, and the data through neither it nor the script."""

    def read_own_half(buffer):
        half = buffer[:, 500 * (rank := regent.current_rank().rank) : 500 * (rank + 1)]
        return half.read().get().double().sum().item()

    generators, broker = spawn(Counter, on=pair), spawn(Counter, on=grid.slice(dp=0, tp=1))
    with regent.proc_mesh(fsdp=3, device="cpu") as trainer:
        whole = torch.randn(1000, 1000)
        weight = regent.distribute(whole, trainer, fsdp=S(0))
        before = [mesh.stats()["bytes_via_controller"] for mesh in (trainer, grid)]
        with RemoteBuffer(weight) as buffer:
            sums = broker.run.call_one(lambda: generators.run.call(read_own_half, buffer).get())
            expected = [half.double().sum().item() for half in whole.chunk(2, 1)]
            assert sums.get().values() == pytest.approx(expected)
        after = [mesh.stats()["bytes_via_controller"] for mesh in (trainer, grid)]
        assert sum(after) - sum(before) < 20_000
