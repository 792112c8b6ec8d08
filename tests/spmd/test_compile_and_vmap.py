"""Typed code under ``torch.compile``, where nothing is checked, and under ``vmap``."""

import functools

import pytest
import torch

from regent import I, P, R, S, SpmdTypeError, V, _torch, spmd
from tests.spmd.ranks import BOTH, collect, on_plain_tensors

compiled = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")


def everything(x, axis):
    """Each thing that a step can do, forward and backward. The axis has two ranks."""
    wide = {"op_dtype": torch.float64, "out_dtype": torch.float32}
    x = spmd.convert(x, axis, src=I, dst=R, backward_options={"op_dtype": torch.float64})
    x = spmd.all_to_all(spmd.shard(x, axis, src=R, dst=S(0)), axis, src=S(0), dst=S(-1))
    x = spmd.all_gather(x, axis, src=S(1), dst=R)
    x = spmd.reduce_scatter(spmd.convert(x * x, axis, src=R, dst=P), axis, dst=S(0), **wide)
    x = spmd.redistribute(x, axis, src=S(0), dst=P)
    x = spmd.all_reduce(x * 2, axis, dst=I, inplace=True)
    own = spmd.convert(x[:3], axis, src=I, dst=S(0))
    return spmd.all_gather(own, axis, src=S(0), dst=I, split_sizes=[2, 1])


WHOLE = torch.arange(8.0).view(4, 2)


def test_compiled_collectives_give_the_values_and_gradients_of_one_process(threads):
    """One rank compiles, and its partner, which does not, has to meet the same collectives."""

    def run(rank, groups):
        if rank < 2:
            x = WHOLE.clone().requires_grad_()
            with _torch.suspend_modes():  # A worker watches what a remote function writes.
                y = (compiled(everything) if rank else everything)(x, groups["tp"])
                return y.detach(), *torch.autograd.grad(y, x, WHOLE[1:])

    x = WHOLE.clone().requires_grad_()
    y = 2 * x[:3] ** 2
    expected = (y, *torch.autograd.grad(y, x, WHOLE[1:]))
    torch.testing.assert_close(on_plain_tensors(threads, run)[:2], [expected] * 2, rtol=0, atol=0)


@spmd.local_map(in_types=(R,), out_types=R)
def mapped(x):
    return x * 2


@spmd.no_typecheck(out_types=R)
def paused(x):
    return x * 3


def test_annotations_trace_as_nothing(fake_mesh):
    def annotated(x):
        spmd.assert_type(x, {"dp": R}, spmd.PartitionSpec("tp"))
        with spmd.no_typecheck(), spmd.local():
            y = spmd.assert_type_like(paused(mapped(x)), x)
        y = spmd.reinterpret_mesh(spmd.mutate_type(y, "tp", src=V, dst=P), fake_mesh)
        return -y if spmd.is_type_checking() or spmd.TYPE_CHECKING else y

    x = torch.nn.Parameter(torch.ones(2))
    (y := compiled(annotated)(x)).sum().backward()
    assert y.tolist() == x.grad.tolist() == [6, 6]
    assert spmd.get_local_type(x) == {}


@pytest.mark.parametrize(
    "axis", ["tp", spmd.MeshAxis.of(2, 1), BOTH], ids=["name", "axis", "tuple"]
)
def test_an_axis_of_the_current_mesh_traces_with_dynamic_shapes(fake_mesh, axis):
    def there_and_back(x):
        whole = spmd.all_gather(x, axis, src=S(0), dst=R)
        return whole, spmd.reduce_scatter(whole * 2, axis, dst=S(0))

    function, size = compiled(there_and_back, dynamic=True), 4 if axis == BOTH else 2
    for length in (3, 5):
        whole, own = function(torch.ones(length, requires_grad=True))
        assert (len(whole), len(own)) == (size * length, length)


def test_a_compiled_name_follows_the_current_mesh(fake_mesh):
    gather = compiled(lambda x: spmd.all_gather(x, "tp", dst=R))
    assert len(gather(torch.ones(3))) == 2
    with spmd.set_current_mesh({"tp": torch.distributed.group.WORLD}):
        assert len(gather(torch.ones(3))) == 4
    assert len(gather(torch.ones(3))) == 2


def test_a_compiled_function_runs_eagerly_and_is_checked_inside_typecheck(fake_mesh):
    finish = torch.compile(lambda x: spmd.all_reduce(x, "tp", dst=R).relu(), backend="aot_eager")
    with spmd.typecheck():
        y = finish(spmd.assert_type(torch.randn(2), {"dp": R, "tp": P}))
        assert spmd.get_axis_local_type(y, "tp") is R
        with pytest.raises(SpmdTypeError, match="once for each rank"):
            finish(y)


BATCH = torch.arange(48.0).view(4, 3, 2, 2)


def batched(x, axis):
    """Two nested maps, and a cast of a tensor that neither of them maps."""

    def one(example):
        return everything(example, axis) * spmd.convert(x[0, 0, 0, 0], axis, src=I, dst=I)

    return torch.vmap(torch.vmap(one, in_dims=1), in_dims=1)(x)


