import pytest
import torch

from regent._ir.inference import Slot, predict
from regent._ir.outputs import Output, fresh
from regent._ir.specs import CPU, Spec
from regent._ir.writes import schema_of

aten = torch.ops.aten


def spec(*shape, dtype=torch.float32):
    return Spec(shape, None, dtype, CPU)


def call(op, *args, written=(), **kwargs):
    return predict(schema_of(op), args, kwargs, written)


def test_a_prediction_needs_no_memory():
    prediction = call(aten.mm.default, spec(2**20, 3), spec(3, 2**20))
    assert prediction.outputs == (fresh(spec(2**20, 2**20), operand_count=2),)


def test_views_name_their_operand_and_offset():
    prediction = call(aten.split.Tensor, spec(5), 3)
    assert prediction.result == [Slot(0), Slot(1)]
    assert prediction.outputs == (Output(spec(3), 0, 0, 0), Output(spec(2), 0, 12, 0))


def test_an_in_place_operator_returns_its_operand():
    prediction = call(aten.add_.Tensor, spec(3), spec(3), written=(0,))
    assert (prediction.outputs, prediction.result) == ((), Slot(0, is_operand=True))


def test_an_out_operand_of_another_shape_is_resized():
    assert call(aten.neg.out, spec(2, 3), out=spec(0), written=(1,)).resized == {1: spec(2, 3)}


def test_a_shape_that_depends_on_data_is_not_predicted():
    assert call(aten.nonzero.default, spec(4)) is None


def test_an_invalid_call_raises_in_the_real_kernels_words():
    with pytest.raises(RuntimeError, match=r"shapes cannot be multiplied \(2x3 and 2x3\)"):
        call(aten.mm.default, spec(2, 3), spec(2, 3))
