"""A placed model moves when it is placed again."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import regent
from regent import R, S
from tests.parallel.placed import backward, plain

COLUMNS = {"0.weight": {"tp": S(1)}}
IDS = torch.tensor([1, 2, 2, 4, 0])


def tied():
    model = nn.Sequential(nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 5))
    model[2].weight = model[0].weight
    return model


def train(model, optimizer, ids, between=lambda ids: ids):
    """The model moves with a stepped optimizer, a gradient, and an output's graph alive."""
    backward(model(ids))
    optimizer.step()
    alive = model(ids)
    ids = between(ids)
    backward(model(ids))
    optimizer.step()
    del alive
    grads = [p.grad for p in model.parameters()]
    return plain((dict(model.state_dict()), grads, optimizer.state_dict()["state"]))


@pytest.mark.parametrize("where", ["same", "slice", "processes"])
def test_training_carries_on(threads, pair, where):
    reference = tied()
    model = regent.parallelize(copy.deepcopy(reference), threads, COLUMNS)
    mesh = {"same": threads, "slice": threads.slice(tp=1), "processes": pair}[where]
    optimizer = torch.optim.Adam(model.parameters())

    def move(ids):
        regent.parallelize(model, mesh, {"0.weight": {"dp": S(0)}})
        return regent.distribute(IDS, mesh, dp=S(0))

    got = train(model, optimizer, regent.distribute(IDS, threads, dp=S(0)), move)
    assert_close(
        got, train(reference, torch.optim.Adam(reference.parameters()), IDS), rtol=1e-4, atol=1e-4
    )
    weight = model[0].weight
    assert model[2].weight is weight
    for tensor in weight, weight.grad, optimizer.state[weight]["exp_avg"]:
        assert tensor.mesh == mesh
        assert regent.type_of(tensor) == dict.fromkeys(mesh.names, R) | {"dp": S(0)}


def test_the_old_mesh_may_close_afterwards(threads):
    with regent.local_proc_mesh(dp=2) as old:
        model, stranded = (regent.parallelize(nn.Linear(2, 2), old) for _ in range(2))
        optimizer = torch.optim.Adam(model.parameters())
        backward(model(torch.ones(2)))
        optimizer.step()
        regent.parallelize(model, threads)
    optimizer.step()
    assert model.weight.isfinite().all()
    with pytest.raises(regent.RegentError, match=r"weight is on .* closed or lost"):
        regent.parallelize(stranded, threads)


def test_an_optimizer_that_has_state_and_has_not_stepped(threads):
    model = regent.parallelize(nn.Linear(2, 2), threads)
    optimizer, before = torch.optim.Adagrad(model.parameters(), 0.5), plain(model.bias)
    regent.parallelize(model, threads.slice(dp=0))
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    assert_close(plain(model.bias), before - 0.5)


def test_the_same_placement_changes_nothing(threads):
    model = regent.parallelize(tied(), threads, COLUMNS)
    alias = model[0].weight.detach()
    regent.parallelize(model, threads, COLUMNS)
    alias.zero_()
    assert not model[0].weight.any()


def test_a_graph_from_before_the_first_placement_is_refused(threads):
    model = nn.Linear(2, 2)
    total = model.bias.sum()
    regent.parallelize(model, threads)
    with pytest.raises(RuntimeError, match="Run forward again"):
        total.backward()
