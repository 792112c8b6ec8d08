"""A write that changes a type leaves no alias and no gradient with a false one."""

import pytest
import torch

from regent import I, P, R, SpmdTypeError, V, spmd


def on_tp(tensor):
    return spmd.get_axis_local_type(tensor, "tp")


def loss_of(x):
    return spmd.convert(x.sum(), "dp", src=R, dst=P)


def test_views_of_a_gradient_keep_its_type_through_accumulation(typed):
    w = typed(4, grad=True, tp=I)
    loss_of(w * 2).backward()
    part = w.grad[:2]
    loss_of(w * 2).backward()
    assert spmd.get_axis_local_type(part, "dp") is P


def test_accumulation_cannot_falsify_a_cast_of_the_gradient(typed):
    w = typed(4, grad=True, tp=V)
    loss = spmd.reinterpret(loss_of(w * 2), "tp", src=V, dst=P)
    loss.backward(retain_graph=True)
    spmd.all_reduce(w.grad, "tp", src=V, dst=I, inplace=True)
    cast = spmd.convert(w.grad, "tp", src=I, dst=R)
    with pytest.raises(SpmdTypeError, match="a cast shares its memory"):
        loss.backward()
    assert (on_tp(w.grad), on_tp(cast)) == (I, R)


def test_a_sum_that_was_finished_behind_autograd_takes_no_seed(typed):
    x = typed(4, grad=True, dp=I, tp=P) * 2
    with torch.no_grad():
        spmd.all_reduce(x, "tp", dst=R, inplace=True)
    with pytest.raises(SpmdTypeError, match="behind autograd's back"):
        x.backward(typed(4, dp=I, tp=P))


@pytest.mark.parametrize("spelling", ["backward", "grad"])
def test_a_sum_that_was_finished_behind_autograd_gets_no_gradient(typed, spelling):
    w = typed(4, grad=True, tp=P)
    loss = loss_of(w * 2)
    with torch.no_grad():
        spmd.all_reduce(w, "tp", dst=R, inplace=True)
    with pytest.raises(SpmdTypeError, match="behind autograd's back"):
        loss.backward() if spelling == "backward" else torch.autograd.grad(loss, w)


def test_parameters_that_the_ranks_own_stay_theirs_when_they_are_averaged(typed):
    w = typed(4, grad=True, tp=V)
    loss = spmd.reinterpret(loss_of(w * 2), "tp", src=V, dst=P)
    with torch.no_grad():
        spmd.all_reduce(w, "tp", src=V, dst=R, inplace=True)
    loss.backward()
    assert on_tp(w) is on_tp(w.grad) is V


def test_one_foreach_write_to_several_views_leaves_the_widest_type(typed):
    v, r = typed(2, tp=V), typed(2)
    apart, flat = [torch.zeros(2, 2), torch.zeros(2, 2)], torch.zeros(2, 2)
    torch._foreach_copy_([apart[0][0], apart[1][1]], [v, r])
    torch._foreach_copy_([flat[0], flat[1]], [v, r])
    assert [on_tp(t) for t in (*apart, flat)] == [V, R, V]


def test_a_foreach_write_reads_what_its_earlier_positions_wrote(typed):
    a, b = typed(2), typed(2)
    torch._foreach_add_([a, b], [typed(2, tp=V), a])
    assert on_tp(b) is V


def test_autograd_notices_a_foreach_write(typed):
    w = typed(4, grad=True, tp=I)
    loss = loss_of(w.sin())
    with torch.no_grad():
        torch._foreach_add_([w], 1.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_sum_can_be_written_with_out(typed):
    p = typed(2, tp=P)
    assert on_tp(torch.add(p, p, out=torch.zeros(2))) is P


def test_a_declared_seed_types_the_gradients_of_an_undeclared_program(threads):
    with threads.activate():
        w = torch.ones(2, requires_grad=True)
        seed = spmd.assert_type(torch.ones(2), R)
        (gradient,) = torch.autograd.grad(w * 2, w, seed)
        assert on_tp(gradient) is on_tp(w) is V


def test_backward_from_an_undeclared_leaf_is_a_use_of_it(threads):
    with threads.activate():
        w = torch.ones(2, requires_grad=True)
        w.backward(torch.ones(2) * threads.rank("tp"))
        with pytest.raises(SpmdTypeError, match="it is Varying"):
            spmd.assert_type(w, R)


def test_a_view_of_a_written_parameter_does_not_upset_an_error_message(typed):
    w, p = typed(4, grad=True), typed(4, tp=P)
    view = w[:2]
    with torch.no_grad():
        view.add_(1)
    with pytest.raises(SpmdTypeError, match="Partial"):
        p.sin()


def test_terms_are_not_accumulated_into_a_gradient_that_came_to_vary(typed):
    w = typed(4, grad=True, tp=I)
    loss_of(w * 2).backward()
    spmd.all_reduce(w.grad, "dp", dst=R, inplace=True).mul_(typed(4, dp=V))
    with pytest.raises(SpmdTypeError, match="which is Varying"):
        loss_of(w * 2).backward()
