"""Exact sampling by splitting L into a low-rank head, which is decomposed, and a tail, which is handled by rejection.

It is intermediate sampling in the sense of Dereziński, Calandriello and Valko (NeurIPS 2019): a DPP is drawn within a
small random set of items. Here that set is itself determinantal in the head, so only the tail costs rejections.

**Split.** L = U Λ Uᵀ + R, where the head is the Nyström approximation on some pivots. The tail R is a Schur complement,
hence positive semi-definite. p is a distribution over the items, and τ a number, with R_ii <= τ p_i. Fix β > 0.

**One trial.**
1. Put each eigenvector in J with odds λ, and draw k from a Poisson law of mean τ (1 + β). For an m-DPP, condition on
   j + k = m, where j = |J|.
2. Draw j items from the projection DPP on U_J, and s = max(k, ⌈j / β⌉) more independently from p: t = j + s rows.
3. On those rows let V = U_J / √p and G = R / (τ √p √pᵀ). Let N (t, s) be an orthonormal basis orthogonal to V, and
   T = Nᵀ G N. Accept with probability e_k(T) / (C(s, k) (1 + β)^k).
4. Return the projection DPP on V and k eigenvectors of T, which are chosen as in a k-DPP.

**That is a probability.** G is positive semi-definite with a diagonal of at most 1, so tr T <= t <= s (1 + β). By
Maclaurin's inequality, e_k(T) <= C(s, k) (tr T / s)^k <= C(s, k) (1 + β)^k.

**The law is exact.** Let D_J(X) be the coefficient of z^j in det(R + z U_J U_Jᵀ)_X. A determinant is linear in each
rank-one term, so det L_X = Σ_J λ_J D_J(X), with λ_J the product of the eigenvalues in J. Write (t)_j for t! / (t - j)!.
By the Cauchy-Binet formula, step 2 gives a shuffled sequence of rows with probability Π p det(VᵀV) / (t)_j. Step 4 is
the limit of the (j + k)-DPP of G + z V Vᵀ as z grows, so it returns the rows holding a set X with probability
D_J(X) / (τ^k Π_X p det(VᵀV) e_k(T)). Multiply these by the acceptance, and sum over the other rows and over the
(t)_{j+k} places that X can take: given J and k, a trial returns X with probability k! D_J(X) / (τ (1 + β))^k. Step 1
weighs (J, k) by λ_J (τ (1 + β))^k / k!. So X comes back in proportion to Σ_J λ_J D_J(X) = det L_X.

**The forecast.** The pivots and β affect only the number of trials. One is accepted with probability about
exp(-gap) (1 + β)^-k. To second order in R, with K the marginal kernel of the head, gap = tr(K R) + ‖R‖² / 2.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dppserve.kernels import Similarity
from dppserve.kernels.stepwise import log_of, log_sum
from dppserve.linalg.cholesky import qr
from dppserve.runtime.arrays import Floats, Indices, frozen
from dppserve.runtime.blocks import allocate, for_blocks, report
from dppserve.runtime.cost import DENSE_SECONDS, EIGH_SECONDS, Budget, Cost, allocated_bytes
from dppserve.runtime.streams import Stream, uniform
from dppserve.samplers.pivots import Pivots, PivotSearch, projection_seconds
from dppserve.samplers.projection import draw_projection
from dppserve.samplers.route import Pool
from dppserve.samplers.spectral import Ensemble, draw_seconds
from dppserve.spectra.eigenvector_choice import ANY_SIZE, log_elementary, log_scale_for, logistic
from dppserve.spectra.spectrum import Spectrum
from dppserve.spectra.tall import scaled_eigenpairs

_SEED = 0x85EBCA6B
_LARGEST_SURVEY = 1500
# Log weights are capped, so that one eigendecomposition resolves them all. Heavier items are as good as certain.
_HEAVIEST = 24.0
_LARGEST_GAP = 300.0
# The values of β to choose from.
_SLACKS = 2.0 ** np.arange(-10, 0.1, 0.5)
# The share of p that is spread evenly, so that V is finite on items that have no tail.
_EVEN_SHARE = 1e-4
# Eigenvalues of T below this are rounding error.
_NOISE = 1e-13


class Forecast(NamedTuple):
    """The `gap`, the best β (`slack`), and the seconds of a trial and of a sample."""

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


@dataclass(frozen=True)
class Split:
    """The `head` on `pivots`; the `cumulative` sums of p; and `gains` = sqrt(w / (τ p)), or 0 for items with no tail.

    `chances` and `tail_mean` are those of step 1, and `slack` is β. `count` is m less the included items, or ANY_SIZE.
    The included items are the first `n_included` pivots: leaving their directions out of the head conditions L on them.
    """

    pivots: Pivots
    n_included: int
    count: int
    head: Spectrum
    cumulative: Floats
    gains: Floats
    chances: Floats
    tail_mean: float
    slack: float
    trial_seconds: float
    seconds_per_sample: float

    def draw(self, similarity: Similarity, stream: Stream, budget: Budget) -> Indices:
        """One exact sample. A trial costs O(t² (d + r) + t r² + t³) for r pivots, whatever n is."""
        rng = np.random.default_rng(int(uniform(stream) * 2**53))
        while (free := self._trial(similarity, stream, rng)) is None:
            budget.spend("Sampling exactly", self.trial_seconds)
            report("rejection", 0, 1)
        return np.sort(np.concatenate([self.pivots.positions[: self.n_included], free]))

    def _trial(self, similarity: Similarity, stream: Stream, rng: np.random.Generator) -> Indices | None:
        while True:
            columns, k = np.flatnonzero(rng.random(len(self.chances)) < self.chances), rng.poisson(self.tail_mean)
            if self.count in (ANY_SIZE, len(columns) + k):
                break
        j, drawn = len(columns), np.empty(len(columns), np.int64)
        draw_projection(self.head.vectors, self.head.cumulative, columns, drawn[:0], stream, drawn)
        if k == 0:
            return drawn
        s = max(k, math.ceil(j / self.slack))
        extra = np.searchsorted(self.cumulative, rng.random(s) * self.cumulative[-1], side="right")

        # An item drawn c times becomes one row, √c times as long, which leaves T's non-zero eigenvalues as they are.
        rows, copies = np.unique(np.concatenate([drawn, extra]), return_counts=True)
        if len(rows) < j + k:
            return None
        shares = self.cumulative[rows] - np.where(rows > 0, self.cumulative[rows - 1], 0.0)
        scaled = self.head.vectors[rows[:, None], columns] * np.sqrt(copies / shares)[:, None]
        coordinates, gains = self.pivots.project(similarity, rows)[0], self.gains[rows] * np.sqrt(copies)
        tail = similarity.correlations(rows, rows)
        tail -= coordinates @ coordinates.T
        tail *= gains
        tail *= gains[:, None]

        # Maclaurin's bound rejects most trials before any eigenvalue is needed.
        span = qr(scaled)[0]
        along = tail @ span
        inner = span.T @ along
        least = math.log1p(-rng.random()) + k * math.log1p(self.slack)
        if k * math.log(max((tail.trace() - inner.trace()) / s, _NOISE)) < least:
            return None
        crossed = span @ (along - span @ inner / 2).T
        values, vectors = np.linalg.eigh(tail - crossed - crossed.T)  # N T Nᵀ
        kept = np.flatnonzero(values > _NOISE * len(rows))[::-1][: len(rows) - j]
        log_values = np.log(values[kept])
        if log_elementary(frozen(log_values), k) < least + math.log(math.comb(s, k)):
            return None
        within = Spectrum.of_eigenvectors(
            np.hstack([span, vectors[:, kept]]), np.append(np.full(j, np.inf), log_values)
        )
        return rows[Ensemble(within, size=j + k).sample(rng=rng)[0]]


def build_split(pool: Pool, pivots: Pivots, count: int, forecast: Forecast) -> Split:
    """Decompose the head on these pivots, in O(n r (d + r)) time and O(n r) memory."""
    n_items, fixed = pool.similarity.n_items, len(pool.included)
    log_pivots = 0.5 * pool.log_weights[pivots.positions[fixed:]] + np.log(pivots.lower.diagonal()[fixed:])
    multipliers, novelty = allocate((n_items, len(log_pivots))), allocate((n_items,))
    arguments = pool, pivots, log_pivots, multipliers, novelty
    for_blocks("head", _head_block, n_items, 8 * (len(pivots.positions) + pool.dimension), *arguments)
    head = Spectrum.of_eigenvectors(*scaled_eigenpairs(multipliers, log_pivots))

    log_diagonal = pool.log_weights + log_of(novelty)
    has_tail = log_diagonal > -np.inf
    top = log_diagonal.max() if has_tail.any() else 0.0
    diagonal = np.exp(log_diagonal - top)
    total = diagonal.sum()
    cumulative = np.cumsum(diagonal + _EVEN_SHARE * max(total, 1.0) / n_items, out=allocate((n_items,)))
    gains = np.divide(diagonal, np.diff(cumulative, prepend=0.0), out=allocate((n_items,)))
    np.sqrt(np.divide(gains, novelty, out=gains, where=has_tail), out=gains)

    log_tail = top + math.log(cumulative[-1] * (1 + forecast.slack)) if total else -math.inf
    shift = 0.0 if count == ANY_SIZE else log_scale_with_tail(head.log_values, log_tail, count)
    step_one = logistic(head.log_values, shift), math.exp(log_tail + shift) if total else 0.0
    return Split(pivots, fixed, count, head, frozen(cumulative), frozen(gains), *step_one, *forecast[1:])


def _head_block(
    start: int, stop: int, pool: Pool, pivots: Pivots, log_pivots: Floats, multipliers: Floats, novelty: Floats
) -> None:
    """The head's factor, with each column in units of its own pivot, which no other item exceeds by much."""
    coordinates, novelty[start:stop] = pivots.project(pool.similarity, np.arange(start, stop))
    # Only a coordinate of 0 can meet a scale above the cap.
    scales = np.exp(np.minimum(0.5 * pool.log_weights[start:stop, None] - log_pivots, 300.0))
    np.multiply(coordinates[:, -len(log_pivots) :], scales, out=multipliers[start:stop])
