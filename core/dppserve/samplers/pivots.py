"""A well-spread set of items with its Cholesky factor, and the coordinates and novelty of other items beside it.

The search is a randomly pivoted Cholesky factorisation. Each pivot has about the largest key w_i novelty_i / E_i, with
fixed exponential variables E_i. Novelty only falls, so stale keys are upper bounds and most items are never looked at.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dppserve.errors import ImpossibleConditionError, RankError
from dppserve.kernels import Similarity
from dppserve.kernels.conditions import rounding_notes
from dppserve.kernels.stepwise import StepwiseFactor, log_of
from dppserve.linalg.cholesky import NUMERICAL_ZERO, factorise, solve_rows
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.blocks import allocate, map_blocks
from dppserve.runtime.compiling import jitable
from dppserve.runtime.cost import DENSE_SECONDS, Budget
from dppserve.samplers.route import Pool

# Rounding cannot give a dependent item this much novelty, so there is no need to look closer.
SURELY_NOVEL = 1e-4

_WAYS_OUT = "Ask for fewer items, or use a gaussian kernel with a smaller bandwidth."
_SEED = 0x9E3779B9
# A pivot's log key may be this far below the best stale one.
_SLACK = 1.0
_AT_ONCE = 64


def novelty_seconds(members: float, dimension: int) -> float:
    """The time of one item's novelty beside a set."""
    return 1e-7 + members * (2e-8 + 3e-10 * dimension) + 2e-10 * members * members


def projection_seconds(n_rows: float, members: float, dimension: int) -> float:
    """The time of the coordinates of many items in the span of a set, by blocks."""
    return n_rows * (2e-9 * dimension + members * (3e-8 + DENSE_SECONDS * (dimension + members / 2)))


@jitable
def rounding(squared_coefficients: Any) -> Any:
    """The novelty that rounding can give to an item that is Σ_a v_a (pivot a), from its ‖v‖²."""
    return NUMERICAL_ZERO * (10.0 + squared_coefficients)


@dataclass(frozen=True)
class Pivots:
    """`positions` (k,), the included items first, with C[positions, positions] = lower lowerᵀ.

    Item i is known to lie in the span of the first `depths[i]` pivots. Its later coordinates are set to zero, since its
    weight may be large enough to make their rounding errors outweigh every other item.
    """

    positions: Indices
    lower: Floats
    depths: Indices

    @classmethod
    def included(cls, pool: Pool, budget: Budget) -> "Pivots":
        """The included items alone. Refuses them if they cannot be sampled together."""
        count, unknown = len(pool.included), np.broadcast_to(np.iinfo(np.int64).max, pool.log_weights.shape)
        budget.spend(f"Including {count:,} items", projection_seconds(count, count, pool.dimension), 16.0 * count**2)
        lower = pool.similarity.correlations(pool.included, pool.included)
        if not (factorise(lower) and lower.diagonal().min(initial=1.0) ** 2 > rounding(0.0)):
            raise ImpossibleConditionError(
                "The included items are never sampled together: one repeats, or is a combination of, others."
            )
        return cls(pool.included, np.tril(lower), unknown)

    def first(self, count: int) -> "Pivots":
        """The first `count` of them."""
        return Pivots(self.positions[:count], self.lower[:count, :count].copy(), self.depths)

    def notes(self) -> tuple[str, ...]:
        """What rounding does to samples like this set. Refuses them if it decides their law."""
        least_novelty = self.lower.diagonal().min(initial=1.0) ** 2
        inverse_trace = self.squared_coefficients(np.eye(len(self.positions))).sum()
        return rounding_notes(NUMERICAL_ZERO * max(1 / least_novelty, inverse_trace / 10), _WAYS_OUT)

    def project(self, similarity: Similarity, rows: Indices) -> tuple[Floats, Floats]:
        """The coordinates (t, k) of `rows` in the pivots' span, and their novelty (t,), in O(t k (d + k))."""
        if not (count := len(self.positions)):
            return np.zeros((len(rows), 0)), np.ones(len(rows))
        coordinates = solve_rows(self.lower, similarity.correlations(rows, self.positions))
        novelty = 1.0 - np.einsum("ij,ij->i", coordinates, coordinates)
        spanned = np.flatnonzero(self.depths[rows] <= count)
        coordinates[spanned] *= np.arange(count) < self.depths[rows[spanned], None]
        novelty[spanned] = 0.0
        doubtful = np.flatnonzero((novelty < SURELY_NOVEL) & (novelty != 0.0))
        noise = rounding(self.squared_coefficients(coordinates[doubtful]).sum(axis=1))
        novelty[doubtful[novelty[doubtful] <= noise]] = 0.0
        return coordinates, novelty

    def squared_coefficients(self, coordinates: Floats) -> Floats:
        """v² (t, k), where each projection is Σ_a v_a (pivot a). Overwrites `coordinates`."""
        return np.square(solve_rows(self.lower, coordinates, transposed=False))

    def novelties(self, pool: Pool, rows: Indices, budget: Budget) -> Floats:
        """The novelty alone, of any number of `rows`."""
        rank, arguments = len(self.positions), (pool.similarity, self, rows)
        budget.spend("Finding well-spread items", projection_seconds(len(rows), rank, pool.dimension))
        blocks = map_blocks("pivots", _novelty_block, len(rows), 8 * (rank + pool.dimension), *arguments)
        return np.concatenate([np.zeros(0), *blocks])

    def log_weights_left(self, pool: Pool, budget: Budget) -> Floats:
        """log(w_i novelty_i) of every item: the diagonal of L given the pivots."""
        if not len(self.positions):
            return pool.log_weights
        return pool.log_weights + log_of(self.novelties(pool, np.arange(len(pool.log_weights)), budget))


