"""Small linear algebra. Powers and subspaces do not depend on the basis that LAPACK picks for tied eigenvalues."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from dppserve.runtime.arrays import Floats
from dppserve.runtime.blocks import map_blocks

_RIDGE = 1e-8
_RANK_TOLERANCE = 1e-12
# With unit columns, AᵀA keeps 10 digits of each eigenvalue while their inverses add up to less than this.
_GRAM_REACH = 1e6
_SUBSPACE_STEPS = 3


def inverse(totals: Floats) -> Floats:
    """1 / totals, and 0 for a total that is 0 or too close to it to invert."""
    return np.divide(1.0, totals, out=np.zeros_like(totals), where=totals > 1e-200)


def symmetric_power(gram: Floats, power: float) -> Floats:
    """(G + εI)^power for a positive semi-definite G (d, d), with ε = 1e-8 of its largest eigenvalue."""
    values, vectors = np.linalg.eigh(gram)
    values = np.maximum(values, 0) + (_RIDGE * values[-1] if values[-1] > 1e-200 else 1.0)
    return (vectors * values**power) @ vectors.T


def leading_subspace(rows: Floats, width: int, rng: np.random.Generator) -> Floats:
    """A basis (d, min(d, width)) close to the leading principal subspace of `rows` (n, d). Costs O(n d width)."""
    if rows.shape[1] <= width:
        return np.eye(rows.shape[1])
    basis = rng.standard_normal((rows.shape[1], width))
    for _ in range(_SUBSPACE_STEPS):
        image = rows @ basis
        basis = rows.T @ (image @ symmetric_power(image.T @ image, -0.5))
        basis = basis @ symmetric_power(basis.T @ basis, -0.5)
    return basis


def factorised(block_of: Callable[..., Floats], n_rows: int, width: int, *arguments: Any) -> tuple[Floats, Floats]:
    """R (r, width) and M (width, r) with A = Q R and A M = Q orthonormal, at a rank r that ignores columns' units.

    `block_of(start, stop, *arguments)` gives rows of A. Costs O(n width²): through AᵀA if that resolves every
    direction, and otherwise by QR block by block, which is several times slower.
    """
    if n_rows >= width:
        gram = sum(map_blocks("factorising", _gram_block, n_rows, 8 * width, block_of, *arguments), np.zeros(1))
        norms = np.sqrt(gram.diagonal())
        used, scales = norms > 0, inverse(norms)
        with suppress(np.linalg.LinAlgError):
            triangle = np.linalg.cholesky(gram * scales * scales[:, None] + np.diag(~used), upper=True)
            whitening = np.linalg.inv(triangle)
            if np.vdot(whitening, whitening) < _GRAM_REACH and norms[used].min(initial=1.0) > 1e-100:
                return triangle[used] * norms, scales[:, None] * whitening[:, used]
    factor: Floats = np.empty((0, width))
    for block in map_blocks("factorising", _factor_block, n_rows, 16 * width, block_of, *arguments, multiple=4 * width):
        factor = _triangle(np.vstack([factor, block])) if len(factor) else block
    norms = np.linalg.norm(factor, axis=0)
    _, singular, directions = np.linalg.svd(factor * inverse(norms), full_matrices=False)
    kept = singular > _RANK_TOLERANCE * singular[0]
    return singular[kept, None] * directions[kept] * norms, inverse(norms)[:, None] * directions[kept].T / singular[
        kept
    ]


def _gram_block(start: int, stop: int, block_of: Callable[..., Floats], *arguments: Any) -> Floats:
    block = block_of(start, stop, *arguments)
    return block.T @ block


def _factor_block(start: int, stop: int, block_of: Callable[..., Floats], *arguments: Any) -> Floats:
    return _triangle(block_of(start, stop, *arguments))


def _triangle(rows: Floats) -> Floats:
    return np.asarray(np.linalg.qr(rows, mode="r"))
