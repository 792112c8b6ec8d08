"""A bucket reads its gradients late, which must not show."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import regent
from regent import S


def _checkpointed(a, b, x):
    return (a + b) * checkpoint(lambda x: x * b, x, use_reentrant=True)


def _hooked(a, b, x):
    def scale(leaf):
        leaf.grad.mul_(3)

    b.register_post_accumulate_grad_hook(scale)
    return (a + b) * x


@pytest.mark.parametrize("program", [_checkpointed, _hooked])
def test_a_gradient_that_is_shared_and_then_written_arrives_as_it_was(pair, program):
    plain = [torch.arange(1.0, 5.0).mul(k).requires_grad_() for k in (1, 2, 3)]
    leaves = [regent.distribute(plain[0], pair), *regent.distribute(plain[1:], pair, dp=S(0))]
    for tensors in (plain, leaves):
        program(*tensors).sum().backward()
    torch.testing.assert_close(regent.gather([t.grad for t in leaves]), [t.grad for t in plain])


def test_a_leaf_that_was_reshaped_in_place_still_gets_its_gradient(pair):
    leaf = regent.distribute(torch.ones(4, 2, requires_grad=True), pair, dp=S(0))
    with torch.no_grad():
        leaf.t_()
    (leaf * torch.arange(4.0)).sum().backward()
    assert leaf.grad.tolist() == [[0, 1, 2, 3]] * 2
