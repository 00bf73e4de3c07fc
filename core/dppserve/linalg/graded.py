"""Linear algebra for matrices whose rows or columns span more orders of magnitude than a float can.

Scales are held as logarithms beside the numbers. Small directions keep their relative accuracy.
"""

import math

import numpy as np

from dppserve.runtime.arrays import Floats, fixed_sample
from dppserve.runtime.compiling import compiled, vectorised
from dppserve.runtime.cost import Cost, allocated_bytes, announce

# The share of a number that is rounding error after a long chain of orthogonal steps.
ROUNDING = 1e-13

# The least ratio of singular values that each LAPACK route resolves to about seven digits.
_GRAM_REACH = 1e-4
_SVD_REACH = 1e-9


def graded_svd(matrix: Floats, log_scales: Floats) -> tuple[Floats, Floats]:
    """Left singular vectors (k, k) and falling log singular values (k,) of matrix @ diag(exp(log_scales)).

    `matrix` is (k, d), of rank k. Takes the fastest route that resolves the smallest value; each costs O(k² d).
    """
    if not len(matrix):
        return np.zeros((0, 0)), np.zeros(0)
    top = log_scales.max()
    reach = math.exp(np.sort(log_scales)[-len(matrix)] - top)
    scaled = matrix * np.exp(log_scales - top)
    if reach >= _GRAM_REACH:
        squares, vectors = np.linalg.eigh(scaled @ scaled.T)
        if squares[0] > _GRAM_REACH**2 * squares[-1]:
            return vectors[:, ::-1], 0.5 * np.log(squares[::-1]) + top
    if reach >= _SVD_REACH:
        vectors, values, _ = np.linalg.svd(scaled, full_matrices=False)
        if values[-1] > _SVD_REACH * values[0]:
            return vectors, np.log(values) + top
    announce("Decomposing at this range of qualities", Cost(3e-9 * matrix.size * matrix.shape[1], 24 * matrix.size))
    order = np.argsort(-log_scales, kind="stable")
    columns, log_values = np.ascontiguousarray(matrix.T[order]), log_scales[order]
    _jacobi(columns, log_values)
    order = np.argsort(-log_values, kind="stable")[: len(matrix)]
    return columns[order].T, log_values[order]


@vectorised
def _inner(a: Floats, b: Floats) -> float:
    total = 0.0
    for k in range(len(a)):
        total += a[k] * b[k]
    return total


@compiled
def _normalise(vector: Floats) -> float:
    """Scale to unit length and return the log of the length it had."""
    norm = math.sqrt(_inner(vector, vector))
    for k in range(len(vector) if norm else 0):
        vector[k] *= 1.0 / norm
    return math.log(norm)


@compiled
def _jacobi(columns: Floats, log_norms: Floats) -> None:
    """One-sided Jacobi, in place, on the vectors exp(log_norms[j]) columns[j]. Those that cancel end at -inf."""
    noise = np.empty(len(columns))
    for j in range(len(columns)):
        log_norms[j] += _normalise(columns[j])
        noise[j] = log_norms[j] + math.log(0.1 * ROUNDING)
    for _ in range(60):
        worst = 0.0
        for i in range(len(columns)):
            for j in range(i + 1, len(columns)):
                big, small = (i, j) if log_norms[i] >= log_norms[j] else (j, i)
                a, b = columns[big], columns[small]
                cosine = _inner(a, b)
                if log_norms[small] == -np.inf or cosine == 0.0:
                    continue
                ratio = math.exp(log_norms[small] - log_norms[big])
                if abs(cosine) < 1e-15:
                    continue
                worst = max(worst, abs(cosine))
                gap = 1.0 - ratio * ratio
                slope = 2.0 * cosine / (gap + math.hypot(gap, 2.0 * cosine * ratio))  # the tangent, over the ratio
                into_big = slope * ratio * ratio
                for k in range(len(a)):
                    a[k], b[k] = a[k] + into_big * b[k], b[k] - slope * a[k]
                shrink = 0.5 * math.log1p(slope * into_big)
                log_norms[big] += _normalise(a) - shrink
                log_norms[small] += _normalise(b) - shrink
                if log_norms[small] < noise[small]:
                    log_norms[small] = -np.inf
        if worst < 1e-9:
            break


