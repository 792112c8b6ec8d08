"""Axes as patterns of ranks, the current mesh, and types told in terms of another mesh."""

import contextlib
import itertools
import threading

import pytest
import torch
import torch.distributed as dist

import regent
from regent import I, P, R, S, SpmdTypeError, V, spmd
from regent._typecheck.axes import axis_through
from regent.spmd import MeshAxis, PartitionSpec
from tests.spmd.ranks import BOTH, collect, on_plain_tensors, spread

DP, TP, FLAT = MeshAxis.of(2, 2), MeshAxis.of(2, 1), MeshAxis.of(4, 1)


def made(*types, grad=False):
    with spmd.no_typecheck():
        x = torch.ones(4, 4, requires_grad=grad)
    return spmd.assert_type(x, *types)


def types(x):
    return [spmd.maybe_get_axis_local_type(x, axis) for axis in BOTH]


def test_an_axis_is_its_pattern_of_ranks(fake_mesh):
    assert MeshAxis.of(fake_mesh.get_group("dp")) == spmd.normalize_axis("dp") == DP != TP
    assert MeshAxis.of(dist.group.WORLD) == spmd.normalize_axis(BOTH) == FLAT
    assert MeshAxis.of(1, 4) == MeshAxis.of(1, 1)
    assert MeshAxis.of(dist.new_group([0, 1])) == TP
    assert FLAT.size() == 4
    assert axis_through([2, 3, 10, 11]).layout == ((2, 8), (2, 1))
    for bad in (lambda: axis_through([0, 1, 3]), lambda: MeshAxis.of(0, 1)):
        with pytest.raises(ValueError, match=r"no axis of a mesh|positive"):
            bad()
    with pytest.raises(TypeError, match="expected a process group"):
        MeshAxis.of("tp")


def test_axes_of_one_mesh_are_orthogonal_unless_they_share_a_dimension():
    dimensions = [MeshAxis.of(2, 6), MeshAxis.of(3, 2), MeshAxis.of(2, 1)]
    subsets = [part for n in (1, 2, 3) for part in itertools.combinations(dimensions, n)]
    for a, b in itertools.product(subsets, subsets):
        orthogonal = spmd.normalize_axis(a).isorthogonal(spmd.normalize_axis(b))
        assert orthogonal == set(a).isdisjoint(b)


def test_every_form_of_a_mesh_gives_the_same_axes(fake_mesh, threads):
    dp, tp = fake_mesh.get_all_groups()
    named = [fake_mesh, threads, {"dp": dp, "tp": tp}, {"dp": DP, "tp": TP}]
    unnamed = [[dp, tp], (DP, tp), {DP, TP}, frozenset([dp, tp]), iter([dp, tp])]
    for at, form in enumerate([*named, *unnamed]):
        with spmd.set_current_mesh(form, local_axes=[DP]), spmd.typecheck():
            assert spmd.current_mesh() == {DP, TP}
            assert spmd.current_mesh_names() == ({"dp": DP, "tp": TP} if at < len(named) else {})
            y = spmd.all_gather(made(V), TP, dst=R)
            assert (len(y), spmd.get_local_type(y)) == (2, {DP: V, TP: R})


def test_the_current_mesh_nests_and_belongs_to_one_thread(fake_mesh):
    seen = []
    with spmd.set_current_mesh({"all": FLAT}):
        thread = threading.Thread(target=lambda: seen.append(spmd.current_mesh()))
        thread.start()
        thread.join()
        assert spmd.current_mesh() == {FLAT}
    assert seen == [None]
    assert spmd.current_mesh() == {DP, TP}


@pytest.mark.parametrize(
    ("mesh", "local_axes", "error", "message"),
    [
        ([DP, FLAT], (), SpmdTypeError, "overlap"),
        ([DP, TP], [TP], SpmdTypeError, "outermost"),
        ("dp", (), TypeError, "expected a DeviceMesh"),
        ([3], (), TypeError, "an axis is"),
    ],
)
def test_a_bad_mesh_leaves_the_current_one(fake_mesh, mesh, local_axes, error, message):
    with pytest.raises(error, match=message), spmd.set_current_mesh(mesh, local_axes=local_axes):
        pass
    assert spmd.current_mesh_names() == {"dp": DP, "tp": TP}


def test_a_bad_axis_is_named(typed):
    x = typed(2, dp=P, tp=P)
    with pytest.raises(SpmdTypeError, match="tpp"):
        spmd.all_reduce(x, "tpp", dst=R)
    with pytest.raises(TypeError, match="an axis is"):
        spmd.all_reduce(x, 0, dst=R)
    with pytest.raises(ValueError, match=r"repeated|overlap"):
        spmd.all_reduce(x, ("tp", "tp"), dst=R)


