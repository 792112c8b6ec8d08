"""An in-place reshape leaves earlier views, and their gradients, as one process does."""

import pytest
import torch
from torch.testing import assert_close

import regent
from regent import R, S

RESHAPES = {
    "t_": lambda t: t.t_(),
    "transpose_": lambda t: t.transpose_(0, 1),
    "swapaxes_": lambda t: t.swapaxes_(axis0=0, axis1=1),
    "unsqueeze_": lambda t: t.unsqueeze_(0),
    "squeeze_": lambda t: t.unsqueeze_(1).squeeze_(),
    "as_strided_": lambda t: t.as_strided_((3, 3), (1, 3)),
}


def weighted(*tensors):
    return sum((t * torch.arange(t.numel()).view(t.shape).cos()).sum() for t in tensors)


def same(threads, program, placement=R):
    w = torch.randn(3, 3, requires_grad=True)
    placed = regent.distribute(w, threads, dp=placement)
    got, wanted = program(placed), program(w)
    for results in got, wanted:
        weighted(*results).backward()
    assert_close(regent.gather((got, placed.grad)), (wanted, w.grad))


@pytest.mark.parametrize("placement", [R, S(0)])
@pytest.mark.parametrize("name", RESHAPES)
def test_a_base_is_reshaped_and_then_written(threads, name, placement):
    def program(w):
        base = w * 2
        row, column = base[0], base[:, 1]
        assert RESHAPES[name](base) is base
        row.mul_(w[2])
        base.add_(1).mul_(3)
        return base, row, column

    same(threads, program, placement)


def test_a_view_is_reshaped(threads):
    def program(w):
        base = w * 2
        corner = base[:2, :2]
        row = corner[0]
        corner.t_().mul_(w[1:, 1:])
        return base, corner, row

    same(threads, program, S(0))


@pytest.mark.parametrize("reshape", [lambda t: t.t_(), lambda t: t.resize_(9)])
def test_a_buffer_comes_to_need_a_gradient_through_an_earlier_view(threads, reshape):
    def program(w):
        base = torch.zeros_like(w)
        row = base[1]
        reshape(base)
        row.add_(w[0])
        return base, row

    same(threads, program)


def test_attributes_survive(threads):
    base = regent.distribute(torch.ones(2, 3, requires_grad=True), threads) * 2
    row, base.label = base[0], "kept"
    assert (base.t_().label, base.shape, row.shape) == ("kept", (3, 2), (3,))


def test_what_cannot_be_right_is_refused(threads):
    leaf = regent.distribute(torch.ones(2, 2, requires_grad=True), threads)
    base = leaf * 2
    views = leaf[0], base[0]
    with pytest.raises(RuntimeError, match="earlier views"), torch.no_grad():
        leaf.t_()
    with pytest.raises(RuntimeError, match="earlier views"):
        torch.ops.aten.t_(base)
    del views
    assert torch.ops.aten.t_(base) is base
