"""Two quicker ways than a full decomposition to the law of one query's scores, whose size is known.

**A spectrum that is accurate at the top.** For any orthogonal V, the columns of B V split L = B Bᵀ exactly into
rank-one terms. With V from a plain eigensolver, the faintest terms are not quite orthogonal to each other. That moves
each probability, however small, by a share of about ε λ_1 / λ_m. So only m eigenvalues need to be resolved.

**A tridiagonal form**, in a fifth of that time, for the few probabilities that a logged slate needs. With G = BᵀB,
e_m(L) is the z^m coefficient of det(I + zG). The part of it that holds item i is that of
det(I + zG) z B_iᵀ(I + zG)⁻¹B_i. A `Reduction` of G makes each z cheap, and a Fourier sum over a circle reads them off.

Both take log L_ii as `log_weights`, with -inf for included items, and give None where they would not be accurate.
"""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dppserve.kernels import Kernel, Similarity, entries
from dppserve.linalg.cholesky import NUMERICAL_ZERO, call_fortran, factorise, pivoted_triangle, qr
from dppserve.linalg.tridiagonal import ORDER, Reduction
from dppserve.runtime.arrays import Floats, Indices, frozen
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
# In a reduction, rounding moves each probability by about 1e-16 α tr L of it. Heavier items need their own coordinates.
_LARGEST_TRACE, _HEAVIEST, _LARGEST_ERROR = 1e7, 1e30, 1e-8
# Single precision moves each probability by a share of under 1e-8 α times the weight that it sums.
_FAINT_WEIGHT, _MOST_ROUNDED, _NEGLIGIBLE = 3e-3, 0.5, 1e-24
# So many rows take less time to reduce than to expand in a series.
_QUICKLY_REDUCED = 130
# The largest αλ that is ever left to the series, whose terms in single precision would otherwise show.
_LARGEST_LEFT = 0.15
# A reduction's guess at the largest eigenvalue that it has left is seldom too low by more than this factor.
_GUESS_FACTOR = 2.0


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


class _Circle(NamedTuple):
    """A Fourier sum over |z| = α: P(i ∈ X) is the real part of Σ `weights` B_iᵀ(I + zG)⁻¹B_i, over the `points` z.

    `log_det` is that of I + αG. The sum is accurate if no eigenvalue above `tolerated` was left unreduced.
    """

    points: np.ndarray
    weights: np.ndarray
    log_det: float
    log_normaliser: float
    tolerated: float


@dataclass(frozen=True)
class Tridiagonal:
    """B (n, r) is the `factor` times the roots of the `weights`, at `places`. `reduction` is that of G = BᵀB."""

    size: int
    log_normaliser: float
    factor: Floats
    weights: Floats
    places: Indices
    reduction: Reduction
    circle: _Circle

    def inclusion_probabilities(self, items: Indices) -> Floats:
        """In O(r²) each."""
        rows = self.factor[places := self.places[items]]
        announce("Summing the probabilities", Cost(rows.size * (1e-7 + 2e-10 * self.reduction.width)))
        chances = (self.circle.weights @ self.reduction.forms(self.circle.points, rows)).real
        return np.minimum(chances * self.weights[places], 1.0) * (places >= 0)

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
    largest_trace = min(_LARGEST_TRACE, 1 / reach)
    high = math.log(largest_trace / (weights[heavy:].sum() + 1))
    with one_blas_thread() if 100 < width < 1000 else nullcontext():  # Idle threads would spin during the next step.
        for faint in (_FAINT_WEIGHT, 0.0):  # The second try is for items so alike that α makes the faint ones count.
            gram, rounded = _gram(factor, weights, faint * (width > _QUICKLY_REDUCED))
            reduction = Reduction(gram.copy() if heavy else gram)
            circle = _reduce(reduction, size, high)
            if circle is None or circle.points[0].real * rounded < _MOST_ROUNDED:
                break
    if circle is None:
        return None
    if heavy and circle.points[0].real * weights.sum() > largest_trace:
        # A Cholesky factor keeps its digits however unlike the columns' scales are, so it is the check.
        gram = (circle.points[0].real * gram).T.copy()
        gram.flat[:: len(gram) + 1] += 1
        if not (factorise(gram) and abs(circle.log_det - 2 * np.log(gram.diagonal()).sum()) < _LARGEST_ERROR):
            return None
    places = np.full(n, -1)
    places[order] = np.arange(len(order))
    return Tridiagonal(size, circle.log_normaliser - size * shift, factor, weights, places, reduction, circle)


