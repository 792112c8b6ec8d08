"""Debug mode tests declarations against the data, on real process groups and on remote tensors."""

import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from regent import I, P, R, S, SpmdTypeError, V, spmd
from regent._spmd.debug import declared_types
from regent.spmd import PartitionSpec, rules
from tests.spmd.ranks import on_plain_tensors

AXES = ("dp", "tp")


class Rank:
    """What a scenario is given. Its coordinates are numbers or remote tensors."""

    def __init__(self, dp, tp, groups=None):
        self.dp, self.tp, self.groups, self.made = dp, tp, groups, 0

    def make(self, *shape, grad=False, **types):
        """A tensor of this local shape, whose values differ wherever `types` allow."""
        self.made += 1
        with spmd.no_typecheck():
            phase = torch.arange(torch.Size(shape).numel()).view(shape) ** 2 * 0.37 + self.made
            for step, axis in enumerate(AXES, 1):
                if types.get(axis, R) not in (R, I):
                    phase = phase * (1 + 0.3 * step * getattr(self, axis)) + getattr(self, axis)
            data = phase.sin()
        return spmd.assert_type(data.requires_grad_(grad), types, R)


def outcome(scenario, rank, local):
    with warnings.catch_warnings(record=True) as caught, spmd.typecheck(local=local, debug=True):
        warnings.simplefilter("always")
        declared_types.warn_once.cache_clear()
        try:
            scenario(rank)
        except SpmdTypeError as failure:
            return [f"error: {failure}".partition("\nOperands")[0]]
    return [f"warning: {warning.message}" for warning in caught]


@pytest.fixture
def on_plain(grid):
    def run(scenario, local=True):
        def on_rank(rank, groups):
            return outcome(scenario, Rank(*divmod(rank, 2), groups), local)

        first, *others = on_plain_tensors(grid, on_rank)
        assert others == [first] * 3
        return "\n".join(first)

    return run


@pytest.fixture(params=["plain", "remote"])
def run(request):
    """``run(scenario)`` gives its error or its warnings, as text."""
    if request.param == "plain":
        return request.getfixturevalue("on_plain")
    mesh = request.getfixturevalue("threads")

    def on_remote(scenario, local=True):
        with mesh.activate():
            return "\n".join(outcome(scenario, Rank(*map(mesh.rank, AXES)), local))

    return on_remote


def mapped(function, **out):
    return spmd.local_map(out_types={"dp": R, "tp": R} | out)(function)


# Replicas


@pytest.mark.parametrize("kind", [R, I])
def test_unequal_data_cannot_be_declared_equal(run, kind):
    def scenario(rank):
        spmd.mutate_type(x := rank.make(3, tp=V), "tp", src=V, dst=kind)
        spmd.assert_type(x, {"tp": kind})

    assert f'{kind.value} on axis "tp", but the ranks hold different' in run(scenario)


def test_equal_data_passes_with_its_infinities_and_nans(run):
    def scenario(rank):
        x = rank.make(4) / torch.tensor([1.0, 0, 1, 1]) * torch.tensor([1, 1, torch.nan, 1])
        for tensor in (x, x > 0, x[:0], x[0].long()):
            spmd.assert_type(tensor, R)

    assert run(scenario) == ""


@pytest.mark.parametrize(
    "leak",
    [
        lambda rank: torch.tensor(rank.tp),
        lambda rank: rank.make(3) * rank.tp,
        lambda rank: torch.ones(2 + rank.tp),
        lambda rank: torch.ones(rank.tp),
    ],
    ids=["tensor", "product", "shape", "empty"],
)
def test_a_number_that_depends_on_the_rank_is_caught(on_plain, leak):
    assert 'Replicate on axis "tp", but the ranks hold different' in on_plain(leak)


def test_a_product_with_the_rank_never_passes_as_replicated(run):
    found = run(lambda rank: spmd.assert_type(rank.make(3) * rank.tp, R))
    assert found.startswith("error")
    assert 'Replicate on axis "tp"' in found


def test_a_fake_group_is_not_asked(fake_mesh):
    with spmd.typecheck(debug=True), warnings.catch_warnings():
        warnings.simplefilter("error")
        x = spmd.assert_type(torch.randn(2, 2, requires_grad=True), {"dp": R, "tp": S(0)})
        assert spmd.get_partition_spec(mapped(torch.sin, tp=S(0))(x))[0] is not None


def test_the_out_types_of_no_typecheck_are_compared_between_ranks(run):
    def scenario(rank):
        spmd.no_typecheck(out_types=R)(torch.sin)(rank.make(3, tp=V))

    assert "ranks hold different values" in run(scenario)


# Forward


def test_true_declarations_pass_in_silence(run):
    def scenario(rank):
        x, w = rank.make(2, 3, grad=True, dp=S(0), tp=S(1)), rank.make(3, 4, grad=True, tp=S(0))
        mapped(torch.matmul, dp=S(0), tp=P)(x, w)
        mapped(lambda x: x.relu().t(), dp=S(1), tp=S(0))(x)
        mapped(lambda x: (x > 0).sum(), dp=P, tp=P)(x)

    assert run(scenario, local=False) == ""