def test_an_axis_needs_a_group_to_communicate(fake_mesh):
    with pytest.raises(ValueError, match="in no process group"):
        spmd.all_reduce(torch.ones(2), MeshAxis.of(2, 3), dst=R)


def along_one_rank(axis):
    results = []
    for src, dst in itertools.product([R, I, P, S(1)], repeat=2):
        x = made({axis: src}, V, grad=True)
        y = spmd.redistribute(x, axis, src=src, dst=dst)
        assert list(spmd.get_local_type(y).values()) == [V]
        results += [y.detach(), *torch.autograd.grad(y, x, made(V))]
    return [*results, spmd.reduce_scatter(spmd.all_gather(x, axis, dst=R), axis).detach()]


def test_an_axis_of_one_rank_has_no_type_and_changes_no_value(threads):
    def plain(groups):
        with spmd.set_current_mesh(groups), spmd.typecheck(), torch.enable_grad():
            assert list(spmd.current_mesh_names()) == ["dp"]
            assert list(spmd.current_mesh_all_names()) == ["dp", "tp"]
            results = along_one_rank("tp")
        return torch.stack(results)

    mesh = threads.slice(tp=slice(0, 1))
    with mesh.activate():
        remote = torch.stack(along_one_rank("tp"))
        inside = regent.remote(plain)({name: mesh.process_group(name) for name in BOTH})
    for found in regent.inspect([remote, inside]):
        assert torch.equal(found, torch.ones(33, 4, 4))


def test_a_flattened_axis_checks_and_changes_each_part(typed):
    assert types(spmd.all_reduce(typed(2, dp=P, tp=P), BOTH, dst=I)) == [I, I]
    for wrong in BOTH:
        with pytest.raises(SpmdTypeError, match=f'Partial on axis "{wrong}"'):
            spmd.all_reduce(typed(2, **dict.fromkeys(BOTH, P) | {wrong: R}), BOTH, dst=R)


def test_a_flattened_group_changes_each_part_without_a_mesh(_device_mesh):
    with spmd.typecheck():
        y = spmd.all_reduce(made({DP: P, TP: P}), dist.group.WORLD, dst=R)
        assert spmd.get_local_type(y) == {DP: R, TP: R}
        with pytest.raises(SpmdTypeError, match="overlap"):
            made({DP: V, FLAT: V})
        with pytest.raises(SpmdTypeError, match="overlap"):
            made({DP: V}) + made({FLAT: V})


def test_a_collective_along_a_part_of_a_flattened_type_is_refused(_device_mesh):
    with spmd.typecheck(strict_mode="permissive"), pytest.raises(SpmdTypeError, match="overlap"):
        spmd.all_reduce(made({FLAT: R}), TP, dst=R)


@pytest.mark.parametrize("kind", [R, I, V, P])
def test_axes_with_one_type_flatten_and_split_again(fake_mesh, kind):
    x = made(kind)
    with spmd.typecheck():
        flat = spmd.reinterpret_mesh(x, {FLAT: kind})
        assert spmd.get_local_type(flat) == {FLAT: kind}
        assert spmd.get_local_type(x) == {DP: kind, TP: kind}
        assert spmd.get_local_type(spmd.reinterpret_mesh(flat, fake_mesh)) == {DP: kind, TP: kind}
        assert flat.data_ptr() == x.data_ptr()
        assert spmd.reinterpret_mesh(x, [FLAT], inplace=True) is x
        assert spmd.get_local_type(x) == {FLAT: kind}


def test_shared_axes_keep_their_types_and_specs_map_as_groups():
    outer, flat = MeshAxis.of(2, 4), MeshAxis.of(4, 2)
    with spmd.typecheck():
        x = made({TP: P}, PartitionSpec(None, (outer, DP)))
        y = spmd.reinterpret_mesh(x, [flat, TP])
        assert spmd.get_local_type(y) == {flat: V, TP: P}
        assert spmd.get_partition_spec(y) == PartitionSpec(None, flat)
        back = spmd.reinterpret_mesh(y, [outer, DP, TP])
        assert spmd.get_partition_spec(back) == PartitionSpec(None, (outer, DP))


