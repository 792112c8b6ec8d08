"""Types at the border with DTensor."""

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from regent import I, P, R, S, SpmdTypeError, V, spmd


@pytest.fixture
def mesh(fake_mesh):
    with spmd.typecheck():
        yield fake_mesh


def made(kind, grad=False):
    return spmd.assert_type(torch.randn(4, 4, requires_grad=grad), {"dp": S(0), "tp": kind})


def whole(mesh, *placements, grad=False):
    with spmd.no_typecheck():
        return DTensor.from_local(torch.randn(4, 4), mesh, placements).requires_grad_(grad)


def types(x):
    return [spmd.maybe_get_axis_local_type(x, axis) for axis in ("dp", "tp")]


PAIRS = [(S(1), Shard(1)), (P, Partial()), (I, Replicate())]


@pytest.mark.parametrize(("kind", "placement"), PAIRS, ids=str)
@pytest.mark.parametrize("grad", [False, True])
def test_a_tensor_comes_back_from_a_dtensor_with_its_type(mesh, kind, placement, grad):
    x = made(kind, grad)
    back = (DTensor.from_local(x, mesh, [Shard(0), placement]) * 2).to_local()
    assert spmd.get_local_type(back) == spmd.get_local_type(x)
    assert spmd.get_partition_spec(back) == spmd.get_partition_spec(x)
    assert spmd.dtensor_placement_to_spmd_type(placement) == kind
    assert spmd.spmd_type_to_dtensor_placement(kind) == placement


@pytest.mark.parametrize(
    ("kind", "placement"),
    [(V, Replicate()), (P, Replicate()), (P, Shard(1)), (R, Shard(1)), (I, Partial())],
    ids=str,
)
def test_from_local_refuses_another_placement(mesh, kind, placement):
    with pytest.raises(SpmdTypeError, match="is said to be"):
        DTensor.from_local(made(kind), mesh, [Shard(0), placement])


def test_from_local_refuses_another_dimension(mesh):
    with pytest.raises(SpmdTypeError, match=r"said to be S\(0\) on .tp., not S\(1\)"):
        DTensor.from_local(made(S(1)), mesh, [Shard(0), Shard(0)])


def test_replicate_is_r_where_its_gradient_is_partial(mesh):
    placements, grads = [Shard(0), Replicate()], [Shard(0), Partial()]
    x = whole(mesh, *placements, grad=True)
    assert types(x.to_local(grad_placements=grads)) == [V, R]
    assert types(x.to_local()) == [V, I]
    DTensor.from_local(made(R), mesh, placements)
    DTensor.from_local(made(R, grad=True), mesh, placements, grad_placements=grads)
    with pytest.raises(SpmdTypeError, match="said to be Invariant"):
        DTensor.from_local(made(R, grad=True), mesh, placements)


def test_to_local_assigns_types_without_grad_mode_too(mesh):
    x = whole(mesh, Shard(1), Partial())
    with torch.no_grad():
        assert types(x.to_local()) == [V, P]


def test_two_axes_on_one_dimension_keep_the_order_of_the_mesh(mesh):
    spec = spmd.get_partition_spec(whole(mesh, Shard(1), Shard(1)).to_local())
    assert spec == spmd.normalize_partition_spec(spmd.PartitionSpec(None, ("dp", "tp")))


def test_only_a_pending_sum_is_partial(mesh):
    with pytest.raises(SpmdTypeError, match="has no SPMD type"):
        whole(mesh, Replicate(), Partial("max")).to_local()
    with pytest.raises(SpmdTypeError, match="has no SPMD type"):
        DTensor.from_local(made(P), mesh, [Shard(0), Partial("max")])


def test_varying_alone_has_no_placement():
    assert spmd.spmd_type_to_dtensor_placement(R) == Replicate()
    with pytest.raises(ValueError, match="has no placement"):
        spmd.spmd_type_to_dtensor_placement(V)


def test_operators_and_redistribution_of_dtensors_pass_unchecked(mesh):
    x = made(P, grad=True)
    y = DTensor.from_local(x, mesh, [Shard(0), Partial()]).relu()
    full = y.redistribute(placements=[Replicate(), Replicate()]).to_local()
    assert types(full) == types(y.full_tensor()) == [I, I]
    (full * full).sum().backward()
    assert types(x.grad) == [V, R]


def test_a_dtensor_parameter_trains_through_typed_code(mesh):
    weight = whole(mesh, Replicate(), Shard(0), grad=True)
    own = weight.to_local(grad_placements=[Partial(), Shard(0)])
    loss = (made(R) @ own).sum()
    spmd.reinterpret(loss, ("dp", "tp"), src=V, dst=P).backward()
    assert weight.grad.placements == (Partial(), Shard(0))


def test_spmd_redistribute_checks_where_it_starts(mesh):
    x = whole(mesh, Shard(0), Replicate())
    rows, both = spmd.TensorSharding("dp"), spmd.TensorSharding("dp", "tp")
    assert spmd.spmd_redistribute(x, rows, both).placements == (Shard(0), Shard(1))
    with pytest.raises(ValueError, match="src says"):
        spmd.spmd_redistribute(x, both, rows)


def test_a_dtensor_takes_no_types_and_no_collectives(mesh):
    x = whole(mesh, Shard(0), Partial())
    with pytest.raises(SpmdTypeError, match="a DTensor has placements"):
        spmd.assert_type(x, R)
    with pytest.raises(SpmdTypeError, match="a DTensor has placements"):
        spmd.all_reduce(x, "tp", dst=R)