def test_half_precision_and_captured_weights_are_tested_too(run):
    def scenario(rank):
        x, w = rank.make(2, 3, grad=True, tp=S(0)).bfloat16(), rank.make(3, 3).bfloat16()
        mapped(lambda x: (x @ w).tanh(), tp=S(0))(spmd.assert_type(x, {"tp": S(0)}))

    assert run(scenario) == ""


def test_collectives_in_the_body_do_nothing_on_whole_tensors(run):
    def body(x, w):
        h = spmd.all_gather(x, "tp", src=S(0), dst=R) @ w
        return spmd.reduce_scatter(h.tanh() @ w.t(), "tp", src=V, dst=S(0))

    def scenario(rank):
        x, w = rank.make(2, 3, grad=True, tp=S(0)), rank.make(3, 2, grad=True, tp=S(1))
        mapped(body, tp=S(0))(x, w)

    assert run(scenario) == ""


def test_the_wrong_dimension_is_caught_and_the_right_one_named(run):
    found = run(lambda rank: mapped(lambda x: x * 2, tp=S(1))(rank.make(2, 2, tp=S(0))))
    assert "is declared {tp: S(1)}, but it is {tp: S(0)}" in found


def test_the_wrong_order_of_two_axes_is_caught(run):
    def scenario(rank):
        x = spmd.assert_type(rank.make(2, dp=V, tp=V), PartitionSpec(AXES))
        spmd.local_map(out_types=PartitionSpec(AXES[::-1]))(torch.sin)(x)

    assert "but it is {dp: S(0), tp: S(0)} with dp outside tp" in run(scenario)


def opaque(function, **out):
    """`function` as an autograd function whose hook asserts `out`, whatever it is given."""

    class Opaque(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *xs):
            return function(*xs)

        @staticmethod
        def spmd_typecheck(y, *, xs):
            rules.ignore(*xs)
            spmd.assert_type(y, out, R)

    return Opaque.apply


@pytest.mark.parametrize(
    ("kind", "local", "expected"),
    [(V, False, "but it is {tp: P}"), (R, True, "ranks hold different"), (S(0), True, "{tp: P}")],
)
def test_a_sum_declared_as_something_else_is_caught(run, kind, local, expected):
    def scenario(rank):
        opaque(torch.matmul, tp=kind)(rank.make(2, 3, tp=S(1)), rank.make(3, 2, tp=S(0)))

    found = run(scenario, local)
    assert found.startswith("error")
    assert expected in found


def test_in_local_mode_v_may_stand_for_the_terms_of_a_sum(run):
    def scenario(rank):
        opaque(torch.matmul, tp=V)(rank.make(2, 3, tp=S(1)), rank.make(3, 2, tp=S(0)))

    assert run(scenario) == ""


@pytest.mark.parametrize(("function", "kind"), [(lambda x: x.cumsum(0), S(0)), (torch.relu, P)])
def test_a_function_that_does_not_commute_with_its_types_is_caught(run, function, kind):
    found = run(lambda rank: opaque(function, tp=kind)(rank.make(8, tp=kind)))
    assert found.startswith("error")
    assert "shards do not make up" in found


def test_an_axis_without_a_whole_does_not_excuse_the_others(run):
    found = run(lambda rank: mapped(torch.sin, dp=V, tp=S(1))(rank.make(2, 2, dp=V, tp=S(0))))
    assert "but it is {tp: S(0)}" in found


@pytest.mark.parametrize(
    ("function", "given", "kind", "reason"),
    [
        (torch.sin, V, S(0), "nothing says how the shards of argument 0"),
        (lambda x: x.view(2, 2), S(0), S(0), "raises RuntimeError"),
        (lambda x: x[:4] * 1, S(0), S(0), "a size may be built in"),
        (lambda x: x.mean() / 2, S(0), P, "a factor of 2"),
        (lambda x: x + spmd.no_typecheck(out_types={"dp": R, "tp": V})(torch.rand_like)(x), S(0),
         S(0), "random numbers"),
    ],
    ids=["plain V", "view", "slice", "mean", "random"],
)  # fmt: skip
def test_what_cannot_be_tested_warns_once_for_its_line(run, function, given, kind, reason):
    def scenario(rank):
        for _ in range(2):
            mapped(function, tp=kind)(rank.make(4, tp=given))

    [warning] = run(scenario).splitlines()
    assert warning.startswith("warning: debug mode cannot test the types of the results of")
    assert reason in warning


def test_a_captured_shard_warns(run):
    def scenario(rank):
        scale = rank.make(1, tp=V)
        mapped(lambda x: x * scale, tp=S(0))(rank.make(4, tp=S(0)))

    assert run(scenario).endswith("it depends on the rank, or on a tensor that is not an argument")


def test_uneven_shards_warn(on_plain):
    found = on_plain(lambda rank: mapped(torch.sin, tp=S(0))(rank.make(2 + rank.tp, tp=S(0))))
    assert found.endswith("the ranks' tensors differ in shape")


