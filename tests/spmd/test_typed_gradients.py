"""Backward starts from a loss that counts once, and leaves gradients of the dual types."""

import pytest
import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.testing import assert_close

import regent
from regent import I, P, R, S, SpmdTypeError, V, spmd

ENTRIES = {
    "method": lambda out, leaf, seed=None: out.backward(seed),
    "function": lambda out, leaf, seed=None: torch.autograd.backward(out, seed),
    "grad": lambda out, leaf, seed=None: torch.autograd.grad(out, leaf, seed),
}
entries = pytest.mark.parametrize("differentiate", ENTRIES.values(), ids=ENTRIES)


def types(tensor):
    return tuple(spmd.get_axis_local_type(tensor, axis) for axis in ("dp", "tp"))


def loss_of(weight, typed):
    """P on dp and I on tp, whatever `weight` is on tp."""
    kind = types(weight)[1]
    if kind is R:
        weight = weight * typed(weight.shape, tp=V)
    total = weight.sum() if kind is I else spmd.all_reduce(weight.sum(), "tp", dst=I)
    return spmd.reinterpret(total * typed((), dp=V), "dp", src=V, dst=P)


@pytest.mark.parametrize(("kind", "dual"), [(R, P), (I, I), (V, V), (P, R)])
def test_a_gradient_has_the_dual_type(typed, kind, dual):
    weight = typed(2, grad=True, tp=kind)
    (grad,) = torch.autograd.grad(loss_of(weight, typed), weight)
    loss_of(weight, typed).backward()
    assert types(grad) == types(weight.grad) == (P, dual)


def test_the_gradient_of_a_shard_is_that_shard(typed):
    weight = typed((2, 2), grad=True, tp=S(1))
    loss_of(weight, typed).backward()
    assert spmd.get_partition_spec(weight.grad) == spmd.get_partition_spec(weight) is not None


@entries
def test_a_replicated_loss_is_refused_before_anything_accumulates(typed, differentiate):
    weight = typed(2, grad=True, dp=I)
    with pytest.raises(SpmdTypeError, match='loss that is I or P on axis "tp"'):
        differentiate(weight.sum(), weight)
    assert weight.grad is None


@entries
@pytest.mark.parametrize(
    ("output", "seed"), [(R, R), (R, I), (I, V), (I, P), (P, V), (P, P), (V, P)]
)
def test_a_seed_of_the_wrong_type_is_refused(typed, differentiate, output, seed):
    weight = typed(2, grad=True, dp=I, tp=output)
    with pytest.raises(SpmdTypeError, match="needs a gradient that is"):
        differentiate(weight * 2, weight, typed(2, tp=seed))


@pytest.mark.parametrize(("output", "seed"), [(R, P), (R, V), (I, I), (I, R), (P, R), (V, V)])
def test_a_seed_of_the_right_type_is_accepted(typed, output, seed):
    weight = typed(2, grad=True, dp=I, tp=output)
    (weight * 2).backward(typed(2, tp=seed))
    assert types(weight.grad) == (I, output.backward_type())


OPTIMIZERS = {
    "SGD": lambda weights, **options: torch.optim.SGD(weights, 0.1, **options),
    "momentum": lambda weights, **options: torch.optim.SGD(weights, 0.1, 0.9, **options),
    "AdamW": torch.optim.AdamW,
    "RMSprop": torch.optim.RMSprop,
    "Adagrad": torch.optim.Adagrad,
}
optimizers = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
foreach = pytest.mark.parametrize("foreach", [False, True])


def reduce_gradients(weights):
    for weight in weights:
        for axis, kind in zip(("dp", "tp"), types(weight.grad), strict=True):
            if kind is P:
                weight.grad = spmd.all_reduce(weight.grad, axis, dst=R)


@optimizers
@foreach
def test_a_step_on_reduced_gradients_keeps_the_types(typed, make, foreach):
    weights = [typed(2, grad=True, tp=kind) for kind in (R, I, V)]
    optimizer = make(weights, foreach=foreach)
    for set_to_none in (True, False, True):
        for weight in weights:
            loss_of(weight, typed).backward()
        reduce_gradients(weights)
        optimizer.step()
        optimizer.zero_grad(set_to_none)
    assert list(map(types, weights)) == [(R, R), (R, I), (R, V)]


@optimizers
@foreach
def test_a_step_on_an_unreduced_gradient_is_refused(typed, make, foreach):
    weights = [typed(2, grad=True, tp=I) for _ in range(2)]
    for weight in weights:
        loss_of(weight, typed).backward()
    reduce_gradients(weights[:1])
    with pytest.raises(SpmdTypeError, match='axis "dp"'):
        make(weights, foreach=foreach).step()
    assert types(weights[1]) == (R, I)


def test_gradients_accumulate_until_they_are_reduced(typed):
    weight = typed(2, grad=True, tp=I)
    for _ in range(2):
        loss_of(weight, typed).backward()
    assert types(weight.grad) == (P, I)
    reduce_gradients([weight])
    with pytest.raises(SpmdTypeError, match="reduced again"):
        loss_of(weight, typed).backward()


clippers = pytest.mark.parametrize("clip", [torch.nn.utils.clip_grad_norm_, regent.clip_grad_norm_])


@clippers
def test_clipping_needs_reduced_gradients(typed, clip):
    weights = [typed(2, grad=True, tp=kind) for kind in (R, I)]
    for weight in weights:
        loss_of(weight, typed).backward()
    with pytest.raises(SpmdTypeError, match="Partial"):
        clip(weights, 1.0)
    reduce_gradients(weights)
    clip(weights, 1e-3)
    assert [types(weight.grad) for weight in weights] == [(R, R), (R, I)]
    norm = torch.cat([weight.grad for weight in weights]).norm()
    assert norm.item() == pytest.approx(1e-3, rel=1e-3)