@pytest.mark.parametrize("checked", [False, True])
def test_collectives_under_vmap_give_the_values_and_gradients_of_a_loop(threads, checked):
    def run(rank, groups):
        x = spmd.assert_type((BATCH + 1).requires_grad_(), I)
        with spmd.typecheck(local=False) if checked else spmd.no_typecheck():
            (y := batched(x, "tp")).sum().backward()
        return y.detach(), x.grad

    x = (BATCH + 1).requires_grad_()
    y = (2 * x[:3] ** 2 * x[0, 0, 0, 0]).movedim(0, 2)
    expected = (y, *torch.autograd.grad(y.sum(), x))
    torch.testing.assert_close(on_plain_tensors(threads, run), [expected] * 4, rtol=0, atol=0)


def test_vmap_carries_types_in_and_out(typed):
    v, r, p = typed((3, 2), tp=V), typed(2), typed((3, 2), tp=P)
    assert spmd.get_axis_local_type(torch.vmap(lambda row: row * r)(v), "tp") is V
    assert spmd.get_axis_local_type(torch.vmap(lambda row: row * r)(p), "tp") is P
    with pytest.raises(SpmdTypeError, match="Partial"):
        torch.vmap(torch.relu)(p)

    def gather(row):
        return spmd.all_gather(row, "tp", dst=I, gather_dim=-1)

    whole = torch.vmap(gather)(v)
    assert (whole.shape, spmd.get_axis_local_type(whole, "tp")) == ((3, 2, 2), I)


def test_types_are_declared_and_read_under_vmap(typed):
    def declare(row, kind):
        assert kind in spmd.get_local_type(spmd.assert_type(row, {"tp": kind})).values()
        assert spmd.get_axis_local_type(row, "tp") is kind
        return row * 2

    doubled = torch.vmap(lambda row: declare(row, P))(typed((3, 2), tp=V))
    assert spmd.get_axis_local_type(doubled, "tp") is P
    with pytest.raises(SpmdTypeError, match="is said to be Replicate"):
        torch.vmap(lambda row: declare(row, R))(doubled)


def test_a_cast_under_vmap_knows_that_a_gradient_is_needed(typed):
    with pytest.raises(SpmdTypeError, match="summed over the ranks twice"):
        torch.vmap(lambda x: spmd.convert(x, "tp", src=I, dst=R))(typed((3, 2), grad=True))


def energy(x, convert=lambda x, **_: x, all_reduce=lambda x, **_: x):
    """By default in one process."""
    shard = convert(x, src=I, dst=S(0))
    return all_reduce(shard.pow(3).sum(), src=V, dst=I).sin()


def derivatives(function, x):
    func, rows = torch.func, torch.stack([x, x / 2])
    return {
        "grad": func.grad(function)(x),
        "jvp": func.jvp(function, (x,), (x * 2,))[1],
        "per sample": torch.vmap(func.grad(function))(rows),
        "grad of vmap": func.grad(lambda each: torch.vmap(function)(each).sum())(rows),
        "second": func.jacrev(func.grad(function))(x),
    }


def sharded_derivatives(*_):
    calls = (functools.partial(call, axis="tp") for call in (spmd.convert, spmd.all_reduce))
    function = functools.partial(energy, convert=next(calls), all_reduce=next(calls))
    with spmd.typecheck():
        return derivatives(function, spmd.assert_type(torch.arange(4.0) / 4, I))


def test_collectives_under_torch_func_give_the_derivatives_of_one_process(grid):
    expected = derivatives(energy, torch.arange(4.0) / 4)
    torch.testing.assert_close(on_plain_tensors(grid, sharded_derivatives), [expected] * 4)
    with grid.activate():
        torch.testing.assert_close(collect(sharded_derivatives()), [expected] * 4)


def test_per_sample_gradients_of_a_replicated_weight_are_terms(typed):
    def loss(w, x):
        return spmd.reinterpret((w * x).sum(), "tp", src=V, dst=P)

    per_sample = torch.vmap(torch.func.grad(loss), in_dims=(None, 0))
    grads = per_sample(typed(2, dp=I), typed((3, 2), tp=V))
    assert (grads.shape, spmd.get_axis_local_type(grads, "tp")) == ((3, 2), P)


def test_queries_of_types_trace_and_find_none(fake_mesh):
    def ask(x):
        answers = [spmd.get_local_type(x), spmd.has_local_type(x), spmd.get_partition_spec(x)]
        return x + 1, [*answers, spmd.maybe_get_axis_local_type(x, "tp")]

    assert compiled(ask)(torch.ones(1))[1] == [{}, False, None, None]


def test_a_compiled_query_finds_the_type_of_a_typed_argument(fake_mesh):
    @torch.compile(backend="eager")
    def ask(x):
        return x + 1, spmd.has_local_type(x), spmd.maybe_get_axis_local_type(x, "tp")

    assert ask(torch.ones(1))[1:] == (False, None)
    assert ask(spmd.assert_type(torch.ones(1), P))[1:] == (True, P)


def test_a_gradient_transform_still_compiles_whole(fake_mesh):
    with spmd.typecheck():  # It patches the transforms.
        pass
    gradient = compiled(torch.func.grad(lambda w: (w * w).sum()))
    assert gradient(torch.ones(2)).tolist() == [2, 2]
