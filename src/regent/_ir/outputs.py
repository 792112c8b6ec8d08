"""Describe a call's output tensors: their metadata, and whose storage each one uses.

The controller describes dataless results to make a prediction, and a worker describes
real ones to check it, so the two are always comparable.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from regent._ir.specs import Spec
from regent._torch import storage_id


class Output(NamedTuple):
    spec: Spec
    #: Whose storage it uses, counting the operands first and then the call's new storages.
    storage: int
    #: In bytes: from the operand's first element, or from the start of a new storage.
    offset: int
    #: The size of a new storage. 0 for an operand's.
    storage_bytes: int


def byte_offset(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def describe(
    results: Sequence[torch.Tensor], operands: Sequence[torch.Tensor]
) -> tuple[Output, ...]:
    owners: dict[int, int] = {}
    for index, operand in enumerate(operands):
        owners.setdefault(storage_id(operand), index)
    outputs, next_storage = [], len(operands)
    for result in results:
        spec, offset, size = Spec.of(result), byte_offset(result), 0
        owner = owners.setdefault(storage_id(result), next_storage)
        next_storage += owner == next_storage
        if owner < len(operands):
            offset -= byte_offset(operands[owner])
        else:
            size = result.untyped_storage().nbytes()
        outputs.append(Output(spec, owner, offset, size))
    return tuple(outputs)


def fresh(spec: Spec, operand_count: int) -> Output:
    """The sole output of a call, in a storage of its own."""
    return Output(spec, operand_count, 0, spec.nbytes)
