"""A well-spread set of items, by a randomly pivoted Cholesky factorisation that reads few entries of the kernel.

Each pivot has about the largest key w_i novelty_i / E_i, with fixed exponential variables E_i. Novelty only falls, so
stale keys are upper bounds and most items are never looked at. Keys are logarithms, so no scale of L is too large.
"""

import math

import numpy as np

from dppserve.errors import RankError
from dppserve.kernels.novelty.pivots import (
    WAYS_OUT,
    Pivots,
    included_pivots,
    is_novel,
    log_or_minus_infinity,
    projection_seconds,
    rounding,
)
from dppserve.kernels.novelty.pool import Pool
from dppserve.kernels.novelty.stepwise import StepwiseFactor
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.blocks import allocate
from dppserve.runtime.cost import Budget

_SEED = 0x9E3779B9
# A pivot's log key may be this far below the best stale one.
_SLACK = 1.0
_AT_ONCE = 64


class PivotSearch:
    """Grows `pivots` from the included items. `log_keys` has the key of each free pivot when it was chosen."""

    def __init__(self, pool: Pool, budget: Budget) -> None:
        self._pool, self._budget = pool, budget
        included, shape = included_pivots(pool, budget), pool.log_weights.shape
        self.pivots = Pivots(included.positions, included.upper, allocate(shape, np.int64))
        self.log_keys: list[float] = []
        self._priorities = np.add(
            pool.log_weights, np.random.default_rng(_SEED).gumbel(size=shape), out=allocate(shape)
        )
        self._bounds = allocate(shape)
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
        rank = len(self.extend(math.ceil(size) - len(self._pool.included)).positions)
        if rank < size:
            raise RankError(f"{name} is {size:g}, but the kernel has rank {rank} on these items. {WAYS_OUT}")

    def log_residuals(self) -> Floats:
        """Upper bounds on log(w_i novelty_i), shape (n,). Those that were large have been brought up to date."""
        alive = self._bounds > -np.inf
        return np.where(alive, self._bounds - np.where(alive, self._priorities, 0.0) + self._pool.log_weights, -np.inf)

    def _leaders(self, count: int) -> tuple[Indices, float]:
        """The items with the largest bounds, and the largest bound among the others."""
        alive = np.flatnonzero(self._bounds > -np.inf)
        if len(alive) <= count:
            return alive, -np.inf
        order = alive[np.argpartition(-self._bounds[alive], count)]
        return np.sort(order[:count]), self._bounds[order[count]]

    def _rekey(self, rows: Indices, novelty: Floats, rank: int) -> Floats:
        """Record these items' novelty against `rank` pivots, and return their log keys."""
        novel = novelty > rounding(0.0)
        spanned = rows[~novel]
        self.pivots.depths[spanned] = np.minimum(self.pivots.depths[spanned], rank)
        keys = self._bounds[rows] = self._priorities[rows] + log_or_minus_infinity(novelty * novel)
        return keys

    def _pivot_among(self, batch: Indices, wanted: int, floor: float) -> int:
        """Add up to `wanted` pivots from `batch` while their log keys are above `floor`, and count them."""
        similarity, capacity = self._pool.similarity, len(self.pivots.positions) + wanted
        seconds = 6 * projection_seconds(len(batch), capacity, self._pool.dimension)
        self._budget.spend(f"Finding {capacity} well-spread items", seconds, 16.0 * len(batch) * capacity)
        positions = list(self.pivots.positions)
        first = count = len(positions)
        upper = np.pad(self.pivots.upper, (0, wanted))
        known, novelty = self.pivots.project(similarity, batch)
        factor = StepwiseFactor.after(similarity.take(batch), known.T, novelty, wanted)
        keys = self._rekey(batch, factor.novelty, count)
        while count < capacity and keys.max(initial=-np.inf) > floor:
            best = int(keys.argmax())
            if is_novel(upper[:count, :count], factor.columns[:, best], factor.novelty[best]) and factor.append(best):
                upper[: count + 1, count] = factor.columns[:, best]
                positions.append(batch[best])
                self.log_keys.append(keys[best])
                count += 1
            factor.novelty[best] = 0.0
            keys = self._rekey(batch, factor.novelty, count)
        self.pivots = Pivots(np.array(positions, dtype=np.int64), upper[:count, :count].copy(), self.pivots.depths)
        return count - first