def _gram(factor: Floats, weights: Floats, faint: float) -> tuple[Floats, float]:
    """The upper triangle of Fᵀ diag(`weights`) F, and how much of the weight was summed in single precision.

    That is done, in half the time, for the last of the falling weights, which add up to less than `faint`.
    """
    roots, width = np.sqrt(weights)[:, None], factor.shape[1]
    if not faint:
        rows = factor * roots
        return rows.T @ rows, 0.0
    factor, roots, tails = factor[::-1], roots[::-1], weights[::-1].cumsum()  # Small terms first lose fewer digits.
    first, end = tails.searchsorted([_NEGLIGIBLE, faint])
    gram = np.zeros((width, width), np.float32)
    for name, part, dtype in ("ssyrk", slice(first, end), np.float32), ("dsyrk", slice(end, None), np.float64):
        gram, one = gram.astype(dtype, copy=False), np.ones(1, dtype)
        rows = np.multiply(factor[part], roots[part], out=np.empty(factor[part].shape, dtype))
        call_fortran("blas", name, b"L", b"N", width, len(rows), one, rows, width, one, gram, width)
    return gram, float(tails[end - 1]) if end else 0.0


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


def _reduce(reduction: Reduction, size: int, high: float) -> _Circle | None:
    """Reduce the Gram matrix only as far as the sum needs. None if no log α up to `high` gives the `size`."""
    rough, factor = None, _GUESS_FACTOR
    while reduction.width - reduction.steps > _QUICKLY_REDUCED:
        guess = reduction.advance(12 if rough is None else 8)
        if rough is None and reduction.steps >= 2 * size + 4:
            rough = _circle(reduction, size, _log_scale(reduction, size, high))
        if rough is not None and factor * guess < rough.tolerated:
            largest, log_scale = reduction.expand(), math.log(rough.points[0].real)
            circle = _circle(reduction, size, log_scale) if largest < 2 * rough.tolerated else None
            if circle is not None and largest < circle.tolerated:
                return circle
            rough, factor = None, 1.2 * max(factor, largest / (guess + 1e-300))
    reduction.finish()
    return _circle(reduction, size, _log_scale(reduction, size, high))


def _log_scale(reduction: Reduction, size: int, high: float) -> float:
    """A log α from 0 to `high` at which the DPP's mean size is just under `size`; NaN if there is none."""
    low = 0.0
    while high - low > 1e-3:
        grid = low + np.arange(12.0) * ((high - low) / 11)
        # The mean is the derivative of log det(I + αG) in log α, which an imaginary step gives.
        means = reduction.log_dets(np.exp(grid + 1e-8j)).imag * 1e8
        if not means[-1] > size - 0.2:
            break
        above = max(int((means > size - 0.2).argmax()), 1)
        (low, high), around = grid[above - 1 : above + 1], means[above - 1 : above + 1]
        if around[1] - around[0] < 3 * math.sqrt(size):
            return float(np.interp(size - 0.2, around, [low, high]))
    return math.nan


def _circle(reduction: Reduction, size: int, log_scale: float) -> _Circle | None:
    """None if `size` is too unlikely at this log α for the sum to keep its digits."""
    if math.isnan(log_scale):
        return None
    count = int(8 * math.sqrt(size) + 16) | 1  # Sizes that the sum confuses with m weigh less than 1e-15.
    turns = 2j * np.pi * np.arange(count // 2 + 1) / count  # The other half are their conjugates.
    points = np.exp(log_scale + turns)
    log_dets = reduction.log_dets(points)
    terms = np.exp(log_dets - log_dets[0] - size * turns)
    terms[1:] *= 2
    total, log_det = terms.real.sum(), log_dets[0].real
    if not total / count > 0.01 / math.sqrt(size):
        return None
    # With P(k) the chance of size k, eigenvalues left to the series move the normaliser by a share of about
    # Σ (αλ)⁵ P(m - 5) / 5 P(m), and an item's part of it by up to (αλ)⁵ P(m - 6) / P(m - 1) more.
    one, five, six = np.abs((np.exp(np.outer([1, ORDER, ORDER + 1], turns)) @ terms).real)
    odds = five / (ORDER * total) + six / one
    tolerated = min((_LARGEST_ERROR / (odds + 1e-300)) ** (1 / ORDER), _LARGEST_LEFT) * math.exp(-log_scale)
    log_normaliser = log_det + math.log(total / count) - size * log_scale
    return _Circle(points, points * terms / total, log_det, log_normaliser, tolerated)
