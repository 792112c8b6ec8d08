"""A remote custom function behaves as the function itself does in one process."""

import pytest
import torch
import torch.distributed as dist
from torch.autograd import Function
from torch.testing import assert_close

import regent
from regent import remote_autograd_function


class Scale(Function):
    """Saves an input, an intermediate, None and an attribute, and returns a plain value."""

    @staticmethod
    def forward(ctx, x, weight, factor):
        ctx.save_for_backward(weight, x * factor, None)
        ctx.factor = factor
        return torch.from_numpy(x.detach().numpy() * factor) * weight, "label"

    @staticmethod
    def backward(ctx, grad, label):
        weight, scaled, nothing = ctx.saved_tensors
        assert ctx.needs_input_grad == (True, False, False)
        assert (nothing, label) == (None, None)
        return grad * weight * ctx.factor + scaled, None, None


class Sort(Function):
    @staticmethod
    def forward(x, descending=True):
        return tuple(x.sort(descending=descending))

    @staticmethod
    def setup_context(ctx, inputs, output):
        assert inputs[1]
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(output[1])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx, grad, unused):
        assert unused is None
        return torch.zeros_like(grad).scatter(0, *ctx.saved_tensors, grad), None


class ExpInPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.exp_())
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


class Reverse(Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Product(Function):
    """Skips work by looking at ``requires_grad``, as many published kernels do."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b if a.requires_grad else None)
        return a * b

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return grad * b if a.requires_grad else None, grad * a if b.requires_grad else None


class Mixed(Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x):
        ctx.shape = x.shape
        return x[None] @ x[:, None]

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, grad):
        return (grad @ torch.ones(1, 1)).float().view(()).expand(ctx.shape)


class AllReduce(Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group, x = group, x.clone()
        dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone()
        dist.all_reduce(grad, group=ctx.group)
        return grad, None


def under_autocast(apply, x):
    with torch.autocast("cpu", torch.bfloat16):
        return apply(x)


@pytest.mark.parametrize(
    ("function", "call"),
    [
        (Scale, lambda apply, x: apply(x, x.detach() + 1, 3)[0]),
        (Sort, lambda apply, x: apply(x)[0]),
        (Sort, lambda apply, x: apply(x, descending=True)[0]),
        (ExpInPlace, lambda apply, x: apply(x / 4)),
        (Reverse, lambda apply, x: apply(x)),
        (Product, lambda apply, x: apply(x, x.detach() + 1)),
        (Product, lambda apply, x: apply(x, x)),
        (Mixed, under_autocast),
    ],
)
def test_values_and_gradients(pair, function, call):
    def run(apply, rank):
        x = (torch.tensor([1.0, 3.0, 2.0]) + rank).requires_grad_()
        y = call(apply, x)
        y.square().sum().backward()
        return y.detach(), x.grad

    twin = remote_autograd_function(function)
    for _ in range(2):
        result = regent.fetch_shards(run(twin.apply, pair.rank("dp"))).result()
        assert_close(result, [run(function.apply, rank) for rank in range(2)])


def test_plain_outputs_come_back(pair):
    x = pair.rank("dp").view(1).float()
    assert remote_autograd_function(Scale).apply(x, x, 2)[1] == "label"


def test_a_process_group_reaches_backward_and_later_calls_do_not_wait(pair):
    twin, group, waits = remote_autograd_function(AllReduce), pair.process_group("dp"), []
    for _ in range(2):
        x, before = pair.rank("dp").float().requires_grad_(), pair.stats()["round_trips"]
        (twin.apply(x, group) * (pair.rank("dp") + 2)).backward()
        waits.append(pair.stats()["round_trips"] - before)
        assert x.grad.item() == 5
    assert waits == [2, 0]


def test_overwriting_a_saved_tensor_is_noticed(pair):
    x = pair.rank("dp").view(1).float().requires_grad_()
    weight = x.detach() + 1
    y, _ = remote_autograd_function(Scale).apply(x, weight, 2)
    weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_second_derivative_is_refused(pair):
    x = pair.rank("dp").float().requires_grad_()
    y = remote_autograd_function(Reverse).apply(x).square()
    (slope,) = torch.autograd.grad(y, x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        slope.backward()


def test_only_functions_are_accepted():
    with pytest.raises(TypeError, match="subclass of"):
        remote_autograd_function(torch.relu)


def test_a_gradient_penalty_is_not_taken_for_a_constant(pair):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad * 2)

    with pair.activate():
        x = torch.ones(2, requires_grad=True)
        functions = [
            regent.remote_autograd_function(Double).apply,
            regent.grad_function(lambda x: (x * x, lambda grad: 2 * x * grad)),
            regent.OpaqueModule(torch.nn.Tanh),
        ]
        for function in functions:
            loss = function(x).sum()
            (grad,) = torch.autograd.grad(loss, x, create_graph=True)
            with pytest.raises(RuntimeError, match="differentiate twice"):
                (loss + grad.square().sum()).backward()
