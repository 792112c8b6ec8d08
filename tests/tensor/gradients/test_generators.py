"""Gradients come one at a time, and are those of `torch.autograd.grad`."""

import contextlib
import copy
import itertools
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import regent
from regent import S, grad_generator


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x, x * 3

    @staticmethod
    def backward(ctx, first, second):
        return 2 * ctx.saved_tensors[0] * first + 3 * second


def chain(a, b, c):
    h = (a @ b).tanh()
    return [(h @ c).sum()], [a, b, c, h]


def several_roots(a, b, c):
    h = a * b
    return [h.sum(), (h * c).sin(), h, c], [h, a, c]


def several_outputs(a, b, c):
    top, middle, bottom = (a * b).unbind()
    return [(top * bottom).sum()], [top, middle, a, c]


def broadcasting(a, b, c):
    row = b[0]
    return [(a + row + c.sum(1, keepdim=True)).exp().sum()], [row, b, c]


def repeated(a, b, c):
    return [(a * a + b).sum()], [a, b, a]


def one_gradient_for_two(a, b, c):
    return [((a + b.sin()) * c).sum()], [a, b]


def hooked(a, b, c):
    h = a * b
    h.register_hook(lambda grad: grad * grad)
    a.register_hook(lambda grad: grad.clamp(max=0.5))
    return [(h * c + h * a).sum()], [h, a, c]


def hooked_then_written(a, b, c):
    h = a + b
    h.register_hook(lambda grad: grad * 2)
    return [(h.mul_(3) * c).sum()], [h, a, c]


def custom(a, b, c):
    square, _ = Pair.apply(a * b)
    return [(square * c).sum()], [a, square, c]


def checkpointed(a, b, c):
    h = checkpoint(lambda x: ((x @ b).sin() @ c).cos(), a, use_reentrant=False)
    return [h.sum()], [a, b, c]


GRAPHS = [chain, several_roots, several_outputs, broadcasting, repeated, hooked]
GRAPHS += [one_gradient_for_two, hooked_then_written, custom, checkpointed]


def leaves(place=torch.clone):
    generator = torch.Generator().manual_seed(0)
    data = torch.randn(3, 3, 3, dtype=torch.float64, generator=generator)
    return [place(each).requires_grad_() for each in data]


def seeds_for(roots):
    return [root.detach().cos() if root.dim() else None for root in roots]


def expected_of(graph):
    roots, targets = graph(*leaves())
    return torch.autograd.grad(roots, targets, seeds_for(roots), allow_unused=True)


def backward_threads():
    return [thread for thread in threading.enumerate() if thread.name == "regent-backward"]


@pytest.mark.parametrize("graph", GRAPHS)
def test_every_order_gives_autograds_values_though_each_is_overwritten(graph):
    expected = expected_of(graph)
    for order in itertools.permutations(range(len(expected))):
        roots, targets = graph(*leaves())
        gradients = grad_generator(roots, [targets[at] for at in order], seeds_for(roots))
        for at, grad in zip(order, gradients, strict=True):
            assert_close(grad, expected[at])
            if grad is not None:
                grad.fill_(torch.nan)
        assert all(target.grad is None for target in targets if target.is_leaf)


@pytest.mark.parametrize("view", ["local", "global"])
@pytest.mark.parametrize("graph", GRAPHS)
def test_remote_tensors_give_autograds_values(grid, graph, view):
    def place(tensor):
        if view == "global":
            return regent.distribute(tensor.clone(), grid, dp=S(0))
        with grid.activate():
            return torch.tensor(tensor.tolist(), dtype=tensor.dtype)

    roots, targets = graph(*leaves(place))
    gradients = grad_generator(roots, targets, seeds_for(roots))
    for grad, expected in zip(gradients, expected_of(graph), strict=True):
        read = regent.gather if view == "global" else regent.inspect
        assert_close(None if grad is None else read(grad), expected)
        if grad is not None:
            grad.zero_()


