import pytest
import torch

from tests.sweeps.validator import validate

aten = torch.ops.aten
SCALED = {"beta": 2, "alpha": 3}


@pytest.mark.parametrize(
    ("op", "shapes", "kwargs", "options"),
    [
        (aten.mm, [(5, 2), (2, 4)], {}, 5),
        (aten.bmm, [(2, 5, 4), (2, 4, 3)], {}, 6),
        (aten.mv, [(5, 4), (4,)], {}, 4),
        (aten.dot, [(5,), (5,)], {}, 3),
        (aten.vdot, [(5,), (5,)], {}, 3),
        *((aten.addmm, [b, (5, 2), (2, 4)], SCALED, 5) for b in [(), (4,), (5, 1), (5, 4)]),
        (aten.addmm_, [(5, 4), (5, 2), (2, 4)], SCALED, 2),
        (aten.addmv, [(1,), (5, 4), (4,)], SCALED, 4),
        (aten.addr, [(4,), (5,), (4,)], SCALED, 4),
        (aten.addbmm, [(3,), (2, 5, 4), (2, 4, 3)], SCALED, 6),
        (aten.baddbmm, [(2, 1, 3), (2, 5, 4), (2, 4, 3)], SCALED, 6),
        (aten._addmm_activation, [(4,), (5, 2), (2, 4)], {}, 2),
    ],
    ids=str,
)
def test_each_dimension_splits_and_a_bias_enters_once(op, shapes, kwargs, options):
    args = [torch.randn(shape) for shape in shapes]
    verdict = validate(op.default, args, kwargs, meshes=[(3,), (2, 2)], most=10)
    assert sum(s.inputs[0].mesh == (3,) for s in verdict.strategies) == options


def test_integer_products_split_into_any_sizes():
    args = [torch.randint(-128, 128, shape, dtype=torch.int8) for shape in [(20, 16), (16, 8)]]
    assert len(validate(aten._int_mm.default, args, meshes=[(3,)]).strategies) == 3


@pytest.mark.parametrize(
    ("left", "right", "options"),
    [
        ((16, 8), (4, 8, 8), 5),
        ((8, 16), (16, 8), 4),
        ((4, 8, 8), (8, 16), 4),
        ((2, 8, 8), (2, 8, 8), 6),
    ],
)
def test_grouped_products_split_experts_and_features(left, right, options):
    # The kernel has no double precision. Small integers are exact in bfloat16, through which,
    # unlike float16, partial sums may pass.
    a, b = (torch.randint(-2, 3, shape).bfloat16() for shape in (left, right))
    ends = None if len(left + right) == 6 else torch.tensor([3, 3, 10, 16], dtype=torch.int32)
    args = a, b.mT.contiguous().mT, ends
    verdict = validate(aten._grouped_mm.default, args, meshes=[(3,), (2, 2)], most=16)
    assert sum(s.inputs[0].mesh == (3,) for s in verdict.strategies) == options
