"""`grad_generator` checks seeds and types gradients, on plain and on remote tensors."""

import pytest

from regent import I, R, SpmdTypeError, V, grad_generator, spmd


@pytest.mark.parametrize("kind", [R, I, V])
def test_a_gradient_has_the_dual_type(typed, kind):
    weight = typed(2, grad=True, dp=I, tp=kind)
    h = weight * typed(2, dp=I, tp=I if kind is I else V)
    loss = h.sum() if kind is I else spmd.all_reduce(h.sum(), "tp", dst=I)
    found = [spmd.get_axis_local_type(grad, "tp") for grad in grad_generator(loss, [h, weight])]
    assert found == [I if kind is I else V, kind.backward_type()]


def test_a_loss_or_a_seed_of_the_wrong_type_is_refused(typed):
    weight = typed(2, grad=True, dp=I, tp=R)
    with pytest.raises(SpmdTypeError, match='loss that is I or P on axis "tp"'):
        grad_generator(weight.sum(), weight)
    with pytest.raises(SpmdTypeError, match="needs a gradient that is"):
        grad_generator(weight * 2, weight, typed(2, tp=R))
