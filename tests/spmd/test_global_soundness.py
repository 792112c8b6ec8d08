"""Programs that the sweep, or the comparison with spmd_types, once found wrong or refused."""

import pytest
import torch
import torch.nn.functional as F

from regent import I, P, R, S, SpmdTypeError, spmd

BOTH = ("dp", "tp")


@pytest.fixture(autouse=True)
def _global_mode(fake_mesh):
    with spmd.typecheck(local=False):
        yield


def sharded(shape, *spec, grad=False, **types):
    with spmd.no_typecheck():
        x = torch.ones(shape, requires_grad=grad)
    return spmd.assert_type(x, spmd.PartitionSpec(*spec), types, R)


def layout(x):
    return spmd.get_local_type(x), spmd.get_partition_spec(x)


@pytest.mark.parametrize("spec", [(None, BOTH), (("tp", "dp"), None), ("dp", "tp")])
def test_a_gradient_argument_is_sharded_as_its_tensor_is(spec):
    w = sharded((2, 2), BOTH, None, grad=True)
    with pytest.raises(SpmdTypeError, match="needs a gradient that is sharded as"):
        w.sin().backward(sharded((2, 2), *spec))
    for gradient in (sharded((2, 2), BOTH, None), torch.ones(2, 2)):
        (w * 2).backward(gradient)
    assert layout(w.grad) == layout(w)


def test_a_gradient_that_was_returned_can_be_differentiated_by():
    w = spmd.assert_type(torch.ones(2, requires_grad=True), I)
    h = w * 3
    of_w, of_h = torch.autograd.grad(h.square().sum(), [w, h], create_graph=True)
    (second,) = torch.autograd.grad(of_w.sum(), of_h)
    assert second.tolist() == [3, 3]


def test_one_gradient_for_two_tensors_has_the_types_of_each():
    r, v = sharded((1,), None, grad=True), sharded((1,), "tp", grad=True)
    loss = spmd.convert((r + v).square().sum(), "dp", src=R, dst=P)
    gradients = torch.autograd.grad(loss, [r, v], create_graph=True)
    assert [spmd.get_axis_local_type(g, "tp") for g in gradients] == [P, spmd.V]


def test_backward_does_not_retype_a_gradient_that_has_a_history():
    w = spmd.assert_type(torch.ones(2, requires_grad=True), I)
    w.sum().backward()
    w.grad.add_(spmd.convert(w, "tp", src=I, dst=R))
    with pytest.raises(SpmdTypeError, match="would add a gradient that is Invariant"):
        w.sum().backward()


def test_an_inferred_size_does_not_hide_a_buried_shard():
    with pytest.raises(SpmdTypeError, match="behind another one"):
        sharded((2, 4, 2), "dp", None, "tp").reshape(-1, 2, 8)


def test_a_reshape_keeps_the_order_of_shards_of_length_one():
    x = sharded((1, 1, 1), None, "dp", "tp").reshape(1, 1).flatten()
    assert layout(x) == layout(sharded((1,), BOTH))


@pytest.mark.parametrize("method", ["view_as", "reshape_as"])
@pytest.mark.parametrize("spec", [("tp", None), (None, "tp"), ("dp", "tp")])
def test_a_tensor_that_gives_a_shape_says_which_dimension_is_sharded(method, spec):
    x = sharded((1, 2), *spec)
    assert layout(getattr(x.flatten(), method)(x)) == layout(x)


def test_tensordot_contracts_shards_of_length_one():
    product = torch.tensordot(sharded((2, 1), None, "tp"), sharded((1, 4), "tp", None), 1)
    assert spmd.get_axis_local_type(product, "tp") is P


COMPOSITES = {
    "kron": lambda n: torch.kron(sharded((1, 1, n), None, None, "tp"), torch.ones(2)),
    "meshgrid": lambda n: torch.meshgrid(torch.ones(2), sharded((n,), "tp"), indexing="ij")[1],
    "bilinear": lambda n: F.bilinear(*torch.ones(2, 1, 1, 2), sharded((n, 2, 2), "tp", None, None)),
    "prelu": lambda n: F.prelu(sharded((1, n), None, "tp"), sharded((n,), "tp")),
    "quantile": lambda n: sharded((1, n, 1), None, "tp", None).quantile(0.5, 0),
}


@pytest.mark.parametrize("name", COMPOSITES)
def test_a_composite_types_a_shard_of_length_one_as_a_longer_one(name):
    assert layout(COMPOSITES[name](1)) == layout(COMPOSITES[name](2))


def test_a_composite_refuses_a_shard_of_length_one_as_a_longer_one():
    with pytest.raises(SpmdTypeError, match="kron would need communication"):
        torch.kron(sharded((1,), "tp"), sharded((1,), "tp"))


@pytest.mark.parametrize("shuffle", [F.pixel_shuffle, F.pixel_unshuffle, F.channel_shuffle])
def test_shuffles_keep_the_shards_of_an_image(shuffle):
    x = sharded((1, 4, 2, 2), None, None, "dp", "tp")
    assert layout(shuffle(x, 2)) == layout(x)


def test_a_partial_bias_is_added_to_a_product_of_empty_shards():
    x, weight = sharded((3, 0), None, "tp"), sharded((2, 0), None, "tp")
    result = F.linear(x, weight, sharded((2,), None, tp=P))
    assert spmd.get_axis_local_type(result, "tp") is P


ON_ROWS = {
    "pointwise": lambda x: x.sin() + x,
    "sum": lambda x: x.sum(0),
    "softmax": lambda x: x.softmax(1),
    "flatten": lambda x: x.flatten(),
    "reshape": lambda x: x.reshape(len(x) * 2, 2),
    "join": lambda x: torch.cat([x, x], 1),
    "product": lambda x: x @ torch.ones(4, 3),
    "contraction": lambda x: x.T @ x,
    "layer norm": lambda x: F.layer_norm(x, [4]),
    "group norm": lambda x: F.group_norm(x, 2),
    "foreach": lambda x: torch._foreach_mul([x], [x])[0],
}


@pytest.mark.parametrize("name", ON_ROWS)
def test_an_empty_shard_is_typed_as_the_others_are(name):
    empty, other = (ON_ROWS[name](sharded((rows, 4), "dp", None)) for rows in (0, 3))
    assert layout(empty) == layout(other)


@pytest.mark.parametrize(
    "call", [lambda x: x.softmax(0), lambda x: x.T.flatten(), lambda x: x.sum(0).relu()]
)
def test_an_empty_shard_is_refused_as_the_others_are(call):
    with pytest.raises(SpmdTypeError):
        call(spmd.assert_type(torch.ones(0, 4), {"dp": S(0)}, R))


def test_a_convolution_of_no_channels_is_no_term_of_the_sum():
    x, weight = sharded((2, 0, 3), None, "tp", None), sharded((1, 0, 1), None, "tp", None)
    with pytest.raises(SpmdTypeError):
        F.conv1d(x, weight)  # PyTorch gives it no output channels.
