"""Global tensors as DTensors inside remote functions, and back.

Each worker process takes seconds to import DTensor, so most of these run on threads.
"""

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.testing import assert_close

import regent
from regent import P, R, RemoteError, S, as_dtensor, distribute, gather, remote, type_of

#: Placements of a [5, 3] tensor, which no axis divides, and DTensor's for them.
LAYOUTS = [
    ({}, (Replicate(), Replicate())),
    ({"dp": S(0)}, (Shard(0), Replicate())),
    ({"dp": S(1), "tp": S(0)}, (Shard(1), Shard(0))),
    ({"dp": S(0), "tp": S(0)}, (Shard(0), Shard(0))),
    ({"dp": S(1), "tp": S(1)}, (Shard(1), Shard(1))),  # The last rank holds nothing.
    ({"dp": P, "tp": S(1)}, (Partial(), Shard(1))),
]


@pytest.mark.parametrize(("ours", "theirs"), LAYOUTS, ids=str)
def test_a_tensor_makes_the_round_trip(threads, ours, theirs):
    @remote
    def double(t):
        assert type(t) is DTensor
        assert (t.shape, t.stride(), t.placements) == ((5, 3), (1, 5), theirs)
        assert t.device_mesh.mesh_dim_names == ("dp", "tp")
        return {"twice": t + t, "whole": t.full_tensor()}

    for _ in range(2):  # The second call does not wait.
        plain = torch.randn(3, 5).t()
        x = distribute(plain, threads, **ours)
        result = double(as_dtensor(x))
        assert type_of(result["twice"]) == type_of(x)
        assert_close(gather(result["twice"] + x), plain * 3)
        assert_close(regent.inspect(result["whole"], dp=1, tp=1), plain)


def test_the_cache_tells_placements_apart(threads):
    negate, plain = remote(torch.neg), torch.randn(4, 4)
    for placement in (S(0), S(1), R):
        result = negate(as_dtensor(distribute(plain, threads, tp=placement)))
        assert type_of(result) == type_of(distribute(plain, threads, tp=placement))
        assert_close(gather(result), -plain)


def test_dtensor_computes_values_and_gradients(threads):
    def step(tensors):
        w = tensors["w"].requires_grad_()
        product = tensors["x"] @ w
        loss = product.tanh().mean()
        return product, loss, *torch.autograd.grad(loss, w)

    x, w = torch.randn(4, 6), torch.randn(6, 3)
    sharded = {"x": distribute(x, threads, dp=S(0), tp=S(1)), "w": distribute(w, threads, tp=S(0))}
    assert_close(gather(remote(step)(as_dtensor(sharded))), step({"x": x, "w": w}))


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, scale):
        ctx.save_for_backward(x, w)
        ctx.scale = scale
        return x @ w * scale

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return grad @ w.t() * ctx.scale, x.t() @ grad * ctx.scale, None


def test_a_remote_autograd_function_takes_dtensors(threads):
    x, w = torch.randn(5, 4, requires_grad=True), torch.randn(4, 3, requires_grad=True)
    sharded = distribute(x, threads, dp=S(0)), distribute(w, threads, tp=S(1))
    product = regent.remote_autograd_function(Product)
    for _ in range(2):
        Product.apply(x, w, 2.0).square().sum().backward()
        product.apply(*as_dtensor(sharded), 2.0).square().sum().backward()
        assert_close(gather([t.grad for t in sharded]), [x.grad, w.grad])


def test_redistribution_works_on_any_order_of_ranks(threads):
    move = remote(lambda t: t.redistribute(placements=[Replicate(), Shard(0)], async_op=True))
    plain = torch.randn(5, 3)
    for mesh in (threads, threads.rotate(tp=1), threads.slice(dp=slice(1, 2))):
        result = move(as_dtensor(distribute(plain, mesh, dp=S(0), tp=S(1))))
        assert type_of(result)["tp"] == S(0)
        assert_close(gather(result), plain)


