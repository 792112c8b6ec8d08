import math

import pytest
import torch
from torch import distributions
from torch.utils._pytree import tree_leaves, tree_map_only

import regent
from regent._ir.specs import Spec
from regent._ir.writes import schema_of
from regent._sharding.local import LocalCall, ShardedCall
from regent._sharding.ops import random as rules
from regent._sharding.rule import Call, find
from regent._sharding.strategy import Split, StrategySpace
from tests.sweeps.validator import assemble, points, validate

aten = torch.ops.aten
N = 100_000


def draw(op, *args, seed=7, mesh=(1,), choice=(None,), like=None):
    """The first result of the call. Its first operand is split as its results are."""
    schema = schema_of(op)
    named = schema.named(args, {})
    outputs = [Spec.of(t) for t in tree_leaves(op(*args) if like is None else like)]
    call = Call(schema, tree_map_only(torch.Tensor, Spec.of, named), outputs)
    factors = find(schema)(call)
    strategy = StrategySpace(call, factors, mesh).strategy(choice)
    share, shards = ShardedCall.of(mesh, strategy, factors, outputs), {}
    for point in points(mesh):
        local = named | {next(iter(named)): strategy.inputs[0].shard(args[0], point).clone()}
        shards[point] = LocalCall(schema, share, point)(local, seed)[0]
    return assemble(shards, strategy.outputs[0], outputs[0].dtype)


def p(*shape):
    return torch.rand(shape or (5, 6))


CASES = [
    (aten.bernoulli.default, p()),
    (aten.bernoulli.p, p(), 0.3),
    (aten.bernoulli_.float, p()),
    (aten.bernoulli_.Tensor, p(), p(6)),
    (aten.uniform_.default, p(6, 5).t(), -1.0, 2.0),
    (aten.rand_like.default, p()),
    (aten.randn_like.default, p()),
    (aten.normal_.default, p(), 1.0, 2.0),
    (aten.normal_functional.default, p()),
    (aten.normal.Tensor_Tensor, p(5, 1), p(6)),
    (aten.normal.float_Tensor, 1.0, p()),
    (aten.randint_like.low_dtype, p(), -3, 9),
    (aten.random_.default, p().long()),
    (aten.log_normal_.default, p()),
    (aten.exponential_.default, p()),
    (aten.cauchy_.default, p()),
    (aten.geometric_.default, p(), 0.2),
    (aten.native_dropout.default, p(), 0.4, True),
    (aten.native_dropout.default, p(), 0.4, False),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: str(case[0]))
def test_every_dimension_splits(case):
    verdict = validate(case[0], case[1:], meshes=[(4,), (2, 3)])
    assert sum(s.outputs[0].mesh == (4,) for s in verdict.strategies) == 2


@pytest.mark.parametrize("op", [aten.normal_, aten.log_normal_, aten.cauchy_, aten.exponential_])
def test_neither_mesh_nor_block_size_changes_a_bit(op, monkeypatch):
    x = torch.empty(5, 7, 37, dtype=torch.float64)
    expected = draw(op.default, x)
    for block in (16, 100, 600):
        monkeypatch.setattr(rules, "_CPU_BLOCK", block)
        actual = draw(op.default, x, mesh=(3, 2), choice=(Split(-1), Split(-3)))
        assert torch.equal(actual, expected)


@pytest.mark.parametrize(
    ("op", "args", "law"),
    [
        (aten.uniform_, (-1.0, 3.0), distributions.Uniform(-1, 3)),
        (aten.normal_, (1.0, 2.0), distributions.Normal(1, 2)),
        (aten.log_normal_, (0.5, 0.5), distributions.LogNormal(0.5, 0.5)),
        (aten.exponential_, (3.0,), distributions.Exponential(3)),
        (aten.cauchy_, (1.0, 2.0), distributions.Cauchy(1, 2)),
    ],
)
def test_continuous_laws_pass_kolmogorov_smirnov(op, args, law):
    ranks = law.cdf(draw(op.default, torch.empty(N), *args).sort().values)
    assert (ranks - torch.arange(N) / N).abs().max() < 1.95 / math.sqrt(N)