def test_clipping_counts_declared_shards_and_copies_once(threads):
    sharded, copied = torch.arange(1.0, 5.0), torch.tensor([2.0, 7.0])
    pieces = regent.distribute(sharded, threads, tp=S(0)).to_local()
    with threads.activate():
        weights = [torch.ones(2, requires_grad=True) for _ in range(2)]
        spmd.assert_type(weights[0], {"dp": I, "tp": S(0)})
        spmd.assert_type(weights[1], I)
    loss = spmd.all_reduce(weights[0] @ pieces, "tp", dst=I) + weights[1] @ copied
    loss.backward()

    norm = regent.clip_grad_norm_(weights, 1.0)

    whole = torch.cat([sharded, copied])
    assert_close(regent.inspect(norm), whole.norm())
    grads = [
        regent.gather(regent.from_local(weights[0].grad, tp=S(0))),
        regent.inspect(weights[1].grad),
    ]
    assert_close(torch.cat(grads), whole / whole.norm())


def test_clipping_by_each_ranks_own_norm_stops_the_step(typed):
    weights = [typed(2, grad=True, tp=kind) for kind in (I, V)]
    for weight in weights:
        loss_of(weight, typed).backward()
    reduce_gradients(weights)
    torch.nn.utils.clip_grad_norm_(weights, 1.0)
    with pytest.raises(SpmdTypeError, match="drift apart"):
        torch.optim.SGD(weights).step()


def test_an_intermediate_among_the_inputs_of_backward_gets_its_gradient_type(typed):
    hidden = typed(2, grad=True) * 2
    loss = spmd.convert(hidden.sum(), "dp", src=R, dst=P)
    spmd.convert(loss, "tp", src=R, dst=P).backward(inputs=[hidden])
    assert set(spmd.get_local_type(hidden.grad).values()) == {P}


@pytest.mark.parametrize("has_mesh", [True, False])
def test_strict_mode_refuses_a_plain_loss_that_has_no_type(fake_mesh, has_mesh):
    weight = spmd.assert_type(torch.ones(2, requires_grad=True), R)
    with spmd.set_current_mesh(fake_mesh if has_mesh else {}), spmd.typecheck():
        with spmd.no_typecheck():
            loss = weight.square().sum()
        for differentiate in loss.backward, lambda: torch.autograd.grad(loss, weight):
            with pytest.raises(SpmdTypeError, match='type of loss on axis "dp"'):
                differentiate()
        assert weight.grad is None
        with spmd.typecheck("permissive"):
            loss.backward()
    assert weight.grad.tolist() == [2, 2]


def test_a_retained_gradient_has_the_dual_type(typed):
    hidden = typed(2, grad=True) * 2
    hidden.retain_grad()
    for _ in range(2):
        loss_of(hidden, typed).backward(retain_graph=True)
        assert types(hidden.grad) == (P, P)
    with pytest.raises(SpmdTypeError, match="Partial"):
        hidden.grad.norm()


def test_an_edge_is_checked_as_its_tensor_is(typed):
    weight = typed(2, grad=True, dp=I)
    with pytest.raises(SpmdTypeError, match="loss that is I or P"):
        torch.autograd.backward(get_gradient_edge(weight.sum()))
    with pytest.raises(SpmdTypeError, match="needs a gradient that is Partial"):
        torch.autograd.grad(get_gradient_edge(weight * 2), weight, typed(2))
    with pytest.raises(SpmdTypeError, match="GradientEdge that has no types"):
        torch.autograd.grad(GradientEdge(weight.sum().grad_fn, 0), weight)
    (grad,) = torch.autograd.grad(get_gradient_edge(weight * 2), weight, typed(2, tp=P))
    assert types(grad) == (I, P)


def test_the_gradient_at_an_edge_has_the_dual_type(typed):
    weight = typed(2, grad=True)
    edge = get_gradient_edge(hidden := weight * 2)
    loss = loss_of(hidden, typed)
    assert types(torch.autograd.grad(loss, edge, retain_graph=True)[0]) == (P, P)
    loss.backward(inputs=[get_gradient_edge(weight)])
    assert types(weight.grad) == (P, P)


TRANSFORMS = {
    "grad": lambda f, x: torch.func.grad(f)(x),
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "vmap of grad": lambda f, x: torch.vmap(torch.func.grad(f))(x[None])[0],
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_torch_func_checks_and_types_gradients(typed, transform):
    term, constant = typed(2, tp=P), typed(torch.tensor([1.0, 2.0]))
    assert types(transform(lambda w: (w * term).sum(), typed(2, dp=I))) == (I, P)
    grad = transform(lambda w: (w * constant).sum(), typed(2, dp=I, tp=I))
    assert (types(grad), grad.tolist()) == ((I, I), [1, 2])
    with pytest.raises(SpmdTypeError, match="Invariant"):
        transform(lambda w: (w * term).sum(), typed(2, dp=I, tp=I))
    with pytest.raises(SpmdTypeError, match='axis "tp"'):
        transform(lambda w: (w * w).sum(), typed(2, dp=I))


def test_a_vjp_checks_its_cotangent(typed):
    _, pull_back = torch.func.vjp(lambda w: w * 2, typed(2, dp=I))
    assert types(pull_back(typed(2, tp=P))[0]) == (I, P)
    with pytest.raises(SpmdTypeError, match="needs a gradient that is Partial"):
        pull_back(typed(2))
