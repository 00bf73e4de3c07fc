"""What `split` would cost with a given head, forecast from a small weighted sample of the items.

A trial is accepted with probability about exp(-gap) (1 + β)^-k. To second order in the tail R, with K the marginal
kernel of the head, gap = tr(K R) + ‖R‖² / 2. A wrong forecast costs time, and never changes the law.
"""

import math
from dataclasses import dataclass

import numpy as np

from dppserve.kernels.stepwise import log_of, log_sum
from dppserve.runtime.arrays import Floats, frozen
from dppserve.runtime.cost import DENSE_SECONDS, EIGH_SECONDS, Budget, Cost, allocated_bytes
from dppserve.samplers.pivots import Pivots, PivotSearch, projection_seconds
from dppserve.samplers.route import Pool
from dppserve.samplers.spectral import draw_seconds
from dppserve.spectra.eigenvector_choice import ANY_SIZE, log_scale_for, logistic

_SEED = 0x85EBCA6B
_LARGEST_SURVEY = 1500
# Log weights are capped, so that one eigendecomposition resolves them all. Heavier items are as good as certain.
_HEAVIEST = 24.0
_LARGEST_GAP = 300.0
_SLACKS = 2.0 ** np.arange(-10, 0.1, 0.5)


@dataclass(frozen=True)
class Forecast:
    """The `gap`, the best β, and the seconds of a trial and of a sample."""

    gap: float
    slack: float
    trial_seconds: float
    seconds_per_sample: float


def build_cost(pool: Pool, rank: int) -> Cost:
    """What `build_split` costs on `rank` free pivots."""
    n_items = pool.similarity.n_items
    projecting = projection_seconds(n_items, len(pool.included) + rank, pool.dimension)
    seconds = 1e-3 + projecting + n_items * rank * (2e-8 + DENSE_SECONDS * rank) + 4 * EIGH_SECONDS * rank**3
    return Cost(seconds, allocated_bytes(n_items * (17 * rank + 64)) + 48 * n_items + 48 * rank**2)


def log_scale_with_tail(log_values: Floats, log_tail: float, count: float) -> float:
    """log α at which the eigenvalues αλ and a Poisson tail of mean ατ give about `count` items."""
    pieces = 64 * math.ceil(count) if log_tail > -math.inf else 0
    everything = np.append(log_values, np.full(pieces, log_tail - math.log(max(pieces, 1))))
    return log_scale_for(frozen(-np.sort(-everything)), float(count))


class Survey:
    """The pivots found so far, and other items sampled by their weighted novelty, each standing for those like it."""

    def __init__(self, pool: Pool, search: PivotSearch, count: int, budget: Budget) -> None:
        self._pool, self._count = pool, count
        log_masses = search.log_residuals()
        keys = log_masses + np.random.default_rng(_SEED).gumbel(size=len(log_masses))
        wanted = min(12 * len(search.log_keys) + 150, _LARGEST_SURVEY)
        threshold = np.partition(keys, -wanted - 1)[-wanted - 1] if len(keys) > wanted else -np.inf
        others, pivots = np.flatnonzero(keys > threshold), search.pivots.positions[len(pool.included) :]
        chances = -np.expm1(-np.exp(np.minimum(log_masses[others] - threshold, 10.0)))
        self._rows, self._chances = np.append(pivots, others), np.append(np.ones(len(pivots)), chances)
        unit = 0.0 if count == ANY_SIZE else search.log_keys[-1]
        self._log_weights = pool.log_weights[self._rows] - unit - np.log(self._chances)
        entries = len(self._rows) ** 2
        budget.spend("Forecasting", entries * (2e-7 + DENSE_SECONDS * pool.dimension), 40 * entries)
        self._block = pool.similarity.correlations(self._rows, self._rows)

    def forecast(self, pivots: Pivots) -> Forecast:
        """The costs with this head."""
        rank, dimension = len(pivots.positions), self._pool.dimension
        gap, j, k = self._measure(pivots)
        s = np.maximum(k, j / _SLACKS)
        t = j + s
        product = 1.5e-8 + DENSE_SECONDS * ((dimension + rank) / 4 + j)
        trial = 3e-4 + draw_seconds(j, 0) + projection_seconds(1, rank, dimension) * t + product * t * t
        finish = 4e-4 + 1e-7 * t**2 + EIGH_SECONDS * t**3
        total = trial * np.exp(gap + k * np.log1p(_SLACKS)) + finish * math.exp(gap / 3)
        best = int(total.argmin())
        return Forecast(gap, float(_SLACKS[best]), float(trial[best]), float(total[best]))

    def _measure(self, pivots: Pivots) -> tuple[float, float, float]:
        """The gap, and the mean number of items that come from the head and from the tail."""
        coordinates, novelty = pivots.project(self._pool.similarity, self._rows)
        factor = coordinates[:, len(self._pool.included) :] * np.exp(self._log_weights.clip(max=_HEAVIEST) / 2)[:, None]
        values, axes = np.linalg.eigh(factor.T @ factor)
        values = np.maximum(values, 1e-15 * values[-1] + 1e-300)
        log_tail = log_sum(self._log_weights + log_of(novelty))
        shift = 0.0 if self._count == ANY_SIZE else log_scale_with_tail(np.log(values), log_tail, self._count)
        chances = logistic(frozen(np.log(values)), shift)
        if log_tail == -math.inf:
            return 0.0, float(chances.sum()), 0.0

        whitened = factor @ (axes * np.sqrt(chances / values))
        roots = np.exp(0.5 * np.minimum(self._log_weights + shift, 60.0)) * (novelty > 0)
        tail = (self._block - coordinates @ coordinates.T) * roots * roots[:, None]
        terms = tail * (whitened @ whitened.T + tail / 2)
        # A diagonal term belongs to one item, not to a pair, so it is weighted once only.
        gap = terms.sum() - terms.diagonal() @ (1 - self._chances)
        return min(max(gap, 0.0), _LARGEST_GAP), float(chances.sum()), min(math.exp(min(log_tail + shift, 10.0)), 500.0)
