"""Exact sampling from one Cholesky factor, with no eigenvalues: for a kernel that will serve only a few draws.

Let I + αL = C Cᵀ, and decide the items from last to first. Given that the later items A are in and the others out,
item k is out with probability det W_{k+1} / (C_kk² det W_k), where W_k = C[A, k:] C[A, k:]ᵀ - I. Each step changes W by
rank one. That draws the DPP of αL; redrawn until its size is m, it is the m-DPP, whatever α is.
"""

import math
from dataclasses import dataclass

import numpy as np

from dppserve.kernels import Similarity
from dppserve.linalg.cholesky import factorise
from dppserve.runtime.arrays import Floats, Indices, frozen
from dppserve.runtime.blocks import report
from dppserve.runtime.compiled import compiled, vectorised
from dppserve.runtime.streams import new_stream, uniform
from dppserve.spectra.eigenvector_choice import ANY_SIZE, log_scale_for

# Rounding moves the law by about 1e-16 times the factors by which the pivots have cancelled, summed over the items.
_MOST_CANCELLED = 1e7
_LOG_HEAVIEST = 100.0
_MOST_SCALES = 6
_PILOT_DRAWS = 6
_TILE = 32
_SAMPLES_AT_ONCE = 10
# With fewer items a decomposition is as quick.
FEWEST_ITEMS, MOST_ITEMS = 16, 2500


def sequence_seconds(n_items: int, dimension: int, size: float, n_samples: int, *, redrawn: bool) -> float:
    """Roughly what the factor and these samples take; `redrawn` says that their size is fixed."""
    if not FEWEST_ITEMS <= n_items <= MOST_ITEMS:
        return math.inf
    factorising = (2 if redrawn else 1) * (1e-4 + n_items**2 * (3e-9 + 1e-11 * n_items))
    trials = 2 * _PILOT_DRAWS + 3 * math.sqrt(size) * n_samples if redrawn else n_samples
    return 3e-11 * n_items**2 * dimension + factorising + trials * n_items * (1e-8 + size * (6e-9 + 1e-10 * size))


@dataclass(frozen=True)
class Sequence:
    """C, as the lower half of `triangle` (n, n), on the `items` (n,) that may be drawn. None if the route is unfit."""

    triangle: Floats | None
    items: Indices
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, similarity: Similarity, log_quality: Floats | None, size: int, include: Indices) -> "Sequence":
        """For samples of `size` items (or ANY_SIZE) beside those in `include`. Deterministic; O(n² d + n³).

        α is first guessed from the diagonal, and then corrected by the sizes of a few draws.
        """
        log_diagonal = similarity.log_diagonal() + (0.0 if log_quality is None else 2 * log_quality)
        log_diagonal[include] = -np.inf
        items = np.flatnonzero(log_diagonal > -np.inf)
        if len(items) <= max(2 * size, 0):
            return cls(None, items)
        log_diagonal, everything = log_diagonal[items], np.concatenate([include, items])
        falling, aim = frozen(np.sort(log_diagonal)[::-1]), 1.5 * size
        matrix = similarity.correlations(everything, everything)
        for _ in range(_MOST_SCALES):
            log_weights = log_diagonal + (0.0 if size == ANY_SIZE else log_scale_for(falling, aim))
            if log_weights.max() > _LOG_HEAVIEST or (triangle := _factor(matrix, log_weights)) is None:
                break
            if size == ANY_SIZE:
                return cls(triangle, items, similarity.notes)
            sizes = _draw(triangle, ANY_SIZE, 0, -_PILOT_DRAWS, 0).sum(axis=1)
            if sizes.min() <= size <= sizes.max():  # so that size is neither impossible nor rare
                return cls(triangle, items, similarity.notes)
            aim *= (size / max(float(sizes.mean()), 0.5)) ** 1.3
        return cls(None, items)

    def sample(self, size: int, n_samples: int, key: int) -> list[Indices]:
        """Sorted samples. Each takes about 3 √m trials, or one for ANY_SIZE, at O(n m²) a trial."""
        assert self.triangle is not None
        samples: list[Indices] = []
        for start in range(0, n_samples, _SAMPLES_AT_ONCE):
            report("samples", start, n_samples)
            drawn = _draw(self.triangle, size, key, start, min(start + _SAMPLES_AT_ONCE, n_samples))
            samples += [self.items[chosen] for chosen in drawn]
        return samples


def _factor(matrix: Floats, log_weights: Floats) -> Floats | None:
    """Write the factor into the lower triangle of `matrix`, whose upper triangle keeps the correlations."""
    n_included, diagonal = len(matrix) - len(log_weights), _weigh(matrix, log_weights)
    if not factorise(matrix):
        return None
    cancelled = diagonal / matrix.diagonal() ** 2
    if not cancelled[:n_included].max(initial=1.0) * cancelled[n_included:].sum() < _MOST_CANCELLED:
        return None
    return frozen(matrix[n_included:, n_included:])


@compiled
def _weigh(matrix: Floats, log_weights: Floats) -> Floats:
    """Fill the lower triangle with I + αL, and return its diagonal.

    Included items come first and get no I, which leaves the others their Schur complement.
    """
    n, n_included = len(matrix), len(matrix) - len(log_weights)
    roots, diagonal = np.ones(n), np.ones(n)
    for i in range(n_included, n):
        roots[i] = math.exp(log_weights[i - n_included] / 2)
        diagonal[i] += roots[i] * roots[i]
    for left in range(0, n, _TILE):
        for i in range(left, n):
            for j in range(left, min(left + _TILE, i)):
                matrix[i, j] = matrix[j, i] * roots[i] * roots[j]
    for i in range(n):
        matrix[i, i] = diagonal[i]
    return diagonal


@vectorised
def _draw(triangle: Floats, size: int, key: int, start: int, stop: int) -> np.ndarray:
    """One row of booleans for each of the samples `start` to `stop`. Reads only the lower triangle.

    W is held as Rᵀ diag(pivots) R, with R unit upper triangular (Gill, Golub, Murray and Saunders, 1974, method C1).
    """
    n = len(triangle)
    room = n if size == ANY_SIZE else size + 1
    drawn, members = np.zeros((stop - start, n), np.bool_), np.empty(room, np.int64)
    upper, pivots, column, gains = np.empty((room, room)), np.empty(room), np.empty(room), np.empty(room)
    for index in range(start, stop):
        stream = new_stream(key, index)
        while True:
            count = 0
            for k in range(n - 1, -1, -1):
                for a in range(count):
                    column[a] = triangle[members[a], k]
                growth = 1.0  # det W_k / det W_{k+1}
                for a in range(count):
                    lead = column[a]
                    grown = growth + lead * lead / pivots[a]
                    gain = gains[a] = lead / (pivots[a] * grown)
                    pivots[a] *= grown / growth
                    growth = grown
                    row, rest = upper[a, a + 1 : count], column[a + 1 : count]
                    for b in range(len(row)):
                        rest[b] -= lead * row[b]
                        row[b] += gain * rest[b]
                odds = triangle[k, k] ** 2 / growth - 1.0
                if uniform(stream) * (1.0 + odds) < odds:
                    for a in range(count):
                        upper[a, count] = gains[a] * triangle[k, k]
                    members[count], pivots[count] = k, odds
                    count += 1
                    if count == room:
                        break
            if size in (ANY_SIZE, count):
                break
        for a in range(count):
            drawn[index - start, members[a]] = True
    return drawn
