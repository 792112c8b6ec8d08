import math

import pytest
import torch

from regent._ir.specs import Spec
from regent._ir.writes import schema_of
from regent._sharding.rule import Call, find
from tests.sweeps.rules import record
from tests.sweeps.validator import validate

aten = torch.ops.aten
MESHES = [(3,), (2, 2)]


def splits(function, x):
    """Validates the one call made. Returns the dims that split directly and by rewriting."""
    ((op, args, kwargs),) = record(function, x)
    strategies = validate(op, args, kwargs, meshes=MESHES).strategies
    cuts = [(d, cut) for s in strategies for d, cut in enumerate(s.inputs[0].cuts)]
    schema = schema_of(op)
    result = function(x)
    outputs = [Spec.of(t) for t in (result if isinstance(result, tuple) else [result])]
    named = schema.named(args, kwargs) | {"self": Spec.of(x)}
    factors = find(schema)(Call(schema, named, outputs))
    direct = {d for d, cut in cuts if any(factor.axes for factor in cut)}
    return direct, {label % x.ndim for label in factors.decompose_on}


def norm(order):
    return lambda x, *args, **kwargs: torch.linalg.vector_norm(x, order, *args, **kwargs)


COMBINED = [
    *(torch.sum, torch.nansum, torch.prod, torch.amax, torch.amin, torch.any, torch.all),
    *map(norm, (0, 1, math.inf, -math.inf)),
]
REWRITTEN = [
    *(torch.mean, torch.var, torch.std, torch.var_mean, torch.std_mean, torch.logsumexp),
    *(torch.argmax, torch.argmin, torch.max, torch.min, torch.aminmax),
    *map(norm, (2, 3, -1.5)),
    lambda x, dim, keepdim: aten.norm(x, None, [dim], keepdim),
]


@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize("reduce", COMBINED + REWRITTEN)
def test_a_reduced_dimension_need_not_be_gathered(reduce, keepdim):
    expected = ({0, 1, 2}, set()) if reduce in COMBINED else ({0, 2}, {1})
    assert splits(lambda x: reduce(x, dim=1, keepdim=keepdim), torch.randn(5, 2, 4)) == expected


@pytest.mark.parametrize(
    "reduce",
    [
        *(torch.sum, torch.mean, torch.max, torch.min, torch.argmax, torch.var, torch.any),
        *(torch.count_nonzero, norm(2), lambda x: x.sum([]), lambda x: aten.any.dims(x, [])),
    ],
)
@pytest.mark.parametrize("shape", [(), (5, 2)])
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_reducing_everything(reduce, shape):
    direct, rewritten = splits(reduce, torch.randn(shape))
    assert direct | rewritten == set(range(len(shape)))


@pytest.mark.parametrize("reduce", [aten._is_any_true, aten._is_all_true])
def test_checks_of_every_element(reduce):
    assert splits(reduce, torch.arange(5) == 3) == ({0}, set())


@pytest.mark.parametrize("reduce", [torch.argmax, torch.argmin, torch.max, torch.logsumexp])
def test_ties_infinities_and_nan_go_as_in_the_kernel(reduce):
    nan, inf = math.nan, math.inf
    x = torch.tensor([[1, 3, 3, 1], [inf, nan, 0, nan], [-inf] * 4, [0, inf, inf, -inf]])
    assert splits(lambda x: reduce(x, 1), x) == ({0}, {1})


@pytest.mark.parametrize("reduce", [torch.mean, torch.var_mean, norm(2)])
def test_complex_numbers(reduce):
    assert splits(lambda x: reduce(x, 0), torch.randn(5, 4, dtype=torch.complex128))[1] == {0}


@pytest.mark.parametrize("reduce", [torch.mean, torch.var, norm(2)])
def test_half_precision_does_not_overflow_on_the_way(reduce):
    x = torch.full((400,), 300.0, dtype=torch.float16)
    x[0] = 600
    assert splits(reduce, x)[1] == {0}


@pytest.mark.parametrize(
    "function",
    [
        *(torch.sort, torch.cumsum, torch.cumprod, torch.cummax, torch.cummin, torch.logcumsumexp),
        *(torch.median, torch.nanmedian, torch.mode),
        lambda x, dim: x.topk(2, dim),
        lambda x, dim: x.kthvalue(2, dim),
    ],
)
def test_sorts_and_scans_keep_their_dimension_whole(function):
    assert splits(lambda x: function(x, 1), torch.randn(5, 4, 2)) == ({0, 2}, set())


def test_a_histogram_splits_only_if_its_bins_are_given():
    assert splits(lambda x: x.histc(4, -1, 1), torch.randn(5, 4))[0] == {0, 1}
    assert validate(aten.histc.default, (torch.randn(5, 4), 4)).kind == "none"


@pytest.mark.skipif(not hasattr(aten, "linalg__powsum"), reason="newer than this torch")
def test_sums_of_powers():
    assert splits(lambda x: aten.linalg__powsum(x, 3), torch.randn(5, 4))[0] == {0, 1}
    assert validate(aten._foreach_powsum.Scalar, ([torch.randn(5)], 3)).kind == "pieces"
