"""What goes wrong for users of such engines. The right answer is the one-process one."""

import contextlib
import io
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import regent
from regent import I, P, R, S
from tests.tensor.sharded.support import collectives, numbers


def assert_same_step(mesh, function, oracle, *inputs):
    """`inputs` are pairs of a plain tensor and its placements."""
    plain = [tensor for tensor, _ in inputs]
    placed = [regent.distribute(tensor, mesh, **placements) for tensor, placements in inputs]
    results = []
    for run, tensors in ((function, placed), (oracle, plain)):
        (loss := run(*tensors)).backward()
        results.append([loss, *(t.grad for t in tensors if t.requires_grad)])
    assert_close(regent.gather(results[0]), results[1])


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def test_the_gradient_of_a_replicated_router_is_summed(pair):
    x = randn(5, 3).detach()

    def own_expert(router, expert):
        gate = (x @ router).softmax(1).index_select(1, pair.rank("dp").view(1))
        return gate * (x @ expert[0])

    def mapped(router_type):
        return regent.local_map(own_expert, in_types=[router_type, {}], out_types={"dp": P})

    def oracle(router, experts):
        return ((x @ router).softmax(1).T[..., None] * (x @ experts)).sum(0).square().sum()

    inputs = (randn(3, 2), {}), (randn(2, 3, 4), {"dp": S(0)})
    assert_same_step(pair, lambda *w: mapped({"dp": R})(*w).square().sum(), oracle, *inputs)
    for omitted, remedy in (({}, r"to_local\(dp=R\)"), ({"dp": I}, "src=I, dst=R")):
        with pytest.raises(regent.SpmdTypeError, match=remedy):
            mapped(omitted)(*(regent.distribute(t, pair, **p) for t, p in inputs))


def test_a_round_trip_of_a_partial_result_keeps_the_gradient(pair):
    identity = regent.local_map(lambda t: t, in_types={"dp": P}, out_types={"dp": P})
    assert_same_step(
        pair,
        lambda a, b: identity(a @ b).square().sum(),
        lambda a, b: (a @ b).square().sum(),
        *((randn(3, 4), {"dp": S(1)}), (randn(4, 2), {"dp": S(0)})),
    )


def test_tokens_exchanged_between_experts_do_not_scale_the_gradient(pair):
    @regent.local_map(out_types={"dp": S(0)})
    def experts(tokens, weight):
        arrived = tokens[0].reduce("dp", "stack", scatter=True)
        return (arrived @ weight[0]).reduce("dp", "stack", scatter=True)[None]

    assert_same_step(
        pair,
        lambda tokens, weights: experts(tokens, weights).square().mean(),
        lambda tokens, weights: (tokens @ weights).square().mean(),
        *((randn(2, 2, 5, 3), {"dp": S(0)}), (randn(2, 3, 4), {"dp": S(0)})),
    )


def test_a_mean_loss_weighs_tokens_and_not_ranks(pair):
    labels = torch.tensor([0, 1, 2, 1, 2, -100, -100, -100])
    inputs = (randn(8, 3), {"dp": S(0)}), (labels, {"dp": S(0)})
    assert_same_step(pair, F.cross_entropy, F.cross_entropy, *inputs)


def test_gathering_over_the_wrong_axis_is_an_error_although_shapes_fit(grid):
    shards = regent.distribute(numbers(4), grid, tp=S(0)).to_local()
    with pytest.raises(regent.SpmdTypeError, match='Varying on axis "tp"'):
        regent.from_local(shards, dp=S(0))
    with pytest.raises(regent.SpmdTypeError, match='Varying on axis "tp"'):
        regent.from_local(shards.reduce("dp", "stack").flatten())


def test_a_pending_sum_is_finished_before_it_is_added_to_or_read(grid):
    assert (regent.distribute(torch.ones(6), grid, dp=S(0), tp=S(0)).sum() + 5).item() == 11
    assert float(regent.distribute(torch.tensor([3.0, 4.0]), grid, tp=S(0)).norm()) == 5


@pytest.mark.parametrize("rows", [1, 2, 7])
def test_a_batch_need_not_divide(grid, rows):
    def loss(x, w):
        return (x @ w).tanh().mean()

    assert_same_step(grid.flatten("dp"), loss, loss, (randn(rows, 3), {"dp": S(0)}), (randn(3), {}))