@pytest.mark.parametrize(
    ("given", "target", "message"),
    [
        ({DP: V, TP: R}, [FLAT], "one type on each side"),
        ({DP: V}, [FLAT], "the same ranks"),
        ({DP: V, TP: P}, [DP], "the same ranks"),
        ({DP: V, TP: V}, [MeshAxis.of(8, 1)], "the same ranks"),
        ({DP: V, TP: V}, {FLAT: R}, "not R"),
        ({DP: S(0), TP: S(1)}, [FLAT], "one dimension together"),
        (PartitionSpec(("tp", "dp"), None), [FLAT], "in the same order"),
    ],
)
def test_a_relabelling_that_would_change_the_meaning_raises(fake_mesh, given, target, message):
    with spmd.typecheck(), pytest.raises(SpmdTypeError, match=message):
        spmd.reinterpret_mesh(made(given), target)


def test_reinterpret_mesh_does_nothing_with_checking_off(fake_mesh):
    x = made(V) * 2
    assert spmd.reinterpret_mesh(x, {FLAT: V}) is x


def test_operands_are_relabelled_to_the_current_mesh(fake_mesh):
    x, mixed = made(PartitionSpec(BOTH, None)), made({"dp": V, "tp": R})
    with spmd.set_current_mesh({"all": FLAT}), spmd.typecheck(local=False):
        y = x * 2
        assert spmd.get_local_type(y) == {FLAT: V}
        assert spmd.get_partition_spec(y) == PartitionSpec(FLAT, None)
        assert spmd.get_local_type(spmd.all_gather(x, "all", src=S(0), dst=R)) == {FLAT: R}
        with pytest.raises(SpmdTypeError, match="one type on each side"):
            mixed * 2
    with spmd.typecheck(local=False):
        half = spmd.all_gather(y, "tp", src=S(0), dst=R)
        assert spmd.get_local_type(half) == {DP: V, TP: R}
        assert spmd.get_partition_spec(half) == PartitionSpec(DP, None)


def across_meshes(weight, x, relabel):
    """A weight of the dp by tp mesh, in a loss that is summed over the flattened one."""
    spmd.assert_type(weight.requires_grad_(), R)
    spmd.assert_type(x, V)
    with relabel(weight, x) as (flat_weight, flat_x):
        loss = spmd.all_reduce((flat_weight * flat_x).square().sum(), "all", dst=I)
        loss.backward()
    assert types(weight.grad) == [P, P]
    return loss.detach(), spmd.all_reduce(weight.grad, BOTH, dst=R)


ROWS = list(torch.arange(8.0).view(4, 2))


@pytest.mark.parametrize("setting", ["remote", "plain", "implicit"])
def test_gradients_cross_from_one_mesh_to_another(grid, setting):
    def plain(rank, groups):
        flat = {"all": groups[BOTH]}

        @contextlib.contextmanager
        def relabel(*tensors):
            if setting == "plain":
                tensors = [spmd.reinterpret_mesh(tensor, flat) for tensor in tensors]
            with spmd.set_current_mesh(flat):
                yield tensors

        weight, x = ROWS[1].clone(), ROWS[rank].clone()
        with spmd.typecheck():
            return across_meshes(weight, x, relabel)

    def remote(*tensors):
        flat = grid.flatten("all")
        return contextlib.nullcontext([spmd.reinterpret_mesh(t, flat) for t in tensors])

    if setting == "remote":
        loss, grad = across_meshes(spread(grid, ROWS[1:2] * 4), spread(grid, ROWS), remote)
        ranks = zip(collect(loss), collect(grad), strict=True)
    else:
        ranks = on_plain_tensors(grid, plain)
    weight = ROWS[1].clone().requires_grad_()
    loss = (weight * torch.stack(ROWS)).square().sum()
    expected = (loss, *torch.autograd.grad(loss, weight))
    torch.testing.assert_close(list(ranks), [expected] * 4, rtol=0, atol=0)


def test_a_remote_tensor_is_relabelled_only_where_its_meaning_survives(threads):
    flat = threads.flatten("all")
    with threads.activate():
        x, mixed = made(PartitionSpec(BOTH, None)), made({"dp": V, "tp": R})
    y = spmd.reinterpret_mesh(x, flat)
    assert (spmd.get_local_type(y), spmd.get_partition_spec(y)) == ({"all": V}, ("all", None))
    assert spmd.get_partition_spec(spmd.reinterpret_mesh(y, threads)) == (BOTH, None)
    renamed = spmd.reinterpret_mesh(mixed, threads.rename(tp="ep"))
    assert spmd.get_local_type(renamed) == {"dp": V, "ep": R}
    with pytest.raises(SpmdTypeError, match="one type on each side"):
        spmd.reinterpret_mesh(mixed, flat)
    with pytest.raises(ValueError, match="Use to_mesh"):
        spmd.reinterpret_mesh(x, threads.slice(dp=0))
