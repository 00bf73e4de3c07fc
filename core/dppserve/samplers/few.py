"""Exact sampling from a few dozen items in one compiled call, where any other route's time is mostly Python's.

G = (I + αL)⁻¹ is the marginal kernel of the items left out. So item k is left out with probability G_kk, and one step
of a Cholesky factorisation conditions G on that choice (Poulson, 2020). Redrawn until its size is m, it is the m-DPP.
"""

import math

import numpy as np

from dppserve.kernels.entries import SCALED_KINDS
from dppserve.runtime.arrays import Floats
from dppserve.runtime.compiling import compiled, lean_vectorised
from dppserve.runtime.cost import Cost, announce
from dppserve.runtime.streams import Stream, new_stream, uniform
from dppserve.samplers.route import ADVICE, Drawable, Drawn
from dppserve.spectra.eigenvector_choice import ANY_SIZE

_MOST_ITEMS = 40
# Rounding moves the law by about 1e-16 times the trace of the inverse at unit diagonal.
_LARGEST_TRACE = 1e7
_MOST_SCALES, _MOST_TRIALS = 12, 1000


def cost(law: Drawable, n_samples: int) -> Cost | None:
    """O(n² d), and O(n³ √m) a sample. Nothing is kept, so it does not suit lasting items."""
    n, _, _, _, n_free, expected_size, *_ = law.outline
    if law.outline.lasting or n > _MOST_ITEMS or n_free == 0 or expected_size is not None:
        return None
    return Cost(3e-5 + n_samples * (1e-6 + 1e-9 * n**3), n_samples * (200 + 9 * n))


def draw(law: Drawable, n_samples: int, key: int, most_seconds: float) -> Drawn | None:
    """None if rounding would show, or no α suits the size."""
    similarity, log_quality, items = law.similarity, law.log_quality, np.arange(law.outline.n_items)
    if n_samples > 1:
        announce("Drawing these samples", cost(law, n_samples) or Cost(), ADVICE)
    log_weights = np.zeros(len(items)) if log_quality is None else 2 * log_quality
    if similarity.form.kind in SCALED_KINDS:
        log_weights += similarity.log_diagonal()
    if law.outline.n_included:
        log_weights[law.include] = np.inf
    size = ANY_SIZE if law.outline.n_free == ANY_SIZE else law.outline.n_free + len(law.include)
    held = np.empty((n_samples, len(items)), np.bool_)
    if not _draw(similarity.correlations(items, items), log_weights, size, key, held):
        return None
    law.note(*similarity.notes)
    if size == ANY_SIZE:
        return Drawn([items[row] for row in held], "cholesky")
    chosen = held.nonzero()[1]
    return Drawn([chosen[start : start + size] for start in range(0, len(chosen), size)], "cholesky")


@compiled
def _draw(matrix: Floats, log_weights: Floats, size: int, key: int, held: np.ndarray) -> bool:
    """Mark each sample's items in its row of `held`, given C and log L_ii. False if that cannot be done."""
    n, log_scale = len(matrix), 0.0
    outside, work = np.empty((n, n)), np.empty((n, n))
    for i in range(n):  # The first α gives the m-th heaviest item the odds e.
        heavier = 0
        for j in range(n):
            heavier += log_weights[j] > log_weights[i] or (log_weights[j] == log_weights[i] and j < i)
        if heavier + 1 == size:
            log_scale = 1.0 - log_weights[i]
    for attempt in range(_MOST_SCALES + 1):  # Newton's steps: the mean size grows with log α at its variance.
        mean, variance = _invert(matrix, log_weights, log_scale, outside, work[0])
        if attempt == _MOST_SCALES or math.isnan(mean):
            return False
        if size == ANY_SIZE or abs(size - mean) < 0.3 + 0.7 * math.sqrt(abs(variance)):
            break
        log_scale += min(max((size - mean) / abs(variance), -3.0), 3.0)

    for index in range(len(held)):
        stream = new_stream(key, index)
        for _ in range(_MOST_TRIALS):
            if size in (_trial(outside, work, stream, held[index]), ANY_SIZE):
                break
        else:
            return False
    return True


@lean_vectorised
def _trial(outside: Floats, work: Floats, stream: Stream, held: np.ndarray) -> int:
    """Mark one draw of the DPP in `held`, given its G, and return its size."""
    count = 0
    for k in range(len(held)):
        source = work if k else outside
        row = source[k]
        held[k] = uniform(stream) >= row[k]
        count += held[k]
        inverse = 1.0 / (row[k] - held[k])
        for i in range(k + 1, len(held)):
            share = row[i] * inverse
            for j in range(np.uint64(i), np.uint64(len(held))):  # Unsigned, so that it uses SIMD.
                work[i, j] = source[i, j] - share * row[j]
    return count


@lean_vectorised
def _invert(
    matrix: Floats, log_weights: Floats, log_scale: float, inverse: Floats, roots: Floats
) -> tuple[float, float]:
    """Fill `inverse` with G, and return the size's mean and variance; NaN if rounding would show.

    I + αL is inverted at unit diagonal, so that weights may be as large as infinity.
    """
    n, trace, mean, variance = len(matrix), 0.0, float(len(matrix)), 0.0
    for i in range(n):
        roots[i] = math.sqrt(matrix[i, i] / (1.0 + math.exp(-log_weights[i] - log_scale)))
        for j in range(i + 1):
            inverse[i, j] = inverse[j, i] = matrix[i, j] * roots[i] * roots[j] if j < i else 1.0
    for k in range(n):  # Gauss-Jordan elimination
        pivot, inverse[k, k] = 1.0 / inverse[k, k], 1.0
        for i in range(n):
            share = inverse[i, k] * pivot if i != k else 0.0
            inverse[i, k] *= i == k
            for j in range(n if i != k else 0):
                inverse[i, j] -= share * inverse[k, j]
        for j in range(n):
            inverse[k, j] *= pivot
        trace += abs(pivot)
    for i in range(n):
        roots[i] = math.sqrt(1.0 / (1.0 + math.exp(log_weights[i] + log_scale))) if matrix[i, i] else 1.0
        trace += abs(inverse[i, i])
        for j in range(i + 1):
            entry = inverse[i, j] = inverse[j, i] = inverse[i, j] * roots[i] * roots[j]
            variance -= entry * entry * (1 + (j < i))
        mean, variance = mean - entry, variance + entry
    return (mean if trace < _LARGEST_TRACE else np.nan), variance
