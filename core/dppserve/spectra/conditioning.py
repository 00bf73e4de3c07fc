"""Conditioning a spectrum on items being in or out, in O(r³): the eigenvectors are turned, not recomputed."""

import math
from dataclasses import replace

import numpy as np

from dppserve.errors import ImpossibleConditionError
from dppserve.linalg.graded import ROUNDING, graded_svd
from dppserve.runtime.arrays import Floats, Indices, frozen
from dppserve.runtime.cost import DENSE_SECONDS, Cost, announce
from dppserve.spectra.spectrum import Spectrum, make_ties_canonical
from dppserve.spectra.tall import Factor

# If excluded items hold more of some direction than this, what the others hold is better computed afresh.
_MOST_EXCLUDED = 0.9
_LIKE_SCALES = math.log(1e3)
# Across a wider range of log eigenvalues, what a light item has of a heavy eigenvector underflows.
_WIDEST_SPECTRUM = 1000.0


def can_condition(spectrum: Spectrum, include: Indices, exclude: Indices) -> bool:
    """Whether `conditioned` is accurate: no included row of U has underflowed, and no direction is mostly excluded."""
    if len(include):
        faintest = np.abs(spectrum.rows(include)).max(axis=1, initial=0.0).min()
        if faintest < 1e-100 or np.ptp(spectrum.log_values) > _WIDEST_SPECTRUM:
            return False
    if not len(exclude):
        return True
    count, rank = len(exclude), spectrum.rank
    announce("Excluding these items", Cost(count * rank * (5e-9 + 3 * DENSE_SECONDS * rank), 24 * count * rank))
    rows = spectrum.rows(exclude)
    if np.vdot(rows, rows) < _MOST_EXCLUDED:
        return True
    # The squared spectral norm. `np.linalg.norm` would hold the GIL for it.
    return bool(np.linalg.eigvalsh(rows @ rows.T if count < rank else rows.T @ rows)[-1] < _MOST_EXCLUDED)


def conditioned(spectrum: Spectrum, include: Indices, exclude: Indices) -> Spectrum:
    """The spectrum of the other items' L, given that `include` are in the sample and `exclude` are not. Exact.

    That L is the Schur complement on `include`, less the rows and columns of `exclude`.
    """
    if not len(include) and not len(exclude):
        return spectrum
    rank, count = spectrum.rank, len(include)
    seconds = 5e-4 + rank**2 * (3e-7 + 5e-10 * rank) + count * (3e-5 + 5e-9 * count * rank)
    seconds += len(exclude) * rank * (1e-8 + 4 * DENSE_SECONDS * rank)  # with `can_condition`
    announce("Conditioning on include and exclude", Cost(seconds, 80 * rank**2))
    basis: Floats = np.eye(spectrum.rank)
    log_scales: Floats = spectrum.log_values / 2
    n_certain = spectrum.n_certain
    if len(include):
        free, used = _free_directions(spectrum.rows(include), log_scales)
        basis, log_scales = _on_one_scale(free, log_scales)
        n_certain -= int(np.count_nonzero(used < n_certain))
    outside = spectrum.rows(exclude) @ basis
    triangle = np.linalg.cholesky(basis.T @ basis - outside.T @ outside, upper=True)
    turn, log_singular = graded_svd(triangle, log_scales)
    rotation = basis @ np.linalg.solve(triangle, turn)
    make_ties_canonical(rotation, 2 * log_singular)
    return replace(
        spectrum,
        log_values=frozen(2 * log_singular),
        uncertainty=spectrum.uncertainty[len(include) :],
        n_certain=n_certain,
        rotation=rotation if spectrum.rotation is None else spectrum.rotation @ rotation,
        removed=np.unique(np.concatenate([spectrum.removed, include, exclude])),
    )


def _on_one_scale(free: Floats, log_scales: Floats) -> tuple[Floats, Floats]:
    """A well-conditioned X (r, k) and log d (k,), with X d² Xᵀ = D N Nᵀ D for N = `free` and D = exp(log_scales)."""
    if log_scales[0] - log_scales[-1] < _LIKE_SCALES:
        return free * np.exp(log_scales - log_scales[0])[:, None], np.full(free.shape[1], log_scales[0])
    return Factor.of_rows(free, log_scales).eliminated()[:2]


def _free_directions(rows: Floats, log_scales: Floats) -> tuple[Floats, Indices]:
    """An orthonormal N (r, k) with rows D N = 0, so that the Schur complement is U D N Nᵀ D Uᵀ; and what was used up.

    `rows` (a, r) are the items' rows of U, and D = exp(log_scales). Each item uses up the eigenvector that weighs most
    in it, which keeps every row of N accurate at any spread of scales.
    """
    rank = len(log_scales)
    used = np.empty(len(rows), np.int64)
    sizes = np.abs(rows)
    for item, row in enumerate(rows):
        row[np.abs(row) <= ROUNDING * sizes[item]] = 0.0
        if not row.any():
            raise ImpossibleConditionError(
                "The items in include cannot be in one sample: the kernel cannot tell one of them from the others, "
                "or gives it no weight. Include fewer."
            )
        with np.errstate(divide="ignore"):
            used[item] = np.argmax(np.log(np.abs(row)) + log_scales)
        row /= row[used[item]]
        change = np.outer(rows[:, used[item]], row)
        change[item] = 0.0
        rows -= change
        np.maximum(sizes, np.abs(change), out=sizes)
    kept = np.setdiff1d(np.arange(rank), used)
    coupling = rows[:, kept] * np.exp(np.minimum(log_scales[kept] - log_scales[used, None], -math.log(1e-300)))
    # (I + ZᵀZ)^(-1/2) = I - Zᵀ (R + R²)⁻¹ Z, with R² = I + Z Zᵀ, which is only a x a.
    squares, axes = np.linalg.eigh(np.eye(len(rows)) + coupling @ coupling.T)
    turned, roots = axes.T @ coupling, np.sqrt(squares)
    free = np.empty((rank, len(kept)))
    free[kept] = np.eye(len(kept)) - (turned.T / (roots + squares)) @ turned
    free[used] = -coupling @ free[kept]
    return free, used
