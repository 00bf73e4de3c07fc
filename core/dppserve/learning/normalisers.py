"""The part of a DPP's log-likelihood that is not the chosen items' determinant, for a stack of small DPPs at once.

L = Q C Q, with C of unit diagonal and logits u = log q². With p = q² / (1 + q²), the matrix M = I - P + P^½ C P^½ has a
unit diagonal at any scale of quality, and det(I + L) = det M · Π (1 + q²). An m-DPP is that DPP given its size.

Both functions give Σ (log Π q² over the chosen - log normaliser), how often each item (g, n) is expected to be chosen,
and the first's derivative as C (g, n, n) moves along `change`. They are exact, in O(g n³).
"""

import numpy as np
from scipy.special import expit, log_expit

from dppserve.learning.observations import Stack
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.compiling import lean_vectorised

# Eigenvalues of the marginal kernel keep 13 digits when its odds are scaled by no more than e to this power.
_SAFE_TILT = 7.0
_MAX_TILT = 30.0
# Up to this many rows, a plain loop inverts a matrix quicker than LAPACK does.
_SMALL = 128


def any_size(stack: Stack, correlations: Floats, logits: Floats, change: Floats | None) -> tuple[float, Floats, float]:
    """For DPPs."""
    value, inside, outside, inverse = _balanced(stack, correlations, logits)
    counts = stack.repeats[:, None] * (1 - outside**2 * np.diagonal(inverse, axis1=1, axis2=2))
    if change is None:
        return value, counts, 0.0
    return value, counts, -float(np.vdot(_scaled(inverse, stack.repeats[:, None] * inside, inside), change))


def given_sizes(
    stack: Stack, correlations: Floats, logits: Floats, change: Floats | None
) -> tuple[float, Floats, float]:
    """For m-DPPs, each at its subset's size m >= 1."""
    (n_groups, n), totals = logits.shape, stack.repeats
    # Group `groups[k]` was observed `repeats[k]` times at size `sizes[k]`.
    pairs = np.concatenate([owners * (n + 1) + chosen.shape[1] for owners, chosen in stack.subsets])
    pairs, repeats = np.unique(pairs, return_counts=True)
    groups, sizes = np.divmod(pairs, n + 1)
    # An m-DPP ignores the scale of quality, so take one at which the DPP is about as large as the observations.
    typical = np.rint(stack.counts.sum(axis=1) / totals).astype(np.int64)
    logits = logits - np.sort(logits, axis=1)[np.arange(n_groups), n - typical][:, None]
    for _ in range(9):
        value, inside, outside, inverse = _balanced(stack, correlations, logits)
        chances, vectors = np.linalg.eigh(np.eye(n) - _scaled(inverse, outside, outside))
        chances = np.clip(chances, 0, 1)
        tilts = _tilts(chances[groups], sizes)
        drift = np.bincount(groups, repeats * tilts, n_groups) / totals
        if np.abs(drift).max() <= _SAFE_TILT:
            break
        logits = logits + drift[:, None]

    log_chances, derivatives = _size_probabilities(chances[groups], sizes, tilts)
    pulls, slope = np.zeros((n_groups, n)), 0.0
    np.add.at(pulls, groups, repeats[:, None] * derivatives)
    counts = np.einsum("gij,gj->gi", vectors**2, chances * (totals[:, None] + (1 - chances) * pulls))
    if change is not None:
        mixed = _scaled(inverse, inside, outside) @ vectors
        slopes = _scaled(inverse, totals[:, None] * inside, inside) + (mixed * pulls[:, None]) @ mixed.mT
        slope = -float(np.vdot(slopes, change))
    return value - float(repeats @ log_chances), counts, slope


def _balanced(stack: Stack, correlations: Floats, logits: Floats) -> tuple[float, Floats, Floats, Floats]:
    """The value for DPPs, √p, √(1 - p) and M⁻¹."""
    inside, outside = np.sqrt(expit(logits)), np.sqrt(expit(-logits))
    matrix = _scaled(correlations, inside, inside)
    np.einsum("gii->gi", matrix)[:] += outside**2
    passed_over = stack.repeats[:, None] - stack.counts
    coins = np.vdot(stack.counts, log_expit(logits)) + np.vdot(passed_over, log_expit(-logits))
    log_dets, inverse = inverted(matrix)
    return float(coins - stack.repeats @ log_dets), inside, outside, inverse


def inverted(matrices: Floats) -> tuple[Floats, Floats]:
    """The log determinants and inverses of positive definite `matrices` (g, n, n), which may be overwritten."""
    if matrices.shape[1] > _SMALL:
        return np.linalg.slogdet(matrices)[1], np.linalg.inv(matrices)
    matrices, pivots = np.ascontiguousarray(matrices), np.empty(matrices.shape[:2])
    _gauss_jordan(matrices, pivots, np.empty(matrices.shape[1]))
    return np.log(np.abs(pivots)).sum(axis=1), matrices


@lean_vectorised
def _gauss_jordan(matrices: Floats, pivots: Floats, row: Floats) -> None:
    """Invert each matrix in place. `row` is working space."""
    for g in range(len(matrices)):
        for k in range(len(row)):
            pivot = pivots[g, k] = matrices[g, k, k]
            for j in range(len(row)):
                row[j], matrices[g, k, j] = (1.0 if j == k else matrices[g, k, j]) / pivot, 0.0
            for i in range(len(row)):
                factor = -1.0 if i == k else matrices[g, i, k]
                for j in range(len(row)):
                    matrices[g, i, j] -= factor * row[j]
                matrices[g, i, k] = -factor * row[k]


def _scaled(matrices: Floats, rows: Floats, columns: Floats) -> Floats:
    return matrices * rows[:, :, None] * columns[:, None, :]


def _tilts(chances: Floats, sizes: Indices) -> Floats:
    """For each row of coins, the log factor on their odds at which just under `sizes` come up on average."""
    tilts, step = np.zeros(len(sizes)), _MAX_TILT / 2
    while step > 0.01:
        raised = chances * np.exp(tilts)[:, None]
        tilts += step * np.sign(sizes - 0.3 - (raised / (1 - chances + raised)).sum(axis=1))
        step /= 2
    return tilts


def _size_probabilities(chances: Floats, sizes: Indices, tilts: Floats) -> tuple[Floats, Floats]:
    """log P(exactly `sizes` of the coins come up), and its derivative in each coin's chance.

    The probability is a coefficient of Π (1 - κ + κ z), read by a Fourier sum on the circle of radius exp(tilt), where
    it is among the largest. An odd number of points keeps every factor away from 0.
    """
    n_points = (chances.shape[1] + 1) | 1
    radii = np.exp(tilts)[:, None]
    norms = 1 - chances + chances * radii
    coefficients, derivatives = np.zeros(len(sizes)), np.zeros(chances.shape)
    for point in range(n_points // 2 + 1):
        turn = np.exp(2j * np.pi * point / n_points)
        factors = 1 - chances + chances * (radii * turn)
        terms = (2 if point else 1) * (factors / norms).prod(axis=1) * turn ** -sizes.astype(np.float64)
        coefficients += terms.real
        derivatives += (terms[:, None] * (radii * turn - 1) / factors).real
    coefficients = np.maximum(coefficients, 1e-13)
    log_chances = np.log(coefficients / n_points) + np.log(norms).sum(axis=1) - sizes * tilts
    return log_chances, derivatives / coefficients[:, None]