@pytest.mark.parametrize(
    ("op", "args", "law"),
    [
        (aten.bernoulli_.float, (torch.empty(N), 0.1), [0.9, 0.1]),
        (aten.bernoulli_.float, (torch.empty(N), 0.0), [1]),
        (aten.bernoulli_.float, (torch.empty(N), 1.0), [0, 1]),
        (aten.bernoulli.default, (torch.full((N,), 0.7),), [0.3, 0.7]),
        (aten.native_dropout.default, (torch.ones(N), 0.75, True), [0.75, 0, 0, 0, 0.25]),
        (aten.native_dropout.default, (torch.ones(N), 1.0, True), [1]),
        (aten.randint_like.low_dtype, (torch.empty(N), 1, 5), [0, *[0.25] * 4]),
        (aten.random_.default, (torch.empty(N, dtype=torch.bool),), [0.5, 0.5]),
        (aten.geometric_.default, (torch.empty(N), 0.25), [0, 0.25, 0.1875]),
        (aten.multinomial.default, (torch.tensor([1.0, 0, 3]), N, True), [0.25, 0, 0.75]),
        (aten.multinomial.default, (torch.tensor([1.0, 0, 3]).repeat(N, 1), 1), [0.25, 0, 0.75]),
    ],
)
def test_discrete_laws_are_within_four_standard_errors(op, args, law):
    law = torch.tensor(law, dtype=torch.float64)
    seen = draw(op, *args).flatten().long().bincount(minlength=len(law))[: len(law)].double() / N
    assert ((seen - law).abs() <= 4 * (law * (1 - law) / N).sqrt()).all()


@pytest.mark.parametrize(("low", "high"), [(0, None), (-(2**63), None), (-(2**62), 2**63 - 1)])
def test_integer_ranges_may_exceed_int64(low, high):
    values = draw(getattr(aten.random_, "from"), torch.empty(N, dtype=torch.int64), low, high)
    width = (high or 2**63) - low
    assert low <= values.min() < low + width // 1000
    assert values.max() > low + width - width // 1000


def test_uniform_excludes_its_upper_end_after_rounding():
    assert draw(aten.rand_like.default, torch.empty(N, dtype=torch.bfloat16)).max() < 1


def test_neighbours_and_consecutive_seeds_are_independent():
    first, second = (draw(aten.rand_like.default, torch.empty(N), seed=seed) for seed in (0, 1))
    lagged = [first.roll(lag) for lag in (1, 2, 64, 1024, 1 << 15)]
    for other in [second, second.roll(1), second.roll(-1), *lagged]:
        cells = ((first * 16).long() * 16 + (other * 16).long()).bincount(minlength=256)
        chi_squared = ((cells - N / 256) ** 2).sum() / (N / 256)
        assert abs(chi_squared - 255) < 4 * math.sqrt(2 * 255)


@pytest.mark.parametrize("replacement", [False, True])
def test_multinomial_splits_its_rows(replacement):
    verdict = validate(aten.multinomial.default, (p(), 3, replacement), meshes=[(3,)])
    assert len(verdict.strategies) == 1


def test_drawing_leaves_the_default_generator_alone():
    x, before = torch.empty(9), torch.get_rng_state()
    for op in (aten.normal_.default, aten.bernoulli_.float, aten.exponential_.default):
        draw(op, x, like=x)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "case",
    [
        (aten.bernoulli_.float, p(), 1.5),
        (aten.bernoulli.default, p() + 1),
        (aten.uniform_.default, p(), 2.0, 1.0),
        (aten.normal_.default, p(), 0.0, -1.0),
        (aten.normal.float_Tensor, 0.0, -p()),
        (aten.exponential_.default, p(), -1.0),
        (aten.geometric_.default, p(), 2.0),
        (aten.randint_like.low_dtype, p(), 3, 3),
        (aten.random_.to, p().byte(), 300),
        (aten.native_dropout.default, p(), 1.5, True),
        (aten.multinomial.default, p() * 0, 1),
    ],
    ids=lambda case: str(case[0]),
)
def test_invalid_parameters_raise(case):
    op, *args = case
    schema = schema_of(op)
    named = schema.named(args, {})
    outputs = [Spec.of(p())] * len(schema.returns)
    call = Call(schema, tree_map_only(torch.Tensor, Spec.of, named), outputs)
    factors = find(schema)(call)
    share = ShardedCall.of(
        (1,), StrategySpace(call, factors, (1,)).strategy([None]), factors, outputs
    )
    with pytest.raises(RuntimeError, match=r"expect|between|bounds"):
        LocalCall(schema, share, (0,))(named)


@pytest.mark.parametrize(("p", "train"), [(0.5, False), (0.0, True), (0.0, None)])
def test_dropout_that_drops_nothing_still_copies(threads, p, train):
    x = regent.distribute(torch.ones(4), threads, dp=regent.S(0))
    output, mask = torch.native_dropout(x, p, train)
    output.add_(1)
    assert (x.tolist(), output.tolist(), mask.tolist()) == ([1] * 4, [2] * 4, [True] * 4)
