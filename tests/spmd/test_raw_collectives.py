"""The types of ``torch.distributed``'s own collectives, and of their functional forms."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

from regent import I, P, R, S, SpmdTypeError, V, spmd
from tests.spmd.ranks import BOTH, on_plain_tensors


@pytest.fixture
def tp(fake_mesh):
    with spmd.typecheck():
        yield fake_mesh.get_group("tp")


def made(shape, kind, grad=False):
    return spmd.assert_type(torch.randn(shape, requires_grad=grad), {"dp": V, "tp": kind})


def types(x):
    return [spmd.maybe_get_axis_local_type(x, axis) for axis in ("dp", "tp")]


@pytest.mark.parametrize("async_op", [False, True])
def test_all_reduce_finishes_a_sum_in_the_tensor_and_its_views(tp, async_op):
    x = made(4, P)
    view = x.view(2, 2)
    work = dist.all_reduce(x, group=tp, async_op=async_op)
    if async_op:
        work.wait()
    assert types(x) == types(view) == [V, R]
    with pytest.raises(SpmdTypeError, match="once for each rank"):
        dist.all_reduce(view, group=tp)


@pytest.mark.parametrize("kind", [R, I, V])
def test_a_sum_needs_partial(tp, kind):
    with pytest.raises(SpmdTypeError, match="to be Partial"):
        dist.all_reduce(made(4, kind), group=tp)


@pytest.mark.parametrize("op", [dist.ReduceOp.MAX, dist.ReduceOp.MIN, dist.ReduceOp.PRODUCT])
def test_other_reductions_take_varying_and_refuse_partial(tp, op):
    dist.all_reduce(x := made(4, V), op, group=tp)
    assert types(x) == [V, R]
    with pytest.raises(SpmdTypeError, match="which is Partial"):
        dist.all_reduce(made(4, P), op, group=tp)


def test_the_default_group_is_every_axis(tp):
    x = spmd.assert_type(torch.empty(4), P)
    dist.all_reduce(x)
    assert types(x) == [R, R]
    with pytest.raises(SpmdTypeError, match='Partial on axis "dp"'):
        dist.all_reduce(made(4, P))


def test_a_call_without_a_backward_refuses_a_tensor_that_needs_one(tp):
    x = made(4, P, grad=True) * 2
    with pytest.raises(SpmdTypeError, match="has no backward"):
        dist.all_reduce(x, group=tp)
    with torch.no_grad():
        dist.all_reduce(x, group=tp)
    with pytest.raises(SpmdTypeError, match="behind autograd's back"):
        x * 2


def test_a_part_of_a_tensor_is_not_reduced_alone(tp):
    with pytest.raises(SpmdTypeError, match="a part of a larger tensor"):
        dist.all_reduce(made(4, P)[:2], group=tp)


#: The call on a buffer and an input, their lengths, and the input's and the buffer's types.
BUFFERED = [
    (dist.all_gather_single, 4, 2, V, R),
    (lambda out, x, group: dist.all_gather(list(out.chunk(2)), x, group=group), 4, 2, V, R),
    (dist.reduce_scatter_single, 2, 4, P, V),
    (lambda out, x, group: dist.reduce_scatter(out, list(x.chunk(2)), group=group), 2, 4, P, V),
    (dist.all_to_all_single, 4, 4, V, V),
]


@pytest.mark.parametrize(("call", "out_length", "length", "src", "dst"), BUFFERED)
@pytest.mark.parametrize("factory", [torch.empty, torch.zeros])
def test_a_new_buffer_takes_the_type_of_what_arrives(
    tp, factory, call, out_length, length, src, dst
):
    call(out := factory(out_length), made(length, src), group=tp)
    assert types(out) == [V, dst]
    for wrong in {R, I, V, P} - {src}:
        with pytest.raises(SpmdTypeError, match="expects"):
            call(factory(out_length), made(length, wrong), group=tp)


def test_a_gather_fills_an_r_or_i_buffer_and_no_other(tp):
    for kind in (R, I):
        dist.all_gather_single(out := made(4, kind), made(2, V), group=tp)
        assert types(out) == [V, kind]
        dist.all_gather(outs := [made(2, kind), made(2, kind)], made(2, V), group=tp)
        assert [types(out) for out in outs] == [[V, kind]] * 2
    for kind in (V, P):
        with pytest.raises(SpmdTypeError, match="has to be R or I"):
            dist.all_gather_single(made(4, kind), made(2, V), group=tp)


def test_a_scatter_into_a_part_of_a_new_buffer_makes_all_of_it_vary(tp):
    buffer = torch.zeros(4)
    dist.reduce_scatter_single(buffer[:2], made(4, P), group=tp)
    assert types(buffer) == [V, V]


def test_a_list_of_inputs_needs_the_type_in_each(tp):
    with pytest.raises(SpmdTypeError, match="expects"):
        dist.reduce_scatter(torch.empty(2), [made(2, P), made(2, R)], group=tp)


def test_a_result_varies_where_any_of_its_inputs_does(tp):
    first = spmd.assert_type(torch.empty(2), {"dp": R, "tp": P})
    dist.reduce_scatter(out := torch.empty(2), [first, made(2, P)], group=tp)
    assert types(out) == [V, V]
    with pytest.raises(SpmdTypeError, match="only some are Partial"):
        dist.reduce_scatter(out, [first, spmd.assert_type(torch.empty(2), P)], group=tp)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, group: dist.broadcast(x, 0, group=group),
        lambda x, group: dist.reduce(x, 0, group=group),
        lambda x, group: dist.send(x, 1, group=group),
        lambda x, group: dist.recv(x, 1, group=group),
        lambda x, group: funcol.broadcast(x, 0, group).wait(),
    ],
)
def test_other_calls_need_no_typecheck(tp, call):
    x = made(4, V)
    with pytest.raises(SpmdTypeError, match="has no SPMD type"):
        call(x, tp)
    with spmd.no_typecheck():
        call(x, tp)
    dist.barrier(group=tp)


FUNCTIONAL = [
    (lambda x, group: funcol.all_reduce(x, "sum", group), P, R),
    (lambda x, group: torch.add(*funcol.all_reduce_coalesced([x, x], "sum", group)), P, R),
    (lambda x, group: funcol.all_gather_single(x, 0, group), V, R),
    (lambda x, group: funcol.all_gather_single(x, 1, group), V, R),
    (lambda x, group: funcol.reduce_scatter_single(x, "sum", 0, group), P, V),
    (lambda x, group: funcol.reduce_scatter_single(x, "sum", 1, group), P, V),
    (lambda x, group: funcol.all_to_all_single(x, None, None, group), V, V),
]


@pytest.mark.parametrize(("call", "src", "dst"), FUNCTIONAL)
@pytest.mark.parametrize("grad", [False, True])
def test_functional_collectives_are_typed_before_and_after_the_wait(tp, grad, call, src, dst):
    x = made((2, 2), src, grad)
    y = call(x, tp)
    assert types(y) == types(y.view(-1)) == types(y * 2) == [V, dst]
    assert types(funcol.wait_tensor(call(x, tp))) == [V, dst]
    assert types(x) == [V, src]
    with pytest.raises(SpmdTypeError, match="expects"):
        call(made((2, 2), R, grad), tp)
    if grad:
        y.backward(made(y.shape, dst.backward_type()))
        assert types(x.grad) == [V, src.backward_type()]


def test_the_tensor_inside_a_pending_result_has_its_type(tp):
    y = funcol.all_reduce(made(4, P), "sum", tp)
    assert isinstance(y, funcol.AsyncCollectiveTensor)
    assert types(y.wait()) == [V, R]
    y.add_(made(4, V))
    assert types(y) == types(y.wait()) == [V, V]


def test_a_typed_collective_takes_a_pending_result(tp):
    y = funcol.reduce_scatter_single(made(4, P), "sum", 0, tp)
    assert types(spmd.all_gather(y, tp, dst=I)) == [V, I]
    assert types(spmd.reinterpret(y, tp, src=V, dst=P)) == [V, P]
    assert types(y) == [V, V]


def test_a_functional_collective_keeps_the_shards_that_it_leaves_in_order(tp):
    def spec(call, *given):
        with spmd.typecheck(local=False):
            y = call(spmd.assert_type(torch.randn(2, 2), *given), tp)
        return spmd.get_partition_spec(funcol.wait_tensor(y))

    gather, scatter, dp = FUNCTIONAL[2][0], FUNCTIONAL[4][0], spmd.normalize_axis("dp")
    assert spec(gather, {"dp": S(1), "tp": S(0)}) == (None, dp)
    assert spec(gather, spmd.PartitionSpec(BOTH, None)) == (dp, None)
    assert spec(gather, {"dp": S(0), "tp": S(1)}) is None
    assert spec(scatter, {"dp": S(1), "tp": P}) == (None, dp)


def test_an_average_with_a_backward_refuses_equal_values(tp):
    assert types(funcol.all_reduce(made(2, V, grad=True), "avg", tp) * 2) == [V, R]
    with pytest.raises(SpmdTypeError, match="expects"):
        funcol.all_reduce(made(2, I, grad=True), "avg", tp)


def test_functional_collectives_run_in_a_remote_function(threads):
    def run(rank, groups):
        x = spmd.assert_type(torch.tensor([rank + 1.0], requires_grad=True), P)
        with spmd.typecheck():
            total = funcol.all_reduce(x, "sum", groups[BOTH])
            spmd.convert(total.square(), BOTH, src=R, dst=P).backward()
            return (total + 0).item(), x.grad.item(), types(x.grad)

    assert on_plain_tensors(threads, run) == [(10, 20, [R, R])] * 4
