"""An m-DPP's normaliser and a few items' inclusion probabilities, with no eigenvectors: what one logged slate needs.

With L = B Bᵀ and BᵀB = Q T Qᵀ for a tridiagonal T, e_m(L) is the z^m coefficient of det(I + zT). The part of it that
holds item i is that of det(I + zT) z xᵀ(I + zT)⁻¹x, with x = Qᵀ B_i. Each z costs O(r), and a Fourier sum over a circle
|z| = α reads the coefficients off. It takes a third of the time of an eigendecomposition.
"""

import math
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np

from dppserve.kernels import Similarity
from dppserve.linalg.cholesky import call_fortran, factorise
from dppserve.runtime.arrays import Floats, Indices, frozen
from dppserve.runtime.compiling import vectorised
from dppserve.runtime.cost import Cost, announce
from dppserve.runtime.threads import one_blas_thread
from dppserve.spectra.eigenvector_choice import log_scale_for
from dppserve.spectra.leading import factor_width, project_out, unit_factor

# Rounding moves each probability by a share of about 1e-16 α tr L. Heavier items need coordinates of their own.
_LARGEST_TRACE, _HEAVIEST = 1e7, 1e30
_LARGEST_ERROR = 1e-8
# For more items than this, eigenvectors are the quicker way to their probabilities.
MOST_ITEMS = 150


@dataclass(frozen=True)
class Tridiagonal:
    """`factor` is B (n, r). `packed` (r, r) and `scalars` (r,) hold T and Q as LAPACK's dsytrd leaves them.

    P(i ∈ X) is the real part of Σ `weights` xᵀ(I + zT)⁻¹x, over the `points` z.
    """

    size: int
    log_normaliser: float
    factor: Floats
    packed: Floats
    scalars: Floats
    points: np.ndarray
    weights: np.ndarray

    def inclusion_probabilities(self, items: Indices) -> Floats:
        """In O(r²) each."""
        rows, width, work = self.factor[items], len(self.packed), np.empty(len(items) + 1)
        announce("Summing the probabilities", Cost(rows.size * (1e-7 + 2e-10 * width)))
        turn = self.packed, width, self.scalars, rows, width, work, len(work), 0
        call_fortran("lapack", "dormtr", b"L", b"L", b"T", width, len(rows), *turn)
        return np.minimum((self.weights @ _solve(self.packed, self.points, rows.T.copy())[1]).real, 1.0)

    def log_probabilities_from(self, log_dets: Floats, size: int) -> Floats:
        """log P(X) for sets of `size` items with these log det L_X."""
        return np.minimum(log_dets - self.log_normaliser, 0.0) if size == self.size else np.full(len(log_dets), -np.inf)


