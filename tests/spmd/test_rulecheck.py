"""`rulecheck` finds the hooks whose types are not true of forward."""

import pytest
import torch
import torch.distributed as dist

from regent import I, P, R, S, SpmdTypeError, V, spmd
from regent.spmd import PartitionSpec, SpmdType, rules
from regent.spmd.rulecheck import RuleCheckError, rulecheck


def unary(function, equation, **options):
    class Unary(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return function(x)

        @staticmethod
        def spmd_typecheck(*, x):
            return rules.einsum(equation, x, **options)

    return Unary


def linear(reduces):
    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, group):
            y = x @ weight.t()
            if reduces:
                dist.all_reduce(y, group=group)
            return y

        @staticmethod
        def spmd_typecheck(y, *, x, weight, group):
            rules.all_reduce(rules.einsum("mk,nk->mn", x, weight), group, dst=I, out=y)

    return Linear


def test_the_report_lists_what_passed_and_what_the_hook_refused():
    report = rulecheck(unary(lambda x: x.softmax(1), "m_->m_"), [torch.randn(4, 6)])
    assert [placement["x"]["shard"] for placement in report.checked] == [R, S(0), I]
    assert [rejection.placement["x"]["shard"] for rejection in report.rejected] == [S(1), P]
    assert "Partial" in report.rejected[1].reason


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (unary(lambda x: x.softmax(1), "mn->mn"), r"is \{shard: S\(1\)\}, but its shards do not"),
        (unary(torch.t, "mn->mn"), r"is \{shard: S\(0\)\}, but it is \{shard: S\(1\)\}"),
        (unary(torch.relu, "mn->mn", linear_in=(0,)), r"is \{shard: P\}, but its shards do not"),
        (unary(lambda x: x + 1e-6 * torch.randn(4, 6), "__->__"), r"is \{shard: R\}, but"),
    ],
    ids=["mixes", "transposes", "nonlinear", "unequal replicas"],
)
def test_a_false_hook_is_caught(function, expected):
    with pytest.raises(RuleCheckError, match=expected):
        rulecheck(function, [torch.randn(4, 6)])


def test_every_combination_of_two_axes_is_tried_and_one_of_size_one_is_harmless():
    function = unary(lambda x: x.sum(1), "mn->m", linear_in=(0,))
    report = rulecheck(function, [torch.randn(4, 6)], mesh={"dp": 2, "one": 1, "tp": 2})
    tried = {(placement["x"]["dp"], placement["x"]["tp"]) for placement in report.checked}
    assert {(S(0), S(0)), (S(0), S(1)), (P, S(1)), (P, P), (I, R)} <= tried
    assert (S(1), S(1)) not in tried  # 4 ranks do not divide 6.


def test_a_function_communicates_through_the_group_that_a_name_stands_for():
    args = [torch.randn(4, 6), torch.randn(3, 6), "tp"]
    assert {"x": {"tp": S(1)}, "weight": {"tp": S(1)}} in rulecheck(linear(True), args).checked
    with pytest.raises(RuleCheckError, match=r"is \{tp: I\}, but it is \{tp: P\}"):
        rulecheck(linear(False), args, local_tensor_mode=True)
    assert not dist.is_initialized() or dist.get_backend() == "fake"


def test_typed_collectives_work_in_forward_too():
    class Gather(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return spmd.all_gather(x, "tp", src=S(0), dst=R)

        @staticmethod
        def spmd_typecheck(*, x):
            return rules.all_gather(x, "tp", src=S(0), dst=R)

    report = rulecheck(Gather, [torch.randn(4)], mesh={"tp": 2}, local_tensor_mode=True)
    assert report.checked == [{"x": {"tp": S(0)}}]


def test_given_types_are_the_only_ones_tried():
    args, mesh = [torch.randn(4, 6), torch.randn(3, 6), "tp"], {"dp": 2, "tp": 3}
    types = {"x": SpmdType({}, PartitionSpec("dp", "tp")), "weight": {"dp": R, "tp": S(1)}}
    assert rulecheck(linear(True), args, types, mesh=mesh) is None
    with pytest.raises(SpmdTypeError):
        rulecheck(linear(True), args, types | {"weight": {"dp": R, "tp": R}}, mesh=mesh)


def test_arguments_and_the_random_state_are_left_alone():
    x = torch.ones(4)
    state = torch.get_rng_state()
    assert rulecheck(unary(lambda x: x.mul_(2), "m->m", linear_in=(0,)), [x]).rejected == []
    assert torch.equal(x, torch.ones(4))
    assert torch.equal(state, torch.get_rng_state())


def test_a_hook_that_refuses_everything_is_an_error():
    with pytest.raises(RuleCheckError, match="refuses all types"):
        rulecheck(unary(torch.sum, "m->m"), [torch.randn(4)])


@pytest.mark.parametrize(
    ("placements", "mesh", "expected"),
    [
        ({"x": {"tp": R}}, None, "mesh is required"),
        ({"y": {"tp": R}}, {"tp": 2}, "expected types for"),
        ({"x": {"tp": V}}, {"tp": 2}, "x needs R, I, P or S"),
        ({"x": {"tp": R}}, {"dp": 2, "tp": 2}, 'on axis "dp"'),
        ({"x": {"tp": S(0)}}, {"tp": 3}, "cannot be cut evenly"),
    ],
)
def test_types_that_describe_no_pieces_are_refused(placements, mesh, expected):
    with pytest.raises(ValueError, match=expected):
        rulecheck(unary(torch.sin, "m->m"), [torch.randn(4)], placements, mesh=mesh)
