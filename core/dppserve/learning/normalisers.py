"""Normalising constants of many small DPPs at once, with their derivatives.

L = Q C Q, with C of unit diagonal and logits u = log q². With p = q² / (1 + q²), the matrix M = I - P + P^½ C P^½ has a
unit diagonal at any scale of quality, and det(I + L) = det M · Π (1 + q²). An m-DPP is that DPP given its size.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from dppserve.runtime.arrays import Floats, Indices

# Eigenvalues of the marginal kernel keep 13 digits when its odds are scaled by no more than e to this power.
_SAFE_TILT = 7.0
_MAX_TILT = 30.0


@dataclass(frozen=True)
class Normaliser:
    """For g groups of n items: the log normaliser less Σ log(1 + q²), summed over each group's observations.

    `logits` are the u it holds for. `counts` (g, n) is how often each item is expected to be chosen, and `slopes`
    (g, n, n) is the derivative in C, if asked for.
    """

    logits: Floats
    total: float
    counts: Floats
    slopes: Floats | None


def any_size(correlations: Floats, logits: Floats, repeats: Floats, with_slopes: bool) -> Normaliser:
    """For DPPs observed `repeats` (g,) times each. Exact, in O(g n³)."""
    inside, outside, log_det, inverse = _balanced(correlations, logits)
    counts = repeats[:, None] * (1 - outside**2 * np.diagonal(inverse, axis1=1, axis2=2))
    slopes = repeats[:, None, None] * _scaled(inverse, inside, inside) if with_slopes else None
    return Normaliser(logits, float(repeats @ log_det), counts, slopes)


def given_sizes(
    correlations: Floats, logits: Floats, groups: Indices, sizes: Indices, repeats: Floats, with_slopes: bool
) -> Normaliser:
    """For m-DPPs: group `groups[k]` was observed `repeats[k]` times at size `sizes[k]` >= 1. Exact, in O(g n³)."""
    n_groups, n = logits.shape
    totals = np.bincount(groups, repeats, n_groups)
    # An m-DPP ignores the scale of quality, so take one at which the DPP is about as large as the observations.
    typical = np.rint(np.bincount(groups, repeats * sizes, n_groups) / totals).astype(np.int64)
    logits = logits - np.sort(logits, axis=1)[np.arange(n_groups), n - typical][:, None]
    for attempts_left in range(8, -1, -1):
        inside, outside, log_det, inverse = _balanced(correlations, logits)
        chances, vectors = np.linalg.eigh(np.eye(n) - _scaled(inverse, outside, outside))
        chances = np.clip(chances, 0, 1)
        tilts = _tilts(chances[groups], sizes)
        drift = np.bincount(groups, repeats * tilts, n_groups) / totals
        if np.abs(drift).max() <= _SAFE_TILT or not attempts_left:
            break
        logits = logits + drift[:, None]

    log_chances, derivatives = _size_probabilities(chances[groups], sizes, tilts)
    pulls = np.zeros((n_groups, n))
    np.add.at(pulls, groups, repeats[:, None] * derivatives)
    counts = np.einsum("gij,gj->gi", vectors**2, chances * (totals[:, None] + (1 - chances) * pulls))
    slopes = None
    if with_slopes:
        mixed = _scaled(inverse, inside, outside) @ vectors
        slopes = totals[:, None, None] * _scaled(inverse, inside, inside) + (mixed * pulls[:, None]) @ mixed.mT
    return Normaliser(logits, float(totals @ log_det + repeats @ log_chances), counts, slopes)


def _balanced(correlations: Floats, logits: Floats) -> tuple[Floats, Floats, Floats, Floats]:
    """√p, √(1 - p), log det M and M⁻¹."""
    inside, outside = np.sqrt(expit(logits)), np.sqrt(expit(-logits))
    matrix = _scaled(correlations, inside, inside)
    np.einsum("gii->gi", matrix)[:] += outside**2
    return inside, outside, np.linalg.slogdet(matrix)[1], np.linalg.inv(matrix)


def _scaled(matrices: Floats, rows: Floats, columns: Floats) -> Floats:
    return matrices * rows[:, :, None] * columns[:, None, :]


def _tilts(chances: Floats, sizes: Indices) -> Floats:
    """For each row, the log factor on the odds at which just under `sizes` of the coins come up on average."""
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
    return np.log(coefficients / n_points) + np.log(norms).sum(axis=1) - sizes * tilts, derivatives / coefficients[
        :, None
    ]
