"""How far rounding in the kernel's entries can move a law, judged before any route is chosen.

Raising each novelty by ε moves probabilities by about ε (tr C_P⁻¹ + Σ_i w_i (1 + ‖v_i‖²) / λ). P is a likely sample,
the included items among it, and λ the weighted novelty on offer for its last place. The sum is over the other items
that can be drawn, with weights w_i and coefficients v_i on P. It counts those whose novelty rounds to 0, but no copies.
"""

import math
from dataclasses import dataclass

import numpy as np

from dppserve.kernels import Kernel
from dppserve.kernels.conditions import Conditions
from dppserve.kernels.quality_gaps import NarrowedGaps
from dppserve.kernels.stepwise import LONG_ZERO, StepwiseFactor, log_sum
from dppserve.laws.items import QUICKLY_READ, Items
from dppserve.linalg.cholesky import NUMERICAL_ZERO, solve_rows
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.memo import forgetful

# The later places of a larger sample are left to the estimate that each decomposition carries.
MOST_PIVOTS = 1000
# What truncating at a threshold takes from a typical item's novelty, as a share of that threshold.
_TRUNCATED = 0.1


@dataclass(frozen=True)
class Ranking:
    """Items by falling priority log(w_i / u_i), where u_i in (0, 1] depends only on the item's row in its dataset."""

    positions: Indices
    log_weights: Floats
    priorities: Floats


@dataclass(frozen=True)
class Probe:
    """Distinct items that stand for all that a law can draw: the included first, then a sample with raised weights.

    `size` is the number of places to fill, included items too, or None for a DPP that is not rescaled.
    """

    items: Items
    positions: Indices
    log_weights: Floats
    n_included: int
    size: int | None

    @classmethod
    def of(cls, items: Items, conditions: Conditions, size: int | None, spare: int) -> "Probe":
        """With `spare` items more than twice the size, by priority sampling (Duffield, Lund and Thorup, 2007)."""
        include = conditions.include
        barred, places = np.concatenate([include, conditions.exclude]), min(size or 0, MOST_PIVOTS)
        count = 2 * places + spare
        while True:
            ranking = _ranking(items, count + 1 + len(barred))
            free = np.flatnonzero(~np.isin(ranking.positions, barred))
            least = ranking.priorities[free[count]] if len(free) > count else -np.inf
            positions = np.concatenate([include, ranking.positions[free[:count]]])
            log_weights = np.append(
                np.full(len(include), -np.inf), np.maximum(ranking.log_weights[free[:count]], least)
            )
            kept = items.distinct(positions)
            if len(kept) > places or len(free) <= count:
                size = None if size is None else min(size, len(kept))
                return cls(items, positions[kept], log_weights[kept], int(np.sum(kept < len(include))), size)
            count *= 4

    def error(self, kernel: Kernel | None, *, long: bool = False) -> float:
        """The estimate under `kernel`, with 16 digits or with 32.

        Under a matrix or the Jaccard kernel there are no more digits to be had, so a novelty that rounds to 0 is 0.
        """
        factor, log_weights, log_level = self._likely_sample(kernel, long)
        pivots, zero_is_zero = factor.pivots, kernel is None or kernel.type == "jaccard"
        if log_level == -math.inf:  # The pivots ran out.
            return 0.0 if zero_is_zero else math.inf
        log_weights = np.where(factor.novelty > 0, log_weights, -np.inf) if zero_is_zero else log_weights
        log_weights[pivots] = -np.inf
        inverse = solve_rows(np.triu(factor.columns[:, pivots]).T, np.eye(len(pivots)))
        growth = np.log1p(np.square(inverse @ factor.columns).sum(axis=0))
        others = log_sum(log_weights + growth)
        amplification = np.square(inverse).sum() + (math.exp(min(others - log_level, 700)) if others > -np.inf else 0)
        return float(_TRUNCATED * (LONG_ZERO if long else NUMERICAL_ZERO) * amplification)

    def long_rank(self, kernel: Kernel, most: int) -> int:
        """How many pivots a decomposition in 32 digits takes, or `most` if it takes more."""
        factor, log_weights, log_level = self._likely_sample(kernel, True)
        factor.exhaust(log_weights, log_level, most)
        return len(factor.pivots)

    def _likely_sample(self, kernel: Kernel | None, long: bool) -> tuple[StepwiseFactor, Floats, float]:
        similarity = self.items.similarity(self.positions, kernel)
        factor, log_weights = StepwiseFactor(similarity, long=long), self.log_weights + similarity.log_diagonal()
        if all(factor.append(item) for item in range(self.n_included)):
            return factor, log_weights, factor.fill(log_weights, self.size, MOST_PIVOTS)
        return factor, log_weights, -math.inf


def _ranking(items: Items, count: int) -> Ranking:
    """The first `count` or more. With a dataset's many items it is kept, so that later laws need no pass over them."""
    count = max(1 << count.bit_length(), 256)

    def rank() -> Ranking:
        log_quality = items.log_quality()
        log_weights = np.zeros(items.n_items) if log_quality is None else 2 * NarrowedGaps.of(log_quality).log_quality
        priorities = log_weights - np.log(_scrambled(np.arange(items.n_items) if items.rows is None else items.rows))
        first = np.flatnonzero(priorities > -np.inf)
        if len(first) > count:
            first = np.argpartition(-priorities, count)[:count]
        first = first[np.argsort(-priorities[first], kind="stable")]
        return Ranking(first, log_weights[first], priorities[first])

    return (items.memo if items.n_items > QUICKLY_READ else forgetful)(f"ranking/{count}", Ranking, rank)


def _scrambled(rows: Indices) -> Floats:
    """A number in (0, 1] for each row, as if random (SplitMix64)."""
    bits = (rows + 2).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return ((bits >> np.uint64(11)) + 1.0) / 2.0**53
