"""A function that returns its own backward is differentiable."""

import weakref

import pytest
import torch
from torch.testing import assert_close

import regent


@regent.grad_function
def scaled_exp(x, scale, *, shift=0.0):
    parts = {"result": (x * scale + shift).exp()}

    def backward(grad, x=x):
        inner = grad * parts["result"]
        return inner * scale, inner * x

    return parts["result"], backward


def test_gradients_are_right():
    x, scale = (torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradcheck(lambda *args: scaled_exp(*args, shift=1.0), (x, scale))


def test_it_works_on_remote_tensors_under_a_generator(pair):
    with pair.activate():
        x, scale = (torch.tensor([value], requires_grad=True) for value in (2.0, 3.0))
    found = list(regent.grad_generator(scaled_exp(x, scale).sum(), [x, scale]))
    assert_close(regent.inspect(torch.cat(found)), torch.tensor([3.0, 2.0]) * torch.tensor(6).exp())


def test_the_closures_tensors_are_freed_by_backward():
    x = torch.ones(2, requires_grad=True)
    y = scaled_exp(x, x)
    loss, memory = y.sum(), weakref.ref(y.untyped_storage())
    del y
    assert memory() is not None
    loss.backward()
    assert memory() is None


def test_a_write_to_one_of_the_closures_tensors_is_noticed():
    x, scale = torch.ones(2, requires_grad=True), torch.ones(2)
    loss = scaled_exp(x, scale).sum()
    scale.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_several_results_get_a_gradient_each():
    both = regent.grad_function(lambda x: ((x * 2, x * 3), lambda a, b: a * 2 + b * 3))
    x = torch.ones(1, requires_grad=True)
    both(x)[1].sum().backward()
    assert x.grad.item() == 3


def test_mistakes_are_named():
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(TypeError, match=r"must return \(result, backward\)"):
        regent.grad_function(lambda x: x * 2)(x)
    with pytest.raises(TypeError, match="passed by keyword"):
        scaled_exp(x, scale=x)
    with pytest.raises(RuntimeError, match="took 2 positional arguments, but its backward"):
        regent.grad_function(lambda x, n: (x * n, lambda grad: grad * n))(x, 2).sum().backward()
