"""A block's commands leave together, or not at all."""

import gc
import threading

import pytest
import torch

import regent
from regent import inspect


@pytest.fixture
def mesh(grid):
    with grid.activate():
        yield grid


def test_commands_leave_together_when_the_outermost_block_ends(mesh):
    def chain(x):
        for _ in range(1_000):
            x = x + 1
        return x

    x = chain(torch.ones(2))
    gc.collect()  # Or the frees of earlier tests' tensors may be a message.
    before = mesh.stats()
    with regent.coalescing():
        with regent.coalescing():
            x = chain(x)
        assert mesh.stats()["ops"] == before["ops"]
        x = chain(x)
    assert mesh.stats()["messages"] == before["messages"] + 1
    assert inspect(x).tolist() == [3_001] * 2


def test_a_fetch_inside_resolves_afterwards_and_cannot_be_waited_for(mesh):
    x = torch.ones(2) * 2
    with regent.coalescing():
        future = regent.fetch_shard(x)
        x.add_(1)
        with pytest.raises(RuntimeError, match=r"(?s)waits for a value.*future.result"):
            future.result()
    assert future.result().tolist() == [2, 2]


def test_an_exception_abandons_the_block(mesh):
    x, count, doomed = torch.ones(2) * 2, torch.tensor(5), torch.ones(3) * 2
    gc.collect()
    live, made = mesh.stats()["live_tensors"], []
    with pytest.raises(KeyError), regent.coalescing():
        x.add_(mesh.rank("dp")), count.add_(1)
        made += [x + 1, x[0], regent.fetch_shard(x)]
        del doomed
        raise KeyError

    assert made[0].dropped
    assert made[1].dropped
    with pytest.raises(regent.RegentError, match="never ran"):
        made[2].result()
    assert (x.sum().item(), count.item(), inspect(count)) == (4, 5, 5)
    assert regent.type_of(x)["dp"] is regent.R
    assert mesh.stats()["live_tensors"] == live - 1


def test_an_optimizer_can_step_inside(mesh):
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.Adam([weight], lr=0.5)
    with regent.coalescing():
        weight.sum().backward()
        optimizer.step()
    torch.testing.assert_close(inspect(weight), torch.full((2,), 0.5))


def test_another_thread_is_not_held_and_cannot_free_what_the_block_uses(mesh):
    box, seen = [torch.ones(2) * 2], []

    def meanwhile():
        box.clear()
        seen.append(inspect(mesh.rank("dp") + 1).item())

    with regent.coalescing():
        result = box[0] + 1
        thread = threading.Thread(target=meanwhile)
        thread.start(), thread.join()
    assert seen == [1]
    assert inspect(result).tolist() == [3, 3]


def test_a_worker_s_error_spoils_only_what_depends_on_it(mesh):
    with regent.coalescing():
        bad, good = torch.ones(2)[torch.tensor([5, 6])], torch.ones(2) + 1
    assert inspect(good).tolist() == [2, 2]
    with pytest.raises(regent.RemoteError, match="out of bounds"):
        inspect(bad)