def test_each_thread_has_its_own_submesh(threads):
    @remote
    def total(t):
        row = DTensor.from_local(t.to_local(), t.device_mesh["tp"], [Shard(0)])
        return (row * 2).full_tensor()

    plain = torch.randn(4, 2)
    result = total(as_dtensor(distribute(plain, threads, dp=S(1), tp=S(0))))
    assert_close(regent.inspect(result, dp=1, tp=0), plain[:, 1:] * 2)


def test_a_write_reaches_the_tensor_and_its_views(threads):
    scale = remote(lambda t: t.mul_(2))
    plain = torch.randn(5, 4)
    x = distribute(plain, threads, dp=S(0))
    columns, rows = x[:, 1:3], x[1:4]  # The second is a redistributed view.
    for _ in range(2):
        scale(as_dtensor(x)).add_(1)
        plain.mul_(2).add_(1)
        scale(as_dtensor(columns))
        plain[:, 1:3] *= 2
        scale(as_dtensor(rows))
        plain[1:4] *= 2
        assert_close(gather([x, rows]), [plain, plain[1:4]])


def test_autograd_notices_a_write(threads):
    x = distribute(torch.randn(4, requires_grad=True), threads, dp=S(0))
    y = x.exp()
    remote(lambda t: t.mul_(2))(as_dtensor(y.detach()))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_other_views_of_an_argument_come_back_as_copies(threads):
    views = remote(lambda t: (t.t(), t[:, 1:], t.to_local()))
    plain = torch.randn(4, 3)
    for _ in range(2):
        x = distribute(plain, threads, dp=S(0))
        turned, part, shard = views(as_dtensor(x))
        x.zero_()
        assert_close(gather([turned, part]), [plain.t(), plain[:, 1:]])
        assert_close(regent.inspect(shard, dp=1, tp=0), plain[2:])


def test_constants_and_per_rank_tensors_go_beside_dtensors(threads):
    @remote
    def fill(a, tied, rank):
        assert a is tied
        a.add_(1)
        return DTensor.from_local(rank[None], a.device_mesh, [Shard(0), Replicate()])

    with threads.activate():
        ones = torch.ones(1)
    ranks = fill(as_dtensor(ones), as_dtensor(ones), threads.rank("dp"))
    assert (gather(ranks).tolist(), gather(ones).item()) == ([0, 1], 2)


def test_a_recording_replays_a_call_that_was_made_before(threads):
    negate, plain = remote(lambda t: -t), torch.randn(5)
    x = distribute(plain, threads, tp=S(0))
    negate(as_dtensor(x))
    compiled = regent.compile(lambda t: negate(as_dtensor(t)) + 1)
    for step in range(3):
        assert_close(gather(compiled(x + step)), 1 - (plain + step))


def test_a_failure_on_one_rank_strands_nobody(threads):
    @remote
    def total(t, failing):
        if torch.distributed.get_rank() == failing:
            raise KeyError("one rank")
        return (t + t).redistribute(placements=[Replicate(), Replicate()])

    plain = torch.randn(4, 4)
    x = as_dtensor(distribute(plain, threads, dp=S(0), tp=S(1)))
    assert_close(gather(total(x, None)), plain * 2)
    with pytest.raises(RemoteError, match="one rank"):
        total(x, 3)
    assert_close(gather(total(x, None)), plain * 2)


@pytest.mark.parametrize(
    ("make", "remedy"),
    [
        (lambda t, mesh: distribute(t, mesh, tp=S(0, groups=2)), {"tp": S(0)}),
        (lambda t, mesh: distribute(t, mesh, tp=S(0), dp=S(0)), {"dp": S(0), "tp": S(0)}),
        (lambda t, mesh: distribute(t.t(), mesh, dp=S(0)).contiguous().flatten(), {"dp": S(0)}),
    ],
    ids=["groups", "order", "unevenly flattened"],
)
def test_a_layout_that_dtensor_lacks_is_refused_with_a_remedy(threads, make, remedy):
    x = make(torch.randn(8, 3), threads)
    with pytest.raises(ValueError, match="a DTensor cannot be split as") as caught:
        as_dtensor(x)
    assert f"redistribute({', '.join(f'{k}={v}' for k, v in remedy.items())})" in str(caught.value)
    assert_close(gather(remote(torch.neg)(as_dtensor(x.redistribute(**remedy)))), -gather(x))


