"""From a similarity and qualities to a spectrum, by the cheapest route that loses no accuracy."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dppserve.kernels import Similarity, entries
from dppserve.kernels.approximations import Landmarks
from dppserve.kernels.entries import Form
from dppserve.kernels.similarity import entry_seconds
from dppserve.kernels.stepwise import StepwiseFactor
from dppserve.linalg.cholesky import NUMERICAL_ZERO, pivoted_triangle
from dppserve.runtime.arrays import Floats, Indices, fixed_sample, frozen
from dppserve.runtime.blocks import map_blocks, report
from dppserve.runtime.cost import DENSE_SECONDS, Cost, allocated_bytes, announce
from dppserve.runtime.memo import Memo, forgetful
from dppserve.spectra.spectrum import Spectrum
from dppserve.spectra.tall import Factor, eigenpairs, explicit_form, explicit_width, scaled_eigenpairs

# Up to this many items, forming the whole matrix is cheaper than looking for landmarks.
ALWAYS_DENSE = 1500

_ADVICE = (
    "Set kernel.approximation to nystrom or fourier, narrow the candidates, or sample with method mcmc. A job may take "
    "longer than a request."
)
_MOST_LANDMARKS, _FIRST_POOL, _LARGEST_POOL = 1000, 800, 6000
_LARGEST_NOVELTY_LEFT = 1e-12
_UNLIKE_COLUMNS = 1e4
_FAINT, _MILD_SPREAD = 1e-3, math.log(1e2)
# What truncating at NUMERICAL_ZERO leaves out of a typical item's novelty.
_TRUNCATION = NUMERICAL_ZERO / 10


@dataclass(frozen=True)
class Span:
    """The landmarks that reach a kernel's numerical rank, if few enough do."""

    landmarks: Landmarks | None


def decompose(
    similarity: Similarity, log_quality: Floats | None = None, memo: Memo = forgetful, *, delicate: bool = False
) -> Spectrum:
    """The spectrum of L_ij = q_i S_ij q_j, exact to rounding at any spread of `log_quality` (n,).

    Costs O(n r²) for a kernel of numerical rank r far below n, and O(n³) otherwise. If the law is `delicate`, explicit
    features are never multiplied into a matrix, which would halve their digits.
    """
    form, n, width = similarity.form, similarity.n_items, explicit_width(similarity.form)
    each, can_be_explicit = entry_seconds(similarity.kernel, form.data.shape[1]), 0 < width * n <= 1e8
    if width <= n or (can_be_explicit and (delicate or _has_unlike_columns(form))):
        # Unlike qualities take several more decompositions of a small matrix.
        require_affordable(n, width, 0.0 if log_quality is None else 4e-7 * min(width / max(n, 1), 1))
        vectors, log_values, uncertainty = eigenpairs(Factor(explicit_form(form), log_quality, similarity.floor), memo)
    elif (landmarks := low_rank_landmarks(lambda: similarity, n, memo)) is not None:
        require_affordable(n, len(landmarks.rows), 3 * (2e-8 + each))  # The features are made three times over.
        vectors, log_values, uncertainty = eigenpairs(Factor(form, log_quality, NUMERICAL_ZERO, landmarks))
        uncertainty = _truncated(uncertainty, landmarks.triangle)
    else:
        require_affordable(n, n, each)
        vectors, log_values, uncertainty = _dense_eigenpairs(similarity, log_quality, can_be_explicit)

    if form.rows.min(initial=0) < 0:  # Each missing item is an eigenvector of its own.
        missing = np.flatnonzero(form.rows < 0)
        own = np.zeros(len(missing)) if log_quality is None else 2 * log_quality[missing]
        vectors = np.hstack([vectors, np.arange(len(vectors))[:, None] == missing])
        log_values, uncertainty = np.concatenate([log_values, own]), np.concatenate([np.zeros(len(own)), uncertainty])
    return replace(Spectrum.of_eigenvectors(vectors, log_values, uncertainty), notes=similarity.notes)


