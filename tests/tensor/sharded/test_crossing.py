"""Each crossing between the views gives the one-process gradient, or raises."""

import itertools

import pytest
import torch
from torch.testing import assert_close

import regent
from regent import I, P, R, S, SpmdTypeError, V, errors, spmd
from tests.tensor.sharded.support import numbers


@pytest.fixture
def mesh(threads):
    return threads.slice(dp=0)


def assert_same_gradients(mesh, function, oracle, *plain, order=1):
    leaves = regent.distribute(plain, mesh)
    results = []
    for run, inputs in ((function, leaves), (oracle, plain)):
        value = run(*inputs)
        grads = torch.autograd.grad((value**2).sum(), inputs, create_graph=order == 2)
        if order == 2:
            grads += torch.autograd.grad(sum((g**2).sum() for g in grads), inputs)
        results.append((value, grads))
    assert_close(regent.gather(results[0]), results[1])


#: What each rank is given of a whole, on two ranks.
PIECES = {R: lambda t: (t, t), I: lambda t: (t, t), S(0): lambda t: t.chunk(2)}
WHOLES = {R: lambda a, b: a, P: torch.add, S(0): lambda a, b: torch.cat([a, b])}


@pytest.mark.parametrize(("left", "right", "out"), list(itertools.product(PIECES, PIECES, WHOLES)))
def test_every_combination_is_right_to_second_order_or_refused(mesh, left, right, out):
    def body(a, b):
        return a.sin() * b.cos()

    def oracle(a, b):
        return WHOLES[out](*map(body, PIECES[left](a), PIECES[right](b)))

    mapped = regent.local_map(body, in_types=[{"tp": left}, {"tp": right}], out_types={"tp": out})
    inputs = [numbers(4 if kind == S(0) else 2, 3, grad=True) for kind in (left, right)]
    kinds = {left, right}
    misuses_invariant = I in kinds and (kinds != {I} or out is not R)
    if misuses_invariant or (S(0) in kinds and out is R) or (kinds == {R} and out is P):
        with pytest.raises(SpmdTypeError, match='axis "tp"'):
            mapped(*regent.distribute(inputs, mesh))
    else:
        assert_same_gradients(mesh, mapped, oracle, *inputs, order=2)


def test_copies_are_summed_once_the_script_says_that_they_are_terms(mesh):
    @regent.local_map(in_types={"tp": R}, out_types={"tp": P})
    def twice(a):
        return spmd.reinterpret(a.sin(), "tp", src=R, dst=P, expert_mode=True)

    assert_same_gradients(mesh, twice, lambda a: 2 * a.sin(), numbers(3, grad=True), order=2)


def terms(x):
    """``x.sum(0)``, as a different term on each rank."""
    return x.redistribute(tp=S(0)).sum(0).to_local(tp=P)


@pytest.mark.parametrize(
    "finish",
    [
        lambda p: regent.from_local(p, tp=P),
        lambda p: regent.from_local(p.reduce("tp")),
        lambda p: regent.from_local(p.view(2, 2).reduce("tp", scatter=True), tp=S(0)),
    ],
    ids=["terms", "all_reduce", "reduce_scatter"],
)
def test_terms_may_be_used_linearly(mesh, finish):
    assert_same_gradients(
        mesh,
        lambda x, w: finish(terms(x) @ w.to_local(tp=R)),
        lambda x, w: x.sum(0) @ w,
        *(numbers(4, 3, grad=True), numbers(3, 4, grad=True)),
        order=2,
    )


@pytest.mark.parametrize(
    ("body", "out"),
    [(torch.relu, P), (torch.square, P), (lambda p: p * p.mesh.rank("tp"), P), (torch.neg, S(0))],
)
def test_terms_used_otherwise_give_no_gradient(mesh, body, out):
    leaf = regent.distribute(numbers(4, 3, grad=True), mesh)
    with pytest.raises(SpmdTypeError, match=r"Partial(?s:.*)to_local\(tp=P\)"):
        regent.from_local(body(terms(leaf)), tp=out).sum().backward()
    assert leaf.grad is None


class SquarePlus(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a)
        return a * a + b

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad, None


square_plus = SquarePlus.apply  # Before any mesh exists, as libraries do.


def written_unseen(a, b):
    result = a * 2
    with torch.no_grad():
        return result.add_(b)


