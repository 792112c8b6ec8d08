import pytest
import torch

from tests.sweeps.validator import validate

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("op", "args"),
    [
        *((op, ()) for op in (aten.empty_like, aten.zeros_like, aten.ones_like)),
        *((op, ([5, 4],)) for op in (aten.new_empty, aten.new_zeros, aten.new_ones)),
        (aten.full_like, (3,)),
        (aten.new_full, ([5, 4], 3)),
        (aten.new_empty_strided, ([5, 4], [1, 5])),
    ],
    ids=str,
)
def test_a_tensor_of_the_same_shape_is_split_alike(op, args):
    strategies = validate(op.default, (torch.randn(5, 4), *args), meshes=[(4,)]).strategies
    assert len(strategies) == 2
    assert all(strategy.inputs == strategy.outputs for strategy in strategies)


def test_another_shape_inherits_nothing():
    assert validate(aten.new_zeros.default, (torch.randn(5, 4), [4, 5])).kind == "none"