def noting(log, name, tensor):
    tensor.grad_fn.register_prehook(lambda grads: log.append(name))
    return tensor


def test_each_gradient_runs_only_the_steps_that_it_needs_and_none_twice():
    a, b, c = leaves()
    log = []
    left = noting(log, "left", noting(log, "under left", a.sin()).exp())
    right = noting(log, "right", b.cos())
    loss = noting(log, "top", left * right * noting(log, "unwanted", c.tan())).sum()
    gradients = grad_generator(loss, [left, a, b])

    assert log == []
    for steps in (["top"], ["left", "under left"], ["right"]):
        next(gradients)
        assert log == steps
        log.clear()


def test_a_checkpointed_region_is_recomputed_once():
    a, b, c = leaves()
    calls = []
    loss = checkpoint(
        lambda: calls.append(1) or ((a @ b).sin() @ c).sin().sum(), use_reentrant=False
    )
    list(grad_generator(loss, [c, b, a]))
    assert len(calls) == 2


def test_saved_tensors_and_yielded_gradients_are_freed_on_the_way():
    a, b, c = leaves()
    lower = a.exp()
    upper = (lower @ b).exp()
    loss = (upper @ c).sum()
    saved = [weakref.ref(each.untyped_storage()) for each in (lower, upper)]
    del lower, upper
    gradients = grad_generator(loss, [c, b, a])

    first = weakref.ref(next(gradients).untyped_storage())
    assert [each() is None for each in saved] == [False, False]
    next(gradients)
    assert [each() is None for each in (*saved, first)] == [False, True, True]


def test_backward_can_go_on_from_a_target():
    a, b, c = leaves()
    h = (a @ b).tanh()
    (grad,) = grad_generator((h @ c).sum(), h)
    h.backward(grad)
    assert_close(a.grad, expected_of(chain)[0])


def test_another_backward_in_a_pause_or_in_a_hook_is_not_mistaken_for_this_one():
    a, b, c = leaves()

    def other(grad=None):
        with torch.enable_grad():
            assert_close(torch.autograd.grad((a * 7).sum(), a)[0], torch.full_like(a, 7))

    (loss,), (*_, h) = chain(a, b, c)
    h.register_hook(other)
    gradients = grad_generator(loss, [c, a])
    next(gradients)
    other()
    assert_close(next(gradients), expected_of(chain)[0])


def test_an_abandoned_generator_leaves_no_thread_and_no_hook():
    a, b, c = leaves()
    gradients = grad_generator(chain(a, b, c)[0], [c, a])
    next(gradients)
    del gradients

    assert backward_threads() == []
    assert_close(torch.autograd.grad(chain(a, b, c)[0], a)[0], expected_of(chain)[0])


def test_an_error_in_backward_comes_with_the_gradient_that_needs_that_step():
    a, b, c = leaves()
    (loss,), (*_, h) = chain(a, b, c)
    h.register_hook(lambda grad: 1 / 0)
    gradients = grad_generator(loss, [c, a])
    next(gradients)
    with pytest.raises(ZeroDivisionError):
        next(gradients)
    assert backward_threads() == []


def test_bad_arguments_are_refused_at_the_call():
    a, b, _ = leaves()
    with pytest.raises(RuntimeError, match="only for scalar outputs"):
        grad_generator(a * b, a)
    with pytest.raises(RuntimeError, match="Mismatch in shape"):
        grad_generator(a * b, a, torch.ones(2))
    with pytest.raises(ValueError, match="1 roots, but 2 grad_roots"):
        grad_generator(a * b, a, [a, b])
    with pytest.raises(RuntimeError, match="element 1 of with_respect_to does not require"):
        grad_generator(a.sum(), [a, b.detach()])
    with pytest.raises(TypeError, match="element 0 is str"):
        grad_generator(["loss"], a)


