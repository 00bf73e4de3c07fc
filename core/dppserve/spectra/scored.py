"""Two quicker ways than a full decomposition to the law of one query's scores, whose size is known.

**A spectrum that is accurate at the top.** For any orthogonal V, the columns of B V split L = B Bᵀ exactly into
rank-one terms. With V from a plain eigensolver, the faintest terms are not quite orthogonal to each other. That moves
each probability, however small, by a share of about ε λ_1 / λ_m. So only m eigenvalues need to be resolved.

**A tridiagonal form**, in a third of that time, for the few probabilities that a logged slate needs. With
BᵀB = Q T Qᵀ, e_m(L) is the z^m coefficient of det(I + zT). The part of it that holds item i is that of
det(I + zT) z xᵀ(I + zT)⁻¹x, with x = Qᵀ B_i. Each z costs O(r), and a Fourier sum over a circle reads them off.

Both take log L_ii as `log_weights`, with -inf for included items, and give None where they would not be accurate.
"""

import math
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np

from dppserve.kernels import Kernel, Similarity, entries
from dppserve.linalg.cholesky import NUMERICAL_ZERO, call_fortran, factorise, pivoted_triangle, qr
from dppserve.runtime.arrays import Floats, Indices, frozen
from dppserve.runtime.compiling import vectorised
from dppserve.runtime.cost import Cost, announce
from dppserve.runtime.memo import forgetful
from dppserve.runtime.threads import one_blas_thread
from dppserve.spectra.decomposition import ALWAYS_DENSE, decompose, decomposition_cost, low_rank_landmarks
from dppserve.spectra.eigenvector_choice import log_scale_for
from dppserve.spectra.spectrum import Spectrum
from dppserve.spectra.tall import explicit_width

# For more items than this, eigenvectors are the quicker way to their probabilities.
MOST_ITEMS = 150

_MOST_NUMBERS = 2e7
# The least λ_m / λ_1 that keeps about eight digits: through a Gram matrix, through an SVD, and if C is nearly singular.
_GRAM_REACH, _SVD_REACH, _CHOLESKY_REACH = 1e-8, 1e-16, 1e-6
# A row with a smaller share of its length outside the span of some others is close to dependent on them.
_APART = 1e-3
_FAINTEST = 1e-280
# Items this much heavier than the rest, in log weight, are eigenvectors among themselves.
_BOOST = 80.0
# In T, rounding moves each probability by a share of about 1e-16 α tr L. Heavier items need coordinates of their own.
_LARGEST_TRACE, _HEAVIEST, _LARGEST_ERROR = 1e7, 1e30, 1e-8


def fits_at_once(similarity: Similarity) -> bool:
    """Whether these forms suit the kernel. Many items of a low rank are better decomposed block by block."""
    if (width := _width(similarity)) < (n := similarity.n_items):
        return n * width <= _MOST_NUMBERS
    if n > ALWAYS_DENSE and explicit_width(similarity.form) < n:
        return False
    return low_rank_landmarks(lambda: similarity, n, forgetful) is None


