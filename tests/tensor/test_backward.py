"""Each step of backward runs on the mesh and the stream of its forward."""

import pytest
import torch
from torch.testing import assert_close

import regent
from regent import I, V, spmd


def by_backward(loss, leaf):
    loss.backward()
    return leaf.grad


ENTRIES = {
    "backward": by_backward,
    "grad": lambda loss, leaf: torch.autograd.grad(loss, leaf)[0],
    "generator": lambda loss, leaf: next(regent.grad_generator(loss, leaf)),
}
entries = pytest.mark.parametrize("differentiate", ENTRIES.values(), ids=ENTRIES)


class Noting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, log):
        ctx.log = log
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, used, unused):
        if isinstance(used, regent.RemoteTensor):
            ctx.log.append((regent.get_active_mesh(), regent.get_active_stream()))
        return used * torch.full(used.shape, 2.0) + unused * 3, None


def with_factories(x, log):
    """The backward of each of these starts from zeros or from a range."""
    x = Noting.apply(x, log)[0]
    return x * x.unbind()[0] + x.trace() + x.diagonal() + x.split(1)[1] + x[1:].cumprod(1)


def expected(data):
    x = torch.tensor(data, requires_grad=True)
    return torch.autograd.grad(with_factories(with_factories(x, []).sin(), []).sum(), x)[0]


DATA = [[0.1, 0.2], [0.3, 0.4]]


@entries
def test_backward_follows_a_transfer_to_another_mesh_and_stream(grid, differentiate):
    first, second, log = grid.slice(dp=0), grid.slice(dp=1), []
    main, side = regent.get_active_stream(), regent.Stream("side")
    with first.activate():
        x = torch.tensor(DATA, requires_grad=True)
        moved = with_factories(x, log).sin().to_mesh(second, stream=side)
    with side.activate():
        loss = with_factories(moved, log).sum()
    with grid.activate():
        grad = differentiate(loss, x)
        assert (regent.get_active_mesh(), regent.get_active_stream()) == (grid, main)

    assert log == [(second, side), (first, main)]
    assert (grad.mesh, grad.stream) == (first, main)
    assert_close(regent.inspect(grad), expected(DATA))


@entries
def test_backward_follows_a_borrow(pair, differentiate):
    main, side, log = regent.get_active_stream(), regent.Stream("side"), []
    with pair.activate():
        x = torch.tensor(DATA, requires_grad=True)
    alias, borrow = side.borrow(with_factories(x, log).sin())
    with borrow:
        with side.activate():
            loss = with_factories(alias, log).sum()
        grad = differentiate(loss, x)

    assert log == [(pair, side), (pair, main)]
    assert_close(regent.inspect(grad), expected(DATA))


@entries
def test_a_tensor_hook_makes_its_tensors_beside_its_gradient(grid, differentiate):
    first, second = grid.slice(dp=0), grid.slice(dp=1)
    with first.activate():
        x = torch.ones(2, requires_grad=True)
    h = x * 2
    for tensor in (x, h):
        tensor.register_hook(lambda grad: grad * torch.arange(2.0))
    moved = h.to_mesh(second)
    moved.register_hook(lambda grad: grad * torch.full((2,), 3.0))
    assert regent.inspect(differentiate(moved.sum(), x)).tolist() == [0, 6]


@entries
def test_a_typed_gradient_is_made_on_its_leafs_stream(threads, differentiate):
    side = regent.Stream("side")
    with threads.activate(), side.activate():
        x = spmd.assert_type(torch.ones(2, requires_grad=True), {"dp": I, "tp": V})
        loss = spmd.all_reduce((x * 3).sum(), "tp", dst=I)
    grad = differentiate(loss, x)
    assert (grad.stream, regent.type_of(grad)) == (side, {"dp": I, "tp": V})


@pytest.mark.parametrize("differentiate", [torch.autograd.grad, regent.grad_generator])
def test_typed_gradients_come_from_several_streams_at_once(threads, differentiate):
    streams, leaves, losses = [regent.Stream("a"), regent.Stream("b")], [], []
    for stream in streams:
        with threads.activate(), stream.activate():
            leaves.append(spmd.assert_type(torch.ones(2, requires_grad=True), {"dp": I, "tp": I}))
            losses.append((leaves[-1] * 3).sum())
    assert [grad.stream for grad in differentiate(losses, leaves)] == streams
