import pytest
import torch

from regent._ir.schemas import Schema

aten = torch.ops.aten
X = torch.ones(2, 2)


@pytest.mark.parametrize(
    ("op", "names"),
    [
        (aten.add.Tensor, {"self", "other", "alpha"}),
        (aten.mul_.Scalar, {"self", "other"}),
        (aten._foreach_mul_.ScalarList, {"scalars"}),
        (aten.full.default, {"fill_value"}),
        (aten.select.int, {"index"}),
        (aten.arange.start_step, set()),
        (aten.sum.dim_IntList, set()),
    ],
)
def test_only_numbers_that_decide_no_shape_travel_with_the_call(op, names):
    assert {name for name, runtime in Schema(op).runtime_names.items() if runtime} == names


def test_operands_come_in_call_order_with_lists_flattened():
    index, values = torch.tensor([0]), torch.zeros(2)
    found = Schema(aten.index_put_.default).operands((X, [None, index]), {"values": values})
    assert [(name, id(tensor)) for name, tensor in found] == [
        ("self", id(X)),
        ("indices", id(index)),
        ("values", id(values)),
    ]


def test_batch_norm_writes_its_statistics_only_in_training():
    schema = Schema(aten.native_batch_norm.default)
    assert schema.written((X, None, None, X, X, True), {}) == {"running_mean", "running_var"}
    assert schema.written((X, None, None, X, X, False), {}) == set()


def test_overwriting_differs_from_updating():
    assert Schema(aten.copy_.default).overwrites("self")
    assert Schema(aten.add.out).overwrites("out")
    assert not Schema(aten.add_.Tensor).overwrites("self")


def test_attention_draws_only_with_dropout():
    schema = Schema(aten._scaled_dot_product_flash_attention_for_cpu.default)
    assert not schema.draws((X, X, X), {})
    assert schema.draws((X, X, X, 0.1), {})
    assert Schema(aten.rand.default).draws(([2],), {})
    assert not Schema(aten.ones.default).draws(([2],), {})
