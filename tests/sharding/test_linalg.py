import pytest
import torch
from torch import linalg

from tests.sharding.layers import aten, randn, splits
from tests.sweeps.validator import validate

CALLS = {
    "linalg_cholesky_ex": linalg.cholesky,
    "cholesky_inverse": torch.cholesky_inverse,
    "cholesky_solve": lambda a: torch.cholesky_solve(a[..., :2], a),
    "linalg_inv_ex": linalg.inv,
    "linalg_lu": linalg.lu,
    "linalg_lu_factor_ex": linalg.lu_factor,
    "linalg_lu_solve": lambda a: linalg.lu_solve(*linalg.lu_factor(a), a[..., :2]),
    "lu_unpack": lambda a: torch.lu_unpack(*linalg.lu_factor(a)),
    "linalg_qr": lambda a: linalg.qr(a, mode="r"),
    "geqrf": torch.geqrf,
    "linalg_householder_product": lambda a: linalg.householder_product(*torch.geqrf(a)),
    "linalg_matrix_exp": lambda a: linalg.matrix_exp(a / 10),
    "_linalg_det": linalg.det,
    "_linalg_slogdet": linalg.slogdet,
    "_linalg_eigh": linalg.eigvalsh,
    "linalg_eig": linalg.eig,
    "_linalg_svd": linalg.svd,
    "_linalg_solve_ex": lambda a: linalg.solve(a, a[..., :2]),
    "linalg_solve_triangular": lambda a: linalg.solve_triangular(a, a[..., :2], upper=True),
    "triangular_solve": lambda a: torch.triangular_solve(a[..., :2], a),
}


def matrices(*batch):
    root = randn(*batch, 3, 3).detach()
    return root @ root.mT + torch.eye(3)


@pytest.mark.parametrize("name", CALLS)
def test_batches_of_matrices_split(name):
    assert splits([name], CALLS[name], matrices(4, 2)) == [{0, 1}]


def test_a_right_side_that_splitting_would_make_ambiguous_is_not_covered():
    a = matrices(6)
    assert validate(aten._linalg_solve_ex.default, (a, a[0])).kind == "none"


@pytest.mark.parametrize("kind", ["c2c", "r2c", "c2r"])
def test_fourier_transforms_split_the_other_dimensions(kind):
    function = {"c2c": torch.fft.fft, "r2c": torch.fft.rfft, "c2r": torch.fft.irfft}[kind]
    x = randn(3, 6, 4, dtype=torch.float64 if kind == "r2c" else torch.complex128).detach()
    assert splits([f"_fft_{kind}"], function, x, dim=1) == [{0, 2}]