def tridiagonal(similarity: Similarity, log_quality: Floats, include: Indices, size: int) -> Tridiagonal | None:
    """For samples of `size` items beside those in `include`, in O(n r²); None if it would not be accurate."""
    n, width = similarity.n_items, factor_width(similarity)
    log_weights = 2 * log_quality + similarity.log_diagonal()
    log_weights[include] = -np.inf
    falling = frozen(np.sort(log_weights[log_weights > -np.inf])[::-1])
    if not 0 < size < len(falling):
        return None
    # Weights are scaled by the α that unrelated items would need. Likeness only calls for more.
    shift = log_scale_for(falling, size - 0.3)
    if falling[0] + shift > math.log(_HEAVIEST):
        return None
    seconds = 5e-4 + n * width * (3e-9 + 3e-11 * width) + 1.2e-10 * width**3
    announce("Summing the probabilities", Cost(seconds, 24 * n * width + 16 * width**2))
    (factor, reach), weights = unit_factor(similarity), np.exp(log_weights + shift)
    if not project_out(factor, include):
        return None
    factor *= np.sqrt(weights)[:, None]
    heavy = np.flatnonzero(weights > _LARGEST_TRACE / 1e3)
    if len(heavy):
        if (apart := _set_apart(factor, heavy[np.argsort(-weights[heavy])])) is None:
            return None
        factor = apart
    with one_blas_thread() if 100 < width < 1000 else nullcontext():  # Idle threads would spin during the next step.
        gram = factor.T @ factor
    packed, scalars = _reduce(gram.copy() if len(heavy) else gram)
    weights[heavy] = 0.0
    log_scale = _log_scale(packed, size, math.log(min(_LARGEST_TRACE, 1 / reach) / (weights.sum() + 1)))
    if math.isnan(log_scale):
        return None

    count = int(8 * math.sqrt(size) + 16) | 1  # Sizes that the sum confuses with m weigh less than 1e-15.
    turns = 2j * np.pi * np.arange(count // 2 + 1) / count  # The other half are their conjugates.
    points = np.exp(log_scale + turns)
    log_dets = _solve(packed, points, np.empty((len(packed), 0)))[0]
    if len(heavy):  # A Cholesky factor keeps its digits however unlike the columns' scales are, so it is the check.
        gram = points[0].real * gram + np.eye(len(gram))
        if not (factorise(gram) and abs(log_dets[0].real - 2 * np.log(gram.diagonal()).sum()) < _LARGEST_ERROR):
            return None
    terms = np.exp(log_dets - log_dets[0] - size * turns)
    terms[1:] *= 2
    total = terms.real.sum()
    log_normaliser = log_dets[0].real + math.log(total / count) - size * (shift + log_scale)
    return Tridiagonal(size, log_normaliser, factor, packed, scalars, points, points * terms / total)


def _set_apart(factor: Floats, heavy: Indices) -> Floats | None:
    """A factor of the same L in which the `heavy` rows fill only the first columns; None if they are near copies."""
    basis, triangle = np.linalg.qr(factor[heavy].T)
    if len(triangle) < len(heavy) or (np.abs(triangle.diagonal()) < 1e-3 * np.linalg.norm(triangle, axis=0)).any():
        return None
    along = factor @ basis
    factor -= along @ basis.T
    along[heavy], factor[heavy] = triangle.T, 0.0
    return np.hstack([along, factor])


def _reduce(gram: Floats) -> tuple[Floats, Floats]:
    """`Tridiagonal.packed` and `scalars`. Overwrites `gram`."""
    n = len(gram)
    (diagonal, beside, scalars), work = np.empty((3, n)), np.empty(16 * n)
    call_fortran("lapack", "dsytrd", b"L", n, gram, n, diagonal, beside, scalars, work, len(work), 0)
    return gram, scalars


def _log_scale(packed: Floats, size: int, high: float) -> float:
    """A log α from 0 to `high` at which the DPP's mean size is within 0.3 of `size`; NaN if there is none."""
    low, guess, nothing = 0.0, min(2.0, high / 2), np.empty((len(packed), 0))
    while high - low > 1e-3:
        # The mean is the derivative of log det(I + αT) in log α, which an imaginary step gives.
        mean = _solve(packed, np.exp([guess + 1e-8j]), nothing)[0][0].imag * 1e8
        if abs(mean - size) <= 0.3:
            return guess
        low, high = (guess, high) if mean < size else (low, guess)
        guess = min(low + 2, (low + high) / 2)
    return math.nan


@vectorised
def _solve(packed: Floats, points: np.ndarray, columns: Floats) -> tuple[np.ndarray, np.ndarray]:
    """log det(I + zT) for each of the `points` z, and xᵀ(I + zT)⁻¹x for each of those and each of the `columns` x."""
    count = columns.shape[1]
    log_dets, forms = np.zeros(len(points), np.complex128), np.zeros((len(points), count), np.complex128)
    solved = np.zeros(count, np.complex128)
    for p in range(len(points)):
        z, inverse, product = points[p], 0j, 1 + 0j
        for j in range(len(packed)):
            beside = z * packed[j - 1, j] if j else 0j
            multiplier = beside * inverse
            pivot = 1 + z * packed[j, j] - multiplier * beside
            inverse = pivot.conjugate() * (1 / (pivot.real**2 + pivot.imag**2))
            product *= pivot
            if j % 8 == 7 or j == len(packed) - 1:
                log_dets[p] += np.log(product)
                product = 1 + 0j
            for c in range(count):
                solved[c] = columns[j, c] - multiplier * solved[c]
                forms[p, c] += solved[c] * solved[c] * inverse
    return log_dets, forms
