"""The routines that are called by address, to release the GIL, against NumPy's."""

import numpy as np

from dppserve.linalg.cholesky import determinants, qr


def test_a_large_qr():
    matrix = np.random.default_rng(0).standard_normal((2100, 100))
    for ours, theirs in zip(qr(matrix), np.linalg.qr(matrix), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-11)


def test_large_complex_determinants():
    matrices = np.random.default_rng(1).standard_normal((3, 200, 400)).view(complex) / 12
    np.testing.assert_allclose(determinants(matrices.copy()), np.linalg.det(matrices), rtol=1e-9)