def test_the_execution_order_is_that_of_autograds_hooks():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Tanh(), nn.Linear(2, 2, bias=False))
    side, unused = torch.ones(2, requires_grad=True), torch.ones(1, requires_grad=True)
    h = model[0](torch.ones(1, 2) + side.sin())
    loss = model[1:](h).sum()
    targets, seen = [unused, side, model[0].weight, h, model[2].weight], []
    order = regent.gradient_execution_order(loss, targets)
    for at, target in enumerate(targets):
        target.register_hook(lambda grad, at=at: seen.append(at))
    loss.backward()
    assert order == [*seen, 0] == [4, 3, 2, 1, 0]


def test_groups_come_last_first_in_their_own_structure():
    a, b, c = leaves()
    collector = regent.GradGenerator()
    collector.grad({"pair": (a, b), "frozen": torch.ones(1)})
    collector.grad([])
    collector.grad(c)
    collector.root(chain(a, b, c)[0][0], torch.tensor(2.0, dtype=torch.float64))
    da, db, dc, _ = (2 * grad for grad in expected_of(chain))
    assert_close(list(collector), [dc, [], {"pair": (da, db), "frozen": None}])


def test_backward_crosses_meshes_and_streams(grid):
    first, second, side = grid.slice(dp=0), grid.slice(dp=1), regent.Stream("side")
    data = [leaf.tolist() for leaf in leaves()]

    def leaf(at):
        return torch.tensor(data[at], dtype=torch.float64, requires_grad=True)

    with first.activate():
        a, b = leaf(0), leaf(1)
        h = (a @ b).tanh()
    moved = h.to_mesh(second, stream=side)
    with second.activate(), side.activate():
        c = leaf(2)
        loss = (moved @ c).sum()
    dc, dh, db, da = grad_generator(loss, [c, h, b, a])

    assert (dc.mesh, dc.stream, da.mesh, da.stream) == (second, side, first, a.stream)
    assert_close(regent.inspect((da, db)), expected_of(chain)[:2])
    assert_close(regent.inspect(dh), expected_of(chain)[3])
    with side.activate():
        assert_close(regent.inspect(dc), expected_of(chain)[2])


@pytest.mark.parametrize("fully_shard", [None, "dp"])
@pytest.mark.parametrize("wrap", [lambda step: step, regent.compile], ids=["eager", "compiled"])
def test_a_parallel_models_gradients_are_placed_as_its_parameters(threads, wrap, fully_shard):
    plain = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)).double()
    plan = {"0.weight": {"tp": S(0)}, "0.bias": {"tp": S(0)}, "2.weight": {"tp": S(1)}}
    model = regent.parallelize(copy.deepcopy(plain), threads, plan, fully_shard=fully_shard)
    parameters = [*model.parameters()][::-1]
    step = wrap(lambda x: [g.mul_(2) for g in grad_generator(model(x).sin().sum(), parameters)])

    for x in torch.randn(4, 6, 4, dtype=torch.float64):
        found = step(regent.distribute(x.clone(), threads, dp=S(0)))
        expected = torch.autograd.grad(2 * plain(x).sin().sum(), [*plain.parameters()][::-1])
        assert_close([regent.gather(grad) for grad in found], expected)
        assert list(map(regent.type_of, found)) == list(map(regent.type_of, parameters))


def test_a_workers_error_in_backward_names_the_line_of_the_generator(threads):
    with threads.activate():
        x = torch.ones(2, requires_grad=True)
        index = torch.zeros(2, dtype=torch.int64)
        loss = x.gather(0, index).sum()
        index.data.add_(5)
    (grad,) = grad_generator(loss, x)
    with pytest.raises(regent.RemoteError, match=r"\(grad,\) = grad_generator"):
        regent.inspect(grad)


def test_a_generator_cannot_go_on_inside_a_block_that_holds_commands_back(threads):
    with threads.activate():
        a, b = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
        gradients = grad_generator((a.sin() * b).sum(), [b, a])
    with contextlib.closing(gradients):
        next(gradients)
        with pytest.raises(RuntimeError, match="other side of"), regent.coalescing():
            next(gradients)