def test_bad_arguments_are_refused(threads):
    x = distribute(torch.randn(4), threads, dp=S(0))
    learning = x.clone().requires_grad_()
    for call, text in [
        (lambda: as_dtensor(threads.rank("dp")), "per-rank"),
        (lambda: as_dtensor(torch.ones(2)), "use distribute"),
        (lambda: as_dtensor(torch.nn.Linear(1, 1)), "named_parameters"),
        (lambda: remote(torch.add)(as_dtensor(x), x), "wrong view(.|\n)*as_dtensor"),
        (lambda: remote(torch.neg)(as_dtensor(learning)), "needs a gradient"),
        (lambda: remote(torch.neg, propagate="mocked")(as_dtensor(x)), "propagate='cached'"),
        (lambda: regent.call_on_shard_and_fetch(torch.neg, as_dtensor(x)), "one rank"),
    ]:
        with pytest.raises(TypeError, match=text):
            call()


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda t: DTensor.from_local(t.to_local(), t.device_mesh["tp"]), "dimensions differ"),
        (
            lambda t: DTensor.from_local(
                torch.ones(3), t.device_mesh, t.placements, shape=t.shape, stride=t.stride()
            ),
            r"has shape \[3\], and should have \[2\]",
        ),
    ],
)
def test_a_result_that_is_no_global_tensor_is_an_error(threads, function, text):
    with pytest.raises(RemoteError, match=text):
        remote(function)(as_dtensor(distribute(torch.randn(4), threads, dp=S(0))))


def test_placements_are_checked_between_ranks_and_against_the_first_call(threads):
    @remote
    def claim(t, partial):
        placements = [Partial() if partial else Replicate(), Replicate()]
        return DTensor.from_local(torch.ones(2), t.device_mesh, placements)

    x = as_dtensor(distribute(torch.randn(4), threads))
    with pytest.raises(regent.RankMismatchError, match="partial over dp"):
        claim(x, threads.rank("dp"))
    claim(x, torch.tensor(0))
    with pytest.raises(RemoteError, match="differ from the prediction"):
        gather(claim(x, torch.tensor(1)))


def test_the_second_of_two_views_of_one_storage_can_be_returned(threads):
    second = remote(lambda a, b: b)
    for placement in (R, R, S(0), S(0)):
        x = distribute(torch.zeros(4, 2), threads, dp=placement)
        second(*as_dtensor([x[:, 0], x[:, 1]])).add_(1)
        assert gather(x).tolist() == [[0, 1]] * 4


@pytest.mark.filterwarnings("ignore:DTensor random operators")
def test_replicas_draw_alike(threads):
    x = as_dtensor(distribute(torch.ones(64), threads))
    dropped = remote(lambda t, _: torch.dropout(t, 0.5, True).to_local())(x, torch.ones(1))
    first, *others = regent.fetch_shards(dropped).result()
    assert set(first.tolist()) == {0, 2}
    assert_close(others, [first] * 3)


def test_worker_processes_write_redistribute_and_recover(pair):
    @remote
    def double(t, failing):
        if t.device_mesh.get_local_rank("dp") == failing:
            raise KeyError("one rank")
        return t.mul_(2).redistribute(placements=[Shard(1)])

    plain = torch.randn(5, 3)
    with pytest.raises(RemoteError, match="one rank"):
        double(as_dtensor(distribute(plain, pair, dp=S(0))), 1)
    for _ in range(2):
        x = distribute(plain, pair, dp=S(0))
        result = double(as_dtensor(x), None)
        assert type_of(result) == {"dp": S(1)}
        assert_close(gather([x, result]), [plain * 2] * 2)