def eliminate(rows: Floats, log_weights: Floats, floor: float = 0.0) -> tuple[Floats, Floats, Floats]:
    """X (n, k), log d (k,) and each pivot's novelty, with W R Rᵀ W = X diag(d²) Xᵀ and W = diag(exp(log_weights)).

    The `rows` R (n, d) have length 1 or 0, and are overwritten. Each step takes the row with the largest weighted
    residual, so X has no entry above 1 and is well conditioned. A residual that is rounding error, or whose square is
    at most `floor`, counts as zero however heavy its row: copies of one item add no rank. Costs O(n d k).
    """
    seconds = rows.size * (2e-8 + 1.3e-9 * min(rows.shape))  # with the decomposition that follows, which takes as long
    announce("Decomposing at this range of qualities", Cost(seconds, allocated_bytes(48 * rows.size)))
    sample = np.abs(rows[fixed_sample(len(rows), 101)])
    sample[sample == 0] = np.inf
    sample.sort(axis=0)
    middle = np.count_nonzero(sample < np.inf, axis=0) // 4
    typical = np.minimum(sample[middle, np.arange(rows.shape[1])], 1.0) if len(rows) else np.ones(rows.shape[1])
    log_pivots, novelties = _eliminate(rows, np.array(log_weights), typical, floor)
    return rows[:, : len(log_pivots)], log_pivots, novelties


@compiled
def _log_residual(tail: Floats, typical: Floats, size: float, floor: float) -> float:
    """log ‖tail‖, or -inf if every entry is within its rounding error: that of its column, in a row of this `size`."""
    squared = _inner(tail, tail)
    if squared > floor:
        for c in range(len(tail)):
            if abs(tail[c]) > ROUNDING * min(size * typical[c], 1.0):
                return 0.5 * math.log(squared)
    return -np.inf


@compiled
def _eliminate(rows: Floats, log_weights: Floats, typical: Floats, floor: float) -> tuple[Floats, Floats]:
    """Householder steps from the right, with rows and columns both pivoted."""
    n, width = rows.shape
    sizes, merits = np.zeros(n), np.empty(n)
    for i in range(n):
        for c in range(width):
            sizes[i] = max(sizes[i], abs(rows[i, c]) / typical[c])
        merits[i] = log_weights[i] + _log_residual(rows[i], typical, sizes[i], floor)
    log_pivots, novelties, mirror = np.empty(width), np.empty(width), np.empty(width)
    for step in range(width):
        pivot, lead = 0, step
        for i in range(n):
            pivot = i if merits[i] > merits[pivot] else pivot
        if n == 0 or merits[pivot] == -np.inf:
            return log_pivots[:step], novelties[:step]
        for c in range(step, width):
            lead = c if abs(rows[pivot, c]) > abs(rows[pivot, lead]) else lead
        typical[step], typical[lead] = typical[lead], typical[step]
        for c in range(step, width):
            mirror[c] = rows[pivot, c]
        mirror[step], mirror[lead] = mirror[lead], mirror[step]
        normal = mirror[step:]
        log_norm, sign = _normalise(normal), math.copysign(1.0, mirror[step])
        normal[0] += sign
        log_pivots[step], novelties[step] = log_weights[pivot] + log_norm, math.exp(2.0 * log_norm)
        for i in range(n):
            tail = rows[i, step:]
            if merits[i] == -np.inf:
                tail[0] = 0.0
                continue
            tail[0], tail[lead - step] = tail[lead - step], tail[0]
            along = _inner(tail, normal) / abs(normal[0])
            for c in range(len(tail)):
                tail[c] -= along * normal[c]
            tail[0] *= math.exp(log_weights[i] - log_pivots[step])
            residual = _log_residual(tail[1:], typical[step + 1 :], sizes[i], floor)
            merits[i] = -np.inf if i == pivot else log_weights[i] + residual
    return log_pivots, novelties