def leading_spectrum(similarity: Similarity, log_weights: Floats, include: Indices, size: float) -> Spectrum | None:
    """The spectrum of L given `include`, for samples of about `size` other items."""
    n, width, order = similarity.n_items, _width(similarity), _heaviest_first(log_weights)
    if not 0 < size < len(order):
        return None
    gaps = np.flatnonzero(np.diff(log_weights[order[: math.ceil(size)]]) < -_BOOST)
    boosted, rest = np.split(order, [gaps[-1] + 1 if len(gaps) else 0])
    announce("Decomposing this kernel", Cost(decomposition_cost(n, width).seconds, 32 * n * width + 24 * width**2))
    factor, reach = _unit_factor(similarity, include, order)
    top = factor[: len(boosted)].copy()
    if not reach or _take_span(factor, len(boosted)) is None:
        return None

    unit, count = log_weights[rest[0]], math.ceil(size) - len(boosted)
    factor = factor[len(boosted) :]
    factor *= np.exp((log_weights[rest] - unit) / 2)[:, None]
    values, axes = np.linalg.eigh(factor.T @ factor)
    least = values.max(initial=1.0)
    if count > len(values) or values[-count] < max(reach, _GRAM_REACH) * least:
        _, singular, transposed = np.linalg.svd(factor, full_matrices=False)
        if count > len(singular) or singular[count - 1] ** 2 < reach * least:
            return None
        axes = transposed[::-1].T
    columns = factor @ axes[:, ::-1]
    values = np.einsum("ij,ij->j", columns, columns)
    kept = values > _FAINTEST
    vectors, log_values = np.zeros((n, len(boosted) + np.count_nonzero(kept))), np.log(values[kept]) + unit
    vectors[rest, len(boosted) :] = columns[:, kept] / np.sqrt(values[kept])
    if len(boosted):
        own = decompose(Similarity.of_features(top, Kernel("linear")), log_weights[boosted] / 2)
        vectors[boosted, : len(boosted)], log_values = own.vectors, np.append(own.log_values, log_values)
    return Spectrum.of_eigenvectors(vectors, log_values)


@dataclass(frozen=True)
class Tridiagonal:
    """`factor[places]` is B (n, r). `packed` (r, r) and `scalars` (r,) hold T and Q as LAPACK's dsytrd leaves them.

    P(i ∈ X) is the real part of Σ `weights` xᵀ(I + zT)⁻¹x, over the `points` z.
    """

    size: int
    log_normaliser: float
    factor: Floats
    places: Indices
    packed: Floats
    scalars: Floats
    points: np.ndarray
    weights: np.ndarray

    def inclusion_probabilities(self, items: Indices) -> Floats:
        """In O(r²) each."""
        rows, width, work = self.factor[self.places[items]], len(self.packed), np.empty(len(items) + 1)
        announce("Summing the probabilities", Cost(rows.size * (1e-7 + 2e-10 * width)))
        turn = self.packed, width, self.scalars, rows, width, work, len(work), 0
        call_fortran("lapack", "dormtr", b"L", b"L", b"T", width, len(rows), *turn)
        chances = (self.weights @ _solve(self.packed, self.points, rows.T.copy())[1]).real
        return np.minimum(chances, 1.0) * (self.places[items] >= 0)

    def log_probabilities_from(self, log_dets: Floats, sizes: Indices) -> Floats:
        """log P(X) for sets with these log det L_X and `sizes`."""
        return np.where(sizes == self.size, np.minimum(log_dets - self.log_normaliser, 0.0), -np.inf)


