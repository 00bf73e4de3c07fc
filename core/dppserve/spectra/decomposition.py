"""From a similarity and qualities to a spectrum, by the cheapest route that loses no accuracy."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dppserve.kernels import Similarity
from dppserve.kernels.landmarks import Landmarks
from dppserve.kernels.similarity import entry_seconds
from dppserve.linalg.cholesky import NUMERICAL_ZERO, pivoted_triangle
from dppserve.runtime.arrays import Floats, fixed_sample
from dppserve.runtime.blocks import report
from dppserve.runtime.cost import Cost, allocated_bytes, announce
from dppserve.runtime.memo import Memo, forgetful
from dppserve.spectra.factors import Factor, explicit_form, explicit_width, search_cost, spanning_landmarks
from dppserve.spectra.spectrum import Spectrum
from dppserve.spectra.tall import eigenpairs

# Up to this many items, forming the whole matrix is cheaper than looking for landmarks.
ALWAYS_DENSE = 1500

_ADVICE = (
    "Set kernel.approximation to nystrom or fourier, narrow the candidates, or sample with method mcmc. A job may take "
    "longer than a request."
)
_MOST_LANDMARKS = 1000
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
    form = similarity.form
    if is_explicit(similarity) or (delicate and _fits_explicitly(similarity)):
        width = explicit_width(form)
        # Unlike qualities take several more decompositions of a small matrix.
        require_affordable(
            similarity.n_items, width, 0.0 if log_quality is None else 4e-7 * min(width / max(similarity.n_items, 1), 1)
        )
        vectors, log_values, uncertainty = eigenpairs(Factor(explicit_form(form), log_quality, similarity.floor), memo)
    elif (landmarks := low_rank_landmarks(lambda: similarity, similarity.n_items, memo)) is not None:
        each = 2e-8 + entry_seconds(similarity.kernel, form.data.shape[1])  # The features are made three times over.
        require_affordable(similarity.n_items, len(landmarks.rows), 3 * each)
        vectors, log_values, uncertainty = eigenpairs(Factor(form, log_quality, NUMERICAL_ZERO, landmarks))
        uncertainty = _truncated(uncertainty, landmarks.triangle)
    else:
        require_affordable(similarity.n_items, similarity.n_items, entry_seconds(similarity.kernel, form.data.shape[1]))
        vectors, log_values, uncertainty = _dense_eigenpairs(similarity, log_quality)

    if form.rows.min(initial=0) < 0:  # Each missing item is an eigenvector of its own.
        missing = np.flatnonzero(form.rows < 0)
        own = np.zeros(len(missing)) if log_quality is None else 2 * log_quality[missing]
        vectors = np.hstack([vectors, np.arange(len(vectors))[:, None] == missing])
        log_values, uncertainty = np.concatenate([log_values, own]), np.concatenate([np.zeros(len(own)), uncertainty])
    return replace(Spectrum.of_eigenvectors(vectors, log_values, uncertainty), notes=similarity.notes)


def is_explicit(similarity: Similarity) -> bool:
    """Whether to work on the features: they are fewer than the items, or squaring them would lose a column."""
    form, width = similarity.form, explicit_width(similarity.form)
    if width <= similarity.n_items:
        return True
    if not _fits_explicitly(similarity):
        return False
    sizes = np.abs(form.data[form.rows[fixed_sample(similarity.n_items, 20)]]).max(axis=0)
    return width != form.data.shape[1] or float(sizes.max()) / _UNLIKE_COLUMNS > sizes[sizes > 0].min(initial=np.inf)


def _fits_explicitly(similarity: Similarity) -> bool:
    return 0 < explicit_width(similarity.form) * similarity.n_items <= 1e8


def low_rank_landmarks(similarity: Callable[[], Similarity], n_items: int, memo: Memo) -> Landmarks | None:
    """Landmarks for a large kernel of low numerical rank; otherwise None."""
    if n_items <= ALWAYS_DENSE:
        return None
    most = min(_MOST_LANDMARKS, n_items // 4)
    return memo("span", Span, lambda: Span(spanning_landmarks(similarity(), most))).landmarks


def decomposition_cost(n_items: float, width: float) -> Cost:
    """What decomposing a kernel through `width` features costs; a `width` of n stands for none."""
    width = min(width, n_items)
    seconds = 3e-4 + n_items * width * (1.5e-8 + 1e-10 * width) + 1.2e-10 * width**3 + 1e-7 * width**2
    return Cost(seconds, 9 * n_items * width + 32 * width**2)


def least_decomposition_cost(n_items: int, rank_bound: float, seconds_an_entry: float) -> Cost:
    """What `decompose` is sure to cost. A large kernel with no explicit features shows its rank only in computing."""
    if rank_bound <= n_items:
        return decomposition_cost(n_items, rank_bound)
    if n_items <= ALWAYS_DENSE:
        return decomposition_cost(n_items, n_items) + Cost(n_items**2 * seconds_an_entry)
    return search_cost(n_items, seconds_an_entry)


def require_affordable(n_items: float, width: float, seconds_an_entry: float = 0.0) -> None:
    """Announce a decomposition, which refuses one beyond the workspace's limits."""
    cost = decomposition_cost(n_items, width) + Cost(n_items * min(width, n_items) * seconds_an_entry)
    if width < n_items:
        cost = Cost(cost.seconds, allocated_bytes(9 * n_items * width) + 32 * width**2)
    announce(f"Decomposing this kernel on {n_items:,.0f} items", cost, _ADVICE)


def _dense_eigenpairs(similarity: Similarity, log_quality: Floats | None) -> tuple[Floats, Floats, Floats]:
    n = similarity.n_items
    log_weights = Factor(similarity.form, log_quality).log_weights(0, n)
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
    if faint and spread > _MILD_SPREAD and _fits_explicitly(similarity):  # Weights could magnify what squaring lost.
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
