"""Plain tensors that are written, or that need gradients, beside global ones."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import regent
from regent import S, errors

same = torch.testing.assert_close


def rows(tensor, mesh):
    return regent.distribute(tensor, mesh, dp=S(0))


def add_up(x):
    total = torch.ones(())
    total += x.sum()
    total *= x.mean()
    return total


def fill_rows(x):
    table = torch.zeros(3, 5, 3)
    table[0], table[2, 1:] = x, x[:4].exp()
    return table


def two_kinds_of_target(x):
    plain, remote = torch.ones(5, 3), x.detach().clone()
    torch._foreach_add_([plain, remote], [x.detach(), x.detach()])
    return plain.mul_(remote).mul_(x)


def running_statistics(x):
    mean, variance = torch.zeros(3), torch.ones(3)
    y = F.batch_norm(x, mean, variance, training=True)
    return torch.zeros(5, 3).copy_(y.sin() + mean + variance)


WRITES = {
    "a sum": add_up,
    "rows": fill_rows,
    "scatter": lambda x: torch.zeros(2, 3).scatter_add_(0, (x > 0).long(), x),
    "a mask": lambda x: torch.ones(5, 3).masked_fill_(x > 0, 2.0).mul_(x),
    "padding": lambda x: nn.utils.rnn.pad_sequence([x, x[:2]]) + torch.zeros(()),
    "out": lambda x: torch.neg(x.detach(), out=torch.empty(0)).add_(x.square()),
    "a list": two_kinds_of_target,
    "batch norm": running_statistics,
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_to_a_plain_tensor_fetches_and_is_differentiable(pair, name):
    def outcome(x):
        y = WRITES[name](x * 2)
        (first,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        first.sin().sum().backward()
        return y.detach(), first.detach(), x.grad

    x = torch.randn(5, 3, requires_grad=True)
    got = outcome(rows(x, pair))
    same(regent.gather(got), outcome(x), rtol=1e-4, atol=1e-4)
    assert regent.type_of(got[2]) == {"dp": S(0)}
    assert name == "padding" or type(got[0]) is torch.Tensor


def test_a_leaf_that_is_written_into_a_plain_tensor_gets_a_placed_gradient(pair):
    w = rows(torch.ones(4, requires_grad=True), pair)
    torch.zeros(4).copy_(w).backward(torch.arange(4.0))
    assert (regent.type_of(w.grad), w.grad.tolist()) == ({"dp": S(0)}, [0, 1, 2, 3])


def test_explain_lists_the_fetch_and_strict_refuses_it(pair):
    x, target = rows(torch.ones(4), pair), torch.zeros(4)
    with regent.explain() as report:
        target += x
    assert [(event.kind, event.bytes) for event in report] == [("fetch", 16)]
    with regent.strict(), pytest.raises(regent.RegentError, match="writes to a plain tensor"):
        target += x
    assert target.tolist() == [1] * 4


def test_plain_operands_get_plain_gradients(pair):
    def outcome(x):
        scale = torch.full((3,), 2.0, requires_grad=True)
        shift = torch.arange(6.0, requires_grad=True)
        for _ in range(2):
            ((x * scale + shift.view(2, 3)[1].exp()) * scale).sum().backward()
        return scale.grad, shift.grad

    x = torch.randn(5, 3)
    got = outcome(rows(x, pair))
    assert {type(grad) for grad in got} == {torch.Tensor}
    same(got, outcome(x))


@pytest.mark.parametrize("bias", [False, True])
def test_a_parameter_of_no_placed_module_names_parallelize(pair, bias):
    with pytest.raises(TypeError, match=r"regent\.parallelize"):
        nn.Linear(3, 1, bias=bias)(rows(torch.ones(4, 3), pair))


def test_per_rank_values_cannot_go_into_a_plain_tensor(pair):
    total = torch.zeros(())
    with pytest.raises(errors.PlainTensorError):
        total += pair.rank("dp")
    with pytest.raises(errors.PlainTensorError):
        pair.rank("dp") * total.requires_grad_()