def tridiagonal(similarity: Similarity, log_weights: Floats, include: Indices, size: int) -> Tridiagonal | None:
    """For samples of `size` items beside those in `include`, in O(n r²)."""
    n, width, order = similarity.n_items, _width(similarity), _heaviest_first(log_weights)
    if not 0 < size < len(order):
        return None
    # Weights are scaled by the α that unrelated items would need. Likeness only calls for more.
    shift = log_scale_for(falling := frozen(log_weights[order]), size - 0.3)
    if falling[0] + shift > math.log(_HEAVIEST):
        return None
    seconds = 3e-4 + n * width * (3e-9 + 3e-11 * width) + 1.2e-10 * width**3
    announce("Summing the probabilities", Cost(seconds, 24 * n * width + 16 * width**2))
    (factor, reach), weights = _unit_factor(similarity, include, order), np.exp(falling + shift)
    heavy = int(np.count_nonzero(weights > _LARGEST_TRACE / 1e3))
    if np.count_nonzero(factor[:heavy, heavy:]):  # Heavy rows must fill only the first columns.
        if (along := _take_span(factor, heavy)) is None:
            return None
        factor = np.hstack([along, factor])
    if not reach or not factor.size:
        return None
    factor *= np.sqrt(weights)[:, None]
    with one_blas_thread() if 100 < width < 1000 else nullcontext():  # Idle threads would spin during the next step.
        gram = factor.T @ factor
    packed, width = gram.copy() if heavy else gram, len(gram)
    (diagonal, beside, scalars), work = np.empty((3, width)), np.empty(16 * width)
    call_fortran("lapack", "dsytrd", b"L", width, packed, width, diagonal, beside, scalars, work, len(work), 0)
    log_scale = _log_scale(packed, size, math.log(min(_LARGEST_TRACE, 1 / reach) / (weights[heavy:].sum() + 1)))
    if math.isnan(log_scale):
        return None

    count = int(8 * math.sqrt(size) + 16) | 1  # Sizes that the sum confuses with m weigh less than 1e-15.
    turns = 2j * np.pi * np.arange(count // 2 + 1) / count  # The other half are their conjugates.
    points = np.exp(log_scale + turns)
    log_dets = _solve(packed, points, np.empty((len(packed), 0)))[0]
    if heavy:  # A Cholesky factor keeps its digits however unlike the columns' scales are, so it is the check.
        gram = points[0].real * gram + np.eye(len(gram))
        if not (factorise(gram) and abs(log_dets[0].real - 2 * np.log(gram.diagonal()).sum()) < _LARGEST_ERROR):
            return None
    terms = np.exp(log_dets - log_dets[0] - size * turns)
    terms[1:] *= 2
    total = terms.real.sum()
    log_normaliser = log_dets[0].real + math.log(total / count) - size * (shift + log_scale)
    places = np.full(n, -1)
    places[order] = np.arange(len(order))
    return Tridiagonal(size, log_normaliser, factor, places, packed, scalars, points, points * terms / total)


def _heaviest_first(log_weights: Floats) -> Indices:
    return (-log_weights).argsort(kind="stable")[: np.count_nonzero(log_weights > -np.inf)]


def _width(similarity: Similarity) -> int:
    """The most columns that `_unit_factor` has."""
    form, n = similarity.form, similarity.n_items
    if form.kind > entries.LINEAR or form.data.shape[1] >= n:
        return n
    return min(form.data.shape[1] + int(np.count_nonzero(form.rows < 0)), n)


def _unit_factor(similarity: Similarity, include: Indices, items: Indices) -> tuple[Floats, float]:
    """F with F Fᵀ = C among `items`, given `include`; and the least λ_m / λ_1 for which it keeps eight digits, or 0."""
    fixed, items, reach = len(include), np.concatenate([include, items]), _SVD_REACH
    if _width(similarity) < similarity.n_items:
        rows = similarity.form.rows[items]
        factor, missing = entries.unit_rows(similarity.form._replace(rows=frozen(rows))), np.flatnonzero(rows < 0)
        factor = np.hstack([factor, np.arange(len(rows))[:, None] == missing]) if len(missing) else factor
    else:
        matrix = similarity.correlations(items, items)
        if factorise(factor := matrix.copy()) and factor.diagonal().min() > _APART:
            return np.tril(factor[fixed:, fixed:]), reach
        triangle, order = pivoted_triangle(matrix, NUMERICAL_ZERO)
        factor, reach = np.ascontiguousarray(triangle[np.argsort(order)]), _CHOLESKY_REACH
    return factor[fixed:], 0.0 if _take_span(factor, fixed) is None else reach


def _take_span(factor: Floats, count: int) -> Floats | None:
    """Take the span of the first `count` rows out of every row, and return the coordinates that they had in it.

    None if those rows, which had length 1, are close to dependent.
    """
    if not count:
        return factor[:, :0]
    basis, triangle = qr(factor[:count].T)
    if len(triangle) < count or np.abs(triangle.diagonal()).min() < _APART:
        return None
    along = factor @ basis
    factor -= along @ basis.T
    along[:count], factor[:count] = triangle.T, 0.0
    return along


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
