"""Factorisations, solvers, Fourier transforms and distances. Mostly, only batches shard."""

from __future__ import annotations

from regent._ir.kernels.optimizers import orthogonalization_flops, orthogonalize
from regent._ir.specs import Spec
from regent._sharding.rule import RULES, Call, Dims, Factors, key_of, labels, rule

#: Operands with one dimension after the batch. All others are matrices.
_VECTORS = ("tau", "pivots", "LU_pivots")


@rule(
    *("linalg_cholesky_ex", "cholesky_inverse", "cholesky_solve", "linalg_inv_ex"),
    *("linalg_lu", "linalg_lu_factor_ex", "linalg_lu_solve", "lu_unpack"),
    *("linalg_qr", "geqrf", "linalg_householder_product", "linalg_matrix_exp"),
    *("_linalg_det", "_linalg_slogdet", "_linalg_eigh", "linalg_eig", "_linalg_svd"),
    *("_linalg_solve_ex", "linalg_solve_triangular", "triangular_solve"),
)
def _batch_of_matrices(call: Call) -> Factors | None:
    batch = call.operands[0].shape[:-2]
    # Solvers tell a batch of vectors from a broadcast matrix by sizes, which splitting changes.
    for name, spec in zip(call.operand_names, call.operands, strict=True):
        inner = 1 if name in _VECTORS else 2
        if len(spec.shape) < inner or spec.shape[:-inner] != batch or not spec.numel:
            return None

    def dims(spec: Spec | None) -> Dims | None:
        if spec is None or not spec.numel:  # A factor that was not asked for.
            return None
        return [dim if dim < len(batch) else None for dim in range(len(spec.shape))]

    return Factors([dims(spec) or () for spec in call.operands], list(map(dims, call.outputs)))


def _orthogonalize(call: Call) -> Factors:
    dims, work = ["batch", None, None], orthogonalization_flops(call.output.shape, call["steps"])
    return Factors([dims], [dims], work=work)


RULES[key_of(orthogonalize)] = _orthogonalize


@rule("_fft_c2c", "_fft_r2c", "_fft_c2r")
def _fourier(call: Call) -> Factors:
    dims = labels(call["self"], without=call["dim"])
    return Factors([dims], [dims])


@rule("_cdist_forward", "_cdist_backward")
def _distances(call: Call) -> Factors | None:
    """The batch shards, and so do the first set's points."""
    first, second = call["x1"], call["x2"]
    if first.shape[:-2] != second.shape[:-2] or not (first.numel and second.numel):
        return None
    dims = labels(first, without=[-1])
    names = "x1", "cdist", "grad", "grad_output"  # Torch 2.14 renamed the gradient.
    inputs = dict.fromkeys(names, dims) | {"x2": labels(second, [-2, -1])}
    return Factors(inputs, [dims])


@rule("_trilinear")
def _trilinear(call: Call) -> Factors:
    """A product of three tensors, each unsqueezed as `expand` says, summed over `sumdim`."""
    count = len(call["i1"].shape) + len(call["expand1"])

    def without(dims: list[int]) -> Dims:
        return sorted(set(range(count)) - {dim % count for dim in dims})

    inputs = [without(call[f"expand{n}"]) for n in (1, 2, 3)]
    return Factors(inputs, [without(call["sumdim"])], linear=[[0], [1], [2]])