def long_spectrum(
    similarity: Similarity, log_weights: Floats, include: Indices, size: int | None, rank: int
) -> Spectrum:
    """The spectrum of L given `include`, for samples of up to `size` items in all, that 16 digits cannot resolve.

    `log_weights` is log L_ii, and the kernel must have a bandwidth. About `rank` pivots are taken in 32 digits, by
    weighted novelty, so the factor's entries keep their relative accuracy when rounded to floats.
    """
    cost = long_cost(similarity.n_items, rank, similarity.form.data.shape[1])
    announce("Decomposing this kernel in 32 digits", cost, "Narrow the candidates, or set a smaller kernel.bandwidth.")
    factor = StepwiseFactor(similarity, long=True)
    fixed = sum(factor.append(item) for item in include.tolist())
    factor.exhaust(log_weights, factor.fill(log_weights, size))
    pivots, columns = factor.pivots[fixed:], factor.columns[fixed:]
    log_pivots = 0.5 * log_weights[pivots] + np.log(columns[:, pivots].diagonal())
    # Only a coordinate of 0 can meet a scale above the cap.
    scales = np.exp(np.minimum(0.5 * log_weights[:, None] - log_pivots, 300.0))
    return Spectrum.of_eigenvectors(*scaled_eigenpairs(columns.T * scales, log_pivots))


def low_rank_landmarks(similarity: Callable[[], Similarity], n_items: int, memo: Memo) -> Landmarks | None:
    """Landmarks for a large kernel of low numerical rank; otherwise None."""
    return None if n_items <= ALWAYS_DENSE else memo("span", Span, lambda: Span(_spanning(similarity()))).landmarks


def long_cost(n_items: int, rank: int, dimension: int) -> Cost:
    """What `long_spectrum` costs."""
    seconds = n_items * rank * (3e-7 + 1e-8 * dimension + 1e-9 * rank) + 1e-8 * rank**3
    return Cost(seconds, 64.0 * (n_items + rank) * (rank + dimension))


def search_cost(n_items: int, seconds_an_entry: float) -> Cost:
    """About the least that `low_rank_landmarks` costs: its first pool, and a pass over the items at a low rank."""
    return Cost(0.03 + (_FIRST_POOL**2 + 50 * n_items) * seconds_an_entry, 24 * _FIRST_POOL**2 + 16 * n_items)


def decomposition_cost(n_items: float, width: float) -> Cost:
    """What decomposing a kernel through `width` features costs; a `width` of n stands for none."""
    width = min(width, n_items)
    seconds = 3e-4 + n_items * width * (1.5e-8 + 1e-10 * width) + 1.2e-10 * width**3 + 1e-7 * width**2
    return Cost(seconds, 9 * n_items * width + 32 * width**2)


def require_affordable(n_items: float, width: float, seconds_an_entry: float = 0.0) -> None:
    """Announce a decomposition, which refuses one beyond the workspace's limits."""
    cost = decomposition_cost(n_items, width) + Cost(n_items * min(width, n_items) * seconds_an_entry)
    if width < n_items:
        cost = Cost(cost.seconds, allocated_bytes(9 * n_items * width) + 32 * width**2)
    announce(f"Decomposing this kernel on {n_items:,.0f} items", cost, _ADVICE)


def _has_unlike_columns(form: Form) -> bool:
    """Whether multiplying the explicit features into a matrix may lose one of them."""
    sizes = np.abs(form.data[form.rows[fixed_sample(len(form.rows), 20)]]).max(axis=0)
    least = sizes[sizes > 0].min(initial=np.inf)
    return form.kind == entries.POLYNOMIAL or float(sizes.max()) / _UNLIKE_COLUMNS > least