def test_raw_communication_warns(on_plain):
    def scenario(rank):
        def normalized(x):
            dist.all_reduce(total := x.sum(), group=rank.groups["tp"])
            return x / total

        opaque(normalized, tp=S(0))(rank.make(4, tp=S(0)))

    assert on_plain(scenario).endswith("it communicates through torch.distributed itself")


# Backward


def summed(x):
    return spmd.all_reduce(x, "tp", dst=R)


def hidden(function):
    """`function`, with results that show the checker nothing."""

    def run(*args):
        with spmd.no_typecheck():
            return function(*args)

    return run


def declared(forward, backward, src, dst):
    class Declared(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return hidden(backward)(grad)

        @staticmethod
        def spmd_typecheck(y, *, x):
            spmd.assert_type(x, {"tp": src})
            spmd.assert_type(y, {"dp": R, "tp": dst})

    return lambda rank: Declared.apply(rank.make(6, grad=True, tp=src))


def gathered(x):
    return spmd.all_gather(x, "tp", src=S(0), dst=R)


def scattered(x):
    return spmd.reduce_scatter(x, "tp", dst=S(0))


def own_piece(x):
    return spmd.convert(x, "tp", src=R, dst=S(0))


@pytest.mark.parametrize(
    "function",
    [
        (torch.clone, summed, I, R),
        (summed, torch.clone, P, I),
        (summed, summed, P, R),
        (gathered, scattered, S(0), R),
        (gathered, own_piece, S(0), I),
        (scattered, gathered, P, S(0)),
        (lambda x: x.float() * 3, lambda grad: grad * 3, R, R),
    ],
    ids=["I-R", "P-I", "P-R", "S-R", "S-I", "P-S", "float32 inside"],
)
def test_a_true_backward_passes_in_silence(run, function):
    assert run(declared(*function)) == ""


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        ((torch.clone, torch.clone, I, R), 'has to be I on axis "tp", but the ranks get different'),
        ((summed, torch.clone, P, R), 'has to be R on axis "tp", but the ranks get different'),
        ((torch.clone, lambda grad: summed(summed(grad)), I, R), "2 times too large"),
        ((summed, summed, P, I), "2 times too large"),
        ((gathered, scattered, S(0), I), "2 times too large"),
        ((gathered, own_piece, S(0), R), "2 times too small"),
        ((gathered, lambda grad: own_piece(grad) * 2, S(0), R), "only if all ranks are given"),
    ],
    ids=["I-R", "P-R", "twice", "P-I", "S-I", "S-R", "scaled"],
)
def test_a_missing_or_doubled_sum_is_caught_at_the_call(run, function, expected):
    found = run(declared(*function))
    assert found.startswith("error: the backward of Declared does not fit its declared types")
    assert expected in found


@pytest.mark.parametrize(
    "function", [lambda x: x + (x.round() - x).detach(), lambda x: x * x.detach().exp()]
)
def test_a_backward_that_is_not_meant_as_the_derivative_only_warns(run, function):
    found = run(lambda rank: mapped(function, tp=V)(rank.make(6, grad=True, tp=V)))
    assert found.startswith("warning: debug mode cannot test the backward")


def test_a_raw_sum_in_place_is_seen_through(on_plain):
    def scenario(times):
        def run(rank):
            def reduce(grad):
                for _ in range(times):
                    dist.all_reduce(grad, group=rank.groups["tp"])
                return grad

            declared(lambda x: x, reduce, I, R)(rank)

        return on_plain(run)

    assert scenario(1) == ""
    assert "is missing" in scenario(0)
    assert "once too often" in scenario(2)


# No disturbance


def test_results_gradients_buffers_and_draws_are_as_without_debug_mode(run):
    def scenario(rank):
        def step(debug):
            rank.made = 0
            x, w = rank.make(2, 3, grad=True, tp=S(0)), rank.make(3, 3, grad=True)
            counts, calls = rank.make(2, 4, tp=S(0)), rank.make(1)
            torch.manual_seed(0)

            @spmd.no_typecheck(out_types={"dp": R, "tp": V})
            def dropout(x):
                return F.dropout(x)

            def counted(x, counts):
                counts.add_(1)
                return dropout(x @ w)

            def captured(x):
                calls.add_(1)
                return x.sin()

            def block(x):
                return mapped(torch.tanh, tp=S(0))(x)

            with spmd.typecheck(debug=debug):
                y = mapped(counted, tp=S(0))(x, counts[:, 1])
                y = checkpoint(block, mapped(captured, tp=S(0))(y), use_reentrant=False)
                y.backward(rank.make(2, 3, dp=P, tp=V))
            return y, x.grad, w.grad, counts, calls, torch.rand(3)

        for plain, debugged in zip(step(False), step(True), strict=True):
            with spmd.no_typecheck():
                assert (plain != debugged).sum().item() == 0

    found = run(scenario)
    assert "error" not in found
    assert "it writes to a tensor that is not among its arguments" in found
