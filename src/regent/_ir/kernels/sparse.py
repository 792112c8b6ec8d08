"""The product of a sparse matrix, given as its dense indices and values, and a dense one."""

from __future__ import annotations

import torch
from torch import Tensor

from regent._ir.kernels.library import define


def _product(indices: Tensor, values: Tensor, dense: Tensor, rows: int) -> Tensor:
    matrix = torch.sparse_coo_tensor(indices, values, (rows, len(dense)), check_invariants=False)
    return torch.mm(matrix, dense).contiguous()


sparse_mm = define(
    "sparse_mm(Tensor indices, Tensor values, Tensor dense, int rows) -> Tensor",
    _product,
    lambda indices, values, dense, rows: dense.new_empty(rows, dense.shape[1]),
)
