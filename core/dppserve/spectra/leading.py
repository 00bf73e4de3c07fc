"""A quicker spectrum for a law whose size is known, as with per-request scores.

For any orthogonal V, the columns of B V split L = B Bᵀ exactly into rank-one terms. With V from a plain eigensolver,
the faintest terms are not quite orthogonal to each other. That moves each probability, however small, by a share of
about ε λ_1 / λ_m for samples of m items. So only the m leading eigenvalues need to be resolved.
"""

import math
from dataclasses import replace

import numpy as np

from dppserve.kernels import Kernel, Similarity, entries
from dppserve.kernels.entries import unit_rows
from dppserve.linalg.cholesky import NUMERICAL_ZERO, pivoted_cholesky
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.cost import Cost, announce
from dppserve.runtime.memo import forgetful
from dppserve.spectra.decomposition import ALWAYS_DENSE, decompose, decomposition_cost, low_rank_landmarks
from dppserve.spectra.factors import explicit_width
from dppserve.spectra.spectrum import Spectrum

_MOST_NUMBERS = 2e7
# The least λ_m / λ_1 that keeps about eight digits: through a Gram matrix, through an SVD, and if C was factorised.
_GRAM_REACH, _SVD_REACH, _CHOLESKY_REACH = 1e-8, 1e-16, 1e-6
_FAINTEST = 1e-280
# Items this much heavier than the rest, in log weight, are eigenvectors among themselves.
_BOOST = 40.0


def leading_spectrum(similarity: Similarity, log_quality: Floats, include: Indices, size: float) -> Spectrum | None:
    """The spectrum of L given `include`, for samples of about `size` other items; None if it would not be accurate."""
    n, width = similarity.n_items, factor_width(similarity)
    log_weights = log_quality + 0.5 * similarity.log_diagonal()
    log_weights[include] = -np.inf
    order = np.argsort(-log_weights, kind="stable")[: np.count_nonzero(log_weights > -np.inf)]
    if not 0 < size < len(order):
        return None
    gaps = np.flatnonzero(np.diff(log_weights[order[: math.ceil(size)]]) < -_BOOST)
    boosted = order[: gaps[-1] + 1 if len(gaps) else 0]

    announce("Decomposing this kernel", Cost(decomposition_cost(n, width).seconds, 32 * n * width + 24 * width**2))
    factor, reach = unit_factor(similarity)
    top_vectors, top_values = np.zeros((n, 0)), log_weights[:0]
    if not project_out(factor, include):
        return None
    if len(boosted):
        top = decompose(Similarity.of_features(factor[boosted], Kernel("linear")), log_weights[boosted])
        if not project_out(factor, boosted):
            return None
        top_vectors, top_values = np.zeros((n, len(boosted))), top.log_values
        top_vectors[boosted], log_weights[boosted] = top.vectors, -np.inf

    unit = log_weights.max()
    factor *= np.exp(log_weights - unit)[:, None]
    axes = _axes(factor, math.ceil(size) - len(boosted), reach)
    if axes is None:
        return None
    columns = factor @ axes
    values = np.einsum("ij,ij->j", columns, columns)
    kept = values > _FAINTEST
    vectors = np.hstack([top_vectors, columns[:, kept] / np.sqrt(values[kept])])
    spectrum = Spectrum.of_eigenvectors(vectors, np.append(top_values, np.log(values[kept]) + 2 * unit))
    return replace(spectrum, notes=similarity.notes)


def fits_at_once(similarity: Similarity) -> bool:
    """Whether `unit_factor` suits this kernel. Many items of a low rank are better decomposed block by block."""
    n, width = similarity.n_items, factor_width(similarity)
    if width < n:
        return n * width <= _MOST_NUMBERS
    if n <= ALWAYS_DENSE:
        return True
    return explicit_width(similarity.form) >= n and low_rank_landmarks(lambda: similarity, n, forgetful) is None


def factor_width(similarity: Similarity) -> int:
    """The most columns that `unit_factor` has."""
    form, n = similarity.form, similarity.n_items
    return min(form.data.shape[1] + int(np.count_nonzero(form.rows < 0)), n) if form.kind <= entries.LINEAR else n


def unit_factor(similarity: Similarity) -> tuple[Floats, float]:
    """F with F Fᵀ = C, and the least λ_m / λ_1 for which it keeps about eight digits."""
    form, everything = similarity.form, np.arange(similarity.n_items)
    if factor_width(similarity) != len(everything):
        rows, missing = unit_rows(form), np.flatnonzero(form.rows < 0)
        return np.hstack([rows, everything[:, None] == missing]) if len(missing) else rows, _SVD_REACH
    factor = pivoted_cholesky(similarity.correlations(everything, everything), NUMERICAL_ZERO)
    sturdy = factor.shape[1] == len(factor) and np.abs(factor).max(axis=0).min() > 1e-3
    return factor, _SVD_REACH if sturdy else _CHOLESKY_REACH


def project_out(factor: Floats, items: Indices) -> bool:
    """Remove the span of these items' rows from every row, unless they are close to dependent."""
    if len(items):
        basis, triangle = np.linalg.qr(factor[items].T)
        if len(triangle) < len(items) or np.abs(triangle.diagonal()).min() < 1e-3:
            return False
        factor -= (factor @ basis) @ basis.T
    return True


def _axes(factor: Floats, count: int, reach: float) -> Floats | None:
    """Right singular vectors of `factor`, whose heaviest row had length 1, if its `count` leading ones are resolved."""
    if count > factor.shape[1]:
        return None
    values, axes = np.linalg.eigh(factor.T @ factor)
    least = max(values[-1], 1.0)
    if values[-count] >= max(reach, _GRAM_REACH) * least:
        return axes[:, ::-1]
    _, singular, transposed = np.linalg.svd(factor, full_matrices=False)
    return transposed.T if singular[count - 1] ** 2 >= reach * least else None