def test_unequal_shards_are_refused_in_both_directions(grid):
    mesh = grid.flatten("dp").slice(dp=slice(0, 3))
    with mesh.activate(), pytest.raises(regent.RankMismatchError, match="shape"):
        shards = regent.remote(lambda mesh: torch.ones((1, 4, 2)[mesh.rank()], 2))(mesh)
        regent.from_local(shards, dp=S(0))
    with pytest.raises(ValueError, match="split unevenly"):
        regent.distribute(torch.ones(7, 2), mesh, dp=S(0)).to_local()


@pytest.mark.parametrize(
    "placements", [{"tp": S(1)}, {"dp": S(0), "tp": S(0)}, {"tp": S(0), "dp": S(0)}]
)
def test_reshaping_does_not_scramble(grid, placements):
    weight = numbers(8, 3)

    def loss(x):
        return (x.reshape(8, 3) * weight).sum()

    assert_same_step(grid, loss, loss, (randn(6, 4), placements))


def test_a_product_sharded_on_two_batch_axes_makes_no_collective(grid):
    plain = [randn(4, 6, 3, 5), randn(4, 6, 5, 2)]
    a, b = regent.distribute(plain, grid, dp=S(0), tp=S(1))
    before = collectives(grid)
    (product := a @ b).sum().backward()
    assert collectives(grid) == before
    assert_close(regent.gather(product), plain[0] @ plain[1])


def test_random_shards_differ_and_replicas_agree(grid):
    like = regent.distribute(torch.zeros(2, 16), grid, dp=S(0))
    first, second = regent.fetch_shards([torch.rand_like(like) for _ in range(2)]).result()[::3]
    assert len(torch.cat([*first, *second]).unique()) == 64
    shards = regent.fetch_shards(torch.rand_like(like)).result()
    assert_close(shards[0::2], shards[1::2], rtol=0, atol=0)


def test_random_values_are_the_same_on_any_mesh(grid, threads):
    def draws(mesh, **placements):
        torch.manual_seed(3)
        like = regent.distribute(torch.ones(5, 6), mesh, **placements)
        made = [torch.randn_like(like), F.dropout(like), like.t().clone().uniform_()]
        with mesh.activate(global_view=True):
            return regent.gather([*made, torch.rand(3), torch.randint(99, (3,))])

    alone = draws(grid.slice(dp=slice(0, 1), tp=0))
    for drawn in (draws(grid, dp=S(0), tp=S(1)), draws(threads.flatten("x"), x=S(1, groups=2))):
        assert_close(drawn, alone, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:aten.nonzero")
@pytest.mark.parametrize("choices", [[0, 0, 1, 1], [1, 1, 1, 1]], ids=["one each", "one idle"])
def test_experts_that_a_rank_does_not_choose_hang_nobody(pair, choices):
    def loss(x, experts, chosen):
        total = torch.zeros_like(x)
        for expert in range(2):
            (rows,) = torch.where(chosen == expert)
            total = total.index_add(0, rows, x[rows] @ experts[expert])
        return total.square().sum()

    inputs = (
        (randn(4, 3), {"dp": S(0)}),
        (randn(2, 3, 3), {}),
        (torch.tensor(choices), {"dp": S(0)}),
    )
    assert_same_step(pair, loss, loss, *inputs)


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_no_rank_holds_the_whole_model_during_a_weight_sync(grid):
    def memory(mesh):
        """Each worker's resident bytes, now and at their peak."""
        regent.fetch_shards(mesh.rank()).result()
        figures = []
        for pid in mesh.pids:
            with open(f"/proc/{pid}/status") as status:
                fields = dict(line.split(":", 1) for line in status)
            figures.append([int(fields[name].split()[0]) * 1024 for name in ("VmRSS", "VmHWM")])
        return torch.tensor(figures).T

    with (
        regent.proc_mesh(dp=3, device="cpu") as trainer,
        regent.proc_mesh(tp=2, device="cpu") as generator,
    ):

        def sync(length):
            row = regent.distribute(torch.ones(1), trainer)
            weights = row.expand(length).redistribute(dp=S(0))
            return regent.to_mesh({"flat": weights}, generator, tp=S(0))["flat"].amin().item()

        sync(6)
        before = [memory(mesh)[0] for mesh in (trainer, generator)]
        assert sync(length := 36 << 20) == 1
        for mesh, resident in zip((trainer, generator), before, strict=True):
            assert (memory(mesh)[1] - resident).max() < 0.8 * 4 * length


def test_worker_output_reaches_a_swapped_stdout_before_the_call_returns(pair):
    tensor = regent.distribute(torch.arange(2), pair, dp=S(0))
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        regent.local_map(regent.remote(lambda shard: print(shard.item())))(tensor)
    assert sorted(stdout.getvalue().splitlines()) == ["[dp=0, tp=0] 0", "[dp=1, tp=0] 1"]
