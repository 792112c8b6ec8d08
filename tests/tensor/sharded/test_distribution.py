"""What `distribute` and `gather` open, and the graphs and aliases that they keep."""

import collections
import copy
import dataclasses
import random
import types

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import regent
from regent import R, S

same = torch.testing.assert_close


def rows(obj, mesh):
    return regent.distribute(obj, mesh, dp=S(0))


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    x: torch.Tensor
    more: object = None


class Table(dict):
    pass


def test_containers_are_copied_and_scalars_stay_whole(pair):
    x, count = torch.ones(4), torch.tensor(3)
    inner = [Table(x=x), collections.UserDict(x=x), types.SimpleNamespace(x=x), (count, "text")]
    batch = rows(Batch(x, inner), pair)
    table, mapping, space, (scalar, text) = batch.more

    assert batch.x is table["x"] is mapping["x"] is space.x
    assert (regent.type_of(batch.x), regent.type_of(scalar)) == ({"dp": S(0)}, {"dp": R})
    assert (type(table), text, scalar.item()) == (Table, "text", 3)
    assert inner[0]["x"] is inner[1]["x"] is inner[2].x is x
    assert type(regent.gather(batch).more[2].x) is torch.Tensor


def test_a_gathered_module_runs_on_the_controller(pair):
    reference = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    reference[2].weight = reference[0].weight
    plan, x = {"0:output": {"dp": S(0)}}, torch.randn(6, 4)
    placed = regent.parallelize(copy.deepcopy(reference), pair, plan, "dp", data_parallel="dp")
    model = regent.gather(placed)

    assert {type(p) for p in model.parameters()} == {nn.Parameter}
    assert model[2].weight is model[0].weight
    assert type(model(x)) is torch.Tensor
    same(model(x), reference(x))
    same(regent.gather(regent.distribute(reference, pair)(x)), reference(x))
    assert isinstance(placed[0].weight, regent.RemoteTensor)
    assert type(reference[0].weight) is nn.Parameter


def test_gradients_cross_in_both_directions_twice_over(grid, pair):
    def outcome(there, elsewhere, back):
        torch.manual_seed(0)
        encoder, x = nn.Linear(4, 4), torch.randn(5, 4)
        loss = back(elsewhere(there(encoder(x)[:, 1:]).sin()).exp())[1:].square().sum()
        (first,) = torch.autograd.grad(loss, encoder.weight, create_graph=True)
        first.square().sum().backward()
        return first, encoder.weight.grad, encoder.bias.grad

    got = outcome(
        lambda x: rows(x, pair), lambda x: regent.distribute(x, grid, tp=S(1)), regent.gather
    )
    assert {type(grad) for grad in got} == {torch.Tensor}
    same(got, outcome(*[torch.clone] * 3), rtol=1e-4, atol=1e-4)


def test_leaves_are_copied_apart(pair):
    leaf = torch.ones(4, requires_grad=True)
    placed = rows(leaf, pair)
    placed.sum().backward()
    assert (leaf.grad, placed.is_leaf, regent.gather(placed).requires_grad) == (None, True, False)


def test_leaves_that_pytorch_makes_and_tangents_are_not_cut_off(pair):
    def outcome(there, back):
        def function(x):
            return back(there(x).sin().cumsum(0))

        x = torch.arange(4.0, requires_grad=True)
        checkpoint(function, x * 2, use_reentrant=True).sum().backward()
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(x + 1, x * 3))).tangent
        return x.grad, tangent, torch.autograd.functional.jacobian(function, x)

    same(outcome(lambda x: rows(x, pair), regent.gather), outcome(torch.clone, torch.clone))


def test_a_mesh_leaves_plain_batched_gradients_alone(pair):
    jacobian = torch.autograd.functional.jacobian(torch.sin, torch.zeros(2), vectorize=True)
    same(jacobian, torch.eye(2))


VIEWS = [
    lambda x: x.detach(),
    lambda x: x[:, :-1],
    lambda x: x[:, 1:],
    lambda x: x[:, 2],
    lambda x: x[1:3],
    lambda x: x.t(),
    lambda x: x.view(-1)[3::5],
]


@pytest.mark.parametrize("seed", range(8))
def test_writes_reach_every_alias(pair, seed):
    def outcome(there):
        chance, base = random.Random(seed), torch.arange(20.0).view(5, 4)
        views = there([view(base) for view in chance.choices(VIEWS, k=3)])
        for step in range(4):
            chance.choice(views)[chance.choice([slice(None), 1])].mul_(2).add_(step)
        return [view.tolist() for view in views]

    assert outcome(lambda views: rows(views, pair)) == outcome(list)
    assert outcome(lambda views: regent.gather(rows(views, pair))) == outcome(list)


def test_gather_keeps_views(pair):
    x = rows(torch.zeros(4, 3), pair)
    base, column, row = regent.gather([x, x[:, 1], x[2].expand(2, 3)])
    base += torch.arange(12.0).view(4, 3)
    assert (column.tolist(), row.tolist()) == ([1, 4, 7, 10], [[6, 7, 8]] * 2)


def test_shifted_windows_cost_no_communication(pair):
    tokens = torch.arange(20).view(4, 5)
    with regent.explain() as report:
        inputs, labels = rows((tokens[:, :-1], tokens[:, 1:]), pair)
        assert (labels - inputs).tolist() == [[1] * 4] * 4
    assert not report


def test_an_alias_with_a_graph_cannot_be_written(pair):
    y = torch.ones(4, 2, requires_grad=True) * 2
    base, _ = rows([y, y[:, 0]], pair)
    with pytest.raises(TypeError, match="alias"):
        base.mul_(2)