class PivotSearch:
    """Grows `pivots` from the included items. `log_keys` has the key of each free pivot when it was chosen."""

    def __init__(self, pool: Pool, budget: Budget) -> None:
        self._pool, self._budget, shape = pool, budget, pool.log_weights.shape
        included = Pivots.included(pool, budget)
        self.pivots = replace(included, depths=allocate(shape, np.int64))
        self.log_keys: list[float] = []
        self._priorities, self._bounds = allocate(shape), allocate(shape)
        np.add(pool.log_weights, np.random.default_rng(_SEED).gumbel(size=shape), out=self._priorities)
        self._bounds[:], self.pivots.depths[:] = self._priorities, included.depths

    def extend(self, count: int, floor: float = -np.inf) -> Pivots:
        """Grow to `count` free pivots. Stops early at the rank, or when no log key is above `floor`."""
        refreshed = 0
        while len(self.log_keys) < count and self._bounds.max(initial=-np.inf) > floor:
            if refreshed:
                stale = self._leaders(refreshed)[0]
                self._rekey(stale, self.pivots.novelties(self._pool, stale, self._budget), len(self.pivots.positions))
            wanted = min(count - len(self.log_keys), _AT_ONCE)
            batch, runner_up = self._leaders(4 * wanted + 256)
            found = self._pivot_among(batch, wanted, max(runner_up - _SLACK, floor))
            refreshed = 0 if found == wanted else 4 * max(refreshed, len(batch))
        return self.pivots

    def reach(self, name: str, size: float) -> None:
        """Grow to `size` pivots in all, rounded up, or refuse that size as above the rank."""
        if size > (most := len(self._pool.included) + np.count_nonzero(self._priorities > -np.inf)):
            raise RankError(f"{name} is {size:g}, but at most {most} of the items can be sampled.")
        if size > (rank := len(self.extend(math.ceil(size) - len(self._pool.included)).positions)):
            raise RankError(f"{name} is {size:g}, but the kernel has rank {rank} on these items. {_WAYS_OUT}")

    def log_residuals(self) -> Floats:
        """Upper bounds on log(w_i novelty_i), shape (n,). Those that were large have been brought up to date."""
        return self._bounds - np.where(self._bounds > -np.inf, self._priorities, 0.0) + self._pool.log_weights

    def _leaders(self, count: int) -> tuple[Indices, float]:
        """The items with the largest bounds, and the largest bound among the others."""
        alive = np.flatnonzero(self._bounds > -np.inf)
        if len(alive) <= count:
            return alive, -np.inf
        order = alive[np.argpartition(-self._bounds[alive], count)]
        return np.sort(order[:count]), self._bounds[order[count]]

    def _rekey(self, rows: Indices, novelty: Floats, rank: int) -> Floats:
        """Record these items' novelty beside `rank` pivots, and return their log keys."""
        novel = novelty > rounding(0.0)
        spanned = rows[~novel]
        self.pivots.depths[spanned] = np.minimum(self.pivots.depths[spanned], rank)
        keys = self._bounds[rows] = self._priorities[rows] + log_of(novelty * novel)
        return keys

    def _pivot_among(self, batch: Indices, wanted: int, floor: float) -> int:
        """Add up to `wanted` pivots from `batch` while their log keys are above `floor`, and count them."""
        similarity, capacity = self._pool.similarity, len(self.pivots.positions) + wanted
        seconds = 6 * projection_seconds(len(batch), capacity, self._pool.dimension)
        self._budget.spend(f"Finding {capacity} well-spread items", seconds, 16.0 * len(batch) * capacity)
        positions, lower = self.pivots.positions.tolist(), np.pad(self.pivots.lower, (0, wanted))
        known, novelty = self.pivots.project(similarity, batch)
        factor = StepwiseFactor(similarity.take(batch), earlier=(known.T, novelty))
        while True:
            keys = self._rekey(batch, factor.novelty, k := len(positions))
            if k == capacity or not keys.max(initial=-np.inf) > floor:
                break
            best = int(keys.argmax())
            if (left := factor.novelty[best]) < SURELY_NOVEL:
                coefficients = solve_rows(lower[:k, :k], factor.columns[None, :, best].copy(), transposed=False)
                factor.novelty[best] *= left > rounding(np.square(coefficients).sum())
            if factor.append(best):
                lower[k, : k + 1] = factor.columns[:, best]
                positions.append(batch[best])
                self.log_keys.append(keys[best])
        self.pivots = Pivots(np.array(positions, np.int64), lower, self.pivots.depths).first(len(positions))
        return len(factor.pivots)


def _novelty_block(start: int, stop: int, similarity: Similarity, pivots: Pivots, rows: Indices) -> Floats:
    return pivots.project(similarity, rows[start:stop])[1]
