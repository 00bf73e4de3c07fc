"""The spectrum of a law that 16 digits cannot resolve, from a weighted Cholesky factor in 32.

Pivots are taken by weighted novelty, so the factor's entries keep their relative accuracy when rounded to floats.
It stops once all that is left could not move a probability by 1e-10.
"""

import math

import numpy as np

from dppserve.kernels import Similarity
from dppserve.kernels.novelty.stepwise import StepwiseFactor
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.cost import workspace_budget
from dppserve.spectra.spectrum import Spectrum
from dppserve.spectra.tall import scaled_eigenpairs

_LOG_NEGLIGIBLE = math.log(1e-10)
_ADVICE = "Narrow the candidates, or set a smaller kernel.bandwidth."


def long_cost(n_items: int, rank: int, dimension: int) -> tuple[float, float]:
    """Rough seconds and bytes of `long_spectrum`, if it takes `rank` pivots."""
    seconds = n_items * rank * (3e-7 + 1e-8 * dimension + 1e-9 * rank) + 1e-8 * rank**3
    return seconds, 64.0 * n_items * (rank + dimension)


def pivot_to_size(factor: StepwiseFactor, log_weights: Floats, size: int | None, most: float = math.inf) -> float:
    """Add the pivots of a likely sample, up to `most` in all, and return the log weight that its last item has.

    An item with far less weighted novelty than that is hardly ever drawn. With no `size` it is 1, as L is not rescaled.
    """
    log_level = 0.0 if size is None else math.inf
    while len(factor.pivots) < (most if size is None else min(size, most)):
        left = factor.log_residuals(log_weights)
        if size is not None:
            log_level = log_sum(left)
        if not left.max(initial=-np.inf) > (0.0 if size is None else -np.inf):
            break
        factor.append(int(left.argmax()))
    return log_level


def pivot_to_the_end(factor: StepwiseFactor, log_weights: Floats, log_level: float, most: float = math.inf) -> None:
    """Go on until what is left is negligible beside `log_level`, or there are `most` pivots."""
    while (
        len(factor.pivots) < most and log_sum(left := factor.log_residuals(log_weights)) > log_level + _LOG_NEGLIGIBLE
    ):
        factor.append(int(left.argmax()))


def long_spectrum(
    similarity: Similarity, log_quality: Floats | None, include: Indices, size: int | None, rank: int
) -> Spectrum:
    """The spectrum of L given `include`, for samples of up to `size` items in all, at a cost of O(n k (d + k)).

    The kernel must have a bandwidth. `rank` is the number of pivots k to expect.
    """
    n_items, dimension = similarity.n_items, similarity.form.data.shape[1]
    workspace_budget(_ADVICE).require("Decomposing this kernel in 32 digits", *long_cost(n_items, rank, dimension))
    log_weights = np.zeros(n_items) if log_quality is None else 2 * log_quality
    factor = StepwiseFactor(similarity, long=True)
    fixed = sum(factor.append(item) for item in include.tolist())
    pivot_to_the_end(factor, log_weights, pivot_to_size(factor, log_weights, size))
    pivots, columns = factor.pivots[fixed:], factor.columns[fixed:]
    if not pivots:
        return Spectrum.of_eigenvectors(np.zeros((n_items, 0)), np.zeros(0))
    log_pivots = 0.5 * log_weights[pivots] + np.log(columns[:, pivots].diagonal())
    # Only a coordinate of 0 can meet a scale above the cap.
    scales = np.exp(np.minimum(0.5 * log_weights[:, None] - log_pivots, 300.0))
    return Spectrum.of_eigenvectors(*scaled_eigenpairs(columns.T * scales, log_pivots))


def long_log_det(similarity: Similarity) -> float:
    """log det S in 32 digits, for a kernel with a bandwidth."""
    factor, log_det = StepwiseFactor(similarity, long=True), 0.0
    for _ in range(similarity.n_items):
        if not (novelty := factor.novelty.max()):
            return -math.inf
        log_det += math.log(novelty)
        factor.append(int(factor.novelty.argmax()))
    return log_det


def log_sum(logs: Floats) -> float:
    """log Σ exp(`logs`)."""
    top = float(logs.max(initial=-np.inf))
    return top + math.log(np.exp(logs - top).sum()) if math.isfinite(top) else top
