import random

import pytest
import torch

from regent._rules.outputs import describe
from regent._rules.shortcuts import sole_output
from regent._rules.specs import Spec
from regent._rules.writes import schema_of

aten = torch.ops.aten
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.bool]


def shortcut(op, *args):
    specs = [Spec.of(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]
    return sole_output(schema_of(op), specs, {})


def actual(op, *args):
    return describe([op(*args)], [arg for arg in args if isinstance(arg, torch.Tensor)])[0]


@pytest.mark.parametrize("op", [aten.add.Tensor, aten.div.Tensor, aten.lt.Tensor])
def test_elementwise_shapes_and_dtypes_are_the_kernel_s(op):
    rng = random.Random(0)
    for _ in range(100):
        shapes = [[rng.choice([1, n]) for n in (2, 3, 4)][rng.randrange(4) :] for _ in range(2)]
        args = [torch.ones(shape, dtype=rng.choice(DTYPES)) for shape in shapes]
        predicted, real = shortcut(op, *args), actual(op, *args)
        assert (predicted.spec.shape, predicted.spec.dtype) == (real.spec.shape, real.spec.dtype)
        assert predicted.spec.same_layout(real.spec)


@pytest.mark.parametrize(
    ("op", "rest"),
    [
        (aten.view.default, ([2, 2, 3],)),
        (aten.t.default, ()),
        (aten.expand.default, ([5, 4, 3],)),
        (aten.select.int, (0, 2)),
        (aten.mm.default, (torch.ones(3, 5),)),
    ],
)
def test_views_and_products_are_the_kernel_s(op, rest):
    x = torch.ones(3, 4).t()
    assert shortcut(op, x, *rest) == actual(op, x, *rest)


def test_invalid_and_unusual_calls_are_left_alone():
    x = torch.ones(3, 4)
    assert shortcut(aten.add.Tensor, x, torch.ones(5)) is None
    assert shortcut(aten.add.Tensor, x.t(), 1) is None
    assert shortcut(aten.mm.default, x, torch.ones(4, 2, dtype=torch.float64)) is None
    assert shortcut(aten.view.default, x.t(), [12]) is None
