"""Collectives and transfers through NCCL."""

import os
import signal

import pytest
import torch

import regent


def numbered(mesh, *shape):
    """A remote tensor that differs by rank, and the plain stack of all ranks' values."""
    whole = torch.randint(1, 5, (mesh.size(), *shape)).float()
    return torch.index_select(whole, 0, mesh.rank("dp").view(1))[0].to(mesh.device), whole


def stacked(tensor):
    return torch.stack(regent.fetch_shards(tensor).result())


@pytest.mark.parametrize(
    ("reduction", "fold"),
    [("sum", torch.sum), ("avg", torch.mean), ("product", torch.prod), ("max", torch.amax)],
)
def test_all_reduce_and_reduce_scatter(gpus, reduction, fold):
    x, whole = numbered(gpus, gpus.size(), 3)
    expected = fold(whole, 0)

    torch.testing.assert_close(stacked(x.reduce("dp", reduction)), expected.expand_as(whole))
    torch.testing.assert_close(stacked(x.reduce("dp", reduction, scatter=True)), expected)


def test_all_gather_and_all_to_all(gpus):
    x, whole = numbered(gpus, gpus.size(), 3)

    assert x.reduce("dp", "stack").tolist() == whole.tolist()
    assert torch.equal(stacked(x.reduce("dp", "stack", scatter=True)), whole.transpose(0, 1))


def test_gradients_flow_through_a_collective(gpus):
    x, _ = numbered(gpus, 3)
    weight, weights = numbered(gpus, 3)
    (x.requires_grad_().reduce("dp") * weight).sum().backward()

    assert x.grad.tolist() == weights.sum(0).tolist()


def test_a_remote_function_gets_a_working_process_group(gpus):
    @regent.remote
    def total(t, group):
        t = t.clone()
        torch.distributed.all_reduce(t, group=group)
        return t

    x, whole = numbered(gpus, 3)
    assert total(x, gpus.process_group("dp")).tolist() == whole.sum(0).tolist()


def test_send_broadcast_and_ring(gpus):
    x, whole = numbered(gpus, 3)

    assert x.slice_mesh(dp=0).to_mesh(gpus.slice(dp=1)).tolist() == whole[0].tolist()
    assert torch.equal(stacked(x.slice_mesh(dp=1).to_mesh(gpus)), whole[1].expand_as(whole))
    assert torch.equal(stacked(x.to_mesh(gpus.rotate(dp=1))), whole)


def test_an_exception_on_one_rank_before_a_collective_hangs_nobody(gpus):
    @regent.remote(propagate=lambda t, mesh: t.clone())
    def fail_on_first_rank(t, mesh):
        if mesh.rank("dp") == 0:
            raise ValueError("bad batch")
        return t.clone()

    x, whole = numbered(gpus, 3)
    with pytest.raises(regent.RemoteError, match="bad batch"):
        fail_on_first_rank(x, gpus).reduce("dp").tolist()
    assert x.reduce("dp").tolist() == whole.sum(0).tolist()


def test_a_killed_worker_is_reported(start):
    with start(dp=2) as mesh:
        x, whole = numbered(mesh, 3)
        assert x.reduce("dp").tolist() == whole.sum(0).tolist()
        os.kill(mesh.pids[-1], signal.SIGKILL)
        with pytest.raises(regent.WorkerLostError, match="SIGKILL"):
            stacked(x.reduce("dp"))
