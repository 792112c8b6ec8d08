import torch

from regent._ir.outputs import Output, describe, fresh
from regent._ir.specs import Spec


def test_a_views_offset_counts_from_its_operand():
    operand = torch.ones(10)[2:]
    view = operand[3:]
    assert describe([view], [torch.ones(1), operand]) == (Output(Spec.of(view), 1, 12, 0),)


def test_new_storages_are_numbered_after_the_operands_and_can_be_shared():
    first, second = torch.ones(4), torch.ones(2)
    outputs = describe([first, second, first[1:]], [torch.ones(1)])
    assert [output[1:] for output in outputs] == [(1, 0, 16), (2, 0, 8), (1, 4, 16)]
    assert outputs[0] == fresh(Spec.of(first), operand_count=1)