@pytest.mark.parametrize(
    "body",
    [
        torch.mul,
        lambda a, b: square_plus(a, b),
        regent.remote_autograd_function(SquarePlus).apply,
        lambda a, b: SquarePlus.apply(a, b).reduce("tp"),
        lambda a, b: a.reduce("tp"),
        written_unseen,
    ],
    ids=["operator", "custom", "remote", "custom then summed", "summed", "no_grad"],
)
def test_an_invariant_cannot_come_to_vary(mesh, body):
    shard = regent.distribute(numbers(3, grad=True), mesh).to_local(tp=I)
    with pytest.raises(SpmdTypeError, match=r"Invariant(?s:.*)to_local\(tp=I\)"):
        regent.from_local(body(shard, mesh.rank("tp")), tp=P)
    with pytest.raises(SpmdTypeError, match=r"Invariant(?s:.*)to_local\(tp=I\)"):
        body(shard, mesh.rank("tp")).sum().backward()


def test_a_varying_seed_for_an_invariant_is_refused(mesh):
    leaf = regent.distribute(numbers(3, grad=True), mesh)
    with pytest.raises(SpmdTypeError, match=r"gradient that is Invariant .* is Varying"):
        torch.autograd.grad(leaf.to_local(tp=I).sum(), leaf, mesh.rank("tp").double())


def test_a_replicated_value_written_to_an_invariant_buffer_keeps_its_gradient(mesh):
    def through_a_buffer(a):
        buffer = regent.distribute(numbers(3), mesh).to_local(tp=I).clone()
        buffer.zero_().add_(1)
        buffer += a.to_local(tp=R)
        assert regent.type_of(buffer) == {"tp": R}
        return regent.from_local(buffer)

    assert_same_gradients(mesh, through_a_buffer, lambda a: a + 1, numbers(3, grad=True))


@pytest.mark.parametrize("kind", [R, I])
def test_a_custom_function_that_keeps_the_type_is_right(mesh, kind):
    mapped = regent.local_map(lambda a: SquarePlus.apply(a, 1), in_types={"tp": kind})
    assert_same_gradients(mesh, mapped, lambda a: a * a + 1, numbers(3, grad=True))


def test_a_remote_function_on_replicated_shards_is_right(pair):
    twin = regent.remote_autograd_function(SquarePlus)
    mapped = regent.local_map(lambda a: twin.apply(a, 1), in_types={"dp": R}, out_types={"dp": P})
    assert_same_gradients(pair, mapped, lambda a: 2 * (a * a + 1), numbers(3, grad=True))


def test_a_per_rank_loss_counts_once_or_is_refused(mesh):
    leaf = regent.distribute(numbers(4, grad=True), mesh)
    leaf.to_local(tp=S(0)).sum().backward()
    leaf.to_local(tp=I).sum().backward()
    with pytest.raises(SpmdTypeError, match="needs a loss that is I or P"):
        leaf.to_local(tp=S(0)).sum().reduce("tp").backward()
    assert leaf.grad.tolist() == [2] * 4


def test_a_constant_that_needs_a_gradient(mesh):
    data = regent.distribute(torch.arange(4.0), mesh, tp=S(0))
    with mesh.activate():
        in_global, in_local = (torch.ones((), requires_grad=True) for _ in range(2))
    (data * in_global).sum().backward()
    regent.from_local(data.to_local() * in_local, tp=S(0)).sum().backward()

    assert in_global.grad.item() == in_local.grad.reduce("tp").item() == 6
    with pytest.raises(regent.RankMismatchError):  # Each rank owns its copy.
        in_local.grad.item()


def test_a_replicated_tensor_with_a_gradient_must_be_told_its_type(mesh):
    leaf = regent.distribute(numbers(4, grad=True), mesh)
    with pytest.raises(SpmdTypeError, match=r"to_local\(tp=R\)(?s:.*)to_local\(tp=I\)"):
        leaf.to_local()
    with pytest.raises(TypeError, match="not split over 'tp'"):
        leaf.to_local(tp=V)
    assert regent.type_of(leaf.detach().to_local()) == {"tp": R}