def _spanning(similarity: Similarity) -> Landmarks | None:
    """Landmarks that leave no item more novelty than rounding error, or None if that takes too many.

    They are fitted on a pool that grows by the items worst served, on ever more of the data. Costs O(n k (d + k)).
    """
    form = similarity.form
    known = form.rows if form.rows.min(initial=0) >= 0 else form.rows[form.rows >= 0]
    pool, tried = known[fixed_sample(len(known), _FIRST_POOL)], min(_FIRST_POOL, len(known))
    each = 1e-8 + entry_seconds(similarity.kernel, form.data.shape[1])
    for _ in range(20):
        report("landmarks", tried, len(known))
        announce("Finding the kernel's rank", Cost(len(pool) ** 2 * (each + 2e-11 * len(pool)), 24 * len(pool) ** 2))
        landmarks = Landmarks.among(form._replace(rows=frozen(pool)), NUMERICAL_ZERO)
        rank = len(landmarks.rows)
        if rank > min(_MOST_LANDMARKS, similarity.n_items // 4, 0.9 * len(pool)) or len(pool) > _LARGEST_POOL:
            return None
        tried = min(8 * tried, len(known))
        trial = form._replace(rows=frozen(known if tried == len(known) else known[fixed_sample(len(known), tried)]))
        announce("Finding the kernel's rank", Cost(tried * rank * (each + DENSE_SECONDS * rank / 2), 16 * tried))
        misfits = np.concatenate(list(map_blocks("landmarks", _misfits, tried, 8 * rank, trial, landmarks)))
        if tried == len(known) and not len(misfits):
            return landmarks
        pool = np.union1d(pool, misfits[fixed_sample(len(misfits), _FIRST_POOL)])
    return None


def _misfits(start: int, stop: int, form: Form, landmarks: Landmarks) -> Indices:
    part = form._replace(rows=form.rows[start:stop])
    features = landmarks.features(part)
    left = (entries.lengths(part) > 0) - np.einsum("ij,ij->i", features, features)
    return part.rows[np.abs(left) > _LARGEST_NOVELTY_LEFT]


def _dense_eigenpairs(
    similarity: Similarity, log_quality: Floats | None, can_be_explicit: bool
) -> tuple[Floats, Floats, Floats]:
    n, log_weights = similarity.n_items, Factor(similarity.form, log_quality).log_weights()
    live = np.flatnonzero(log_weights > -np.inf)
    matrix = similarity.correlations(live, live)
    report("decomposition", 0, 1)
    triangle, order = pivoted_triangle(matrix, NUMERICAL_ZERO)
    rank, log_weights = triangle.shape[1], log_weights[live]
    if not rank:
        return np.zeros((n, 0)), np.zeros(0), np.zeros(0)

    top = log_weights.max()
    spread = top - log_weights.min()
    faint = rank < len(live) or triangle.diagonal().min() < _FAINT
    if faint and spread > _MILD_SPREAD and can_be_explicit:  # Weights could magnify what squaring lost.
        return eigenpairs(Factor(explicit_form(similarity.form), log_quality, similarity.floor))

    # An eigensolver's errors scale with the heaviest item, so it serves only while they are no worse than the kernel's.
    if 2 * rank > len(live) and (spread < 1 or spread - math.log(triangle.diagonal().min()) < math.log(1e4)):
        uncertainty = _truncated(np.zeros(rank), triangle)
        del triangle
        weights = np.exp(log_weights - top)
        matrix *= weights
        matrix *= weights[:, None]
        values, found = np.linalg.eigh(matrix)
        del matrix
        rank = min(rank, np.count_nonzero(values > 0))
        found, log_values = found[:, ::-1][:, :rank], np.log(values[::-1][:rank]) + 2 * top
    else:
        factor = Factor.of_rows(triangle[np.argsort(order)], log_weights, NUMERICAL_ZERO)
        found, log_values, uncertainty = eigenpairs(factor)
        uncertainty = _truncated(uncertainty, triangle)
    vectors = np.zeros((n, len(log_values)))
    vectors[live] = found
    return vectors, log_values, uncertainty[: len(log_values)]


def _truncated(uncertainty: Floats, triangle: Floats) -> Floats:
    """Add the share that the novelty lost to rounding has in each pivot's."""
    return np.maximum(uncertainty, _TRUNCATION / triangle.diagonal()[: len(uncertainty)] ** 2)