@pytest.mark.parametrize(
    "start", [{"tp": S(0)}, {"tp": S(0), "dp": S(0)}, {"dp": S(0), "tp": S(0)}]
)
def test_a_round_trip_keeps_the_order_of_the_rows(threads, start):
    whole, types = numbers(8, 2), {"dp": S(0), "tp": S(0)}
    mapped = regent.local_map(torch.neg, in_types=types, out_types=types)
    assert_close(regent.gather(mapped(regent.distribute(whole, threads, **start))), -whole)


def test_an_unevenly_flattened_tensor_can_be_split_evenly(mesh):
    whole = numbers(3, 2)
    flat = regent.distribute(whole, mesh, tp=S(0)).flatten()
    assert_close(regent.inspect(flat.to_local(tp=S(0)), tp=1), whole.flatten()[3:])


def test_shards_are_read_only_and_show_later_writes(mesh):
    tensor = regent.distribute(torch.zeros(4), mesh, tp=S(0))
    shards = tensor.to_local()
    with pytest.raises(errors.ReadOnlyError):
        shards[:1].add_(1)
    tensor += 1
    assert shards.tolist() == [1, 1]
    with torch.inference_mode():
        assert (tensor * 2).to_local().tolist() == (tensor.to_local() * 2).tolist() == [2, 2]


def test_backward_notices_a_write_to_saved_shards(mesh):
    data = regent.distribute(numbers(4), mesh, tp=S(0))
    weight = regent.distribute(numbers(2, grad=True), mesh)
    loss = regent.from_local(data.to_local() * weight.to_local(tp=R), tp=S(0)).sum()
    data.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "mix",
    [
        lambda whole, local: whole + local,
        lambda whole, local: local.clone().copy_(whole),
        lambda whole, local: whole.clone().add_(local),
        lambda whole, local: torch.stack([whole, local]),
        lambda whole, local: whole.reduce("tp"),
        lambda whole, local: whole.slice_mesh(tp=0).to_mesh(whole.mesh),
        lambda whole, local: regent.remote(torch.neg)(whole),
        lambda whole, local: regent.gather(local),
        lambda whole, local: local.redistribute(tp=R),
        lambda whole, local: local.to_local(),
        lambda whole, local: local.to_mesh(local.mesh, tp=R),
        lambda whole, local: whole.requires_grad_().clone().backward(local),
        lambda whole, local: whole.requires_grad_().to_local(tp=R).backward(whole.detach()),
        lambda whole, local: whole.requires_grad_().to_local(tp=I).backward(whole.detach()),
    ],
)
def test_the_views_never_mix(mesh, mix):
    whole = regent.distribute(numbers(2), mesh)
    with pytest.raises(errors.WrongViewError):
        mix(whole, whole.to_local() * mesh.rank("tp"))


def test_a_constant_joins_the_view_that_first_writes_to_it(mesh):
    whole = regent.distribute(numbers(2), mesh, tp=S(0))
    with mesh.activate():
        constant = torch.zeros(2, dtype=torch.float64)
    assert (constant + mesh.rank("tp")).shape == (constant + whole).shape
    constant += whole
    assert_close(regent.gather(constant), regent.gather(whole))
    with pytest.raises(errors.WrongViewError):
        constant + mesh.rank("tp")


def test_factories_can_make_global_tensors(mesh):
    with mesh.activate(global_view=True):
        made = [torch.ones(2), torch.tensor([1.0, 2.0]), torch.arange(2), torch.rand(2)]
        mapped = regent.local_map(lambda t: t + torch.ones(2), out_types={"tp": S(0)})
        assert mapped(made[0]).tolist() == [2] * 4
    for tensor in made:
        assert regent.type_of(tensor) == {"tp": R}
        with pytest.raises(errors.WrongViewError):
            tensor + mesh.rank("tp")


def test_local_map_takes_a_declaration_for_each_argument_and_result(mesh):
    @regent.local_map(in_types=[{"tp": S(0)}, None], out_types=[{"tp": S(0)}, {"tp": P}, None])
    def body(x, scale):
        return x * scale, x.sum(), "label"

    scaled, total, label = body(regent.distribute(torch.arange(4), mesh), 2)
    assert (scaled.tolist(), total.item(), label) == ([0, 2, 4, 6], 6, "label")
    with pytest.raises(ValueError, match="2 entries, for 1"):
        body(scaled)
    with pytest.raises(TypeError, match="needs a global tensor"):
        body(torch.ones(2), 2)
